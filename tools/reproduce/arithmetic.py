"""Accuracy for a run's arithmetic, on CelebA at 32x32."""

from pathlib import Path

import numpy as np

from f2c.data.store.dataset import Dataset
from tools.reproduce.bench import Bench, tar
from tools.reproduce.faces import FULL_CLASSIFIER

PEER = [*FULL_CLASSIFIER, "optim.name=sgd", "optim.nesterov=false"]  # arcface_torch's method


def scored(bench: Bench, name: str, config: str, train: Path, *changes: str) -> dict:
    run = bench.train(name, config, train, *changes)
    tests = {part: bench.test(run, bench.celeba(part, 32)) for part in ("val", "test")}
    facts = {key: tests["val"]["summary"].get(key) for key in ("tflop", "label_noise")}
    return facts | {part: tar(each, "1e-3")[0] for part, each in tests.items()}


def peer(lr: float, decay: float) -> list[str]:
    return [*PEER, f"optim.lr={lr}", f"optim.weight_decay={decay}"]


def arithmetic(bench: Bench) -> dict:
    """`faces_resnet` with three seeds, and a full classifier under Muon with the same arithmetic."""
    rows = {f"f2c-{seed}": [f"seed={seed}"] for seed in range(3)} | {"muon": [*FULL_CLASSIFIER, "train.images=435000"]}
    train = bench.celeba("train", 32)
    return {name: scored(bench, f"resnet-{name}", "faces_resnet", train, *own) for name, own in rows.items()}


def peer_tuning(bench: Bench) -> dict:
    """arcface_torch's method on the net of `faces_resnet`, with several settings at each length of run."""
    tried = {  # by the epochs
        5: [peer(0.05, 0.01), peer(0.025, 0.01), peer(0.2, 0.0025), peer(0.05, 0.02)],
        10: [peer(0.05, 0.007), [*peer(0.05, 0.007), "head.margin.scale=24", "head.margin.margin=0.3"]],
        13: [peer(0.05, 0.006)],
        20: [peer(0.05, 0.005), peer(0.05, 0.003)],
    }
    train = bench.celeba("train", 32)
    return {
        epochs: [
            scored(bench, f"peer-{epochs}-{number}", "faces_resnet", train, *own, f"train.epochs={epochs}")
            for number, own in enumerate(settings)
        ]
        for epochs, settings in tried.items()
    }


def wide(bench: Bench) -> dict:
    """A net twice as wide, with twice the images for arcface_torch's method."""
    rows = {"f2c": ["train.epochs=1.5"], "peer": [*peer(0.05, 0.01), "train.epochs=3"]}
    train = bench.celeba("train", 32)
    return {
        name: scored(bench, f"wide-{name}", "faces_resnet", train, "backbone.width=0.5", *own)
        for name, own in rows.items()
    }


def postnorm(bench: Bench) -> dict:
    """`faces_resnet` without each block's first BatchNorm, and a shorter run of both backbones at a depth of 50."""
    rows = {f"postnorm18-{seed}": ["backbone.name=postnorm18", f"seed={seed}"] for seed in range(2)}
    rows |= {name: [f"backbone.name={name}", "train.images=150000"] for name in ("iresnet50", "postnorm50")}
    train = bench.celeba("train", 32)
    return {name: scored(bench, f"resnet-{name}", "faces_resnet", train, *changes) for name, changes in rows.items()}


def long_run(bench: Bench) -> dict:
    """`ms1mv3` with `tiny`, for 10,000 steps so small that an identity is seen once in about 260."""
    small = ["backbone.name=tiny", "backbone.dim=256", "data.size=32", "train.batch_size=32", "train.images=320000"]
    rows = {
        "recipe": [],
        "partners": ["head.scheme=partners", "train.images=280000"],
        "short-rate": ["optim.lr_steps=null"],
        "peer": [*peer(0.0125, 0.008), "backbone.dim=128"],
    }
    train = bench.celeba("train", 32)
    return {name: scored(bench, f"long-{name}", "ms1mv3", train, *small, *own) for name, own in rows.items()}


def with_depth(bench: Bench, least: int, most: int | None) -> Path:
    """The training people who have at `least` so many images, with at `most` so many of each."""

    def rows(data: Dataset) -> np.ndarray:
        people = np.split(data.members, data.starts[1:-1])
        return np.concatenate([images[:most] for images in people if len(images) >= least])

    return bench.subset(f"celeba32-{least}-{most}", bench.celeba("train", 32), rows)


def schemes(bench: Bench) -> dict:
    """`faces` with and without partners, at about equal arithmetic, by the images that a person has."""
    contests = [  # the least and the most images of a person; the probes with partners, and without
        (2, 2, 75_000, 100_000),
        (3, 3, 75_000, 100_000),
        (4, 4, 75_000, 100_000),
        (4, 4, 200_000, 245_000),
        (1, None, 75_000, 100_000),
        (1, None, 200_000, 245_000),
        (16, None, 100_000, 122_000),
    ]
    results = {}
    for least, most, *budgets in contests:
        train = bench.celeba("train", 32) if least == 1 else with_depth(bench, least, most)
        for scheme, images in zip(("partners", "probes"), budgets, strict=True):
            name = f"{least}-{most}-{scheme}-{images}"
            results[name] = scored(bench, name, "faces", train, f"head.scheme={scheme}", f"train.images={images}")
    return results


def pools(bench: Bench) -> dict:
    """`faces` with a pool of one batch, of a tenth of the identities, and of them all."""
    train = bench.celeba("train", 32)
    return {
        slots: scored(bench, f"pool-{slots}", "faces", train, f"head.pool_size={slots}", "train.images=250000")
        for slots in (256, 826, 8267)
    }


CLAIMS = [arithmetic, peer_tuning, wide, postnorm, long_run, schemes, pools]
