"""How many enrolled people a search misses (FNIR), where it names a given share of strangers (FPIR)."""

import numpy as np

from f2c.evaluation.jackknife import GROUPS
from f2c.evaluation.result import Result
from f2c.evaluation.verification import lowest_thresholds

_DECADES = range(1, 5)  # FPIR 1e-1 to 1e-4


def _fnir(found: np.ndarray, strangers: np.ndarray, decade: int) -> tuple[float, float]:
    """The share of mated probes that is missed where 10^-decade of the strangers is named, and that threshold."""
    if not len(found) or not len(strangers):
        return np.nan, np.nan
    threshold = lowest_thresholds(-np.sort(-strangers), np.array([len(strangers) // 10**decade]))[0]
    return float((found < threshold).mean()), float(threshold)


def add_open_set(result: Result, scores: np.ndarray, mated: np.ndarray, groups: np.ndarray) -> None:
    """`scores` has a stranger's best score; a mated probe's if that is with a mate; and otherwise -inf."""
    for decade in (decade for decade in _DECADES if (~mated).sum() >= 10**decade):
        replicates = np.full(GROUPS, np.nan)
        for group in np.unique(groups):
            replicates[group] = _fnir(scores[mated & (groups != group)], scores[~mated & (groups != group)], decade)[0]
        fnir, threshold = _fnir(scores[mated], scores[~mated], decade)
        result.add(f"fnir_at_fpir_1e-{decade}", fnir, replicates)
        result.metrics[f"threshold_at_fpir_1e-{decade}"] = threshold
