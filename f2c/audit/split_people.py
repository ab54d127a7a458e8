"""People who are under two names.

A high cosine is poor evidence of that. A net crowds together the kinds of people that it has seen little of, and
spreads out the rest. So two identities must be much nearer to each other than either is to its other neighbours.

Let an identity's gap be log(distance to its k-th neighbour / distance to its nearest). By chance, about
k * exp(-g / spread) of the identities have a gap above g, and the further neighbours give the spread, by Hill's
estimate. The largest gaps are listed for as long as nine in ten of them should be more than chance.
"""

import numpy as np

from f2c.audit.embedded import Embedded, where
from f2c.audit.findings import Finding
from f2c.search.vectors import cosines, spaced

_NEIGHBOURS = 8  # k. A person with more than half as many names is harder to find.
_FALSE_SHARE, _SAMPLE = 0.1, 100_000


def _log_distances(scores: np.ndarray) -> np.ndarray:
    return np.log((1 - scores).clip(1e-6, 2))


def _spread(scores: np.ndarray) -> float:
    """From each identity's cosines with itself and its neighbours, nearest first."""
    k = scores.shape[1] - 1
    further = np.arange(k // 2, k)
    steps = np.diff(_log_distances(scores[spaced(len(scores), _SAMPLE)]))
    return max(float((further * steps[:, further]).mean()), 1e-6)


def _standing_out(data: Embedded) -> tuple[np.ndarray, np.ndarray]:
    """Some identities, and the nearest other one to each."""
    count, table = len(data.counts), data.scratch.table
    k = min(_NEIGHBOURS, count - 1)
    scores, found = data.identities.search(data.centres, k + 1, visits=16)
    nearest = table(count, lambda ids: np.where(found[ids, 0] == np.r_[ids], found[ids, 1], found[ids, 0]))

    def gaps_of(ids: slice) -> np.ndarray:
        furthest = (_log_distances(scores[ids, -1]) + _log_distances(scores[nearest[ids], -1])) / 2
        return furthest - _log_distances(scores[ids, 1])

    gaps, spread = table(count, gaps_of), _spread(scores)
    suspects = where(count, lambda ids: gaps[ids] > spread * np.log(k / _FALSE_SHARE))
    suspects = suspects[np.argsort(-gaps[suspects])]
    by_chance, places = count * k * np.exp(-gaps[suspects] / spread), np.arange(1, len(suspects) + 1)
    listed = suspects[: places[by_chance <= _FALSE_SHARE * places].max(initial=0)]
    return listed, nearest[listed]


def _above(data: Embedded, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    nearest, scores = data.closest
    listed = where(len(scores), lambda ids: scores[ids] > threshold)
    return listed, nearest[listed]


def split_people(data: Embedded, threshold: float | None) -> list[Finding]:
    """The suspect is the name with fewer images. A `threshold` on their mean cosine takes the place of the gap."""
    firsts, seconds = _standing_out(data) if threshold is None else _above(data, threshold)
    scores, findings = cosines(data.means[firsts], data.means[seconds]), {}
    for score, *pair in sorted(zip(scores.tolist(), firsts.tolist(), seconds.tolist(), strict=True)):
        smaller, larger = sorted(pair, key=lambda label: (data.counts.item(label), -label))
        findings[smaller] = Finding(score, data.picture(smaller), data.picture(larger))
    return sorted(findings.values(), reverse=True)
