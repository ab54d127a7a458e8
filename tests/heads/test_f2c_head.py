import copy
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
from formulas import margin_loss, unit
from hypothesis import given
from hypothesis import strategies as st
from support import FULL_RATE, KEEP, assert_identical
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from f2c.errors import UserError
from f2c.heads import F2C, Batch, Task
from f2c.heads.base import SGD
from f2c.heads.f2c_config import F2CConfig
from f2c.heads.f2c_published import PublishedF2C
from f2c.heads.memory import RecentFeatures
from f2c.heads.partial_fc import PartialFCConfig
from f2c.heads.pool import Pool
from f2c.ops import MarginConfig


class Model:
    """The pool as an OrderedDict from identity to its features, newest first."""

    def __init__(self, slots, depth):
        self.slots, self.depth, self.entries = slots, depth, OrderedDict()

    def write(self, features, labels, evict=True):
        for feature, label in zip(features, labels, strict=True):
            self.entries[label] = [feature, *self.entries.pop(label, [])][: self.depth]
        while evict and len(self.entries) > self.slots:
            self.entries.popitem(last=False)
        return self

    def weights(self):
        return {label: unit(sum(features)) for label, features in self.entries.items()}


@given(
    slots=st.integers(6, 10),
    depth=st.integers(1, 4),
    batches=st.lists(st.lists(st.integers(0, 15), min_size=1, max_size=6), min_size=1, max_size=12),
)
def test_pool_matches_an_ordered_dict(slots, depth, batches, device):
    pool, memory = (part.double().to(device) for part in (Pool(slots, 3), RecentFeatures(slots, 3, depth)))
    model, keep = Model(slots, depth), KEEP.to(device)
    for labels in batches:
        labels = [label * 10**12 for label in labels]
        features = unit(torch.randn(len(labels), 3, dtype=torch.float64, device=device))
        lookup = pool.look_up(torch.tensor(labels, device=device))
        pool.write(lookup, unit(memory.remember(lookup, memory.recall(lookup, features), None, keep)), keep)
        model.write(features, labels)
        used = [slot for slot in pool.written.argsort().tolist() if pool.labels[slot] >= 0]
        assert pool.labels[used].tolist() == list(model.entries)
        torch.testing.assert_close(pool.weights[used], torch.stack(list(model.weights().values())))


def expected_partners(model, x, gallery, labels, name):
    negatives = copy.deepcopy(model).write(gallery, labels, evict=False).weights()
    losses = []
    for i, label in enumerate(labels):
        positive = copy.deepcopy(model).write(gallery[: i + 1], labels[: i + 1], evict=False).weights()[label]
        others = [weight for other, weight in negatives.items() if other != label]
        losses.append(margin_loss(unit(x[i]), positive, others, name, 32, 0.3, x[i].detach().norm()))
    return torch.stack(losses).mean()


def expected_published(model, x, gallery, labels, name):
    total = 0
    for view in (0, 1):
        weights = copy.deepcopy(model).write(gallery[1 - view :: 2], labels[1 - view :: 2], evict=False).weights()
        pooled, outside = [], []
        for row, label in zip(x[view::2], labels[view::2], strict=True):
            others = [weight for other, weight in weights.items() if other != label]
            if label in weights:
                pooled.append(margin_loss(unit(row), weights[label], others, name, 32, 0.3, row.detach().norm()))
            else:
                cosines = sorted((unit(row) @ weight for weight in others), reverse=True)
                outside.append(sum(cosine.clamp(min=0) for cosine in cosines[:3]) / 3)
        total = total + sum(torch.stack(kind).mean() for kind in (pooled, outside) if kind)
    return total / 2


@pytest.mark.parametrize("name", ["cosface", "arcface", "sv", "adaface"])
@pytest.mark.parametrize(("scheme", "depth"), [("partners", 1), ("partners", 3), ("published", 2)])
def test_loss_and_gradient_match_the_formula(scheme, depth, name, device):
    net, model = nn.Linear(4, 6).double().to(device), Model(12, depth)
    margin = MarginConfig(name=name, scale=32, margin=0.3).build()
    margin.observe = lambda *_: None  # the formula has AdaFace's starting statistics
    head = (F2C if scheme == "partners" else PublishedF2C)(net, 6, 12, margin, 0.99, depth, 0.5).double().to(device)
    for _ in range(8):
        images, partners = torch.randn(2, 8, 4, dtype=torch.float64, device=device)
        labels, x = torch.randint(25, (8,), device=device), net(images)
        gallery = unit(net(partners if scheme == "partners" else images)).detach()
        head.stage(Batch(images, labels, partners))
        loss, _ = head(x)
        formula = expected_partners if scheme == "partners" else expected_published
        expected = formula(model, x, gallery, labels.tolist(), name)
        torch.testing.assert_close(loss, expected)
        torch.testing.assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(expected, x))
        head.commit(net)
        model.write(gallery, labels.tolist())


