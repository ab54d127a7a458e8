"""Counting arithmetic with torch's own counter, which covers matrix products, convolutions and attention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Size
from torch.utils.flop_counter import FlopCounterMode


def _product_added_in_place(total: Size, left: Size, right: Size, **_: Any) -> int:
    return 2 * total.numel() * left[1]


def _convolution_backward(outputs: Size, inputs: Size, kernels: Size, *settings: Any, **_: Any) -> int:
    """The gradient of the inputs costs as much as the forward pass, and so does that of the kernels."""
    transposed, wanted = settings[4], settings[-1]
    return 2 * (inputs if transposed else outputs).numel() * kernels[1:].numel() * sum(wanted[:2])


# torch's counter passes over the first, and counts a grouped convolution's kernel gradient as if it had one group.
FLOP_CORRECTIONS = {
    torch.ops.aten.addmm_: _product_added_in_place,
    torch.ops.aten.convolution_backward: _convolution_backward,
}


def count_flop(work: Callable[[], object]) -> int:
    """Do `work` without compiled code, which the counter cannot see into. A multiply-add counts as two."""
    with (
        torch.compiler.set_stance("force_eager"),
        FlopCounterMode(display=False, custom_mapping=FLOP_CORRECTIONS) as counter,
    ):
        work()
    return counter.get_total_flops()
