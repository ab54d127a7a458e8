"""Trying a net on drawn faces, to see that it tells people apart."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from f2c.data.synth import cartoons
from f2c.images.align import SIDE, resize
from f2c.images.preprocess import Preprocess

# A trained MobileFaceNet gives the faces a cosine of 0.28, and over 0.98 when its pixels are scaled twice.
_ALIKE = 0.97


def faces(preprocess: Preprocess) -> Tensor:
    """Three drawn people who have little in common, as the net takes them."""
    rng = np.random.default_rng(0)
    traits = rng.integers(2, size=cartoons.TRAITS)
    drawn = cartoons.draw(np.stack([traits, 1 - traits, rng.random(cartoons.TRAITS)]), SIDE, rng)
    return preprocess.to_input(torch.from_numpy(np.stack([resize(face, preprocess.size) for face in drawn])))


def lowest_cosine(outputs: Tensor) -> float:
    return float(1 - torch.pdist(F.normalize(outputs)).max() ** 2 / 2)  # by distances, so outputs of zero are alike


def blindness(outputs: Tensor, source: object) -> str | None:
    """The fault, if a model's `outputs` for the faces are all alike."""
    if (cosine := lowest_cosine(outputs)) > _ALIKE:
        return f"Different images all look alike to {source}: three drawn people have cosines of {cosine:.4f} or more."
    return None
