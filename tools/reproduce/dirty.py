"""Training on CelebA with faults planted in its labels."""

import csv
from itertools import product
from pathlib import Path

import numpy as np
import torch.nn.functional as F

import f2c
from f2c.data.store import writer
from f2c.data.store.dataset import Dataset
from f2c.data.store.trust import read_trust
from tools.reproduce.arithmetic import scored, with_depth
from tools.reproduce.bench import Bench
from tools.reproduce.faces import FULL_CLASSIFIER

BUDGET = "train.images=400000"
TRUST = {"robust": "head.robust=true", "plain": "head.robust=false"}
TRIED = {  # for each baseline, its config and three settings, of which the first is its own
    "classifier": (
        "faces",
        [FULL_CLASSIFIER, [*FULL_CLASSIFIER, "head.margin.scale=10"], [*FULL_CLASSIFIER, "head.margin.margin=0.1"]],
    ),
    "partial_fc": (
        "partial_fc",
        [
            [],
            ["head.conflict=0.4", "head.lr=1", "head.weight_decay=0.0005"],
            ["head.margin.scale=16", "head.margin.margin=0.1"],
        ],
    ),
    "sub_center": ("sub_center", [[], ["head.scale=10"], ["head.scale=10", "head.margin=0.1"]]),
}
CHOSEN = {"classifier": 0, "partial_fc": 2, "sub_center": 2}  # for flipped labels, on the validation people


def spoilt_names(data: Dataset, kind: str, percent: int) -> list[str]:
    """For each image. "flipped" gives it to anyone else, "outsiders" shares whole people out among the rest, and
    "split" spreads people over three names."""
    rng, labels, names = np.random.default_rng(percent), np.array(data.labels), list(data.names)
    if kind == "flipped":
        others = (labels + rng.integers(1, len(names), len(labels))) % len(names)
        return [names[label] for label in np.where(rng.random(len(labels)) < percent / 100, others, labels)]
    chosen = rng.random(len(names)) < percent / 100
    if kind == "outsiders":
        hosts = rng.choice(np.flatnonzero(~chosen), len(labels))
        return [names[label] for label in np.where(chosen[labels], hosts, labels)]
    aliases = rng.integers(3, size=len(labels)) * chosen[labels]
    return [names[label] + ("", "b", "c")[alias] for label, alias in zip(labels, aliases, strict=True)]


def dirty_celeba(bench: Bench, kind: str, percent: int) -> Path:
    """The training people's images, in their order and under their paths."""
    clean = Dataset(bench.celeba("train", 32))

    def make(out: Path) -> None:
        with writer.create(out) as dataset:
            names = spoilt_names(clean, kind, percent)
            dataset.add((clean.paths[i], name, clean.read(i), (32, 32)) for i, name in enumerate(names))

    return bench.once(f"celeba32-{kind}-{percent}", make) if percent else clean.path


def row(bench: Bench, name: str, kind: str, percent: int, *changes: str, config: str = "faces") -> dict:
    return scored(bench, f"{kind}-{percent}-{name}", config, dirty_celeba(bench, kind, percent), *changes)


def _baselines(kind: str, percent: int) -> dict[str, tuple[str, list[str]]]:
    """Each one's config and changes."""
    flipped = kind == "flipped" and percent > 0
    return {name: (config, settings[CHOSEN[name] if flipped else 0]) for name, (config, settings) in TRIED.items()}


def tuning(bench: Bench) -> dict:
    """Each baseline's settings, for half the budget, with 40% of the labels flipped."""
    return {
        f"{name} {number}": row(bench, f"{name}-{number}", "flipped", 40, "train.images=200000", *own, config=config)
        for name, (config, settings) in TRIED.items()
        for number, own in enumerate(settings)
    }


def dirty(bench: Bench) -> dict:
    """`faces` with and without trust, and the baselines, on each kind of dirt."""
    ours = {name: ("faces", [change]) for name, change in TRUST.items()}
    return {
        f"{kind} {percent}": {
            name: row(bench, name, kind, percent, BUDGET, *own, config=config)
            for name, (config, own) in (ours | _baselines(kind, percent)).items()
        }
        for kind, percent in [("flipped", 0), ("flipped", 20), ("flipped", 40), ("outsiders", 20), ("split", 30)]
    }


def clean_seeds(bench: Bench) -> dict:
    """What trust costs on clean labels, over three seeds."""
    return {
        name: [row(bench, f"{name}-{seed}", "flipped", 0, BUDGET, change, f"seed={seed}") for seed in range(3)]
        for name, change in TRUST.items()
    }


