"""Margin cross-entropy as one sweep over tiles of class weights, with no batch x classes matrix.

With p the softmax over a probe's negatives, the gradient of their log-sum-exp is scale * p W. So summing
exp(logit) and exp(logit) W tile by tile yields the loss and its gradient, for two matrix products.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from f2c import distributed
from f2c.ops.margins import MAX_SCALE, CosFace, Margin

_HALF_ROW_SUM = 2**14  # near the top of float16's range, so that small softmax terms do not underflow


def _tile_width(probes: int, on_cpu: bool) -> int:
    """A CPU wants a tile in its cache; a GPU wants few, large kernels."""
    logits, widest = (2**19, 2**12) if on_cpu else (2**25, 2**16)
    return min(max(logits // probes, 256), widest)


def tiles(probes: Tensor, classes: int) -> Iterator[slice]:
    # torch.compile unrolls the loop over tiles, so compiled code uses the wide tiles on a CPU too.
    width = _tile_width(len(probes), probes.is_cpu and not torch.compiler.is_compiling())
    return (slice(start, min(start + width, classes)) for start in range(0, classes, width))


def sweep_bytes(probes: int, dim: int) -> int:
    """About what a sweep needs on this machine, whatever the number of classes."""
    return 4 * (_tile_width(probes, not torch.cuda.is_available()) * (2 * probes + 4 * dim) + 8 * probes * dim)


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    """Return left @ right, computed in the dtype of `right`. Writing to `out` keeps autocast from changing that."""
    out = right.new_empty(len(left), right.shape[1])
    return torch.mm(left.to(right.dtype), right, out=out).to(left.dtype)


def _products(probes: Tensor, weights: Tensor, dead: Tensor | None) -> Tensor:
    """Return probes @ weights.T, with -inf in the columns of `dead` classes."""
    if dead is None:
        return _multiply(probes, weights.T)
    bias = probes.new_zeros(len(weights)).masked_fill_(dead, -math.inf)
    if weights.dtype != probes.dtype:
        return _multiply(probes, weights.T).add_(bias)
    return torch.addmm(bias, probes, weights.T, out=probes.new_empty(len(probes), len(weights)))


def _add_at(tile: Tensor, columns: Tensor, values: Tensor) -> Tensor:
    """Add each row's value at its column, if the tile has that column."""
    if torch.compiler.is_compiling():  # a comparison fuses with its neighbours, and a scatter does not
        is_target = torch.arange(tile.shape[1], device=tile.device) == columns[:, None]
        return tile.add_(torch.where(is_target, values[:, None], 0))
    inside = columns.clamp(0, tile.shape[1] - 1)
    return tile.scatter_add_(1, inside[:, None], values.masked_fill(inside != columns, 0)[:, None])


