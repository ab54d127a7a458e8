"""Finding faults in a dataset from its embeddings. Each finding is two images to look at, and a score."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from f2c.audit.embedded import Embedded, where
from f2c.images.preprocess import Preprocess
from f2c.progress import Progress
from f2c.search.neighbours import Neighbours
from f2c.search.vectors import cosines, unit

_BLOCK, _THUMBNAIL = 256, Preprocess((32, 32))
_COPY_COSINE, _COPY_CORRELATION = 0.9, 0.985  # the least, between two copies' embeddings and their thumbnails


class Finding(NamedTuple):
    score: float
    suspect: int  # a row of the audited images
    other: int  # a row of the same images, or of the test set's
    certain: bool = True  # for a wrong label: whether `other` surely shows the same person


def duplicates(data: Embedded, leaving: Callable[[int], bool]) -> list[Finding]:
    """Copies of a picture, also when they were resized or compressed again, each beside the one that is to stay.

    That is the earliest which is not `leaving` for another reason.
    """

    def thumbnails(rows: np.ndarray) -> np.ndarray:
        pixels = np.array([_THUMBNAIL.frame(data.source.read(row)).ravel() for row in rows.tolist()], np.float32)
        return unit(pixels - (pixels.mean(1, keepdims=True) - 1e-3))

    scores, found = Neighbours(data.vectors, data.scratch).search(data.vectors, 3, visits=2)

    def close_pairs(block: slice) -> np.ndarray:
        images, neighbours = np.arange(block.start, block.stop), found[block]
        close = (scores[block] >= _COPY_COSINE) & (neighbours != images[:, None])
        first, second = block.start + close.nonzero()[0], neighbours[close]
        lists_first = found[second] == first[:, None]
        listed_by_other = (lists_first & (scores[second] >= _COPY_COSINE)).any(1)
        once = (first < second) | ~listed_by_other
        ordered = np.sort([first, second], 0).T
        return data.rows.take(ordered[once])

    pairs = data.scratch.table(len(found), close_pairs)
    copies: list[Finding] = []
    with Progress("duplicates", len(pairs)) as progress:
        for start in range(0, len(pairs), _BLOCK):
            block = pairs[start : start + _BLOCK]
            likenesses = cosines(thumbnails(block[:, 0]), thumbnails(block[:, 1]))
            for (earlier, later), likeness in zip(block.tolist(), likenesses.tolist(), strict=True):
                if likeness >= _COPY_CORRELATION:
                    copies.append(Finding(likeness, later, earlier))
            progress.advance(len(block))
    return sorted(_all_but_one(copies, leaving), reverse=True)


def _all_but_one(copies: list[Finding], leaving: Callable[[int], bool]) -> Iterator[Finding]:
    likeness = {row: copy.score for copy in copies for row in (copy.suspect, copy.other)}
    node = {row: number for number, row in enumerate(likeness)}
    links = [[node[copy.suspect] for copy in copies], [node[copy.other] for copy in copies]]
    graph = csr_array((np.ones(len(copies)), links), (len(node) + 1,) * 2)
    picture = dict(zip(likeness, connected_components(graph, directed=False)[1], strict=False))
    staying: dict[int, int] = {}
    for row in sorted(likeness, key=lambda row: (leaving(row), row)):
        if staying.setdefault(picture[row], row) != row:
            yield Finding(likeness[row], row, staying[picture[row]])


def shared_people(data: Embedded, test: Embedded, threshold: float) -> list[Finding]:
    best, scores = test.nearest(data.means)
    shared = where(len(scores), lambda block: scores[block] > threshold)
    return sorted((Finding(scores.item(i), data.picture(i), test.picture(best.item(i))) for i in shared), reverse=True)
