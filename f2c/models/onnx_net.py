"""An ONNX file as a net, run by onnxruntime."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from f2c.errors import UserError
from f2c.images.align import SIDE
from f2c.images.decode import Size
from f2c.images.preprocess import to_grey

_CPU_PIXELS = 2**17  # in one call, so that the feature maps stay in the cache
_TYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(double)": np.float64,
    "tensor(uint8)": np.uint8,
}
_WHICH_FILE = "In one of InsightFace's packs, the recognition model is the file such as w600k_r50.onnx."


@contextmanager
def without_telemetry() -> Iterator[None]:
    """Unless the user has chosen. No other variable is touched, since other threads may be reading them."""
    chosen = "ORT_DISABLE_TELEMETRY" in os.environ
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        yield
    finally:
        if not chosen:
            os.environ.pop("ORT_DISABLE_TELEMETRY", None)


def start_session(path: Path, device: torch.device, content: bytes | None = None) -> Any:
    """`content` is run in place of what the file holds."""
    with without_telemetry():
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3  # many files declare a batch of 1 for their output, and draw a warning a call
        options.intra_op_num_threads = torch.get_num_threads()
        providers: list[Any] = ["CPUExecutionProvider"]
        if device.type == "cuda" and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
            providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index or 0}))
        try:
            return onnxruntime.InferenceSession(content or str(path), options, providers)
        except Exception as error:  # its kinds share no other base
            raise UserError(f"onnxruntime cannot load {path} ({str(error)[:300]}). Export it again.") from None


class OnnxNet:
    """From float [n, 3, height, width] to [n, dim], whatever layout, type and batch size the file takes.

    `output` names the embedding among several outputs.
    """

    def __init__(self, path: Path, device: torch.device, output: str | None = None) -> None:
        self.path, self._device, self._session = path.absolute(), device, start_session(path, device)
        inputs = self._session.get_inputs()
        if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type not in _TYPES:
            raise UserError(f"{path} does not take just one batch of images, as floats or uint8. {_WHICH_FILE}")
        self.input, self._type = inputs[0].name, _TYPES[inputs[0].type]
        self._batch, *sides = (side if isinstance(side, int) and side > 0 else None for side in inputs[0].shape)
        self._channels_last = sides[2] in (1, 3)
        height, width, channels = sides if self._channels_last else (*sides[1:], sides[0])
        if channels not in (None, 1, 3):
            raise UserError(f"{path} takes images of {channels} channels. Give a model of colour or grey images.")
        self.size: Size = (height or SIDE, width or SIDE)
        self.takes_grey, self.takes_bytes = channels == 1, self._type is np.uint8
        on_cpu = self._session.get_providers() == ["CPUExecutionProvider"]
        self._most = max(1, _CPU_PIXELS // math.prod(self.size)) if on_cpu else None
        self._output = self._embedding_output(output)

    def __reduce__(self) -> tuple[type, tuple[Path, torch.device, str]]:
        """A session cannot be sent to another process, so that process opens the file itself."""
        return OnnxNet, (self.path, self._device, self._output)

    def __call__(self, batch: Tensor) -> Tensor:
        parts = [self._run(self._session, feed, [self._output])[0].reshape(len(feed), -1) for feed in self.feeds(batch)]
        return torch.from_numpy(np.concatenate(parts)[: len(batch)]).float()

    def feeds(self, batch: Tensor) -> Iterator[np.ndarray]:
        """The batch as the file takes it, in parts. A fixed batch size is filled up with repeats."""
        batch = to_grey(batch) if self.takes_grey else batch
        batch = batch.round() if self.takes_bytes else batch
        for part in batch.split(self._batch or self._most or len(batch)):
            feed = np.ascontiguousarray((part.permute(0, 2, 3, 1) if self._channels_last else part).numpy(), self._type)
            yield np.resize(feed, (self._batch, *feed.shape[1:])) if self._batch else feed

    def through(self, part: bytes, batch: Tensor) -> np.ndarray:
        """All the values that `part`, a model with the same input, gives for the batch."""
        session = start_session(self.path, torch.device("cpu"), part)
        return np.concatenate([self._run(session, feed)[0].ravel() for feed in self.feeds(batch)])

    def _run(self, session: Any, feed: np.ndarray, outputs: list[str] | None = None) -> list[np.ndarray]:
        try:
            return session.run(outputs, {self.input: feed})
        except Exception as error:
            raise UserError(f"{self.path} failed on {feed.shape} ({str(error)[:300]}). Export it again.") from None

    def _embedding_output(self, chosen: str | None) -> str:
        """Among several, it is the one that has a vector for each image, and not a norm or a feature map."""
        names = [output.name for output in self._session.get_outputs()]
        if chosen and chosen not in names:
            raise UserError(f"{self.path} has no output '{chosen}'. Leave out --net, or give one of {names}.")
        if chosen or len(names) == 1:
            return chosen or names[0]
        feed = next(self.feeds(torch.zeros(1, 3, *self.size)))
        shapes = dict(zip(names, map(np.shape, self._run(self._session, feed)), strict=True))
        vectors = [name for name, shape in shapes.items() if shape[:1] == (len(feed),) and _is_vector(shape[1:])]
        if len(vectors) != 1:
            raise UserError(f"{self.path} has several outputs: {shapes}. Name the embedding with --net. {_WHICH_FILE}")
        return vectors[0]


def _is_vector(shape: tuple[int, ...]) -> bool:
    return sum(side > 1 for side in shape) == 1
