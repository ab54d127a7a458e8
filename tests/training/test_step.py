"""What can be proved of a GPU step without a GPU."""

import copy
import json
from unittest import mock

import pytest
import torch
from support import HEADS, Job, assert_identical, f2c, final_state, refused, tiny_run
from torch import nn

from f2c import distributed
from f2c.backbones import BackboneConfig
from f2c.precision import choose_dtype
from f2c.training.assembly import build, model_spec, open_corpus
from f2c.training.config import load_config
from f2c.training.step import delayed
from f2c.training.step.learner import Learner
from f2c.training.step.optim_config import OptimConfig
from tools.dry_run import outline, record

CPU, KEEP = torch.device("cpu"), torch.tensor(True)
ROWS, DIM, IDENTITIES = 8, 32, 100_000
# Beside the gradients' and the fault flag's: the collectives, and how many float32 embeddings they carry for each
# probe of the global batch, where an all-reduce counts twice. Labels and other scalars are allowed a half more.
BUDGETS = {
    "f2c": (5, 3.5),
    "probes": (4, 2.5),
    "flat": (4, 2.5),
    "published": (4, 2.5),
    "partial_fc": (7, 5.5),
    "center": (2, 1.5),
    **dict.fromkeys(("softmax", "sub_center", "contrastive", "up"), (0, 0)),
}


def cluster(ranks, *changes):
    small = [f"backbone.dim={DIM}", f"train.batch_size={ROWS * ranks}", "train.precision=bf16", "optim.name=sgd"]
    return outline(load_config("demo", [*small, *changes]), IDENTITIES, ranks)


def in_a_step(operations):
    """Without the three fills by which the host gives a step its rate and the host's values."""
    fills = [place for place, operation in enumerate(operations) if operation.name.startswith("aten.fill_")]
    return operations[fills[2] + 1 :]


@pytest.mark.parametrize("ranks", [8, 256])
@pytest.mark.parametrize("head", HEADS)
def test_no_sync_no_host_tensor_and_a_budget_of_traffic(head, ranks):
    with cluster(ranks, *HEADS[head]) as (learner, batch):
        operations = record(learner, batch)
        gradients = 2 * sum(parameter.numel() for parameter in learner.parameters.values())  # in bfloat16
    assert [operation.name for operation in operations if operation.on_host] == []
    count, embeddings = BUDGETS[head]
    assert sum(operation.is_collective for operation in operations) <= count + 2
    sent = sum(operation.sent for operation in operations)
    assert gradients < sent <= 2 * gradients + embeddings * ROWS * ranks * DIM * 4 + 100


@pytest.mark.parametrize(
    "changes",
    [
        ["optim.name=muon", "backbone.name=r18", "train.checkpoint_activations=true"],
        ["optim.name=adamw", "backbone.name=vit_t"],
        ["train.precision=fp16", "train.accumulate=2"],
    ],
    ids=str,
)
def test_nor_with_other_options(changes):
    with cluster(8, *changes) as (learner, batch):
        assert [operation.name for operation in record(learner, batch) if operation.on_host] == []


def test_the_dry_run_notices_a_sync_and_a_host_tensor():
    with cluster(8) as (learner, batch):
        learner.backbone.register_forward_hook(lambda net, inputs, outputs: outputs * torch.ones(()))
        assert any(operation.on_host for operation in record(learner, batch))
        learner.backbone.register_forward_hook(lambda net, inputs, outputs: outputs * outputs.sum().item())
        with pytest.raises(RuntimeError, match="meta"):
            record(learner, batch)


def real_learner(faces, *changes, device=CPU):
    config = load_config("demo", [f"data.train={faces / 'train'}", "train.batch_size=24", "backbone.dim=16", *changes])
    corpus = open_corpus(config)
    learner, loader = build(config, corpus, model_spec(config, corpus), device)
    return learner, loader.batches(device)


@pytest.mark.parametrize("changes", [*HEADS.values(), ["optim.name=adamw"], ["train.precision=fp16"]], ids=str)
def test_every_step_is_the_same_operations_on_the_same_state(faces, changes):
    """That is what a CUDA graph needs: it replays the kernels of one step, with its numbers and addresses."""
    learner, batches = real_learner(faces, *changes)

    def addresses():
        return {key: tensor.data_ptr() for part in learner.state() for key, tensor in part.items()}

    before, first, poisoned = addresses(), record(learner, next(batches), 0.1), next(batches)
    poisoned.images[0] = torch.nan
    for batch, rate, host_values in ((poisoned, 0.7, (15, 2.5)), (next(batches), 1.0, (0, 9.0))):
        assert in_a_step(record(learner, batch, rate, host_values)) == in_a_step(first)
    assert addresses() == before


