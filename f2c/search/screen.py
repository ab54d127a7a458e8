"""Knowing a poor image by its embedding.

A net maps all images with one kind of damage to nearly one point, whoever is in them, so they would match each other.
A screen holds those points. An image is poor if it is much nearer to one of them than ordinary images are.
"""

import base64
from typing import Any, NamedTuple, Self

import numpy as np

from f2c.errors import UserError
from f2c.images.decode import BadImage
from f2c.search.vectors import unit

ENOUGH = 24  # ordinary images to measure their spread on
# In deviations of the ordinary images: how far a limit is from them, if their spread is measured and if it is guessed,
_DEVIATIONS, _ROUGH_DEVIATIONS = 4.4, 4.8
_DOUBTFUL = 1.9  # and how far short of the limit doubt begins
_ALIKE = 0.75  # a point tells nothing if ordinary images have this cosine with it, as under an untrained net
_ROUNDS = 4  # of measuring the spread on the images within the limits
_QUARTILE = 0.6745  # of a normal distribution, in deviations


class PoorImage(BadImage):
    remedy = "Use a sharp, well-lit and upright image."


def _nearness(vectors: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Cosines, stretched so that they are spread about normally."""
    return np.arctanh((vectors @ directions.T).clip(-0.9999, 0.9999))


def _median(values: np.ndarray) -> np.ndarray:
    """Of each column. numpy's own imports its masked arrays, which takes longer than a small calibration does."""
    return np.sort(values, 0)[[(len(values) - 1) // 2, len(values) // 2]].mean(0)


def _deviation(offsets: np.ndarray) -> float:
    return float(_median(np.abs(offsets).ravel())) / _QUARTILE


class Screen(NamedTuple):
    kinds: list[str]  # of damage
    points: np.ndarray  # [kinds, dim], of unit length
    limits: np.ndarray  # [kinds]: the cosine with each point above which an image is poor
    doubts: np.ndarray  # [kinds]: and above which its scores are discounted
    spread: float  # a rough deviation of `_nearness`, for when there are not enough images to measure it on
    images: int  # that the limits come from

    @classmethod
    def of(cls, kinds: list[str], ruined: np.ndarray, ordinary: np.ndarray) -> Self:
        """From embeddings of damaged images [kinds, images, dim], and of ordinary ones."""
        means, no_limits = ruined.mean(1), np.ones(len(kinds))
        any_directions = unit(np.concatenate(ruined - means[:, None]))
        spread = _deviation(_nearness(ordinary, any_directions))
        return cls(kinds, unit(means), no_limits, no_limits, spread, 0).fitted(ordinary)

    def fitted(self, vectors: np.ndarray) -> Self:
        """With limits for images like these, of which up to half may be poor themselves."""
        nearness, spread = _nearness(vectors, self.points), self.spread
        centres = np.sort(nearness, 0)[(len(nearness) - 1) // 4] + _QUARTILE * spread
        limits = centres + _ROUGH_DEVIATIONS * (1 + 1 / len(vectors)) ** 0.5 * spread
        for _ in range(_ROUNDS):
            if len(ordinary := nearness[(nearness <= limits).all(1)]) < ENOUGH:
                break
            centres = _median(ordinary)
            spread = max(_deviation(ordinary - centres), 0.9 * self.spread)  # those of a few people vary too little
            limits = centres + (_DEVIATIONS + 12 / len(ordinary)) * spread  # further out if the estimate is rough
        telling = np.tanh(centres) < _ALIKE
        limits, doubts = (np.where(telling, np.tanh(each + 1e-3), 2) for each in (limits, limits - _DOUBTFUL * spread))
        return self._replace(limits=limits, doubts=doubts, images=len(vectors))

    def faults(self, vectors: np.ndarray, lengths: np.ndarray | float = 1) -> dict[int, PoorImage]:
        """The poor ones among unit `vectors`, taken at these `lengths`, by their place."""
        excess = vectors @ self.points.T * lengths - self.limits
        kinds = {int(row): self.kinds[excess[row].argmax()] for row in np.flatnonzero((excess > 0).any(1))}
        return {row: PoorImage(f"too poor to tell who it is: it looks {kind}") for row, kind in kinds.items()}

    def discounted(self, vectors: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Each one's score with an entry, without the part that a slight damage which both have could explain."""
        cosines = vectors @ self.points.T
        shared = np.where(cosines > self.doubts, cosines * self.limits, 0).max(1).clip(0, 0.99)
        return ((scores - shared) / (1 - shared)).astype(np.float32)

    def to_json(self) -> dict[str, Any]:
        points = base64.b64encode(self.points.astype("<f4").tobytes()).decode()
        return self._asdict() | {"points": points, "limits": self.limits.tolist(), "doubts": self.doubts.tolist()}

    @classmethod
    def from_json(cls, stored: dict[str, Any], dim: int, source: object) -> Self:
        try:
            kinds = list(map(str, stored["kinds"]))
            points = np.frombuffer(base64.b64decode(stored["points"]), "<f4").reshape(len(kinds), dim)
            limits, doubts = np.array([stored["limits"], stored["doubts"]], np.float32).reshape(2, len(kinds))
            return cls(kinds, points, limits, doubts, float(stored["spread"]), int(stored["images"]))
        except (ValueError, KeyError, TypeError, OverflowError):
            raise UserError(f"{source} is damaged. Restore it from a copy, or make it again.") from None
