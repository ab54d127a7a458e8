"""DeepID (Sun et al., CVPR 2014): small ConvNets, each on one patch of an aligned face, as one backbone.

The patches come in mirror pairs or are central. So embedding the mirrored face follows the paper's rule: an eye's
or a mouth corner's mirror feature comes from the opposite side's patch.
"""

from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor, nn

from f2c.backbones.layers import FinalLinear, LocalConv, he_initialised
from f2c.images.preprocess import to_grey


class Region(NamedTuple):
    x: float  # its centre, in the 112-pixel template
    y: float
    height: float  # at scale 1
    shape: tuple[int, int]  # what its net takes


# The paper gives no coordinates. The order makes any leading few a varied set.
REGIONS = (
    Region(56, 62, 100, (39, 31)),  # the whole face
    Region(56, 52, 56, (31, 39)),  # bands, from here
    Region(56, 84, 56, (31, 39)),
    Region(56, 36, 56, (31, 39)),
    Region(56, 68, 56, (31, 39)),
    Region(56, 72, 48, (31, 31)),  # the nose
    Region(38, 52, 48, (31, 31)),  # the eyes
    Region(74, 52, 48, (31, 31)),
    Region(41, 92, 48, (31, 31)),  # the corners of the mouth
    Region(71, 92, 48, (31, 31)),
)
PATCHES = [(region, scale, grey) for grey, scale, region in product((False, True), (1.0, 1.25, 0.75), REGIONS)]


def _resampler(centre: float, step: float, outputs: int, inputs: int) -> Tensor:
    """[outputs, inputs]: samples `step` pixels apart around `centre`, filtered so that they do not alias."""
    places = (centre + step * (torch.arange(outputs) - (outputs - 1) / 2)).clamp(0.5, inputs - 0.5)
    weights = (1 - (torch.arange(inputs) + 0.5 - places[:, None]).abs() / max(step, 1)).clamp_min(0)
    return weights / weights.sum(1, keepdim=True)


class Patch(nn.Module):
    rows: Tensor
    columns: Tensor

    def __init__(self, region: Region, scale: float, grey: bool, size: tuple[int, int]) -> None:
        super().__init__()
        self.grey, zoom = grey, size[0] / 112
        step = region.height * scale * zoom / region.shape[0]
        self.register_buffer("rows", _resampler(region.y * zoom, step, region.shape[0], size[0]))
        self.register_buffer(
            "columns", _resampler(size[1] / 2 + (region.x - 56) * zoom, step, region.shape[1], size[1])
        )

    def forward(self, images: Tensor) -> Tensor:
        patch = self.rows @ images @ self.columns.T
        return to_grey(patch) if self.grey else patch


class ConvNet(nn.Module):
    """With `skip`, the DeepID layer reads the third pooling as well as the fourth convolution."""

    def __init__(self, channels: int, shape: tuple[int, int], dim: int = 160, skip: bool = True) -> None:
        super().__init__()
        height, width = (((side - 3) // 2 - 2) // 2 - 2 for side in shape)  # after the third convolution
        last = (height // 2 - 1, width // 2 - 1)
        self.trunk = nn.Sequential(
            *(nn.Conv2d(channels, 20, 4), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(20, 40, 3), nn.MaxPool2d(2), nn.ReLU()),
            *(LocalConv(40, 60, 3, (height, width), region=2), nn.MaxPool2d(2), nn.ReLU()),
        )
        self.conv4, self.skip = LocalConv(60, 80, 2, last, region=1), skip
        self.deepid = FinalLinear(80 * last[0] * last[1] + skip * 60 * (height // 2) * (width // 2), dim)
        he_initialised(self)

    def forward(self, patch: Tensor) -> Tensor:
        pooled = self.trunk(patch)
        top = self.conv4(pooled).relu().flatten(1)
        return self.deepid(torch.cat([pooled.flatten(1), top], 1) if self.skip else top).relu()


class DeepID(nn.Module):
    """The first `patches` nets' features, side by side: [n, patches * dim]."""

    def __init__(self, dim: int, size: tuple[int, int], patches: int = 1, skip: bool = True) -> None:
        super().__init__()
        self.nets = nn.ModuleList(
            nn.Sequential(Patch(region, scale, grey, size), ConvNet(1 if grey else 3, region.shape, dim, skip))
            for region, scale, grey in PATCHES[:patches]
        )

    def forward(self, images: Tensor) -> Tensor:
        images = images.contiguous()
        return torch.cat([net(images) for net in self.nets], 1)
