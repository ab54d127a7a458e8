"""Arithmetic on more vectors than fit in memory, a block of rows at a time."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

type Block = tuple[np.ndarray, np.ndarray]  # numbers of images or of identities, and a vector for each
BLOCK_ROWS = 2**14


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)


def cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Row by row. mypy takes minutes over `np.vecdot`'s overloads where its arguments are indexed in place."""
    return np.vecdot(first, second)


def spaced(count: int, most: int) -> np.ndarray:
    """At `most` so many of the numbers below `count`, evenly spaced."""
    return np.arange(min(count, most)) * count // max(1, min(count, most))


def blocks(count: int) -> Iterator[slice]:
    return (slice(start, min(start + BLOCK_ROWS, count)) for start in range(0, count, BLOCK_ROWS))


def sums_by_label(labelled: Iterable[Block]) -> Iterator[Block]:
    """Each label once, with the sum of its vectors. These must come one after another, in one block or several."""
    unfinished: Block | None = None  # the last label, which may go on in the next block
    for labels, vectors in labelled:
        if unfinished:
            labels, vectors = np.concatenate([unfinished[0], labels]), np.concatenate([unfinished[1], vectors])
        starts = np.flatnonzero(np.append(True, labels[1:] != labels[:-1]))
        sums = np.add.reduceat(vectors, starts)
        yield labels[starts[:-1]], sums[:-1]
        unfinished = labels[-1:], sums[-1:]
    if unfinished:
        yield unfinished


class Scratch:
    """Makes arrays that live in nameless files in `folder`. The system keeps as much of them in memory as it can."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        if not size:
            return np.zeros(shape, dtype)
        with tempfile.TemporaryFile(dir=self._folder) as file:
            os.posix_fallocate(file.fileno(), 0, size)  # else a full disk would be a SIGBUS
            return np.asarray(np.memmap(file, dtype, "r+", shape=shape))

    def collect(self, parts: Iterable[np.ndarray]) -> np.ndarray:
        """`np.concatenate`, of at least one part."""
        with tempfile.TemporaryFile(dir=self._folder) as file:
            rows = 0
            for part in parts:
                rows += len(part)
                file.write(part.tobytes())
            file.flush()
            return np.asarray(np.memmap(file, part.dtype, "r+", shape=(rows, *part.shape[1:]))) if rows else part

    def table(self, count: int, function: Callable[[slice], np.ndarray]) -> np.ndarray:
        """What `function` gives for each block of `count` rows, one after another."""
        return self.collect(map(function, blocks(count)))

    def grouped(self, keys: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The places in `keys`, ordered by their key, and where each of the `count` keys starts: a counting sort."""
        starts, order = self.zeros((count + 1,), np.int64), self.zeros((len(keys),), np.int64)
        for block in blocks(len(keys)):
            np.add.at(starts[1:], keys[block], 1)
        np.cumsum(starts, out=starts)
        filled = self.table(count, lambda block: starts[block])
        for block in blocks(len(keys)):
            places = np.argsort(keys[block], kind="stable")
            ordered = keys[block][places]
            nth = np.arange(len(places)) - np.searchsorted(ordered, ordered)
            order[filled[ordered] + nth] = places + block.start
            np.add.at(filled, ordered, 1)
        return order, starts
