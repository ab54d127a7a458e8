"""DeepID."""

from pathlib import Path

import numpy as np

from f2c.data.store.dataset import Dataset
from f2c.files import write_table
from tools.reproduce.bench import Bench, tar


def _write_pairs(data: Dataset, out: Path) -> None:
    """3,000 pairs of each kind, since the neural verifier is too slow for all pairs."""
    rng = np.random.default_rng(0)
    deep = np.flatnonzero(np.diff(data.starts) > 1)
    own = (data.members[data.starts[label] : data.starts[label + 1]] for label in rng.choice(deep, 3000))
    same = [rng.choice(images, 2, replace=False) for images in own]
    different = [pair for pair in rng.integers(len(data), size=(4000, 2)) if len(set(data.labels[pair])) == 2][:3000]
    rows = [(data.paths[a], data.paths[b], flag) for flag, pairs in (("1", same), ("0", different)) for a, b in pairs]
    write_table(out, None, rows)


def deepid(bench: Bench) -> dict:
    """CelebA. As in the paper, 80% of the training people teach the nets, and the rest the verifier."""
    people, test = bench.celeba("train"), bench.celeba("test")
    pairs = bench.once("celeba-pairs.csv", lambda out: _write_pairs(Dataset(test), out))
    verifier = bench.subset("deepid-verifier", people, lambda data: np.flatnonzero(data.labels % 5 == 0))
    most = bench.subset("deepid-most", people, lambda data: np.flatnonzero(data.labels % 5 > 0))
    few = bench.subset("deepid-few", people, lambda data: np.flatnonzero(data.labels % 5 == 1))
    recipe = ["data.size=64", "train.images=100000", "backbone.patches=1"]
    runs = {
        "1 patch": bench.train("deepid-1", "deepid", most, *recipe),
        "1 patch, no skip": bench.train("deepid-no-skip", "deepid", most, *recipe, "backbone.skip=false"),
        "1 patch, a quarter of the people": bench.train("deepid-few", "deepid", few, *recipe),
        "3 patches": bench.train("deepid-3", "deepid", most, *recipe, "backbone.patches=3"),
    }
    results = {name: tar(bench.test(run, test, None, "joint-bayesian", verifier), "1e-3") for name, run in runs.items()}
    for scorer in ("cosine", "pca", "joint-bayesian", "neural"):
        metrics = bench.test(runs["3 patches"], test, pairs, scorer, None if scorer == "cosine" else verifier)
        accuracy = metrics["accuracy"], metrics["standard_error"]["accuracy"]
        results[f"3 patches, accuracy by {scorer}"] = [round(100 * value, 1) for value in accuracy]
    return results


CLAIMS = [deepid]
