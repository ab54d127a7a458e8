"""The precision of arithmetic: which to use on a device, and how to switch to it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, Literal, get_args

import torch

type Precision = Literal["auto", "fp32", "bf16", "fp16"]
PRECISIONS = get_args(Precision.__value__)
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """For "auto": bfloat16 where the hardware has instructions for it. Emulating it is slower than float32."""
    if precision != "auto":
        return _DTYPES[precision]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    return torch.autocast("cuda" if device.type == "cuda" else "cpu", dtype, enabled=dtype != torch.float32)


@contextmanager
def matmul_precision(level: Literal["high", "highest"], device: torch.device) -> Iterator[None]:
    """The level "high" is TF32. torch has an older and a newer way to set this, and both are put back as they were."""
    if device.type != "cuda":
        yield
        return
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    older, newer = "highest", [backend.fp32_precision for backend in backends]
    with suppress(RuntimeError):  # which it raises if the newer way is in use
        older = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(level)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(older)
        for backend, setting in zip(backends, newer, strict=True):
            backend.fp32_precision = setting
