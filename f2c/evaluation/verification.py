"""TAR at FAR, exactly, from streams of scores that need not fit in memory.

A pair is accepted when its score is at least the threshold. The threshold for a FAR is the lowest that accepts at
most that share of the impostor pairs, so tied scores fall on the side of rejection.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from f2c.evaluation.impostors import Impostors
from f2c.evaluation.jackknife import GROUPS, groups_of, standard_error
from f2c.evaluation.result import NO_PAIRS, Estimate, Pairs, Result, join
from f2c.evaluation.roc import Roc

_WORST, _BINS = 12, 80


def lowest_thresholds(ranked: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """The lowest thresholds that let at most `allowed` of the descending scores through."""
    if not len(ranked):
        return np.full(len(allowed), np.inf, np.float32)
    return np.nextafter(ranked[np.minimum(allowed, len(ranked) - 1)], np.float32(np.inf))


def _thresholds_without_each_group(top: Pairs, sample: Pairs, groups: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """[groups, FARs]. Fewer impostor pairs are left, by a share that the sample gives, and so fewer are allowed."""
    thresholds = np.full((GROUPS, len(allowed)), np.nan, np.float32)
    top_sides, sample_sides = (np.stack([groups[pairs.left], groups[pairs.right]]) for pairs in (top, sample))
    for group in np.unique(groups):
        share_left = (sample_sides != group).all(0).sum() / max(1, len(sample.scores))
        ranked = top.scores[(top_sides != group).all(0)]
        thresholds[group] = lowest_thresholds(ranked, (allowed * share_left).astype(int))
    return thresholds


class _Genuine:
    """What is kept of the genuine pairs: each group's count between `thresholds`, a histogram, and the lowest few."""

    def __init__(self, thresholds: np.ndarray, groups: np.ndarray, edges: np.ndarray) -> None:
        self._levels = np.union1d(thresholds[~np.isnan(thresholds)], [-np.inf]).astype(np.float32)
        self._counts, self._groups = np.zeros((GROUPS, len(self._levels)), int), groups
        self._edges, self.histogram, self.lowest = edges, np.zeros(_BINS), NO_PAIRS

    def __len__(self) -> int:
        return int(self._counts.sum())

    def add(self, pairs: Pairs) -> None:
        level = np.searchsorted(self._levels, pairs.scores, side="right") - 1
        np.add.at(self._counts, (self._groups[pairs.left], level), 1)
        self.histogram += np.histogram(pairs.scores.clip(self._edges[0], self._edges[-1]), self._edges)[0]
        self.lowest = join([self.lowest, pairs]).lowest(_WORST)

    def tar(self, thresholds: np.ndarray, without: int | None = None) -> np.ndarray:
        counts = self._counts.sum(0) - (0 if without is None else self._counts[without])
        if not counts.any() or np.isnan(thresholds).any():
            return np.full(len(thresholds), np.nan)
        accepted = counts[::-1].cumsum()[::-1]
        return accepted[np.searchsorted(self._levels, thresholds)] / accepted[0]


def verify(impostors: Impostors, genuine_pairs: Iterable[Pairs], identities: np.ndarray) -> Result:
    """Score the genuine pairs against thresholds from the `impostors`. `identities` labels the pairs' rows."""
    groups, top, sample = groups_of(identities), impostors.ranked(), impostors.sample()
    allowed = np.array([impostors.total // 10**decade for decade in impostors.decades])
    plotted = np.unique(np.geomspace(1, max(allowed[0], 1), 100).astype(int))  # numbers of false accepts
    thresholds, on_plot = lowest_thresholds(top.scores, allowed), lowest_thresholds(top.scores, plotted)
    without = _thresholds_without_each_group(top, sample, groups, allowed)

    edges = np.linspace(sample.scores.min(initial=-1), top.scores.max(initial=1), _BINS + 1, dtype=np.float32)
    genuine = _Genuine(np.concatenate([thresholds, on_plot, without.ravel()]), groups, edges)
    roc = Roc(top, sample, impostors.total, groups)
    for pairs in genuine_pairs:
        genuine.add(pairs)
        roc.add_genuine(pairs)
    replicates = np.array([genuine.tar(without[group], group) for group in range(GROUPS)])

    def by_far(values: Iterable[Any]) -> dict[str, float | None]:
        return {
            f"1e-{decade}": float(value) if count and value is not None and not np.isnan(value) else None
            for decade, count, value in zip(impostors.decades, allowed, values, strict=True)
        }

    result = Result(
        metrics={
            "tar_at_far": by_far(genuine.tar(thresholds)),
            "tar_standard_error": by_far(map(standard_error, replicates.T)),
            "threshold_at_far": by_far(thresholds),
            "threshold_standard_error": by_far(map(standard_error, without.T)),
            "genuine_pairs": len(genuine),
            "impostor_pairs": impostors.total,
        },
        roc=(plotted / max(1, impostors.total), np.nan_to_num(genuine.tar(on_plot))),
        histograms={
            "genuine": (edges, genuine.histogram / max(1, len(genuine))),
            "impostor": (edges, np.histogram(sample.scores, edges)[0] / max(1, len(sample.scores))),
        },
        false_accepts=top.take(np.arange(min(_WORST, len(top.scores)))),
        false_rejects=genuine.lowest.take(np.argsort(genuine.lowest.scores)),
    )
    for (far, tar), column in zip(result.metrics["tar_at_far"].items(), replicates.T, strict=True):
        if tar is not None:
            result.estimates[f"tar_at_far_{far}"] = Estimate(tar, column)
    for name, (value, column) in roc.figures().items():
        result.add(name, value, column)
    return result
