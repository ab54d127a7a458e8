"""Whether a calibrated index names as many fresh strangers as it states."""

from pathlib import Path

import numpy as np

import f2c
from f2c.data.store.dataset import Dataset
from tools.reproduce.bench import Bench
from tools.reproduce.faces import BF16

FPIR, SPLITS = 0.01, 40


def _trial(people: list[np.ndarray], templates: bool, only_fifty: bool, seed: int) -> list[float]:
    """A fifth of the people are enrolled, and the rest are halved into strangers to calibrate on and fresh ones.

    With `only_fifty`, fifty people who have several images are enrolled, and serve as the strangers too.
    Returns the share of fresh images that is named, the stated share and its error, and the share of fresh pairs of
    two people that pass.
    """
    order = np.random.default_rng(seed).permutation(len(people)).tolist()
    fifth, several = len(order) // 5, [number for number in order if len(people[number]) > 2]
    enrolled, known = (several[:50], several[:50]) if only_fifty else (order[:fifth], order[fifth : 3 * fifth])
    fresh = [people[number] for number in order[3 * fifth :] if number not in enrolled]
    index = f2c.build_index(None, {number: people[number] for number in enrolled}, templates=templates)
    stated = index.calibrate(None, {number: people[number] for number in known}, FPIR)
    named = np.mean([result["identity"] is not None for result in index.identify(None, fresh)])
    firsts = np.array([own[0] for own in fresh])
    pairs = np.mean((firsts @ firsts.T)[np.triu_indices(len(firsts), 1)] >= stated["pair_threshold"])
    return [named, stated["fpir"], stated["standard_error"], pairs]


def rates(run: Path, path: Path) -> dict:
    data, results = Dataset(path), {}
    vectors = f2c.load(run).embed(map(data.read, range(len(data))))
    people = np.split(vectors[data.members], data.starts[1:-1])
    for kind, options in {"images": (False, False), "templates": (True, False), "fifty people": (True, True)}.items():
        named, stated, errors, pairs = 100 * np.array([_trial(people, *options, seed) for seed in range(SPLITS)]).T
        results[kind] = {
            "named_percent": round(float(named.mean()), 2),
            "stated_percent": round(float(stated.mean()), 2),
            "stated_error_percent": round(float(errors.mean()), 2),
            # The fresh strangers are a sample too. If it is of the same size, the difference has twice the variance.
            "splits_within_two_errors": int((np.abs(named - stated) <= 2 * np.sqrt(2) * errors).sum()),
            "pairs_passed_percent": round(float(pairs.mean()), 2),
        }
    return results


def calibration(bench: Bench) -> dict:
    """An FPIR of 1% with the `faces` model, over 40 splits of CelebA's and of LFW's test people."""
    run = bench.train("celeba32-partners-400000-0", "f2c", bench.celeba("train", 32), BF16, "train.images=400000")
    return {"celeba": rates(run, bench.celeba("test", 32)), "lfw": rates(run, bench.lfw("Test", 32))}


CLAIMS = [calibration]
