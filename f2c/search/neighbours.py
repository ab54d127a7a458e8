"""Nearest neighbours among unit vectors, through faiss: on a GPU where faiss has one."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from f2c.cores import usable_cores
from f2c.errors import UserError
from f2c.progress import say
from f2c.search.vectors import Block, Scratch, blocks

try:
    import faiss
except ImportError:
    raise UserError('faiss is not installed. Install f2c with an extra: pip install ".[cpu]", or ".[gpu]".') from None

TARGET_RECALL = 0.99
EXACT_LIMIT = 100_000  # vectors, in `Neighbours`
_BLOCK, _QUERIES = 2**16, 500
type FaissIndex = Any


def on_device(index: FaissIndex) -> FaissIndex:
    """A copy on a GPU, if faiss has one with room for it. Else the index itself, which the CPU then searches."""
    try:
        return faiss.index_cpu_to_all_gpus(index, ngpu=1) if faiss.get_num_gpus() else index
    except (RuntimeError, MemoryError) as error:
        say(f"The GPU cannot hold these {index.ntotal:,} vectors, so the CPU searches them ({str(error)[:200]}).")
        return index


def use_every_core() -> None:
    """For a rank that works alone: torchrun gives each one thread."""
    faiss.omp_set_num_threads(usable_cores())


def add(index: FaissIndex, vectors: np.ndarray, first_id: int = 0) -> None:
    for start in range(0, len(vectors), _BLOCK):
        block = np.ascontiguousarray(vectors[start : start + _BLOCK], np.float32)
        index.add_with_ids(block, np.arange(len(block)) + first_id + start)


def stored(index: FaissIndex) -> Iterator[Block]:
    """The ids and vectors in an index from `exact` or `approximate`. The vectors are views, until it next changes."""
    if isinstance(index, faiss.IndexIDMap):
        flat: FaissIndex = faiss.downcast_index(index.index)
        if len(ids := faiss.vector_to_array(index.id_map)):
            vectors = faiss.rev_swig_ptr(flat.get_xb(), len(ids) * index.d).reshape(-1, index.d)
            yield from ((ids[block], vectors[block]) for block in blocks(len(ids)))
        return
    lists = index.invlists
    for number in filter(lists.list_size, range(index.nlist)):
        size = lists.list_size(number)
        codes = faiss.rev_swig_ptr(lists.get_codes(number), size * lists.code_size)
        yield faiss.rev_swig_ptr(lists.get_ids(number), size), codes.view(np.float32).reshape(size, -1)


def exact(vectors: np.ndarray) -> FaissIndex:
    flat = faiss.IndexFlatIP(vectors.shape[1])
    flat.codes.resize(4 * vectors.size)  # reserves the room: growing by doubling would need it twice over
    flat.codes.resize(0)
    index = faiss.IndexIDMap(flat)
    add(index, vectors)
    return index


def _clustered(vectors: np.ndarray) -> FaissIndex:
    """An empty inverted index, whose lists are clusters of `vectors`."""
    rng, (count, dim) = np.random.default_rng(0), vectors.shape
    lists = max(1, min(round(math.sqrt(count)), count // 40))
    index: FaissIndex = faiss.index_factory(dim, f"IVF{lists},Flat", faiss.METRIC_INNER_PRODUCT)
    index.cp.min_points_per_centroid = 1
    trained = on_device(index)
    trained.train(vectors[np.sort(rng.choice(count, min(count, 64 * lists), replace=False))])
    return index if trained is index else faiss.index_gpu_to_cpu(trained)


class Neighbours:
    """For many queries at once. Among many `vectors`, a query visits only its nearest clusters.

    A cluster meets its visitors in matrix products, which is several times faster than an index's scan. Whatever has a
    row for each vector or query is kept in `scratch`.
    """

    def __init__(self, vectors: np.ndarray, scratch: Scratch) -> None:
        self._vectors, self._scratch = vectors, scratch
        self._index = on_device(exact(vectors)) if len(vectors) <= EXACT_LIMIT else _clustered(vectors)
        self._members = None if len(vectors) <= EXACT_LIMIT else self._by_cluster(vectors, 1)

    def _by_cluster(self, vectors: np.ndarray, visits: int) -> list[np.ndarray]:
        """For each cluster, the places in [vectors, visits] that name it."""
        nearest = self._scratch.table(len(vectors), lambda block: self._index.quantizer.assign(vectors[block], visits))
        order, starts = self._scratch.grouped(nearest.ravel(), self._index.nlist)
        return np.split(order, starts[1:-1])

    def search(self, queries: np.ndarray, count: int, visits: int) -> tuple[np.ndarray, np.ndarray]:
        """Each query's `count` best scores and their rows, or -1."""
        best, found = (self._scratch.zeros((len(queries), count), kind) for kind in (np.float32, np.int64))
        if self._members is None:
            for block in blocks(len(queries)):
                best[block], found[block] = self._index.search(queries[block], count)
            return best, found
        best[:], found[:], visits = -np.inf, -1, min(visits, len(self._members))
        for members, visitors in zip(self._members, self._by_cluster(queries, visits), strict=True):
            for some_members, some_visitors in product(blocks(len(members)), blocks(len(visitors))):
                rows, asking = members[some_members], visitors[some_visitors] // visits
                scores, places = faiss.knn(
                    queries[asking], self._vectors[rows], min(count, len(rows)), faiss.METRIC_INNER_PRODUCT
                )
                scores, places = np.c_[best[asking], scores], np.c_[found[asking], rows[places]]
                top = np.argsort(-scores, 1, kind="stable")[:, :count]
                best[asking], found[asking] = np.take_along_axis(scores, top, 1), np.take_along_axis(places, top, 1)
        return best, found


def approximate(vectors: np.ndarray) -> tuple[FaissIndex, float]:
    """An inverted index that visits as few lists as reach `TARGET_RECALL`, and its recall on other queries."""
    index, rng = _clustered(vectors), np.random.default_rng(1)
    add(index, vectors)
    most = min(index.nlist, 1024)
    tuning, held_out = (_trial(vectors, rng) for _ in range(2))
    while _recall(index, *tuning) < TARGET_RECALL and index.nprobe < most:
        index.nprobe = min(most, math.ceil(1.5 * index.nprobe))
    return index, _recall(index, *held_out)


def _trial(vectors: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Queries at a cosine of 0.6 from some entries, as other photographs of those people are, and their best scores."""
    entries = vectors[rng.integers(len(vectors), size=_QUERIES)]
    others = vectors[rng.integers(len(vectors), size=(_QUERIES, 16))]  # so that the noise is spread like the data
    away = (rng.standard_normal((_QUERIES, 16, 1), np.float32) * others).sum(1)
    away -= (away * entries).sum(1, keepdims=True) * entries
    queries = 0.6 * entries + 0.8 * away / np.linalg.norm(away, axis=1, keepdims=True).clip(1e-12)
    best = [(vectors[start : start + _BLOCK] @ queries.T).max(0) for start in range(0, len(vectors), _BLOCK)]
    return queries, np.max(best, 0)


def _recall(index: FaissIndex, queries: np.ndarray, best: np.ndarray) -> float:
    return float((index.search(queries, 1)[0][:, 0] >= best - 1e-5).mean())
