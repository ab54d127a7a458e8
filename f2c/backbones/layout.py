"""The memory layout of a net and its input. Channels-last is much the faster, but not every net can take it."""

import copy

import torch
from torch import Tensor, nn


def _to_channels_last(net: nn.Module) -> nn.Module:
    for parameter in net.parameters():
        if parameter.ndim == 4:
            parameter.data = parameter.data.to(memory_format=torch.channels_last)
    return net


def _contiguous_input(net: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].contiguous()


@torch.no_grad()
def _takes_channels_last(net: nn.Module, size: tuple[int, int]) -> bool:
    """A net that flattens with `view` does not. Nor does a strided 1x1 kernel on RGB, which crashes torch on a CPU."""
    for layer in net.modules():
        if isinstance(layer, nn.Conv2d) and layer.weight.shape[1:] == (3, 1, 1) and layer.stride != (1, 1):
            return False
    try:
        _to_channels_last(copy.deepcopy(net).cpu().eval())(torch.zeros(2, *size, 3).permute(0, 3, 1, 2))
    except RuntimeError:
        return False
    return True


def lay_out(net: nn.Module, size: tuple[int, int], built_in: bool) -> nn.Module:
    """For channels-last images of this size. f2c's own nets need no trial."""
    if built_in or _takes_channels_last(net, size):
        return _to_channels_last(net)
    net.register_forward_pre_hook(_contiguous_input)
    return net
