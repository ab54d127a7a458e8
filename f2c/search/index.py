"""A searchable index of embeddings, with the identity of each entry and the thresholds that were calibrated for it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from f2c.data.identities.naming import spelling
from f2c.errors import UserError
from f2c.search import neighbours
from f2c.search.embeddings import IMAGES, WEIGHT, Items
from f2c.search.screen import Screen

_DEEPEST = 2048  # that faiss searches on a GPU
_MOST_SKIPPED = 64  # poor entries that a search looks past
_CALIBRATE = "`f2c embed MODEL STRANGERS OUT` and `f2c index INDEX --calibrate OUT`, or `index.calibrate` in Python"


class Match(NamedTuple):
    identity: str
    score: float
    path: str


class Calibration(NamedTuple):
    threshold: float
    fpir: float  # the share of strangers' images that reach it
    standard_error: float  # of that share
    strangers: int  # images that it was measured on
    since: str | None = None  # "removed" or "added", if entries have been
    fnir: float | None = None  # the share of enrolled people's images that are not given their name
    fnir_standard_error: float | None = None
    probes: int = 0  # images that it was measured on
    fnir_measured_on: str | None = None  # whose those are: "enrolled", or "strangers" who stood in for them
    pair_threshold: float | None = None  # which the share that was asked for of pairs of two people reach


def person(name: str) -> str:
    """`Ann Lee` is `ann_lee` too. `7` is not `007`, since an index can hold numbers from many lists."""
    return name if name.isdecimal() else spelling(name)


@dataclass
class Index:
    """An entry's faiss id is its row in `items`. A removed entry's row is blank.

    One model makes the entries. It and its students search them, each with a calibration and a screen of its own.
    """

    vectors: neighbours.FaissIndex
    items: Items
    fingerprint: str
    support: np.ndarray  # [rows, 3], as in `Embeddings`
    recall: float | None = None  # of an approximate index, measured when it was built
    calibrations: dict[str, Calibration] = field(default_factory=dict)  # by the model's fingerprint
    screens: dict[str, Screen] = field(default_factory=dict)  # likewise
    poor: frozenset[int] = frozenset()  # the rows that fail their own model's screen. They are kept, and never match.
    trained_on: bool = False  # whether the model is known to be trained on any who were enrolled

    def copy(self) -> Self:
        """One that can be changed while this one is searched."""
        parts = {name: getattr(self, name).copy() for name in ("items", "calibrations", "screens")}
        return replace(self, vectors=neighbours.faiss.clone_index(self.vectors), **parts)

    @property
    def screen(self) -> Screen | None:
        return self.screens.get(self.fingerprint)

    @cached_property
    def _searcher(self) -> neighbours.FaissIndex:
        return neighbours.on_device(self.vectors)

    def check(self, source: object, fingerprint: str, space: str | None = None) -> None:
        """Refuse any model but the index's own or, where its `space` is given, a student of that one."""
        if self.fingerprint not in (fingerprint, space):
            raise UserError(
                f"{source} has the model fingerprint {fingerprint}, and the index has {self.fingerprint}. Scores "
                "between two models mean nothing: use the same model, --net and --mirror throughout. A model that was "
                "edited or quantised is another one. A student may search its teacher's index, and cannot add to it."
            )

    def fitting(self, vectors: np.ndarray) -> np.ndarray:
        """`vectors` as faiss takes them."""
        vectors = np.ascontiguousarray(np.atleast_2d(vectors), np.float32)
        if vectors.shape[1:] != (self.vectors.d,):
            raise UserError(f"The index has {self.vectors.d} dimensions, and the embeddings are {vectors.shape}.")
        return vectors

    def nearest(self, queries: np.ndarray, count: int) -> Iterator[list[tuple[float, int]]]:
        """For each unit embedding, the scores and rows of its `count` nearest entries that are not poor."""
        depth = count + min(len(self.poor), _MOST_SKIPPED)
        searcher = self._searcher if depth <= _DEEPEST else self.vectors
        for scores, rows in zip(*searcher.search(self.fitting(queries), depth), strict=True):
            found = zip(scores.tolist(), rows.tolist(), strict=True)
            yield [(score, row) for score, row in found if row >= 0 and row not in self.poor][:count]

    def search(self, queries: np.ndarray, top: int = 1) -> list[list[Match]]:
        """For each unit embedding, its `top` nearest identities, each at its nearest entry."""
        results = []
        for found in self.nearest(queries, 1 if top == 1 else 32 * top):
            best: dict[str, Match] = {}
            for score, row in found:
                path, identity = self.items[row]
                best.setdefault(identity, Match(identity, score, path))
            results.append(list(best.values())[:top])
        return results

    def vectors_of(self, rows: np.ndarray) -> np.ndarray:
        """`rows` rise, and none is blank."""
        wanted, found = np.zeros(len(self.items), bool), np.empty((len(rows), self.vectors.d), np.float32)
        wanted[rows] = True
        for ids, vectors in neighbours.stored(self.vectors):
            found[np.searchsorted(rows, ids[wanted[ids]])] = vectors[wanted[ids]]
        return found

    def poor_among(self, rows: np.ndarray, vectors: np.ndarray) -> list[int]:
        """A template is as poor as its images are on average. Scaled to unit length, their mean would seem poorer."""
        lengths = self.support[rows, WEIGHT] / self.support[rows, IMAGES]
        return rows[list(self.screen.faults(vectors, lengths[:, None]))].tolist() if self.screen else []

    def use_screen(self, screen: Screen, fingerprint: str) -> None:
        self.screens[fingerprint] = screen
        if fingerprint == self.fingerprint:
            self.poor = frozenset(row for block in neighbours.stored(self.vectors) for row in self.poor_among(*block))

    def threshold(self, fingerprint: str, given: float | None = None) -> float | None:
        """For a model's searches: the `given` one, or else the calibrated one, if there is one."""
        calibration = self.calibrations.get(fingerprint)
        if not calibration and fingerprint != self.fingerprint:
            raise UserError(
                "The index is not calibrated for this student, and its teacher's threshold would not keep its "
                f"promise. With the student as MODEL, run {_CALIBRATE}."
            )
        if given is None and calibration and calibration.since == "added":
            raise UserError(
                "The index has grown since it was calibrated for this model, so its threshold would name more "
                f"strangers than it states. Run {_CALIBRATE}, or give a threshold."
            )
        return calibration.threshold if calibration and given is None else given
