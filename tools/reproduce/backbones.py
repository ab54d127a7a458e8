"""A pretrained net on few people, and a ViT."""

import numpy as np

import f2c
from f2c.data.store.dataset import Dataset
from tools.reproduce.bench import Bench, tar

SMALL_VIT = ["data.size=36", "train.batch_size=128", "train.images=30000", "head.momentum=0.9", "train.validations=1"]


def _five_hundred(data: Dataset) -> np.ndarray:
    """The people with the lowest numbers, among those with ten images or more."""
    deep = sorted(np.flatnonzero(np.diff(data.starts) >= 10), key=lambda label: int(data.names[label]))
    return np.flatnonzero(np.isin(data.labels, deep[:500]))


def finetune(bench: Bench) -> dict:
    """`finetune` on 500 of CelebA's people, from ImageNet's weights and from random ones, each at its best rate."""
    few = bench.subset("celeba-500", bench.celeba("train"), _five_hundred)
    pretrained = bench.train("finetune", "finetune", few)
    scratch = bench.train("finetune-scratch", "finetune", few, "backbone.pretrained=false", "optim.lr=0.15")
    return f2c.evaluate(pretrained, bench.celeba("test"), against=scratch)["comparison"]


def vit(bench: Bench) -> dict:
    """`vit` at 36x36, before and after 30,000 probe images."""
    test = bench.celeba("test")
    run = bench.train(
        "vit", "vit", bench.celeba("train"), *SMALL_VIT, f"data.val={test}", "train.metric=tar_at_far_1e-3"
    )
    metrics = bench.test(run, test)
    return {"before": metrics["summary"]["score_before"], "after": tar(metrics, "1e-3")}


CLAIMS = [finetune, vit]