def dirty_resnet(bench: Bench) -> dict:
    """`faces_resnet` with 20% of the labels flipped."""
    return {
        name: row(bench, f"{name}-resnet", "flipped", 20, change, config="faces_resnet")
        for name, change in TRUST.items()
    }


def two_images(bench: Bench) -> dict:
    """With clean labels, and only two images of each person."""
    return {
        robust: scored(
            bench, f"two-{robust}", "faces", with_depth(bench, 2, 2), "train.images=75000", f"head.robust={robust}"
        )
        for robust in ("true", "false")
    }


def _hardest_tenth(data: Dataset) -> np.ndarray:
    """The images that are least like their mirror images: profiles, and faces that are lit or covered on one side."""
    pixels = (data[row][0].mean(2) for row in range(len(data)))
    symmetry = np.array([np.corrcoef(grey.ravel(), grey[:, ::-1].ravel())[0, 1] for grey in pixels])
    return symmetry < np.nanpercentile(symmetry, 10)


def hard_images(bench: Bench) -> dict:
    """Whether hard but rightly labelled images are trusted, and how the net then does on the hard test images."""
    clean, test = Dataset(bench.celeba("train", 32)), Dataset(bench.celeba("test", 32))
    hard, hard_test, results = _hardest_tenth(clean), _hardest_tenth(test), {}
    first, second = np.triu_indices(len(test), 1)
    same, hard_pair = test.labels[first] == test.labels[second], hard_test[first] | hard_test[second]
    for percent, name in product((0, 20), TRUST):
        row(bench, name, "flipped", percent, BUDGET, TRUST[name])
        run, data = bench.work / f"flipped-{percent}-{name}", Dataset(dirty_celeba(bench, "flipped", percent))
        features = F.normalize(bench.features(run, test.path).float()).numpy()
        scores = (features @ features.T)[first, second]
        accepted = scores > np.quantile(scores[~same], 1 - 1e-3)
        results[run.name] = {"TAR on hard pairs": accepted[same & hard_pair].mean()}
        if (trust := read_trust(run, data)) is not None:
            right = np.array(data.names)[data.labels] == np.array(clean.names)[clean.labels]
            groups = {"hard": right & hard, "others": right & ~hard}
            results[run.name] |= {f"doubted {group}": (trust[rows] < 0.5).mean() for group, rows in groups.items()}
    return results


def _after_repairs(bench: Bench, kind: str, percent: int) -> tuple[Path, Dataset, dict]:
    """Train, audit with that run, accept every repair, and train again: the audit, the mended set, and both scores."""
    name, data = f"{kind}-{percent}", dirty_celeba(bench, kind, percent)
    before, out = row(bench, "robust", kind, percent, BUDGET), bench.work / f"{name}-audit"
    f2c.audit_dataset(bench.work / f"{name}-robust", data, out, overwrite=True)
    mended = f2c.pack(data, out / "data", repairs=out / "repairs.csv", overwrite=True)
    return out, mended, {"before": before, "after": scored(bench, f"{name}-mended", "faces", mended.path, BUDGET)}


def _lines(table: Path) -> list[dict[str, str]]:
    with open(table, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def repaired(bench: Bench) -> dict:
    """The audit's repairs, with 20% of the labels flipped."""
    out, mended, scores = _after_repairs(bench, "flipped", 20)
    clean = Dataset(bench.celeba("train", 32))
    truth = {path: clean.names[label] for path, label in zip(clean.paths, clean.labels, strict=True)}

    def wrong(dataset: Dataset) -> set[str]:
        return {path for path, y in zip(dataset.paths, dataset.labels, strict=True) if dataset.names[y] != truth[path]}

    listed = {line["suspect"] for line in _lines(out / "findings.csv") if line["kind"] == "mislabelled"}
    planted = wrong(Dataset(dirty_celeba(bench, "flipped", 20)))
    return scores | {
        "precision": len(listed & planted) / len(listed),
        "recall": len(listed & planted) / len(planted),
        "images and wrong labels left": [len(mended), len(wrong(mended))],
    }


def merged(bench: Bench) -> dict:
    """The same with 30% of the people split over three labels."""
    out, _, scores = _after_repairs(bench, "split", 30)
    merges = [line for line in _lines(out / "repairs.csv") if line["action"] == "merge"]
    planted = sum(line["person"].rstrip("bc") == line["to"].rstrip("bc") for line in merges)
    spare_names = len(Dataset(dirty_celeba(bench, "split", 30)).names) - len(Dataset(bench.celeba("train", 32)).names)
    return scores | {"precision": planted / len(merges), "recall": planted / spare_names}


CLAIMS = [tuning, dirty, clean_seeds, dirty_resnet, two_images, hard_images, repaired, merged]
