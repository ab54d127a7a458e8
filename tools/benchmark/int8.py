"""The speed and size of int8 files."""

from pathlib import Path

import f2c
from f2c.data.synth import synth
from tools.benchmark.photos import _exported


def int8(work: Path) -> dict:
    """What `f2c export --int8` reports for nets with random weights, on drawn faces of 112x112."""
    synth(work / "few", 12, 4, size=112, as_folders=True)
    record = {}
    for backbone in ("r18", "mbf"):
        model = _exported(work, backbone, 112).with_suffix(".onnx")
        report = f2c.export(model, work / f"{backbone}-int8.onnx", int8=work / "few", overwrite=True)
        record[backbone] = {key: report[key] for key in ("bytes", "images_per_second")}
    return record


ROWS = [int8]
