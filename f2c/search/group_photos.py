"""Which face in a labelled photograph is its person's? The one that their other photographs show too."""

from collections.abc import Container, Iterable, Iterator

import numpy as np

from f2c.images.decode import BadImage
from f2c.images.detect import NoFace
from f2c.search.vectors import Block

_HEAD_START, _CLEAR_LEAD = 0.1, 0.15  # in cosine: of the main face, and of the chosen one over the next
_MOST_FACES = 512  # of one person's photographs that wait to be compared


def by_person(faces: Iterable[Block], labels: np.ndarray) -> Iterator[Block]:
    """The same faces, in blocks that keep each person's together. A photograph's faces are never divided."""
    waiting: Block | None = None
    for rows, vectors in faces:
        if waiting:
            rows, vectors = np.concatenate([waiting[0], rows]), np.concatenate([waiting[1], vectors])
        last = np.flatnonzero(labels[rows] != labels[rows[-1]]).max(initial=-1) + 1
        if len(rows) - last > 2 * _MOST_FACES:
            last = np.argmax(rows == rows[-_MOST_FACES])
        if last:
            yield rows[:last], vectors[:last]
        waiting = rows[last:], vectors[last:]
    if waiting:
        yield waiting


def _agreement(faces: np.ndarray, others: np.ndarray, photographs: np.ndarray) -> np.ndarray:
    """For each of `faces`, the mean over the other `photographs` of its cosine with the nearest face there."""
    if not len(others):
        return np.zeros(len(faces))
    starts = np.flatnonzero(np.diff(photographs, prepend=-1))
    return np.maximum.reduceat(faces @ others.T, starts, axis=1).mean(1)


def own_faces(block: Block, labels: np.ndarray, poor: Container[int], rejected: dict[int, BadImage]) -> np.ndarray:
    """A mask of one face for each photograph, whose main face comes first. One that stays in doubt is `rejected`."""
    rows, vectors = block
    kept, sound = np.ones(len(rows), bool), np.array([place not in poor for place in range(len(rows))])
    for row in np.unique(rows[1:][rows[1:] == rows[:-1]]).tolist():
        places, others = np.flatnonzero(rows == row), sound & (labels[rows] == labels[row]) & (rows != row)
        scores = _agreement(vectors[places], vectors[others], rows[others])
        scores[0] += _HEAD_START
        kept[places] = False
        if scores.max() - np.sort(scores)[-2] >= _CLEAR_LEAD:
            kept[places[scores.argmax()]] = True
        else:
            rejected[row] = NoFace("it has several faces, and no other photograph shows which is this person's")
    return kept
