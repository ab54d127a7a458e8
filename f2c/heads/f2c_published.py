"""F2C as published (Wang et al., CVPR 2022).

Even and odd rows of a batch are two views. Each view's probes are scored against the pool as it would stand with the
other view's gallery features in it. A probe whose identity is there gets the margin loss. Any other is an outsider,
and its loss is the mean of its largest cosines.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from f2c import distributed
from f2c.data.batching.loader import Batch
from f2c.data.batching.sampling import Mix
from f2c.heads.base import ALL, Metrics, balanced, cosine_metrics
from f2c.heads.f2c import F2C, PoolStep, Scored
from f2c.heads.pool import Lookup
from f2c.ops import Margin, Sweep, hardest_negatives
from f2c.ops.grouping import ABSENT, last_row


class View(NamedTuple):
    other: Lookup  # the other view's identities,
    centres: Tensor  # and their centres
    # For each of this view's probes, on every rank:
    match: Tensor  # its identity's row in the other view, or ABSENT
    slots: Tensor  # its identity's slot in the pool, or ABSENT


@dataclass
class PublishedStep(PoolStep):
    views: list[View]


class PublishedF2C(F2C):
    def __init__(
        self, backbone: nn.Module, dim: int, slots: int, margin: Margin, momentum: float, depth: int, share: float
    ) -> None:
        super().__init__(backbone, dim, slots, margin, momentum, depth)
        self.mix = Mix("pairs", share)

    @torch.no_grad()
    def stage(self, batch: Batch) -> PublishedStep:
        both = super().stage(batch._replace(partners=batch.images))
        labels, features, views = both.lookup.labels, both.recalled[:, 0], []
        for own, other in ((slice(0, None, 2), slice(1, None, 2)), (slice(1, None, 2), slice(0, None, 2))):
            lookup = self.pool.look_up(labels[other])
            centres = F.normalize(self.memory.recall(lookup, features[other]).sum(1))
            views.append(View(lookup, centres, last_row(lookup.labels, labels[own]), both.lookup.slots[own]))
        self._staged = PublishedStep(
            both.labels,
            both.lookup,
            both.recalled,
            both.centres,
            both.targets,
            both.indices,
            views,
            weights=both.weights,
        )
        return self._staged

    def forward(self, embeddings: Tensor, step: PoolStep | None = None, rows: slice = ALL) -> tuple[Tensor, Metrics]:
        step, embeddings = self._current(step), embeddings.to(self.pool.compute_dtype)
        assert isinstance(step, PublishedStep)
        weights = embeddings.new_ones(len(embeddings)) * self._weights(step, embeddings, rows)
        rows = rows if rows == ALL else slice(rows.start // 2, rows.stop // 2)
        even, odd = (
            self._score(view, embeddings[v::2], weights[v::2], rows, step) for v, view in enumerate(step.views)
        )
        terms = {name: (even[name] + odd[name]) / 2 for name in even}
        loss = terms["loss/margin"] + terms["loss/hard_negative"]
        return loss, terms | self.pool.metrics(step.lookup) | self.margin.metrics()

    def _score(self, view: View, embeddings: Tensor, weights: Tensor, rows: slice, step: PoolStep) -> Metrics:
        pool, probes, mine = self.pool, F.normalize(embeddings), distributed.share(len(view.match))
        known = (view.match != ABSENT) | (view.slots != ABSENT)
        insiders, outsiders = (balanced(kind)[mine][rows].to(probes.dtype) for kind in (known, ~known))
        insiders, outsiders = insiders * weights, outsiders * weights
        match, slots = view.match[mine][rows], view.slots[mine][rows]
        negatives = [(pool.weights, slots, pool.outdated(view.other)), (view.centres, match, view.other.repeated)]

        positives = torch.where((match != ABSENT)[:, None], view.centres[match], pool.weights[slots])
        sweep = Sweep(probes, positives, self.margin)
        for centres, own, dead in negatives:
            sweep.add(centres, own, dead)
        margin_losses = sweep.losses(sweep.log_sum_exp(), embeddings.norm(dim=1))

        count = min(max(len(pool) // 5000, 3), 10)
        cosines = torch.cat([hardest_negatives(probes, centres, dead, count) for centres, _, dead in negatives], 1)
        hard_losses = cosines.topk(count).values.clamp_min(0).mean(1)

        step.parts.append(Scored(embeddings.detach(), insiders * sweep.overconfidence()))
        terms = {
            "loss/margin": (insiders * margin_losses).mean(),
            "loss/hard_negative": (outsiders * hard_losses).mean(),
        }
        return terms | cosine_metrics(sweep.cosines, sweep.hardest, insiders)
