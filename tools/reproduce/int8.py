"""What int8 costs in accuracy, when it is calibrated on the photographs of only fifty people."""

from pathlib import Path

import numpy as np

import f2c
from f2c.data.store.dataset import Dataset
from tools.reproduce.bench import Bench


def _fifty(data: Dataset) -> np.ndarray:
    """Six images each, of the first fifty people who have so many."""
    starts = data.starts[:-1][np.diff(data.starts) >= 6][:50]
    return np.sort(data.members[(starts[:, None] + np.arange(6)).ravel()])


def quantised(model: Path, few: Path, test: Path, out: Path) -> dict:
    """The export's own report, and TAR at FAR 1e-3 on other people: alone, and against the float model's gallery."""
    report = f2c.export(model, out, int8=few, overwrite=True)
    return {
        "export": report,
        "alone": f2c.evaluate(out, test, against=model)["comparison"]["tar_at_far_1e-3"],
        "float_gallery": f2c.evaluate(out, test, gallery_model=model)["tar_at_far"]["1e-3"],
    }


def int8(bench: Bench) -> dict:
    """Calibrated on CelebA's validation people, and tested on its test people."""
    few, train = bench.subset("celeba32-fifty", bench.celeba("val", 32), _fifty), bench.celeba("train", 32)
    return {
        name: quantised(bench.train(name, name, train), few, bench.celeba("test", 32), bench.work / f"{name}-int8.onnx")
        for name in ("faces", "faces_resnet")
    }


CLAIMS = [int8]
