"""Running a net over a stream of batches: in half precision, pipelined with the copies, and compiled if that pays."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from f2c.compilation import compile_function
from f2c.errors import UserError
from f2c.precision import PRECISIONS, Precision, autocast, choose_dtype
from f2c.progress import say

MIN_COSINE = 0.9999  # between an embedding at precision="auto" and the float32 one
# A job is compiled if its eager forward passes would take this long. The value is an estimate of the break-even.
MIN_SECONDS_TO_COMPILE = {"cpu": math.inf, "cuda": 100.0}
BATCHES_AHEAD = {"cpu": 0, "cuda": 2}  # that are queued on the device while an earlier one is read
_AUTO_DTYPES = {"cpu": torch.float32, "cuda": torch.float16}  # bfloat16 leaves little margin above MIN_COSINE
_CHECKED_IMAGES = 16  # of the first batch, which are compared with float32
_WARMUP_BATCHES = 8  # whose time includes loading kernels

type Forward = Callable[[Tensor], Tensor]  # from uint8 pixels [n, height, width, 3] to embeddings [n, dim]


def _run_in_dtype(forward: Forward, pixels: Tensor, dtype: torch.dtype) -> Tensor:
    with torch.no_grad(), autocast(pixels.device, dtype):
        outputs = forward(pixels)
    return outputs if dtype == torch.float32 else outputs.float()


class _PendingBatch(NamedTuple):
    pixels: Tensor  # on the device
    dtype: torch.dtype
    outputs: Tensor  # in host memory; valid once `event` has completed
    event: torch.cuda.Event | None


class InferenceEngine:
    """It keeps what it has learnt about one net: whether half precision is safe, and whether compiling pays."""

    def __init__(self, device: torch.device, precision: Precision | None) -> None:
        """With `precision=None`, the net is neither autocast nor compiled."""
        if precision is not None and precision not in PRECISIONS:
            raise UserError(f"precision must be one of {', '.join(PRECISIONS)}, got {precision!r}.")
        self._device = device
        self.dtype = _AUTO_DTYPES[device.type] if precision == "auto" else choose_dtype(precision or "fp32", device)
        self._needs_accuracy_check = precision == "auto" and self.dtype != torch.float32
        self._min_seconds_to_compile = MIN_SECONDS_TO_COMPILE[device.type] if precision else math.inf
        self._compiled: Callable[[Forward, Tensor, torch.dtype], Tensor] | None = None
        self._batch_count, self._busy_seconds = 0, 0.0

    def run[T](
        self, forward: Forward, batches: Iterable[tuple[Tensor, T]], batch_size: int, batch_count: int
    ) -> Iterator[tuple[Tensor, T]]:
        """Replace the pixels in each of `batches` by their outputs, in host memory. Other values pass through."""
        queue = deque[tuple[_PendingBatch, T]]()
        copy_stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None
        for index, (pixels, metadata) in enumerate(batches):
            self._compile_if_profitable(batch_count - index)
            start_time = time.perf_counter()
            queue.append((self._launch(forward, self._upload(pixels, copy_stream), batch_size), metadata))
            result = self._collect(forward, *queue.popleft()) if len(queue) > BATCHES_AHEAD[self._device.type] else None
            self._batch_count += 1
            if self._batch_count > _WARMUP_BATCHES:  # the time excludes the loader's and the consumer's
                self._busy_seconds += time.perf_counter() - start_time
            if result:
                yield result
        while queue:
            yield self._collect(forward, *queue.popleft())

    def _compile_if_profitable(self, remaining_batch_count: int) -> None:
        """Earlier streams count too, since a job may consist of many short ones."""
        timed_count = self._batch_count - _WARMUP_BATCHES
        if self._compiled is None and min(timed_count, remaining_batch_count) >= _WARMUP_BATCHES:
            projected_seconds = self._busy_seconds * (1 + remaining_batch_count / timed_count)
            if projected_seconds >= self._min_seconds_to_compile:
                self._compiled = compile_function(_run_in_dtype, "default")

    def _upload(self, pixels: Tensor, copy_stream: torch.cuda.Stream | None) -> Tensor:
        if copy_stream is None:
            return pixels
        compute_stream = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(copy_stream):
            pixels = pixels.to(self._device, non_blocking=True)
        compute_stream.wait_stream(copy_stream)
        pixels.record_stream(compute_stream)
        return pixels

    def _launch(self, forward: Forward, pixels: Tensor, batch_size: int) -> _PendingBatch:
        if not len(pixels):  # every image of the batch was rejected
            return _PendingBatch(pixels, self.dtype, torch.empty(0), None)
        if self._needs_accuracy_check:
            self._check_accuracy(forward, pixels[:_CHECKED_IMAGES])
        outputs = self._run_compiled(forward, pixels, batch_size)
        if outputs is None:
            outputs = _run_in_dtype(forward, pixels, self.dtype)
        host_outputs = outputs.to("cpu", non_blocking=True)
        event = torch.cuda.current_stream(self._device).record_event() if pixels.is_cuda else None
        return _PendingBatch(pixels, self.dtype, host_outputs, event)

    def _run_compiled(self, forward: Forward, pixels: Tensor, batch_size: int) -> Tensor | None:
        """Return None if the batch must run eagerly. Batches are padded, so that only one shape is compiled."""
        if self._compiled is None or not batch_size // 2 < len(pixels) <= batch_size:
            return None
        padded = F.pad(pixels, (0, 0, 0, 0, 0, 0, 0, batch_size - len(pixels)))
        try:
            return self._compiled(forward, padded, self.dtype)[: len(pixels)]
        except torch._dynamo.exc.TorchDynamoException as error:
            say(f"Warning: torch.compile failed ({type(error).__name__}), so embedding is slower. Run `f2c doctor`.")
            self._min_seconds_to_compile, self._compiled = math.inf, None
            return None

    def _collect[T](self, forward: Forward, batch: _PendingBatch, metadata: T) -> tuple[Tensor, T]:
        if batch.event:
            batch.event.synchronize()
        if batch.dtype != torch.float32 and not batch.outputs.isfinite().all():
            self._fall_back_to_float32("overflows")
            return _run_in_dtype(forward, batch.pixels, torch.float32).cpu(), metadata
        return batch.outputs.clone(), metadata  # the caller may keep it, and pinned memory is scarce

    def _check_accuracy(self, forward: Forward, pixels: Tensor) -> None:
        self._needs_accuracy_check = False
        actual, reference = (_run_in_dtype(forward, pixels, dtype) for dtype in (self.dtype, torch.float32))
        cosine = F.cosine_similarity(actual, reference).min().item()
        if cosine < MIN_COSINE:  # false for NaN, which `_collect` handles
            self._fall_back_to_float32(f"has a cosine of only {cosine:.5f} with its float32 embeddings")

    def _fall_back_to_float32(self, cause: str) -> None:
        if self.dtype != torch.float32:
            say(f"In {str(self.dtype).removeprefix('torch.')} the model {cause}, so it runs in float32.")
            self.dtype = torch.float32
