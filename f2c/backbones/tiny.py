"""A four-layer net for 32x32 images, which trains in minutes on a CPU."""

import math

from torch import nn

from f2c.backbones.layers import FinalLinear, conv, shrunk


def tiny(dim: int, size: tuple[int, int]) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs, stride in ((3, 24, 2), (24, 48, 2), (48, 48, 1), (48, 96, 2)):
        layers += [conv(inputs, outputs, stride=stride), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    features = 96 * math.prod(shrunk(size, 8))
    return nn.Sequential(*layers, nn.Flatten(), FinalLinear(features, dim, bias=False), nn.BatchNorm1d(dim))
