"""Evaluation at full size, on made-up embeddings of 512 dimensions."""

import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

from f2c.data.store.views import Loose
from f2c.evaluation.protocols.all_pairs import all_pairs as score_all_pairs
from f2c.evaluation.protocols.distractors import among_distractors
from f2c.evaluation.protocols.listed import media_protocol
from f2c.evaluation.scorers import COSINE
from tools.benchmark.harness import DEVICE, Step, race, ratio

DIM, ONCE = 512, {"rounds": 0, "warm_up": 0}


def _people(labels: np.ndarray, strangers: int = 0) -> torch.Tensor:
    """Genuine pairs have a cosine near 0.2, which is low enough for impostors to overlap them."""
    x, centres = (
        torch.randn(len(labels) + strangers, DIM, device=DEVICE),
        torch.randn(labels.max() + 1, DIM, device=DEVICE),
    )
    for start in range(0, len(labels), 10_000):
        part = labels[start : start + 10_000]
        x[start : start + len(part)] += 0.5 * centres[part]
    return x


def _products(rows: int, columns: int, triangle: bool) -> Step:
    x, out = torch.randn(4096, DIM, device=DEVICE), torch.empty(4096, 4096, device=DEVICE)
    tiles = round(rows * columns / (2 if triangle else 1) / 4096**2)
    return lambda: {"tiles": sum(torch.mm(x, x.T, out=out) is out for _ in range(tiles))}


def _all_pairs() -> Step:
    labels = np.arange(100_000) // 10
    x = _people(labels)
    return lambda: {"tar_at_far": score_all_pairs(x, labels=labels).metrics["tar_at_far"]}


def all_pairs(work: Path) -> dict:
    """All pairs of 100,000 images, against the matrix products alone."""
    results = race({"f2c": _all_pairs, "products": partial(_products, 10**5, 10**5, True)}, **ONCE)
    return results | {"over_products": ratio(results, "f2c", "products")}


def _distractors() -> Step:
    labels = np.arange(3530) % 80
    x = _people(labels, 10**6)
    return lambda: {"rank1": among_distractors(x, labels=labels).metrics["rank1"]}


def distractors(work: Path) -> dict:
    """3,530 probes against 1M distractors, likewise."""
    results = race({"f2c": _distractors, "products": partial(_products, 3530, 10**6, False)}, **ONCE)
    return results | {"over_products": ratio(results, "f2c", "products")}


def _template_pairs(listing: Path) -> Step:
    def step() -> dict:
        owners = np.arange(469_375) % 23_124
        members = [(str(row), str(owner), str(row // 50_000)) for row, owner in enumerate(owners)]
        began = time.perf_counter()
        protocol = media_protocol(
            Loose([b""] * len(owners)), np.arange(len(owners)), members, np.ones(len(owners)), listing
        )
        reading = round(time.perf_counter() - began, 1)
        return {
            "reading_seconds": reading,
            "pairs": protocol.score(_people(owners % 3531), COSINE).metrics["impostor_pairs"],
        }

    return step


def template_pairs(work: Path) -> dict:
    """IJB-C's size: 15.7M listed pairs of 23,124 templates from 469,375 images, with the reading of the list."""
    if not (listing := work / "template_pairs.txt").exists():
        rng = np.random.default_rng(0)
        with open(listing, "w") as file:
            for left in range(3531):
                rights = rng.integers(3531, 23_124, 4447).tolist()
                file.writelines(f"{left} {right} {int(left == right % 3531)}\n" for right in rights)
    return race({"f2c": partial(_template_pairs, listing)}, **ONCE)


ROWS = [all_pairs, distractors, template_pairs]
