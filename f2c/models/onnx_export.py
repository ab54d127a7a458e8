"""One self-contained ONNX file, checked against the model before it is given its name."""

import logging
import warnings
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnx
import torch
from torch import Tensor, nn

from f2c import disk
from f2c.data.synth import cartoons
from f2c.errors import UserError
from f2c.images.align import fit
from f2c.images.decode import encode
from f2c.models.embedder import Embedder
from f2c.models.onnx_model import metadata_of
from f2c.models.onnx_net import start_session
from f2c.storage import atomic_file

MIN_COSINE = 0.9999


class _WithMirror(nn.Module):
    def __init__(self, model: Embedder) -> None:
        super().__init__()
        self.net, self._model = model.net, model  # the exporter finds the weights through `net`

    def forward(self, batch: Tensor) -> Tensor:
        return self._model(batch)


def _convert(model: Embedder) -> onnx.ModelProto:
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _WithMirror(model).eval(),
                (torch.zeros(2, 3, *model.preprocess.size),),
                input_names=["input"],
                output_names=["embedding"],
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                opset_version=18,
                verbose=False,
            )
    finally:
        logger.setLevel(level)
    assert program is not None
    return program.model_proto


def _clean(proto: onnx.ModelProto) -> None:
    graph = proto.graph
    parts: list[Any] = [proto, graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer]
    for part in parts:
        part.ClearField("doc_string")  # the exporter records stack traces, with local paths
        part.ClearField("metadata_props")
    for tensor in graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:  # denormal weights slow a CPU down many times
            values = onnx.numpy_helper.to_array(tensor)
            flushed = np.where(np.abs(values) < np.finfo(np.float32).tiny, np.float32(0), values)
            tensor.CopyFrom(onnx.numpy_helper.from_array(flushed, tensor.name))


def agreement(model: Embedder, path: Path) -> float:
    """The lowest cosine between the model and the file, fed from image bytes in the way that InsightFace does it."""
    rng, size = np.random.default_rng(0), model.preprocess.size
    faces = cartoons.draw(rng.random((7, cartoons.TRAITS)), max(size), rng)
    encoded = [encode(fit(face, size), lossy=True) for face in faces]
    bgr = [cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR) for data in encoded]
    blob = cv2.dnn.blobFromImages(bgr, 1 / 127.5, size[::-1], (127.5,) * 3, swapRB=True)  # type: ignore[arg-type]
    session = start_session(path, model.device)
    outputs = np.concatenate([session.run(None, {"input": blob[:count]})[0] for count in (1, 7)])
    expected = model.embed(encoded[:1] + encoded)
    return float(((outputs * expected).sum(1) / np.linalg.norm(outputs, axis=1)).min())


def check_target(out: Path, overwrite: bool) -> None:
    if out.suffix.lower() != ".onnx":
        raise UserError(f"{out} does not end in .onnx. Give the name of the file to write.")
    if disk.exists(out) and not overwrite:
        raise UserError(f"{out} already exists. Choose another name, or pass --overwrite.")


def export_onnx(model: Embedder, out: Path, overwrite: bool = False) -> float:
    """Export a model that is on the CPU, and return its `agreement`."""
    check_target(out, overwrite)
    proto = _convert(model)
    _clean(proto)
    onnx.helper.set_model_props(proto, metadata_of(model, proto))
    with atomic_file(out) as partial:
        partial.write_bytes(proto.SerializeToString())
        cosine = agreement(model, partial)
        if not cosine >= MIN_COSINE:
            raise UserError(
                f"{out} was not written: in onnxruntime it agrees with the model only to a cosine of {cosine:.6f}, "
                f"below {MIN_COSINE}. Upgrade onnxruntime and onnxscript, and export again."
            )
    return cosine
