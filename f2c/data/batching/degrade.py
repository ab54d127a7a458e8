"""Making a batch of images [n, 3, height, width], from -1 to 1, look like poorer photographs.

Each function takes a column of `draws` [n, 4], uniform from 0 to 1, for each of its choices. No shape depends on them.
"""

import math

import torch
from torch import Tensor

from f2c.images.preprocess import to_grey


def _between(low: float, high: float, draws: Tensor) -> Tensor:
    return (low + (high - low) * draws)[:, None, None, None]


def _box(images: Tensor, draws: Tensor, least: float, most: float, widest: float) -> Tensor:
    """A mask [n, 1, height, width] of a rectangle, with from `least` to `most` of the area, anywhere in the image."""
    area, aspect = _between(least, most, draws[:, 0]), _between(-1, 1, draws[:, 1]).mul(math.log(widest)).exp()
    inside = []
    for side, share, place in zip(images.shape[2:], (area / aspect, area * aspect), draws[:, 2:].T, strict=True):
        length, centres = share.sqrt().clamp_max(1), (torch.arange(side, device=images.device) + 0.5) / side
        start = (1 - length) * _between(0, 1, place)
        inside.append((centres >= start) & (centres < start + length))
    return inside[0].mT & inside[1]


def erase(images: Tensor, draws: Tensor) -> Tensor:
    """Random erasing (Zhong et al., 2020): a grey patch over 2% to 33% of the image."""
    return images.masked_fill(_box(images, draws, 0.02, 0.33, 3.3), 0)


def crop(images: Tensor, draws: Tensor) -> Tensor:
    """AdaFace's crop (Kim et al., 2022): 20% to 100% of the image stays where it is, and the rest is black."""
    return images.masked_fill(~_box(images, draws, 0.2, 1, 4 / 3), -1)


def _filtered(images: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """Each image's rows mixed by its matrix of `down` [n, 1, height, height], and its columns by that of `across`."""
    return down @ images @ across.mT


def _rows_of_weights(weights: Tensor) -> Tensor:
    return weights / weights.sum(-1, keepdim=True).clamp_min(1e-12)


def blur(images: Tensor, draws: Tensor) -> Tensor:
    """A Gaussian with a deviation of up to 4% of the height."""
    deviation = _between(0.001, 0.04, draws[:, 0]) * images.shape[2]
    places = (torch.arange(side, device=images.device) for side in images.shape[2:])
    gaussians = (((place[:, None] - place) / deviation).square().clamp_max(60).div(-2).exp() for place in places)
    return _filtered(images, *map(_rows_of_weights, gaussians))


def low_resolution(images: Tensor, draws: Tensor) -> Tensor:
    """Shrunk to between 20% and 100% of each side, and enlarged again, both bilinearly."""
    matrices = []
    for side in images.shape[2:]:
        small_side = (_between(0.2, 1, draws[:, 0]) * side).round()
        centres = torch.arange(side, device=images.device) + 0.5
        # [small pixel, large pixel]: how near they are. Small pixels past the small side have no weight.
        nearness = (1 - (centres[:, None] - centres * small_side / side).abs()).clamp_min(0)
        nearness = nearness * (centres[:, None] < small_side)
        matrices.append(_rows_of_weights(nearness.mT) @ _rows_of_weights(nearness))
    return _filtered(images, *matrices)


def colour(images: Tensor, draws: Tensor) -> Tensor:
    """Brightness, contrast and saturation, each times 0.5 to 1.5."""
    brightness, contrast, saturation = (_between(0.5, 1.5, column) for column in draws[:, :3].T)
    images = ((images + 1) * brightness - 1).clamp(-1, 1)
    images = torch.lerp(to_grey(images).mean((2, 3), keepdim=True), images, contrast).clamp(-1, 1)
    return torch.lerp(to_grey(images), images, saturation).clamp(-1, 1)


def grey(images: Tensor, draws: Tensor) -> Tensor:
    return to_grey(images).expand_as(images)


DEGRADATIONS = (crop, erase, low_resolution, blur, colour, grey)  # in the order in which they apply
