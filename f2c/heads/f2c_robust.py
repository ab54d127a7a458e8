"""F2C for labels that may be wrong: an image's weight follows the chance that its label is right."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from f2c import distributed
from f2c.heads.base import ALL, Doubts, Metrics
from f2c.heads.f2c import F2C, PoolStep
from f2c.heads.memory import IdentityMemory
from f2c.heads.pool import Lookup
from f2c.heads.trust import Trust


class RobustF2C(F2C):
    """It needs the memory, and batches whose `indices` are below the number of `images`."""

    memory: IdentityMemory

    def __init__(self, images: int, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.trust = Trust(images)
        self._staged_places = torch.empty(0)  # of the partners' or the teacher's features, before the memory had them

    def forward(self, embeddings: Tensor, step: PoolStep | None = None, rows: slice = ALL) -> tuple[Tensor, Metrics]:
        loss, metrics = super().forward(embeddings, step, rows)
        return loss, metrics | {"train/label_noise": self.trust.noise}

    def doubts(self) -> Doubts:
        return Doubts(self.trust.noise.item(), self.trust.of_every_image().cpu().numpy())

    def _recall(self, lookup: Lookup, features: Tensor | None) -> Tensor:
        """A partner's label is as doubtful as a probe's."""
        if features is None:
            return super()._recall(lookup, None)
        sums = self.memory.read(lookup.labels)
        centres = F.normalize(sums.to(features.dtype))
        self._staged_places = self.trust.place(features, centres, lookup.labels, self.pool)
        return self.memory.recall(lookup, features * self.trust.weights(self._staged_places)[:, None], sums)

    def _weights(self, step: PoolStep, probes: Tensor, rows: slice) -> Tensor:
        """They average about 1, so that the noise leaves the learning rate as it is."""
        mine = distributed.share(len(step.centres))
        if step.targets is None:
            places = self.trust.place(probes, step.centres[mine][rows], step.labels[rows], self.pool)
        else:  # the teacher is the better judge
            places = self._staged_places[mine][rows]
        return super()._weights(step, probes, rows) * self.trust.weights(places) / (1 - self.trust.noise)

    def _remember(self, step: PoolStep, probes: Tensor, keep: Tensor) -> Tensor:
        """An image makes the memory forget only as far as it is trusted."""
        taught = step.targets is not None
        places = (
            self._staged_places if taught else self.trust.place(probes, step.centres, step.lookup.labels, self.pool)
        )
        weights = self.trust.weights(places)
        assert step.indices is not None
        self.trust.observe(places, step.indices, keep)
        step.recalled = step.recalled * torch.pow(self.memory.decay, weights[step.lookup.last] - 1)[:, None, None]
        return super()._remember(step, probes * weights[:, None], keep)
