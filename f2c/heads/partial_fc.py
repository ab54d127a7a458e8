"""Partial FC (An et al., CVPR 2022): class weights sharded over the ranks, and a sample of them in each step.

The weights are buffers with an SGD of their own. `commit` sweeps the sample a second time and updates each tile as
soon as its gradient is known, so neither the sample's weights nor their gradient are ever held whole.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from f2c import distributed
from f2c.config.section import Share
from f2c.data.batching.loader import Batch
from f2c.data.batching.sampling import Mix
from f2c.heads.base import ALL, SGD, Head, HeadConfig, Metrics, Step, Task, cosine_metrics, own_identities
from f2c.ops import Margin, MarginConfig, Sweep, sweep_bytes, tiles
from f2c.randomness import seed_from

_INIT_BLOCK = 4096


@dataclass
class ShardStep(Step):
    sample: Tensor | None  # the rows of this rank's shard that take part, in order; None if all do
    count: int  # of those rows
    own: Tensor  # [ranks, n]: each probe's class as a place among them, or -1 if it is not among them
    positives: Tensor  # [ranks, n, dim]: its unit class weight

    def read(self, table: Tensor, tile: slice) -> Tensor:
        """A copy of the sampled rows, or a view if all are sampled."""
        return table[tile] if self.sample is None else table.index_select(0, self.sample[tile])

    def write(self, table: Tensor, tile: slice, values: Tensor) -> None:
        if self.sample is not None:  # else `values` is a view of the table already
            table.index_copy_(0, self.sample[tile], values)


class _Part(NamedTuple):
    """What one `forward` leaves for `commit`, for the probes of every rank."""

    sweep: Sweep
    own: Tensor
    by_negatives: Tensor  # the derivative of the step's loss by each probe's log-sum-exp over its negatives
    by_positive: Tensor  # and by its target cosine
    norms: Tensor

    def gradient(self, unit_weights: Tensor, tile: slice) -> Tensor:
        return self.sweep.weight_gradient(unit_weights, self.own - tile.start, self.by_negatives, self.by_positive)


def _generator(device: torch.device, *seed: int) -> torch.Generator | None:
    return None if device.type == "meta" else torch.Generator(device).manual_seed(seed_from(*seed))


def _initial_weights(classes: slice, dim: int, seed: int) -> Tensor:
    """Drawn in fixed blocks, so that a class starts the same on any number of ranks."""
    weights = torch.empty(classes.stop - classes.start, dim)
    for start in range(classes.start - classes.start % _INIT_BLOCK, classes.stop, _INIT_BLOCK):
        block = torch.empty(_INIT_BLOCK, dim).normal_(std=0.01, generator=_generator(weights.device, seed, 0, start))
        rows = block[max(0, classes.start - start) : classes.stop - start]
        weights[max(0, start - classes.start) :][: len(rows)] = rows
    return weights


class PartialFC(Head):
    sharded = ("weights", "momenta")
    weights: Tensor
    momenta: Tensor

    def __init__(
        self, dim: int, identities: int, config: "PartialFCConfig", sgd: SGD, seed: int = 0, popularity: float = 0
    ) -> None:
        """`popularity` is the share of the training images that are of this rank's classes, if that is known."""
        super().__init__()
        self.config, self.sgd, self.classes = config, sgd, own_identities(identities)
        self._share_of_probes = max(popularity, 1 / distributed.world_size())
        self.mix = Mix(identity_share=config.identity_share)
        self.margin: Margin = config.margin.build()
        self.register_buffer("weights", _initial_weights(self.classes, dim, seed))
        self.register_buffer("momenta", torch.zeros_like(self.weights))

    @torch.no_grad()
    def stage(self, batch: Batch) -> ShardStep:
        shard, device = len(self.weights), self.weights.device
        labels = distributed.gather(batch.labels.long()) - self.classes.start
        local = labels.clamp(0, shard - 1)
        held = local == labels
        count = min(shard, max(int(self.config.sample_rate * shard), self._room_for_positives(len(labels))))
        sample, own, sampled = None, local, held
        if count < shard:
            priority = torch.rand(shard + 1, device=device)  # the last place takes the other ranks' labels
            priority.index_fill_(0, local.masked_fill(~held, shard), 2.0)
            sample = priority[:shard].topk(count, sorted=False).indices.sort().values
            own = torch.searchsorted(sample, local).clamp_max(count - 1)
            sampled = held & (sample[own] == local)
        elif torch.compiler.is_compiling():  # Inductor would copy the whole table for each slice that is written
            sample = torch.arange(shard, device=device)
        own = own.masked_fill(~sampled, -1).view(distributed.world_size(), -1)
        positives = distributed.sum_(F.normalize(self.weights[local]) * held[:, None])
        return ShardStep(batch.labels, sample, count, own, positives.view(*own.shape, -1), weights=batch.weights)

    def _room_for_positives(self, batch_size: int) -> int:
        """Six deviations above the number to expect on this rank. Room for the whole batch would raise the rate.

        A positive that did not fit would still be scored, and only its class weight would miss this step.
        """
        expected = batch_size * self._share_of_probes
        return min(batch_size, math.ceil(expected + 6 * math.sqrt(expected) + 6))

    def forward(self, embeddings: Tensor, step: ShardStep, rows: slice = ALL) -> tuple[Tensor, Metrics]:
        embeddings = embeddings.to(self.weights.dtype)
        own, norms = step.own[:, rows].flatten(), distributed.gather(embeddings.norm(dim=1))
        mine, probes = distributed.share(len(own)), F.normalize(embeddings)
        probes = distributed.gather(probes).slice_scatter(probes, 0, mine.start, mine.stop)
        sweep = Sweep(probes, step.positives[:, rows].flatten(0, 1), self.margin, self.config.conflict)
        for tile in tiles(probes, step.count):
            sweep.add(F.normalize(step.read(self.weights, tile)), own - tile.start)
        sweep.join_ranks()
        log_sum_exp = sweep.log_sum_exp()
        weights = 1 if step.weights is None else distributed.gather(step.weights[rows])

        def compute_losses(log_sum_exp: Tensor, cosines: Tensor) -> Tensor:
            return weights * self.margin.compute_losses(log_sum_exp, cosines, norms)

        # Not `torch.autograd.grad`, which would split the compiled graph.
        slopes = torch.func.grad(lambda *inputs: compute_losses(*inputs).sum() / step.own.numel(), (0, 1))(
            log_sum_exp.detach(), sweep.cosines.detach()
        )
        step.parts.append(_Part(sweep, own, slopes[0], slopes[1], norms))
        losses = compute_losses(log_sum_exp, sweep.cosines)
        loss, cosines = losses[mine].mean(), cosine_metrics(sweep.cosines[mine], sweep.hardest[mine])
        return loss, {"loss/margin": loss} | cosines | self.margin.metrics()

    @torch.no_grad()
    def commit(self, backbone: nn.Module, step: ShardStep, keep: Tensor, rate: Tensor) -> None:
        sgd, parts = self.sgd, step.parts
        for tile in tiles(parts[0].own, step.count):
            weights, momenta = step.read(self.weights, tile), step.read(self.momenta, tile)
            norms = weights.norm(dim=1, keepdim=True).clamp_min_(1e-12)
            unit = weights / norms
            first, *others = (part.gradient(unit, tile) for part in parts)
            by_unit = sum(others, first)
            # For unit = w / |w|, the gradient by w is (by_unit - lengthwise * unit) / |w|, since a longer w changes
            # nothing. The decay adds weight_decay * w, which also lies along `unit`.
            lengthwise = torch.linalg.vecdot(by_unit, unit)[:, None]
            gradient = by_unit.div_(norms).addcmul_(unit, sgd.weight_decay * norms - lengthwise / norms)
            torch.where(keep, gradient.add_(momenta, alpha=sgd.momentum), momenta, out=momenta)
            weights.addcmul_(momenta, keep * rate, value=-sgd.lr)
            step.write(self.weights, tile, weights)
            step.write(self.momenta, tile, momenta)
        overconfidence = torch.cat([part.sweep.overconfidence() for part in parts]).mean()
        self.margin.observe(torch.cat([part.norms for part in parts]), overconfidence, keep)

    def working_bytes(self, batch_size: int, ranks: int) -> int:
        sampling = 20 * len(self.weights) // ranks * (self.config.sample_rate < 1)
        return sampling + sweep_bytes(batch_size, self.weights.shape[1])


class PartialFCConfig(HeadConfig):
    name: str = "partial_fc"
    sample_rate: float = Field(default=0.1, gt=0, le=1)
    conflict: Share | None = None  # a negative with a cosine above this counts as 0; the paper uses 0.4
    # The class weights' own SGD. What is not given follows the run's optimizer.
    lr: float | None = Field(default=None, gt=0)
    momentum: float | None = Field(default=None, ge=0, lt=1)
    weight_decay: float | None = Field(default=None, ge=0)
    identity_share: Share = 0.0
    margin: MarginConfig = MarginConfig()

    def build(self, task: Task) -> Head:
        given = self.model_dump(include=set(SGD._fields), exclude_none=True)
        own, corpus = own_identities(task.identities), task.corpus
        is_planned = task.identities != corpus.identities
        popularity = 0 if is_planned else corpus.counts(np.arange(own.start, own.stop)).sum() / corpus.images
        return PartialFC(task.dim, task.identities, self, task.sgd._replace(**given), task.seed, float(popularity))
