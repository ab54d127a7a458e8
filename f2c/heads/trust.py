"""The chance that an image's label is right, with no noise rate to set.

Rank the centre of an image's label among other identities' centres, by their cosines with the image. Its place p runs
from 0, if it is the nearest, to 1. For a wrong label every place is as likely as any other, however weak the net is,
while right labels gather near 0. So, from the places of the last few thousand images:

    noise = 2 * the share of them with p > 1/2
    trust(p) = 1 - noise / their density at p

The first is Storey's estimate of the share of true nulls, and the second is Efron's local false discovery rate.
"""

import torch
from torch import Tensor, nn

from f2c.heads.pool import Pool
from f2c.ops.grouping import ABSENT, last_row, write_rows

_EDGES = (0, 0.004, 0.012, 0.025, 0.05, 0.1, 0.18, 0.3, 0.5, 1)  # of the bins in which places are counted
_RIVALS = 256  # centres of the pool that a label is ranked among
_RATE = 0.05  # at which the counts follow each step's
_MOST_NOISE = 0.6  # an untrained net sees nothing but noise, and must still learn
_LEAST_TRUST = 0.02
_UNSEEN = -1


class Trust(nn.Module):
    edges: Tensor
    counts: Tensor  # [bins]: a moving average over the steps
    of_images: Tensor  # [images]: a moving average over each image's visits

    def __init__(self, images: int) -> None:
        super().__init__()
        self.register_buffer("edges", torch.tensor(_EDGES), persistent=False)
        self.register_buffer("counts", torch.zeros(len(_EDGES) - 1))
        self.register_buffer("of_images", torch.full((images,), _UNSEEN, dtype=torch.float16))

    @property
    def noise(self) -> Tensor:
        """The estimated share of wrong labels."""
        return (2 * self.counts[-1] / self.counts.sum().clamp_min(1e-6)).clamp_max(_MOST_NOISE)

    @torch.no_grad()
    def place(self, features: Tensor, centres: Tensor, labels: Tensor, pool: Pool) -> Tensor:
        """[n, bins], for unit `features` and their labels' unit `centres`. It is zeros where either is zero.

        Among m rivals, a place is a stretch of 1 / (m + 1), which is shared out over the bins that it covers.
        """
        rivals = (pool.labels[:_RIVALS] != ABSENT) & (pool.labels[:_RIVALS] != labels[:, None])
        own, count = (features * centres).sum(1, keepdim=True), rivals.sum(1, keepdim=True)
        negatives = pool.weights[:_RIVALS].to(features.dtype)
        cosines = torch.mm(features, negatives.T, out=features.new_empty(rivals.shape))  # `out` disables autocast
        nearer = ((cosines > own) & rivals).sum(1, keepdim=True)
        return (self.edges * (count + 1) - nearer).clamp(0, 1).diff() * ((own != 0) & (count > 0))

    def of(self, places: Tensor) -> Tensor:
        """[n]. An image that has no place is trusted as much as labels are on average."""
        density = self.counts / self.counts.sum().clamp_min(1e-6) / self.edges.diff()
        by_bin = (1 - self.noise / density.clamp_min(1e-6)).clamp_min(_LEAST_TRUST)
        return (places * by_bin).sum(1) + (1 - places.sum(1)) * (1 - self.noise)

    def weights(self, places: Tensor) -> Tensor:
        """The square of the trust, because a wrong label does more harm than a right one does good."""
        return self.of(places).square()

    def observe(self, places: Tensor, indices: Tensor, keep: Tensor) -> None:
        """End a step, given the global batch's places and its images' numbers."""
        now, before = self.of(places)[last_row(indices, indices)], self.of_images[indices]
        write_rows(self.of_images, indices, torch.where(before == _UNSEEN, now, (before + now) / 2), keep)
        torch.where(keep, self.counts.lerp(places.sum(0), _RATE), self.counts, out=self.counts)

    def of_every_image(self) -> Tensor:
        return torch.where(self.of_images == _UNSEEN, (1 - self.noise).half(), self.of_images)