@pytest.mark.parametrize(("precision", "size"), [("bf16", 2), ("fp32", 4)])
def test_the_real_ddp_sends_gradients_in_the_steps_precision(faces, precision, size):
    with distributed.pretending(4):
        learner, batches = real_learner(faces, "head.name=softmax", "optim.name=sgd", f"train.precision={precision}")
        batch = next(batches)
        learner.warm_up(batch)
        learner.step(batch, 0.1)
        sent = sum(operation.sent for operation in record(learner, batch))
    assert sent == pytest.approx(1.5 * size * sum(p.numel() for p in learner.parameters.values()), abs=100)


@pytest.mark.parametrize("head", HEADS)
def test_a_row_without_weight_takes_no_gradient(faces, head):
    learner, batches = real_learner(faces, *HEADS[head], f"data.train={faces / 'val'}")
    for _ in range(8):  # so that the memory knows most people
        learner.step(next(batches), 0)
    weights, embeddings = torch.arange(24) // 2 % 2.0, torch.randn(24, 16, requires_grad=True)
    learner.head(embeddings, learner.head.stage(next(batches)._replace(weights=weights)))[0].backward()
    assert not embeddings.grad[weights == 0].any() and embeddings.grad[weights == 1].any(1).sum() > 8


def test_modules_are_not_walked_in_a_step(faces):
    learner, batches = real_learner(faces)
    learner.step(next(batches), 0.1)
    with mock.patch.object(nn.Module, "named_modules", side_effect=AssertionError):
        assert learner.step(next(batches), 0.1).kept


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_warming_up_and_a_skipped_first_step_leave_no_trace(faces, optimizer, precision, device):
    changes = [f"optim.name={optimizer}", f"train.precision={precision}", "train.compile=false"]
    learner, batches = real_learner(faces, *changes, device=device)
    before, batch = copy.deepcopy(learner.state()), next(batches)
    with mock.patch.object(distributed, "joined", side_effect=[True, *[False] * 999]):
        learner.warm_up(batch)
    assert_identical(learner.state(), before)
    assert not learner.step(batch._replace(images=batch.images / 0), 1.0).kept
    if precision == "fp16":
        before[0]["scaler.scale"] /= 2
    assert_identical(learner.state(), before)


@pytest.mark.cuda
@pytest.mark.parametrize("head", ["f2c", "partial_fc", "center"])
def test_a_captured_step_learns_what_an_eager_one_does(faces, head):
    updates = []
    for capture in (False, True):
        changes = [*HEADS[head], f"train.capture={capture}", "train.compile=false", "train.precision=fp32"]
        learner, batches = real_learner(faces, *changes, "optim.name=sgd", device=torch.device("cuda"))
        learner.warm_up(next(batches))
        before = copy.deepcopy(learner.backbone.state_dict())
        torch.cuda.set_sync_debug_mode("error")
        try:
            for rate in (0.01, 0.02, 0.03):
                learner.step(next(batches), rate)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        updates.append(torch.cat([(p - before[name]).flatten() for name, p in learner.backbone.named_parameters()]))
    eager, captured = updates  # the weights themselves would be close even if a step did nothing
    assert (captured - eager).norm() < 0.02 * eager.norm()


def test_capturing_needs_a_gpu(faces, tmp_path):
    assert "train.capture needs" in refused(
        *tiny_run(faces, tmp_path, "train.capture=true", "train.compile=max-autotune")
    )


def test_reading_reports_late_changes_nothing_that_is_learnt(faces, tmp_path, monkeypatch, capsys):
    step = Learner.step
    poisoned = lambda s, b, *a, **k: step(s, b._replace(images=b.images / (b.step != 7)), *a, **k)  # noqa: E731
    monkeypatch.setattr(Learner, "step", poisoned)
    for ahead in (0, 2):
        monkeypatch.setitem(delayed.STEPS_AHEAD, "cpu", ahead)
        f2c(*tiny_run(faces, tmp_path / str(ahead)))
        assert "step 8 had a non-finite" in capsys.readouterr().err
    assert_identical(final_state(tmp_path / "0"), final_state(tmp_path / "2"))


