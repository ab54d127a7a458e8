"""F2C against the classifiers on CelebA."""

import numpy as np

from tools.reproduce.bench import Bench, tar

BF16 = "train.precision=bf16"
# The settings of `faces` and of these two were chosen on the validation split.
FULL_CLASSIFIER = ["head.name=partial_fc", "head.sample_rate=1", "head.margin.scale=16", "head.margin.margin=0.25"]
SGD_CLASSIFIER = [
    *FULL_CLASSIFIER,
    "backbone.dim=128",
    "optim.name=sgd",
    "optim.nesterov=false",
    "optim.lr=0.05",
    "optim.weight_decay=0.01",
]
METHODS = {"partners": [], "probes": ["head.scheme=probes", "head.decay=0.8"], "classifier": FULL_CLASSIFIER}


def _score(bench: Bench, name: str, config: str, *changes: str, size: int | None = 32) -> list[float]:
    run = bench.train(f"celeba{size or ''}-{name}", config, bench.celeba("train", size), *changes)
    return tar(bench.test(run, bench.celeba("test", size)), "1e-3")


def _three_seeds(bench: Bench, images: int, size: int | None) -> dict:
    results = {}
    for method in ("partners", "classifier"):
        name, changes = f"{method}-{images}", [BF16, *METHODS[method], f"train.images={images}"]
        scores = [_score(bench, f"{name}-{s}", "f2c", *changes, f"seed={s}", size=size)[0] for s in range(3)]
        results[method] = {"seeds": scores, "mean": round(float(np.mean(scores)), 1)}
    return results


def faces(bench: Bench) -> dict:
    """`faces` and the full classifier at 400,000 probe images, on the crops as they come and packed at 32x32."""
    return {"as they come": _three_seeds(bench, 400_000, None), "packed at 32": _three_seeds(bench, 400_000, 32)}


def faces_long(bench: Bench) -> dict:
    """The same at 1.5M probe images, packed at 32x32."""
    return _three_seeds(bench, 1_500_000, 32)


def jitter(bench: Bench) -> dict:
    """`faces` with shifts of 4% and zooms of 6%."""
    return {
        "tar": _score(bench, "jitter", "f2c", BF16, "train.images=400000", "augment.shift=0.04", "augment.zoom=0.06")
    }


CLAIMS = [faces, faces_long, jitter]
