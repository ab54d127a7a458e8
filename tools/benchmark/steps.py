"""Heads alone."""

from functools import partial
from itertools import count
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from f2c.data.batching.loader import Batch
from f2c.data.synth import synth
from f2c.heads import F2C, Head
from f2c.heads.base import SGD
from f2c.heads.partial_fc import PartialFC, PartialFCConfig
from f2c.training.assembly import open_corpus, task_for
from f2c.training.config import load_config
from f2c.training.plan import head_memory
from f2c.training.step.learner import Learner
from tools.benchmark import baselines
from tools.benchmark.harness import DEVICE, Step, race, ratio, tune_process

PROBES, DIM, IDENTITIES = 384, 512, 1_000_000
ON_GPU = DEVICE.type == "cuda"
REPEATS = {"steps": 20, "warm_up": 5} if ON_GPU else {}


def faces(work: Path) -> Path:
    if not (work / "faces").exists():
        synth(work / "faces", 2500, 8, size=112)
    return work / "faces"


def random_batch(size: int = PROBES) -> Batch:
    embeddings, partners = torch.randn(2, size, DIM, device=DEVICE)
    labels = torch.randint(IDENTITIES, (size,), device=DEVICE)
    return Batch(embeddings.requires_grad_(), labels, partners, indices=torch.arange(size, device=DEVICE))


def fill(head: Head) -> Head:
    """A pool as it is for most of a run: full."""
    if isinstance(head, F2C):
        head.pool.labels.copy_(torch.randperm(10 * len(head.pool))[: len(head.pool)])
        F.normalize(head.pool.weights.normal_(), out=head.pool.weights)
    return head


def _head_step(head: Head) -> Step:
    net, steps = nn.BatchNorm1d(DIM).to(DEVICE), count()
    keep, rate = torch.tensor(True, device=DEVICE), torch.tensor(1.0, device=DEVICE)

    def step() -> None:
        batch = random_batch()._replace(step=next(steps))
        staged = head.stage(batch)
        head(batch.images, staged)[0].backward()
        head.commit(net, staged, keep, rate)

    return step


def our_pool(slots: int) -> Step:
    tune_process()
    with DEVICE:
        return _head_step(fill(F2C(nn.BatchNorm1d(DIM), DIM, slots)))


def published_pool(head_type: type = baselines.PublishedHead) -> Step:
    head = head_type(100_000, DIM, DEVICE)

    def step() -> None:
        batch = random_batch()
        probes, gallery, labels = F.normalize(batch.images), F.normalize(batch.partners), batch.labels
        labels[1 : PROBES * 2 // 3 : 2] = labels[0 : PROBES * 2 // 3 : 2]
        sum(head(probes[v::2], labels[v::2], gallery[1 - v :: 2], labels[1 - v :: 2]) for v in (0, 1)).backward()

    return step


def two_products() -> Step:
    tune_process()
    probes, weights = torch.randn(PROBES, DIM, device=DEVICE), torch.randn(100_000, DIM, device=DEVICE)
    logits = probes @ weights.T

    def step() -> None:
        torch.mm(probes, weights.T, out=logits) @ weights

    return step


def pool_head(work: Path) -> dict:
    """384 probes against 100,000 slots of 512 dimensions; and memory at 400,000."""
    contenders = {"f2c": partial(our_pool, 100_000), "published": published_pool, "products": two_products}
    results = race(contenders, **REPEATS) | race({"f2c_400k": partial(our_pool, 400_000)}, rounds=1, warm_up=1)
    beyond = [
        results[name]["memory_mb"] - slots * DIM * 4 // 10**6
        for name, slots in (("f2c", 10**5), ("f2c_400k", 4 * 10**5))
    ]
    ratios = {"speed_up": ratio(results, "published", "f2c"), "over_products": ratio(results, "f2c", "products")}
    return results | ratios | {"mb_beyond_pool": beyond}


def our_partial_fc() -> Step:
    tune_process()
    with DEVICE:
        return _head_step(PartialFC(DIM, IDENTITIES, PartialFCConfig(), SGD()))


def dense_partial_fc(head_type: type = baselines.DenseUpdateHead) -> Step:
    head = head_type(IDENTITIES, DIM, 0.1, DEVICE)
    optimizer = torch.optim.SGD(head.parameters(), 0.1, 0.9, weight_decay=5e-4)

    def step() -> None:
        head(*random_batch()[:2]).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def partial_fc_head(work: Path) -> dict:
    """384 probes, 1M classes at rate 0.1, with the update."""
    results = race({"f2c": our_partial_fc, "arcface_torch": dense_partial_fc}, **REPEATS)
    return results | {"speed_up": ratio(results, "arcface_torch", "f2c")}


def _planned_head(changes: list[str], identities: int) -> Step:
    config, net = load_config("webface42m", changes), nn.BatchNorm1d(DIM)
    task = task_for(config, net, open_corpus(config), identities)
    head = config.head.build(task)
    learner, planned = Learner(net, head, config.optim, config.train, DEVICE, 0), head_memory(head, config, 1)

    def step() -> dict:
        batch = random_batch(config.train.batch_size)
        learner.step(batch._replace(labels=batch.labels % task.identities), 0.1)
        return {"planned_mb": round(planned / 1e6)}

    return step


def planned_memory(work: Path) -> dict:
    """`f2c plan`'s estimate against each head's measured peak, at batch 256 and 250,000 identities (1M for F2C)."""
    common, results = (
        [f"data.train={faces(work)}", "train.batch_size=256", "train.precision=fp32", "train.compile=false"],
        {},
    )
    for name in ("f2c", "partial_fc", "softmax", "center", "contrastive", "up"):
        contender = partial(_planned_head, [*common, f"head.name={name}"], IDENTITIES if name == "f2c" else 250_000)
        results |= race({name: contender}, rounds=1, warm_up=1)
    return {name: {key: result[key] for key in ("planned_mb", "memory_mb")} for name, result in results.items()}


ROWS = [pool_head, partial_fc_head, planned_memory]
