"""MobileFaceNet (Chen et al., 2018), at arcface_torch's widths and with its state-dict keys."""

from torch import Tensor, nn

from f2c.backbones.layers import FinalLinear, conv, shrunk


class Layers(nn.Module):
    """A sequence under the attribute `layers`, which is where arcface_torch's keys have it."""

    def __init__(self, *layers: nn.Module, residual: bool = False) -> None:
        super().__init__()
        self.layers, self.residual = nn.Sequential(*layers), residual

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x) if self.residual else self.layers(x)


def _unit(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> Layers:
    return Layers(conv(inputs, outputs, kernel, stride, groups), nn.BatchNorm2d(outputs), nn.PReLU(outputs))


def _bottleneck(inputs: int, width: int, outputs: int, stride: int) -> Layers:
    linear = Layers(conv(width, outputs, 1), nn.BatchNorm2d(outputs))
    return Layers(_unit(inputs, width, 1), _unit(width, width, 3, stride, width), linear, residual=stride == 1)


class MobileFaceNet(nn.Module):
    def __init__(self, dim: int, size: tuple[int, int]) -> None:
        super().__init__()
        self.layers = nn.Sequential(_unit(3, 128, 3, stride=2), _unit(128, 128, 3, groups=64))
        for inputs, width, outputs, repeats in ((128, 128, 128, 4), (128, 256, 256, 6), (256, 512, 256, 2)):
            self.layers.append(_bottleneck(inputs, width, outputs, 2))
            self.layers.append(Layers(*(_bottleneck(outputs, outputs, outputs, 1) for _ in range(repeats))))
        self.conv_sep = _unit(256, 512, 1)
        pooling = Layers(nn.Conv2d(512, 512, shrunk(size, 16), groups=512, bias=False), nn.BatchNorm2d(512))
        self.features = Layers(pooling, nn.Flatten(), FinalLinear(512, dim, bias=False), nn.BatchNorm1d(dim))
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(module.weight, mode="fan_out")

    def forward(self, images: Tensor) -> Tensor:
        return self.features(self.conv_sep(self.layers(images)))
