"""A dataset's embeddings, and the centres of its identities."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from f2c.data.store.dataset import ImageSet
from f2c.search.neighbours import Neighbours
from f2c.search.vectors import Scratch, blocks, cosines, sums_by_label, unit

_SAMPLE = 500_000  # values that stand for any more, in a median
_LEAST_WEIGHT = 0.05  # so that an identity has a centre even if none of its images is trusted


class Embedded:
    """The unit `vectors` of these `rows` of `source`. Whatever has a row for each image or identity is in `scratch`.

    Scores between identities are mean cosines between their images, which unlike cosines between templates do not grow
    with the number of images. An image counts in its identity's mean by its `trust`, if a run has recorded that.
    """

    def __init__(
        self, source: ImageSet, rows: np.ndarray, vectors: np.ndarray, scratch: Scratch, trust: np.ndarray | None = None
    ) -> None:
        self.source, self.rows, self.vectors, self.scratch = source, rows, vectors, scratch
        stored = scratch.table(len(rows), lambda block: source.labels.take(rows[block]))
        self.members, starts = scratch.grouped(stored, len(source.names))
        # Identities with no usable image are dropped, and the others are numbered again.
        ends: np.ndarray = starts[1:]
        present = scratch.table(len(ends), lambda ids: ids.start + np.flatnonzero(ends[ids] > starts[ids]))
        self.labels = scratch.table(len(rows), lambda block: np.searchsorted(present, stored[block]))
        self.starts = scratch.table(len(present), lambda ids: starts.take(present[ids]))
        self.counts = scratch.table(len(present), lambda ids: ends.take(present[ids]) - self.starts[ids])
        self._trust = trust
        in_order = (self.members[block] for block in blocks(len(rows)))
        sums = sums_by_label((self.labels[images], self._weighted(images)) for images in in_order)
        table = scratch.collect(np.c_[total[:, :-1] / total[:, -1:], total[:, -1]] for _, total in sums)
        self.means, self._masses = table[:, :-1], table[:, -1]

    def _weighted(self, images: np.ndarray | slice) -> np.ndarray:
        """Each vector times its weight, and then that weight."""
        vectors = self.vectors[images]
        trust = np.ones(len(vectors)) if self._trust is None else self._trust[self.rows[images]]
        weights = trust.astype(np.float32).clip(_LEAST_WEIGHT)[:, None]
        return np.c_[weights * vectors, weights]

    def mean_of_others(self, images: np.ndarray | slice) -> np.ndarray:
        """For each image, the mean of its identity's other images; NaN if it has none."""
        labels, own = self.labels[images], self._weighted(images)
        masses = self._masses[labels, None]
        others = np.where(self.counts[labels, None] > 1, masses - own[:, -1:], np.nan)
        return (masses * self.means[labels] - own[:, :-1]) / others

    def picture(self, identity: int) -> int:
        """The row of the identity's most typical image."""
        start = self.starts.item(identity)
        images = self.members[start : start + min(self.counts.item(identity), 100)]
        return self.rows.item(images.item(np.argmax(self.own_scores[images]).item()))

    @cached_property
    def own_scores(self) -> np.ndarray:
        """Each image's mean cosine with its identity's other images."""
        return self.scratch.table(
            len(self.rows), lambda block: cosines(self.vectors[block], self.mean_of_others(block))
        )

    @cached_property
    def usual_score(self) -> float:
        """Between one person's images."""
        return float(np.nanmedian(_sample(self.own_scores)))

    @cached_property
    def centres(self) -> np.ndarray:
        """The `means`, at unit length."""
        return self.scratch.table(len(self.means), lambda ids: unit(self.means[ids]))

    @cached_property
    def identities(self) -> Neighbours:
        return Neighbours(self.centres, self.scratch)

    def nearest(
        self, queries: np.ndarray, own: Sequence[int] | np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each query, the best-matching identity other than its `own`, and their score."""
        candidates = self.identities.search(queries, 4, visits=16)[1]
        best, best_scores = (self.scratch.zeros((len(queries),), kind) for kind in (np.int64, np.float32))
        for block in blocks(len(queries)):
            found = candidates[block]
            scores = np.stack([cosines(queries[block], self.means[column]) for column in found.T], 1)
            excluded = -1 if own is None else np.reshape(own[block], (-1, 1))
            unfit = (found < 0) | (found == excluded)
            scores[unfit] = -1
            rows, columns = np.arange(len(found)), scores.argmax(1)
            best[block] = found[rows, columns]
            best_scores[block] = scores[rows, columns]
        return best, best_scores

    @cached_property
    def closest(self) -> tuple[np.ndarray, np.ndarray]:
        return self.nearest(self.means, range(len(self.means)))

    def threshold(self) -> float:
        """An outlier among nearest strangers' scores (Tukey's fence), and at least halfway to one person's score."""
        low, middle, high = np.percentile(_sample(self.closest[1]), [25, 50, 75])
        return float(max(high + 1.5 * (high - low), (middle + self.usual_score) / 2))


def _sample(values: np.ndarray) -> np.ndarray:
    return values if len(values) <= _SAMPLE else values[np.random.default_rng(0).integers(len(values), size=_SAMPLE)]


def where(count: int, condition: Callable[[slice], np.ndarray]) -> np.ndarray:
    """Those of `count` rows that meet a `condition`, which takes a block of them."""
    return np.concatenate([block.start + np.flatnonzero(condition(block)) for block in blocks(count)])
