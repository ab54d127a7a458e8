"""Pieces that several backbones share."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def shrunk(size: tuple[int, int], stride: int) -> tuple[int, int]:
    """The size of a feature map after padded convolutions whose strides multiply to `stride`."""
    return -(-size[0] // stride), -(-size[1] // stride)


def conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    """A padded convolution, without the bias that a BatchNorm after it would cancel."""
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)


def shortcut(inputs: int, outputs: int, stride: int) -> nn.Module:
    """A residual block's other path: nothing, unless the block changes the size."""
    return nn.Sequential(conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)) if stride > 1 else nn.Sequential()


class FinalLinear(nn.Linear):
    """Stays in float32 under autocast, and so does a BatchNorm after it: bfloat16 keeps only two or three digits."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            return F.linear(x.float(), self.weight, self.bias)


def he_initialised(net: nn.Module) -> nn.Module:
    """Without BatchNorm, torch's default weights let the signal fade layer by layer."""
    for module in net.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(module.weight, nonlinearity="relu" if isinstance(module, nn.Conv2d) else "linear")
    return net


class LocalConv(nn.Module):
    """An unpadded convolution with its own filters for each `region` x `region` block of its output, of `size`."""

    def __init__(self, inputs: int, outputs: int, kernel: int, size: tuple[int, int], region: int) -> None:
        super().__init__()
        self.kernel, self.size, self.region, self.outputs = kernel, size, region, outputs
        self.blocks, self.fan_in = (size[0] // region, size[1] // region), inputs * kernel**2
        filters = math.prod(self.blocks) * outputs
        self.weight = nn.Parameter(torch.randn(filters, self.fan_in) * math.sqrt(2 / self.fan_in))
        self.bias = nn.Parameter(torch.zeros(filters))

    def forward(self, x: Tensor) -> Tensor:
        (down, across), region = self.blocks, self.region
        windows = F.unfold(x, self.kernel).view(-1, self.fan_in, down, region, across, region)
        y = torch.einsum("nkaibj,abok->noaibj", windows, self.weight.view(down, across, self.outputs, self.fan_in))
        y = y + self.bias.view(self.outputs, down, 1, across, 1)
        return y.reshape(-1, self.outputs, *self.size)