def count_host_collectives(faces, out):
    delayed.STEPS_AHEAD["cpu"] = 2
    with (
        mock.patch.object(distributed, "host_max", wraps=distributed.host_max) as host_max,
        distributed.process_group(),
    ):
        counts = []
        for steps in (10, 40):
            host_max.reset_mock()
            f2c(*tiny_run(faces, out / str(steps), f"train.images={24 * steps}"))
            counts.append(host_max.call_count)
        assert counts[0] == counts[1] > 0, counts
        f2c(*tiny_run(faces, out / "timed", "train.seconds=0.5"))  # the ranks must agree on when that is over
    assert json.loads((out / "timed/summary.json").read_text())["seconds"] >= 0.5


def test_the_hosts_talk_only_at_records(faces, tmp_path):
    Job(2, tmp_path / "log", count_host_collectives, faces, tmp_path).succeed()


def test_auto_is_bf16_only_on_a_cpu_that_has_it(monkeypatch):
    for has_it, dtype in ((True, torch.bfloat16), (False, torch.float32)):
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda has_it=has_it: has_it)
        assert choose_dtype("auto", CPU) == dtype


@pytest.mark.parametrize("name", ["tiny", "mbf", "r18", "vit_t"])
def test_the_last_layers_stay_in_float32(name):
    net, seen = BackboneConfig(name=name, dim=8).build((16, 16)), []
    for module in net.modules():
        if isinstance(module, nn.Conv2d | nn.Linear | nn.BatchNorm1d):
            module.register_forward_hook(lambda module, inputs, output: seen.append(output.dtype))
    with torch.autocast("cpu", torch.bfloat16):
        net(torch.randn(2, 3, 16, 16))
    assert seen[0] == torch.bfloat16 and seen[-2:] == [torch.float32] * 2


@pytest.mark.parametrize("name", ["muon", "sgd", "adamw"])
def test_optimizers_match_torchs(name):
    shapes = {
        "a.weight": (6, 2, 3, 3),
        "b.weight": (6, 18),
        "c.weight": (4, 5),
        "norm.weight": (6,),
        "pos_embed": (1, 3, 4),
    }
    ours = {key: nn.Parameter(torch.randn(shape)) for key, shape in shapes.items()}
    ours["a.weight"].data = ours["a.weight"].data.contiguous(memory_format=torch.channels_last)
    theirs = [nn.Parameter(p.detach().clone().flatten(min(1, p.ndim - 1))) for p in ours.values()]
    matrices, others = theirs[:3], theirs[3:]
    references = {
        "muon": [torch.optim.Muon(matrices, 0.05, 0.5, 0.9), torch.optim.SGD(others, 0.05, 0.9, nesterov=True)],
        "sgd": [torch.optim.SGD(theirs, 0.05, 0.9, weight_decay=0.5, nesterov=True)],
        "adamw": [torch.optim.AdamW(matrices, 0.05, weight_decay=0.5), torch.optim.AdamW(others, 0.05, weight_decay=0)],
    }[name]
    built = OptimConfig(name=name, lr=0.1, weight_decay=0.5).build(ours, {})
    for _ in range(3):
        for mine, other in zip(ours.values(), theirs, strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.reshape(other.shape) / 4
        for other in others if name == "muon" else ():
            other.data *= 1 - 0.05 * 0.5
        for optimizer in built:
            optimizer.step(torch.tensor(0.5), KEEP, torch.tensor(4.0))
        for optimizer in references:
            optimizer.step()
    for mine, other in zip(ours.values(), theirs, strict=True):
        loosely = {"atol": 5e-3, "rtol": 0} if name == "muon" and mine.ndim in (2, 4) else {}  # torch's is in bfloat16
        torch.testing.assert_close(mine.reshape(other.shape), other, **loosely)


@pytest.mark.parametrize("name", ["r18", "mbf", "vit_t"])
def test_checkpointed_activations_learn_the_same_and_keep_less(faces, name):
    states, kept = [], []
    for checkpointed in (False, True):
        changes = [
            f"backbone.name={name}",
            "data.size=18",
            "train.precision=fp32",
            "train.batch_size=6",
            "optim.name=sgd",
        ]
        learner, batches = real_learner(faces, *changes, f"train.checkpoint_activations={checkpointed}")
        kept.append([])
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: kept[-1].append(tensor.nbytes) or tensor, lambda x: x
        ):
            learner.step(next(batches), 0.1)
        states.append(learner.state())
    torch.testing.assert_close(*states)
    assert sum(kept[1]) < sum(kept[0]) / 2
