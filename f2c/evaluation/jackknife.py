"""Standard errors over people. Pairs that share a person are not independent, so people are the unit.

They are split into groups, and a figure is worked out again without each group. Those values are its replicates.
"""

import numpy as np

GROUPS = 20


def groups_of(identities: np.ndarray) -> np.ndarray:
    return (identities % GROUPS).astype(np.int8)


def standard_error(replicates: np.ndarray) -> float | None:
    """A replicate is NaN if its group is empty, or if nothing is left without it."""
    replicates = replicates[np.isfinite(replicates)]
    return float(np.sqrt((len(replicates) - 1) * replicates.var())) if len(replicates) > 2 else None


def replicates_of_mean(values: np.ndarray, groups: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """`values` count `weights` times each, or once."""
    weights = np.ones(len(values)) if weights is None else weights
    sums, counts = np.bincount(groups, values * weights), np.bincount(groups, weights)
    with np.errstate(invalid="ignore"):
        return np.where(counts > 0, (sums.sum() - sums) / (counts.sum() - counts), np.nan)
