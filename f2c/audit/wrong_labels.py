"""Images that are under the wrong name.

No cosine is wrong in itself: that depends on the model. So a sample of the images is given random labels, to see how
wrong labels score. About as many real scores lie below that sample's median as half of the wrong labels, which says
how many there are. The worst images are then listed for as long as nine in ten of them should be wrong.
"""

from typing import NamedTuple

import numpy as np

from f2c.audit.embedded import Embedded, where
from f2c.audit.findings import Finding
from f2c.search.vectors import cosines, spaced, unit

_PLANTED, _PRECISION = 10_000, 0.9


class _Fits(NamedTuple):
    """For some images, their cosines with their own identity's centre and with the nearest other one."""

    own: np.ndarray
    best: np.ndarray
    rival: np.ndarray  # that other identity


def _own_fits(data: Embedded, images: np.ndarray | slice) -> np.ndarray:
    return cosines(data.vectors[images], unit(data.mean_of_others(images)))


def _fits(data: Embedded, images: np.ndarray) -> _Fits:
    queries = data.scratch.table(len(images), lambda block: data.vectors.take(images[block], 0))
    scores, found = data.identities.search(queries, 2, visits=16)
    other = np.arange(len(images)), (found[:, 0] == data.labels[images]).astype(int)
    own = data.scratch.table(len(images), lambda block: _own_fits(data, images[block]))
    return _Fits(own, scores[other], found[other])


def _limit(scores: np.ndarray, planted: np.ndarray) -> float:
    """The highest score up to which the `_PRECISION` should hold."""
    limits = np.sort(planted)
    below = np.searchsorted(np.sort(scores), limits, side="right")
    wrong = 2 * (below[len(limits) // 2] + 1)  # Storey's estimate. Without the 1, a single fault would often be missed.
    precise = wrong * np.linspace(0, 1, len(limits)) >= _PRECISION * below
    return float(limits[precise].max(initial=-np.inf))


def mislabelled(data: Embedded) -> list[Finding]:
    """Each is beside the identity that fits it best. Its score is how much better than its own that is."""
    sample = np.resize(spaced(len(data.labels), _PLANTED), _PLANTED)
    others = np.random.default_rng(0).integers(1, len(data.counts), _PLANTED)
    planted = cosines(data.vectors[sample], unit(data.means[(data.labels[sample] + others) % len(data.counts)]))
    usual, like_a_stranger = _fits(data, sample), np.percentile(planted, 99)
    suspects = where(len(data.labels), lambda block: _own_fits(data, block) < like_a_stranger)
    typical = np.nanmedian(usual.own) if np.isfinite(usual.own).any() else -1
    if not len(suspects) or typical < np.percentile(planted, 90):  # then the model is at fault, and not the labels
        return []

    own, best, rival = _fits(data, suspects)
    wrong = own - best <= _limit(own - best, planted - np.fmax(usual.own, usual.best))
    # An outsider fits nobody else either. Only a good model tells that from a poor photograph, and not in a pair.
    if typical > 1.5 * np.percentile(planted, 99.9):
        several = data.counts[data.labels[suspects]] > 2
        wrong |= several & (own <= _limit(own[several], planted))
    at_home = usual.best[usual.own > usual.best]  # how near a stranger's centre comes by chance
    certain = best > (np.percentile(at_home, 99) if len(at_home) else np.inf)
    listed = np.flatnonzero(wrong & (best > own) & (rival >= 0))
    findings = (
        Finding((best[i] - own[i]).item(), data.rows.item(suspects[i]), data.picture(rival[i]), certain.item(i))
        for i in listed
    )
    return sorted(findings, reverse=True)
