"""ResNet-34 (He et al., 2016), whose feature is its last pooling, as the UP paper uses it."""

from torch import Tensor, nn

from f2c.backbones.layers import FinalLinear, conv, shortcut


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        first = (conv(inputs, outputs, stride=stride), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))
        self.branch = nn.Sequential(*first, conv(outputs, outputs), nn.BatchNorm2d(outputs))
        self.shortcut = shortcut(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.shortcut(x)).relu()


def resnet34(dim: int, size: tuple[int, int]) -> nn.Module:
    """A `dim` other than 512 adds a linear layer."""
    widths = [64] * 4 + [128] * 4 + [256] * 6 + [512] * 3
    stem = (conv(3, 64, 7, 2), nn.BatchNorm2d(64), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
    net = nn.Sequential(*stem, *map(Block, widths, widths[1:]), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return net if dim == 512 else net.append(FinalLinear(512, dim))
