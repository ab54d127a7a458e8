"""IResNet (Duta et al., 2020, as ArcFace uses it). Attribute names are arcface_torch's state-dict keys.

Without `prenorm`, a block has no BatchNorm before its first convolution, which saves memory traffic.
"""

import math

from torch import Tensor, nn

from f2c.backbones.layers import FinalLinear, conv, shortcut, shrunk

DEPTHS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 14, 3), 100: (3, 13, 30, 3), 200: (6, 26, 60, 6)}


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, prenorm: bool) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs) if prenorm else nn.Identity(), conv(inputs, outputs)
        self.bn2, self.prelu = nn.BatchNorm2d(outputs), nn.PReLU(outputs)
        self.conv2, self.bn3 = conv(outputs, outputs, stride=stride), nn.BatchNorm2d(outputs)
        self.downsample = shortcut(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn3(self.conv2(self.prelu(self.bn2(self.conv1(self.bn1(x)))))) + self.downsample(x)


def _stage(inputs: int, outputs: int, blocks: int, prenorm: bool) -> nn.Module:
    first = Block(inputs, outputs, 2, prenorm)
    return nn.Sequential(first, *(Block(outputs, outputs, 1, prenorm) for _ in range(blocks - 1)))


class IResNet(nn.Module):
    def __init__(
        self, blocks: tuple[int, ...], dim: int, size: tuple[int, int], width: float = 1, prenorm: bool = True
    ) -> None:
        super().__init__()
        first, second, third, last = (round(width * channels) for channels in (64, 128, 256, 512))
        self.conv1, self.bn1, self.prelu = conv(3, first), nn.BatchNorm2d(first), nn.PReLU(first)
        self.layer1 = _stage(first, first, blocks[0], prenorm)
        self.layer2 = _stage(first, second, blocks[1], prenorm)
        self.layer3 = _stage(second, third, blocks[2], prenorm)
        self.layer4 = _stage(third, last, blocks[3], prenorm)
        self.bn2 = nn.BatchNorm2d(last)
        self.fc = FinalLinear(last * math.prod(shrunk(size, 16)), dim)
        self.features = nn.BatchNorm1d(dim)
        self.features.weight.requires_grad_(False)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.normal_(module.weight, std=0.1)

    def forward(self, images: Tensor) -> Tensor:
        x = self.prelu(self.bn1(self.conv1(images)))
        x = self.bn2(self.layer4(self.layer3(self.layer2(self.layer1(x))))).flatten(1)
        return self.features(self.fc(x))
