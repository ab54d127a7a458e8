"""Center loss."""

import numpy as np
import torch
from matplotlib.figure import Figure

from f2c.data.store.dataset import Dataset
from tools.reproduce.bench import Bench


def center_mnist(bench: Bench) -> dict:
    """LeNets++ in two dimensions, as lambda grows. Trains on 8,000 digits at 16x16, and draws 2,000 others."""
    train = bench.subset("mnist-train", bench.mnist(), lambda data: range(8000))
    test = bench.subset("mnist-test", bench.mnist(), lambda data: range(8000, 10_000))
    digits = np.array(list(Dataset(test).names), int)[Dataset(test).labels]
    recipe = ["backbone.name=lenetspp", "backbone.dim=2", "data.size=16", "optim.name=adamw", "train.batch_size=32"]
    recipe += ["augment.mirror=false", "optim.decay_all=true", "train.precision=fp32"]
    results, strengths = {}, (0, 0.01, 0.1, 1)
    for strength, axes in zip(strengths, Figure((10, 2.7), layout="constrained").subplots(1, 4), strict=True):
        x = bench.features(
            bench.train(f"mnist-{strength}", "center", train, *recipe, "train.images=16000", f"head.lambda={strength}"),
            test,
        )
        centres = torch.stack([x[digits == digit].mean(0) for digit in range(10)])
        results[strength] = {
            "within_share_of_variance": round(float((x - centres[digits]).square().mean() / x.var(0).mean()), 3),
            "nearest_centre_accuracy": float((torch.cdist(x, centres).argmin(1).numpy() == digits).mean()),
        }
        axes.scatter(*x.T, c=digits, cmap="tab10", s=2)
        axes.set_title(f"lambda = {strength}")
    bench.save_plot("center_mnist", axes)
    return results


CLAIMS = [center_mnist]
