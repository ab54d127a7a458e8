"""Augmenting whole batches, on the device."""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from f2c.config.section import Settings, Share
from f2c.data.batching.degrade import DEGRADATIONS

_JITTER_DRAWS, _DEGRADATION_DRAWS = 7, 5  # for one image; a degradation's first decides whether it applies
type Degradation = Callable[[Tensor, Tensor], Tensor]


def _degrade_rows(images: Tensor, degrade: Degradation, probability: float, draws: Tensor) -> None:
    """Degrade, in place, the `images` whose first draw is below `probability`.

    Only the rows with the lowest draws are computed. Their number is static, and five standard deviations above the
    expected number of selected rows, which exceeds it in less than one batch in a million.
    """
    expected_count = len(images) * probability
    capacity = math.ceil(expected_count + 5 * math.sqrt(expected_count * (1 - probability)) + 4)
    lowest_draws, rows = draws[:, 0].topk(min(capacity, len(images)), largest=False, sorted=False)
    candidates = images[rows]
    is_selected = lowest_draws[:, None, None, None] < probability
    images[rows] = torch.where(is_selected, degrade(candidates, draws[rows, 1:]), candidates)


class Augment(Settings):
    mirror: bool = True  # also makes embeddings the sum of an image's and its mirror's
    # The largest change, in either direction:
    shift: Share = 0.0  # of the image's side
    zoom: float = Field(default=0.0, ge=0, le=0.5)
    rotate: float = Field(default=0.0, ge=0, le=180)  # degrees
    light: Share = 0.0  # brightness and contrast
    # The share of the images that each degradation applies to:
    crop: Share = 0.0
    erase: Share = 0.0
    low_resolution: Share = 0.0
    blur: Share = 0.0
    colour: Share = 0.0
    grey: Share = 0.0

    def draw(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        """The random numbers for an array of images of this `shape`, along a last axis."""
        parts = [2 * rng.random((*shape, _JITTER_DRAWS), np.float32) - 1]
        parts += [rng.random((*shape, _DEGRADATION_DRAWS), np.float32) for _ in self._degradations()]
        return np.concatenate(parts, -1)

    def apply(self, images: Tensor, draws: Tensor) -> Tensor:
        """Augment `images` [n, 3, height, width], from -1 to 1, each by its row of what `draw` gave."""
        degradations = self._degradations()
        jitter, *others = draws.split([_JITTER_DRAWS] + [_DEGRADATION_DRAWS] * len(degradations), 1)
        images = self._jittered(images, jitter)
        if degradations:
            images = images.clone(memory_format=torch.channels_last)  # `_degrade_rows` works in place
        for (degrade, probability), degradation_draws in zip(degradations.items(), others, strict=True):
            _degrade_rows(images, degrade, probability, degradation_draws)
        return images.contiguous(memory_format=torch.channels_last)

    def _degradations(self) -> dict[Degradation, float]:
        return {degrade: share for degrade in DEGRADATIONS if (share := getattr(self, degrade.__name__))}

    def _jittered(self, images: Tensor, draws: Tensor) -> Tensor:
        flip, across, down, zoom, angle, contrast, brightness = draws[:, :, None, None, None].unbind(1)
        if self.mirror:
            images = torch.where(flip > 0, images.flip(3), images)
        if self.shift or self.zoom or self.rotate:
            height, width = images.shape[2:]
            angle, zoom = angle * math.radians(self.rotate), 1 + zoom * self.zoom
            cos, sin = zoom * angle.cos(), zoom * angle.sin()
            top = [cos, -sin * height / width, 2 * self.shift * across]
            bottom = [sin * width / height, cos, 2 * self.shift * down]
            grid = F.affine_grid(torch.cat(top + bottom, 1).view(-1, 2, 3), list(images.shape), align_corners=False)
            images = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
        if self.light:
            images = torch.addcmul(self.light * brightness, images, 1 + self.light * contrast).clamp_(-1, 1)
        return images