class Sweep:
    """The loss of unit `probes` [n, dim] against their unit `positives` [n, dim] and any negatives that are added.

    Negative cosines above `conflict` count as 0: they are more likely the same person under another label.
    """

    def __init__(self, probes: Tensor, positives: Tensor, margin: Margin, conflict: float | None = None) -> None:
        self.probes, self.margin, self.conflict = probes, margin, conflict
        self.cosines = (probes * positives).sum(1)
        self._scaled = probes.detach() * margin.scale
        self._shift = max(0.0, margin.largest_scale * margin.largest_negative - MAX_SCALE)
        self._total = probes.new_zeros(len(probes))  # sum of exp(logit)
        self._pull = torch.zeros_like(probes)  # sum of exp(logit) * weight
        self._largest = torch.zeros_like(self._total) - margin.scale

    def add(self, weights: Tensor, own: Tensor, dead: Tensor | None = None) -> None:
        """Add unit `weights` [classes, dim] as negatives.

        Left out are the `dead` [classes], and each probe's `own` [n] row, which may lie outside `weights`.
        The matrix products are in the dtype of `weights`, which may be float16.
        """
        weights = weights.detach()
        for tile in tiles(self.probes, len(weights)):
            logits = self._logits(weights[tile], own - tile.start, None if dead is None else dead[tile])
            torch.maximum(self._largest, logits.amax(1), out=self._largest)
            exponentials, slope = self._exponentials(logits)
            row_sums = exponentials.sum(1)
            self._total += row_sums
            coefficients = exponentials if slope is None else exponentials.mul_(slope)
            if weights.dtype == coefficients.dtype:
                self._pull.addmm_(coefficients, weights[tile])
            else:  # float16 cannot hold exp(logit), so each row is rescaled for the product
                factors = (row_sums / _HALF_ROW_SUM).clamp_min(torch.finfo(row_sums.dtype).tiny)[:, None]
                self._pull.addcmul_(_multiply(coefficients.div_(factors), weights[tile]), factors)

    def join_ranks(self) -> None:
        """Combine sweeps of the same probes over each rank's shard of the classes."""
        distributed.sum_(self._total)
        distributed.sum_(self._pull)
        distributed.max_(self._largest)

    @property
    def hardest(self) -> Tensor:
        """Each probe's largest negative cosine."""
        return self._largest / self.margin.scale

    def overconfidence(self) -> Tensor:
        """For each probe, the softmax's mean logit less the positive's, without the margin.

        It is the slope of the margin-free loss by the log of the scale, so it averages 0 at a calibrated scale.
        """
        total, positive = self._safe_total(), self.margin.scale * self.cosines.detach()
        mean_negative = (self._scaled * (self._pull / total[:, None])).sum(1)
        share_of_negatives = torch.sigmoid(total.log() + self._shift - positive)
        return share_of_negatives * (mean_negative - positive)

    def log_sum_exp(self) -> Tensor:
        """Over each probe's negative logits, with its gradient for the probes."""
        total = self._safe_total()
        gradient = self._pull / total[:, None] * self.margin.scale
        return total.log() + self._shift + ((self.probes - self.probes.detach()) * gradient).sum(1)

    def losses(self, log_sum_exp: Tensor, norms: Tensor | None = None) -> Tensor:
        """Return each probe's cross-entropy."""
        return self.margin.compute_losses(log_sum_exp, self.cosines, norms)

    def weight_gradient(
        self, weights: Tensor, own: Tensor, by_negatives: Tensor, by_positive: Tensor | None = None
    ) -> Tensor:
        """For one tile of the weights that were added.

        `by_negatives` [n] is the loss's derivative by `log_sum_exp`, which each probe spreads over its negatives by
        their softmax shares. `by_positive` [n] is its derivative by `cosines`, which goes to the `own` rows alone.
        """
        exponentials, slope = self._exponentials(self._logits(weights, own, None))
        shares = exponentials.mul_((by_negatives / self._safe_total())[:, None])
        if slope is not None:
            shares.mul_(slope)
        if by_positive is not None:
            _add_at(shares, own, by_positive / self.margin.scale)
        return torch.mm(shares.T, self._scaled, out=torch.empty_like(weights))

    def _safe_total(self) -> Tensor:
        return self._total.clamp_min(torch.finfo(self._total.dtype).tiny)  # a probe may have no negatives

    def _logits(self, weights: Tensor, own: Tensor, dead: Tensor | None) -> Tensor:
        return _add_at(_products(self._scaled, weights, dead), own, torch.full_like(self._total, -math.inf))

    def _exponentials(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """Turn `logits` into exp(margined logit - shift), in place; also return the margined logits' slope."""
        conflicts = None if self.conflict is None else logits > self.conflict * self.margin.scale
        if conflicts is not None:
            logits.masked_fill_(conflicts, 0)
        slope = self.margin.negatives(logits, self.cosines.detach())
        if conflicts is not None:
            slope = ~conflicts if slope is None else slope.masked_fill_(conflicts, 0)
        return (logits.sub_(self._shift) if self._shift else logits).exp_(), slope


class _ThroughWeights(torch.autograd.Function):
    """Passes `log_sum_exp` on, and gives the weights their share of its gradient by a second sweep."""

    @staticmethod
    def forward(ctx: Any, log_sum_exp: Tensor, weights: Tensor, own: Tensor, sweep: Sweep) -> Tensor:
        ctx.save_for_backward(weights, own)
        ctx.sweep = sweep
        return log_sum_exp.clone()

    @staticmethod
    def backward(ctx: Any, by_negatives: Tensor) -> tuple[Tensor, Tensor, None, None]:  # type: ignore[override]
        weights, own = ctx.saved_tensors
        gradient = torch.empty_like(weights)
        for tile in tiles(by_negatives, len(weights)):
            gradient[tile] = ctx.sweep.weight_gradient(weights[tile], own - tile.start, by_negatives)
        return by_negatives, gradient, None, None


def margin_cross_entropy(
    embeddings: Tensor, weights: Tensor, targets: Tensor, margin: Margin | None = None, norms: Tensor | None = None
) -> Tensor:
    """The mean loss of unit `embeddings` [n, dim] over unit class `weights` [classes, dim], for `targets` [n].

    Both take gradients. The arithmetic is at least float32. The default margin is CosFace; AdaFace needs `norms`.
    """
    dtype = torch.promote_types(embeddings.dtype, torch.float32)
    embeddings, weights, targets = embeddings.to(dtype), weights.to(dtype), targets.long()
    sweep = Sweep(embeddings, weights.index_select(0, targets), margin or CosFace())
    sweep.add(weights, targets)
    log_sum_exp = sweep.log_sum_exp()
    if weights.requires_grad:
        log_sum_exp = _ThroughWeights.apply(log_sum_exp, weights, targets, sweep)
    return sweep.losses(log_sum_exp, norms).mean()


def hardest_negatives(probes: Tensor, weights: Tensor, dead: Tensor, count: int) -> Tensor:
    """Each probe's `count` largest cosines with the live `weights`, with gradient; -1 where there are too few."""
    best = probes.new_full((len(probes), count), -math.inf)
    rows = torch.zeros_like(best, dtype=torch.long)
    with torch.no_grad():
        for tile in tiles(probes, len(weights)):
            best, places = torch.cat([best, _products(probes, weights[tile], dead[tile])], 1).topk(count)
            rows = torch.where(places < count, rows.gather(1, places.clamp_max(count - 1)), places - count + tile.start)
    return (probes[:, None] * weights[rows]).sum(2).masked_fill(best.isinf(), -1)
