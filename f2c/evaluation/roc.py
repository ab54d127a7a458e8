"""The whole ROC, from streams of scores: its equal error rate and the area under it."""

import numpy as np

from f2c.evaluation.jackknife import GROUPS
from f2c.evaluation.result import Pairs

_EXACT = 500_000  # the highest impostor scores that count one by one; a sample stands for any others
_LEVELS = 20_000


def _summary(impostors: np.ndarray, genuine: np.ndarray) -> tuple[float, float]:
    """EER and AUC, given how many scores of each kind are in each bin, from the highest bin down."""
    if impostors.sum() <= 0 or genuine.sum() <= 0:
        return np.nan, np.nan
    far, tar = (np.append(0, counts.cumsum()) / counts.sum() for counts in (impostors, genuine))
    return float(np.interp(1, far + tar, far)), float(np.trapezoid(tar, far))


class Roc:
    """Counts scores at, and between, levels taken from the impostors'. With few impostors, each is a level."""

    def __init__(self, top: Pairs, sample: Pairs, total: int, groups: np.ndarray) -> None:
        top, self._groups = top.take(slice(_EXACT)), groups
        parts = [(top, 1.0)]
        if len(top.scores) < total:
            top = top.take(top.scores > top.scores[-1])  # some that tie with the last may not have been kept
            rest = sample.take(sample.scores < top.scores.min(initial=np.inf))
            parts = [(top, 1.0), (rest, (total - len(top.scores)) / max(1, len(rest.scores)))]
        distinct = [np.unique(pairs.scores) for pairs, _ in parts]
        self._levels = np.unique(np.concatenate([each[:: 1 + len(each) // _LEVELS] for each in distinct]))
        self._impostors, self._genuine = np.zeros((2, GROUPS + 1, 2 * len(self._levels) + 1))
        for pairs, weight in parts:
            self._impostors += weight * self._count(pairs)

    def add_genuine(self, pairs: Pairs) -> None:
        self._genuine += self._count(pairs)

    def _count(self, pairs: Pairs) -> np.ndarray:
        """[groups + 1, bins]: the pairs that have someone of each group in them, and then all pairs."""
        bins = np.searchsorted(self._levels, pairs.scores) + np.searchsorted(self._levels, pairs.scores, "right")
        left, right, counts = self._groups[pairs.left], self._groups[pairs.right], np.zeros_like(self._genuine)
        np.add.at(counts, (left, bins), 1)
        counts[-1] = counts.sum(0)
        np.add.at(counts, (right[left != right], bins[left != right]), 1)
        return counts[:, ::-1]

    def figures(self) -> dict[str, tuple[float, np.ndarray]]:
        """Each with its replicates."""
        impostors, genuine = self._impostors, self._genuine
        eer, auc = _summary(impostors[-1], genuine[-1])
        without = np.full((GROUPS, 2), np.nan)
        for group in np.unique(self._groups):
            without[group] = _summary(impostors[-1] - impostors[group], genuine[-1] - genuine[group])
        return {"eer": (eer, without[:, 0]), "auc": (auc, without[:, 1])}