@pytest.mark.parametrize("name", ["cosface", "arcface", "sv", "adaface"])
@pytest.mark.parametrize("with_gallery", [True, False])
def test_the_memory_matches_the_formula(with_gallery, name, device):
    net, sums, recent = nn.Linear(4, 6).double().to(device), {}, []
    margin = MarginConfig(name=name, scale=32, margin=0.3).build()
    margin.observe = lambda *_: None
    head = F2C(net, 6, 10, margin, 0.99 if with_gallery else None, identities=25, decay=0.7).double().to(device)
    for number in range(12):
        images, partners = torch.randn(2, 8, 4, dtype=torch.float64, device=device)
        labels, x = torch.randint(25, (8,), device=device).tolist(), net(images)
        for label in set(labels) & set(sums):
            sums[label] = 0.7 * sums[label]
        for label, feature in zip(labels, unit(net(partners)).detach(), strict=True) if with_gallery else ():
            sums[label] = sums.get(label, 0) + feature
        centres = {label: unit(sums[label]) for label in {*recent, *labels} & set(sums)}
        losses = [
            margin_loss(
                unit(row), centres[y], [centres[j] for j in centres if j != y], name, 32, 0.3, row.detach().norm()
            )
            for row, y in zip(x, labels, strict=True)
            if y in centres
        ]
        expected = torch.stack(losses).mean() if losses else 0 * x.sum()
        assert losses or (number == 0 and not with_gallery)

        step = head.stage(Batch(images, torch.tensor(labels, device=device), partners if with_gallery else None))
        loss = (head(x[:4], step, slice(0, 4))[0] + head(x[4:], step, slice(4, 8))[0]) / 2
        torch.testing.assert_close(loss, expected)
        torch.testing.assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(expected, x))
        head.commit(net, step)

        for label, feature in zip(labels, unit(x).detach(), strict=True):
            sums[label] = sums.get(label, 0) + feature
            recent = [*(other for other in recent if other != label), label]
        recent = recent[-10:]
        torch.testing.assert_close(head.memory.sums[list(sums)], torch.stack(list(sums.values())))
        assert not head.memory.sums[[label for label in range(25) if label not in sums]].any()


def test_the_memory_takes_two_bytes_a_value_and_only_when_it_is_on():
    def state_bytes(identities, **keys):
        task = Task(
            nn.Linear(4, 512), 512, SimpleNamespace(identities=identities, images=identities), identities, 8, SGD()
        )
        with torch.device("meta"):
            return sum(tensor.nbytes for tensor in F2CConfig(pool_size=99, **keys).build(task).state_dict().values())

    assert state_bytes(2 * 10**6) - state_bytes(10**6) == (1024 + 2) * 10**6  # and two for an image's trust
    for keys in ({"memory": False}, {"depth": 3}, {"scheme": "published"}):
        assert state_bytes(2 * 10**6, **keys) == state_bytes(10**6, **keys)


def test_a_step_cannot_be_committed_twice_or_late():
    net, batch = nn.Linear(4, 6), Batch(torch.randn(8, 4), torch.arange(8), torch.randn(8, 4))
    head = F2C(net, 6, 32)
    early = head.stage(batch)
    head.stage(batch)
    head(net(batch.images))
    with pytest.raises(RuntimeError, match="not the last staged"):
        head.commit(net, early)
    head.commit(net)
    with pytest.raises(RuntimeError, match="committed already"):
        head.commit(net)
    assert sorted(head.pool.labels[head.pool.labels >= 0].tolist()) == list(range(8))


def test_only_commit_changes_state_and_it_moves_the_gallery():
    net = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6))
    head = F2C(net, 6, 16, MarginConfig(name="adaface").build(), momentum=0.9, identities=8)
    before = copy.deepcopy(head.state_dict())
    head.stage(Batch(torch.randn(8, 4), torch.arange(8), torch.randn(8, 4)))
    head(net(torch.randn(8, 4)))[0].backward()
    assert_identical(head.state_dict(), before)
    net[0].weight.data += 1
    head.commit(net)
    torch.testing.assert_close(head.gallery[0].weight, before["gallery.0.weight"] + 0.1)
    torch.testing.assert_close(head.gallery[1].running_mean, 0.1 * net[1].running_mean)


class OnlyMeta(TorchDispatchMode):
    """A meta tensor has no values, so anything that would wait for a device raises. This adds: no CPU tensors."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for tensor in tree_leaves((args, kwargs, result)):
            assert not isinstance(tensor, torch.Tensor) or tensor.is_meta, operator
        return result


@pytest.mark.parametrize("name", ["cosface", "arcface", "sv", "adaface"])
@pytest.mark.parametrize(
    "kind", [{}, {"scheme": "probes"}, {"depth": 2}, {"scheme": "published"}, "partial_fc"], ids=str
)
def test_no_host_sync_and_no_cpu_tensor(kind, name):
    net, margin = nn.Linear(4, 6), MarginConfig(name=name, scale="auto")
    config = PartialFCConfig(margin=margin, conflict=0.4) if kind == "partial_fc" else F2CConfig(margin=margin, **kind)
    head = config.build(Task(net, 6, SimpleNamespace(identities=1, images=2), 500, 8, SGD()))
    net, head, keep, rate = (item.to("meta") for item in (net, head, KEEP, FULL_RATE))
    images, labels = torch.empty(8, 4, device="meta"), torch.empty(8, dtype=torch.long, device="meta")
    with OnlyMeta():
        step = head.stage(Batch(images, labels, images, indices=labels))
        head(net(images), step)[0].backward()
        head.commit(net, step, keep, rate)
    assert net.weight.grad.is_meta


def test_pool_size():
    sizes = [F2CConfig().slots(identities, 256) for identities in (40, 10**6, 10**8)]
    assert sizes == [512, 100_000, 100_000]
    with pytest.raises(UserError, match=r"head\.pool_size"):
        F2CConfig(pool_size=255).slots(1000, 256)


def test_a_gallery_net_that_never_runs_is_averaged_every_twentieth_step():
    net = nn.Linear(4, 6)
    head, start = F2C(net, 6, 16, momentum=0.99, identities=8, partners=False), net.weight.detach().clone()
    net.weight.data += 1
    for step_index in range(22):
        head.stage(Batch(torch.randn(8, 4), torch.arange(8)))
        head(net(torch.randn(8, 4)))
        head.commit(net)
        head.after_step(net, step_index, KEEP)
        torch.testing.assert_close(head.gallery.weight, start + 1 - 0.99 ** (step_index // 20 * 20 + 20))
