"""Market-1501's protocol, beside a calculation that shares no code with f2c. RAW needs the set as `market1501`."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from PIL import Image

import f2c
from tools.reproduce.bench import Bench

# The mean colours of 8 x 2 patches. Nothing is learnt, and nothing was tuned.
_PATCHES = """<ir_version: 8, opset_import: ["": 13]>
patches (float[n, 3, 128, 64] x) => (float[n, 48] y) {
    means = AveragePool<kernel_shape = [16, 32], strides = [16, 32]>(x)
    y = Flatten(means)
}"""


def _described(folder: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Unit features in float64, people and cameras."""
    paths = sorted(folder.glob("*.jpg"))
    means = np.array(
        [np.asarray(Image.open(path)).reshape(8, 16, -1).sum(1).reshape(8, 2, 32, 3).sum(2) for path in paths]
    )
    features = (means / 512 - 127.5).reshape(len(paths), -1)
    people, cameras = np.array([(int(path.name.split("_")[0]), int(path.name.split("_c")[1][0])) for path in paths]).T
    return features / np.linalg.norm(features, axis=1, keepdims=True), people, cameras


def _by_the_rule(root: Path) -> dict:
    gallery, people, cameras = _described(root / "bounding_box_test")
    firsts, precisions = [], []
    for feature, person, camera in zip(*_described(root / "query"), strict=True):
        counted = (people != -1) & ~((people == person) & (cameras == camera))
        places = 1 + np.flatnonzero(people[counted][np.argsort(-(gallery @ feature)[counted])] == person)
        if len(places):
            firsts.append(places[0] == 1)
            precisions.append(np.mean(np.arange(1, len(places) + 1) / places))
    return {"rank1": np.mean(firsts), "map": np.mean(precisions), "mated_probes": len(firsts)}


def market1501(bench: Bench) -> dict:
    """Rank-1 and mAP from `f2c eval`, from the rule itself, and with the cameras ignored."""
    root, model = bench.raw / "market1501", bench.work / "patches.onnx"
    onnx.save(onnx.parser.parse_model(_PATCHES), model)
    test = {"gallery": root / "bounding_box_test", "identity_pattern": r"^(-?\d+)_", "mirror": False}
    record = {"by_the_rule": _by_the_rule(root)}
    for name, cameras in (("f2c", None), ("without_cameras", "none")):
        metrics = f2c.evaluate(model, root / "query", camera_pattern=cameras, **test)
        record[name] = {key: metrics[key] for key in record["by_the_rule"]}
    return record


CLAIMS = [market1501]
