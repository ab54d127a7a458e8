"""Finding faces and running ONNX files, beside the bare libraries.

The photographs are made of ORL's portraits, from `data/orl.tar.xz` in the folder that F2C_TEST_DATA names.
"""

import os
import tarfile
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import torch

import f2c
from f2c.backbones import BackboneConfig
from f2c.data.parallel import parallel_map
from f2c.data.prepared import prepare
from f2c.data.store.views import Loose
from f2c.images import yunet
from f2c.images.align import fit, zoomed
from f2c.images.decode import decode, encode
from f2c.images.preprocess import Preprocess
from f2c.models.file import Spec, save_model, snapshot
from tools.benchmark.harness import Step, race, ratio, tune_process

# Height, width and count. Each photograph is a portrait on a noisy ground, which keeps its file a realistic size.
PHOTOS = {"crops": (112, 112, 200), "small": (250, 250, 4000), "12mp": (3000, 4000, 24), "48mp": (6000, 8000, 8)}
_DETECTOR_SIDE = 640


def photos(work: Path, kind: str) -> list[Path]:
    (height, width, count), folder, rng = PHOTOS[kind], work / f"photos-{kind}", np.random.default_rng(0)
    if not folder.exists():
        with tarfile.open(Path(os.environ["F2C_TEST_DATA"]) / "data/orl.tar.xz") as archive:
            portraits = [archive.extractfile(entry).read() for entry in archive if entry.name.endswith(".pgm")]
        for number in range(count):
            face = fit(decode(portraits[7 * number % len(portraits)]), (112, 112))
            if kind != "crops":
                face, top = zoomed(face, height // 2 / 112), height // 4
                margins = ((top, height - top - len(face)), (top, width - top - len(face)), (0, 0))
                face = cv2.add(np.pad(face, margins, "edge"), rng.integers(8, size=(height, width, 3), dtype=np.uint8))
            (folder / f"person{number % 4}").mkdir(parents=True, exist_ok=True)
            (folder / f"person{number % 4}/{number}.jpg").write_bytes(encode(face, lossy=True))
    return sorted(folder.glob("*/*.jpg"))


def _decode_and_detect(paths: list[Path]) -> int:
    detector, found = cv2.FaceDetectorYN.create(yunet.weights(), "", (32, 32), 0.7), 0
    for path in paths:
        image = cv2.imread(str(path))
        image = zoomed(image, min(1.0, _DETECTOR_SIDE / max(image.shape)))
        detector.setInputSize(image.shape[1::-1])
        found += detector.detect(image)[1] is not None
    return found


def _bare_detection(paths: list[Path]) -> Step:
    return lambda: {"faces": sum(parallel_map(_decode_and_detect, [paths[first::4] for first in range(4)]))}


def _packing(paths: list[Path], out: Path) -> Step:
    tune_process()
    return lambda: {"faces": len(f2c.pack(paths[0].parents[1], out, detect=True, overwrite=True))}


def pack_detect(work: Path) -> dict:
    """`pack --detect` on small, 12- and 48-megapixel photos, against OpenCV decoding them and detecting at 640 px."""
    record = {}
    for kind in ("small", "12mp", "48mp"):
        paths = photos(work, kind)
        contenders = {"pack": partial(_packing, paths, work / "detected"), "bare": partial(_bare_detection, paths)}
        results = race(contenders, rounds=3, warm_up=1)
        record[kind] = results | {"over_bare": ratio(results, "pack", "bare")}
    return record


def _exported(work: Path, backbone: str, size: int) -> Path:
    config, path = BackboneConfig(name=backbone), work / f"{backbone}.safetensors"
    spec = Spec(backbone=config, size=size, mirror=False, aligned=True)
    net = config.build(spec.size)
    for module in net.modules():
        module.momentum = 1.0
    net(torch.randn(4, 3, size, size))  # gives it real BatchNorm statistics
    save_model(path, spec, snapshot({"probe": net}))
    f2c.export(path, path.with_suffix(".onnx"), overwrite=True)
    return path


def _through_f2c(model: Path, paths: list[Path]) -> Step:
    tune_process()
    loaded = f2c.load(model, device="cpu")
    return lambda: {"rows": len(loaded.try_embed(paths)[0])}


def _inputs(paths: list[Path], size: int) -> torch.Tensor:
    """Real pixels, since onnxruntime's speed depends on the values: it branches on their signs."""
    preprocess = Preprocess((size, size), aligned=True)
    source = prepare(Loose(paths), preprocess)
    crops = [source.read(row) for row in range(len(paths))]
    return preprocess.to_input(torch.from_numpy(np.stack(crops)))


def _bare_runtime(model: Path, paths: list[Path], detect: bool) -> Step:
    session, blob = onnxruntime.InferenceSession(str(model)), _inputs(paths, 112).contiguous().numpy()

    def step() -> None:
        if detect:
            _decode_and_detect(paths)
        for start in range(0, len(paths), 10):
            session.run(None, {"input": blob[start : start + 10]})

    return step


def onnx_embed(work: Path) -> dict:
    """MobileFaceNet as ONNX, from files, against bare onnxruntime; for whole photos, with bare detection before it."""
    model, record = _exported(work, "mbf", 112).with_suffix(".onnx"), {}
    for kind in ("crops", "small", "12mp"):
        paths = photos(work, kind)[:200]
        bare = partial(_bare_runtime, model, paths, kind != "crops")
        results = race({"f2c": partial(_through_f2c, model, paths), "bare": bare}, rounds=3, warm_up=1)
        record[kind] = results | {"over_bare": ratio(results, "f2c", "bare")}
    return record


def _forward(model: Path, paths: list[Path]) -> Step:
    tune_process()
    loaded = f2c.load(model, device="cpu")
    batch = _inputs(paths, loaded.preprocess.size[0])
    return lambda: {"rows": len(loaded(batch))}


def runtimes(work: Path) -> dict:
    """f2c's own nets on a CPU, in onnxruntime and in torch."""
    record = {}
    for backbone, size, count in (("tiny", 32, 128), ("mbf", 112, 10), ("r18", 112, 10)):
        path = _exported(work, backbone, size)
        files = {"onnxruntime": path.with_suffix(".onnx"), "torch": path}
        results = race(
            {name: partial(_forward, file, photos(work, "crops")[:count]) for name, file in files.items()}, steps=3
        )
        record[backbone] = results | {"onnxruntime_over_torch": ratio(results, "onnxruntime", "torch")}
    return record


ROWS = [pack_detect, onnx_embed, runtimes]
