"""The two nets of the center-loss paper (Wen et al., ECCV 2016)."""

import torch
from torch import Tensor, nn

from f2c.backbones.layers import FinalLinear, LocalConv, he_initialised
from f2c.errors import UserError


def lenets_plus_plus(dim: int, size: tuple[int, int]) -> nn.Module:
    net = nn.Sequential()
    for inputs, outputs in ((3, 32), (32, 64), (64, 128)):
        for channels in (inputs, outputs):
            net.extend([nn.Conv2d(channels, outputs, 5, padding=2), nn.PReLU(outputs)])
        net.append(nn.MaxPool2d(2))
    return he_initialised(net.extend([nn.Flatten(), FinalLinear(128 * (size[0] // 8) * (size[1] // 8), dim)]))


class LocalFaceNet(nn.Module):
    """Three convolutions, then three that share their weights within ever smaller regions."""

    def __init__(self, dim: int, size: tuple[int, int]) -> None:
        super().__init__()
        if size != (112, 96):
            raise UserError(f"data.size: the backbone localface takes 112x96, not {size}. Set data.size=112x96.")
        self.trunk = nn.Sequential(
            *(nn.Conv2d(3, 128, 3), nn.PReLU(128)),
            *(nn.Conv2d(128, 128, 3), nn.PReLU(128), nn.MaxPool2d(2)),
            *(nn.Conv2d(128, 128, 3), nn.PReLU(128), nn.MaxPool2d(2)),
            *(LocalConv(128, 256, 3, (24, 20), region=4), nn.PReLU(256), nn.MaxPool2d(2)),
            *(LocalConv(256, 256, 3, (10, 8), region=2), nn.PReLU(256), nn.MaxPool2d(2)),
        )
        self.last = nn.Sequential(LocalConv(256, 256, 3, (3, 2), region=1), nn.PReLU(256))
        self.fc = FinalLinear(256 * (5 * 4 + 3 * 2), dim)
        he_initialised(self)

    def forward(self, images: Tensor) -> Tensor:
        pooled = self.trunk(images)
        return self.fc(torch.cat([pooled.flatten(1), self.last(pooled).flatten(1)], 1))
