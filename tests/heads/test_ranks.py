"""Any split of a global batch, over ranks or into accumulated parts, gives the same update."""

import numpy as np
import pytest
import torch
from support import HEADS, Job, assert_identical
from torch import nn

from f2c import backbones, distributed
from f2c.training.assembly import build, model_spec, open_corpus
from f2c.training.config import load_config

EXACT = HEADS | {
    "partial_fc": [
        "head.name=partial_fc",
        "head.sample_rate=1",
        "head.margin.name=adaface",
        "head.conflict=0.4",
        "head.margin.scale=auto",
    ],
    "taught": ["head.scheme=probes", "teaching.weight=3"],
    "center": ["head.name=center", "head.lambda=0.1"],
    "contrastive": ["head.name=contrastive", "head.lambda=0.1"],
}


def without_batch_norm(dim, size):
    return nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.Tanh(), nn.Flatten(), nn.Linear(256, dim))


def annotations(indices, head, dim):
    """Uneven weights for every head, and made-up features of a teacher for one."""
    targets = np.sin(np.outer(indices + 1, np.arange(dim)), dtype=np.float32) / np.float32(dim / 2) ** 0.5
    return {"weights": (indices % 3 / 2).astype(np.float32)} | ({"targets": targets} if head == "taught" else {})


def three_steps(faces, out, accumulate):
    backbones.BACKBONES["tiny"] = without_batch_norm
    states = {}
    with distributed.process_group() as device:
        for name, head in EXACT.items():
            common = [f"data.train={faces / 'val'}", "train.batch_size=24", f"train.accumulate={accumulate}"]
            config = load_config(
                "demo", [*common, "optim.name=sgd", "optim.lr=0.02", "augment.rotate=9", "train.precision=fp32", *head]
            )
            corpus = open_corpus(config)
            learner, loader = build(config, corpus, model_spec(config, corpus), device)
            learner.head.float()  # the memory's rounding to bfloat16 would hide small faults, and make false ones
            loader.annotate = lambda indices, name=name, dim=config.backbone.dim: annotations(indices, name, dim)
            batches = loader.batches(device)
            assert all(learner.step(next(batches), 1.0).kept for _ in range(3))
            states[name] = learner.state()
        torch.save(states, out / f"{distributed.rank()}.pt")


def outcome(faces, out, ranks, accumulate):
    Job(ranks, out / "log", three_steps, faces, out, accumulate).succeed()
    return [torch.load(out / f"{rank}.pt") for rank in range(ranks)]


@pytest.fixture(scope="module")
def one_rank(faces, tmp_path_factory):
    return outcome(faces, tmp_path_factory.mktemp("one"), 1, 1)[0]


@pytest.fixture(scope="module", params=[(2, 1), (1, 3), (3, 2)], ids=str)
def split(request, faces, tmp_path_factory):
    return outcome(faces, tmp_path_factory.mktemp("split"), *request.param)


@pytest.mark.parametrize("head", EXACT)
def test_same_update(one_rank, split, head):
    common, shards = one_rank[head]
    torch.testing.assert_close(split[0][head][0], common, rtol=1e-4, atol=2e-5)
    joined = {key: torch.cat([rank[head][1][key] for rank in split]) for key in shards}
    torch.testing.assert_close(joined, shards, rtol=1e-3, atol=1e-4)
    for rank in split[1:]:
        assert_identical(rank[head][0], split[0][head][0])
