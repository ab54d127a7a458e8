"""`f2c export --int8`: quantise on some of the user's images, test on the others, and keep only a good result."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from torch import Tensor

from f2c.data.prepared import Prepared
from f2c.data.store.dataset import ImageSet, group
from f2c.data.store.views import Subset
from f2c.errors import UserError
from f2c.evaluation.job import differences
from f2c.evaluation.protocols.all_pairs import all_pairs, impostor_pairs
from f2c.evaluation.titles import title_of
from f2c.images.decode import BadImage
from f2c.models.embedder import Embedder, check_rejected, read_crops
from f2c.models.int8 import quantise
from f2c.models.onnx_export import check_target, export_onnx
from f2c.models.onnx_graph import read_proto
from f2c.models.onnx_model import load_onnx, metadata_of
from f2c.models.onnx_net import OnnxNet
from f2c.progress import Progress
from f2c.storage import atomic_file

MOST_LOST, MIN_COSINE = 0.01, 0.97
_FEWEST_IMAGES, _MOST_CALIBRATING, _MOST_TESTED = 40, 256, 4096
_EACH = 16  # images of a person, where there are people enough
_TIMED_PIXELS = 2**16


def split(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows to calibrate on, and others to test on. A large set gives a few images each of some of its people."""
    rng, counts, wanted = np.random.default_rng(0), np.bincount(labels), _MOST_CALIBRATING + _MOST_TESTED
    people = rng.permutation(np.flatnonzero(counts))
    each = max(_EACH, wanted // len(people))
    chosen = np.zeros(len(counts), bool)
    chosen[people[np.minimum(counts[people], each).cumsum() <= wanted]] = True
    rows = rng.permutation(np.flatnonzero(chosen[labels]))
    members, starts = group(np.unique(labels[rows], return_inverse=True)[1])
    rows = rng.permutation(np.concatenate([own[:each] for own in np.split(rows[members], starts[1:-1])]))
    calibrating, tested = np.split(rows, [min(len(rows) // 4, _MOST_CALIBRATING)])
    return calibrating, np.sort(tested)


def _pixels(images: Prepared, rows: np.ndarray) -> tuple[Tensor, np.ndarray]:
    """Of the usable ones, with their labels. They are read once, since finding faces can take longer than the nets."""
    some = Subset(images, rows)
    read = read_crops(some, range(len(rows)))
    check_rejected(some, read.rejected, tolerated=(BadImage,))
    return read.outputs, some.labels[read.rows]


def _outputs(model: Embedder, pixels: Tensor) -> Tensor:
    parts = []
    with Progress("embed", len(pixels)) as progress:
        for part in pixels.split(64):
            parts.append(model(model.preprocess.to_input(part)))
            progress.advance(len(part))
    return torch.cat(parts)


def _images_per_second(models: dict[str, Embedder], pixels: Tensor) -> dict[str, float]:
    """The best of a few turns each."""
    pixels, best = pixels[: max(1, _TIMED_PIXELS // pixels[0, ..., 0].numel())], dict.fromkeys(models, 0.0)
    for name, model in [*models.items()] * 5:
        inputs, began = model.preprocess.to_input(pixels), time.perf_counter()
        model(inputs)
        best[name] = max(best[name], len(pixels) / (time.perf_counter() - began))
    return best


def _compare(original: Embedder, small: Embedder, pixels: Tensor, labels: np.ndarray) -> dict[str, Any]:
    before, after = _outputs(original, pixels), _outputs(small, pixels)
    cosine = F.cosine_similarity(before, after).mean().item()
    changes = differences(all_pairs(after, labels=labels), all_pairs(before, labels=labels))
    metric = next(name for name in ("tar_at_far_1e-3", "tar_at_far_1e-2", "auc") if name in changes)
    change = changes[metric]
    return {
        "cosine": cosine,
        "metric": title_of(metric),
        "accuracy": {"float": change["against"], "int8": change["model"]},
        "change": change["difference"],
        "change_standard_error": change["standard_error"],
        "images_per_second": _images_per_second({"float": original, "int8": small}, pixels),
    }


def _check(report: dict[str, Any], out: Path) -> None:
    """A few people's accuracy moves by chance, and cannot move at all near 100%. So the cosine has a limit too."""
    lost = -report["change"]
    if lost > max(MOST_LOST, 2 * (report["change_standard_error"] or 0)):
        fault = f"its {report['metric']} falls by {100 * lost:.1f} points, to {report['accuracy']['int8']:.1%}"
    elif not report["cosine"] >= MIN_COSINE:
        fault = f"its mean cosine with the model is {report['cosine']:.3f}, below {MIN_COSINE}"
    else:
        return
    raise UserError(f"{out} was not written: as int8, {fault}. Calibrate on other images, or leave out --int8.")


def _from_file(path: Path) -> Embedder:
    return load_onnx(path, None, torch.device("cpu"), None, None, None)


def export_int8(
    model: Embedder, source: ImageSet, landmarks: Path | None, out: Path, overwrite: bool
) -> dict[str, Any]:
    """Write the file, and return what was measured of it. Both versions are run in onnxruntime, on the CPU."""
    check_target(out, overwrite)
    if len(source.labels) < _FEWEST_IMAGES:
        raise UserError(f"--int8 has {len(source.labels)} images to work on. Give {_FEWEST_IMAGES}, or better 200.")
    images = model.prepare(source, landmarks)
    (calibrating, _), (tested, labels) = (_pixels(images, rows) for rows in split(source.labels))
    impostor_pairs(labels, "The data for --int8")
    with TemporaryDirectory() as folder, atomic_file(out) as partial:
        if not isinstance(model.net, OnnxNet):
            export_onnx(model, Path(folder, "float.onnx"))
            model = _from_file(Path(folder, "float.onnx"))
        assert isinstance(model.net, OnnxNet)
        proto = quantise(model.net, map(model.preprocess.to_input, calibrating.split(16)))
        onnx.helper.set_model_props(proto, metadata_of(model, proto, int8=True))
        partial.write_bytes(proto.SerializeToString())
        small = _from_file(partial)
        report = _compare(model, small, tested, labels)
        _check(report, out)
        return report | {
            "bytes": {"float": read_proto(model.net.path).ByteSize(), "int8": partial.stat().st_size},
            "calibration_images": len(calibrating),
            "tested_images": len(tested),
            "fingerprint": small.fingerprint,
            "space": small.space,
        }
