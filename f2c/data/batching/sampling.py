"""Which images make up a step's batch: a pure function of the seed and the step, whatever the number of ranks."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from f2c.data.hashing import scramble
from f2c.data.store.corpus import Corpus

_ROUNDS = 6


def shuffled(positions: np.ndarray, size: int, seed: tuple[int, ...]) -> np.ndarray:
    """Read an endless stream that runs through range(size) in a new order on each pass.

    Each order is a Feistel cipher over the next power of four, applied until the value falls in range.
    So no permutation is stored, and any position is as cheap to reach as the next one.
    """
    passes, values = np.divmod(positions.astype(np.uint64), np.uint64(size))
    keys = scramble(passes + np.random.SeedSequence(seed).generate_state(_ROUNDS, np.uint64)[:, None])
    bits = max(1, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << bits) - 1
    todo = np.arange(len(values))
    while len(todo):
        left, right = values[todo] >> bits, values[todo] & mask
        for key in keys[:, todo]:
            left, right = right, left ^ (scramble(right + key) & mask)
        values[todo] = (left << bits) | right
        todo = todo[values[todo] >= size]
    return values.astype(np.int64)


@dataclass(frozen=True)
class Mix:
    """The batches that a head needs.

    single: probes only.
    partners: each probe comes with another image of its identity, which is not a probe.
    pairs: rows 2i and 2i + 1 are both probes: two images of one identity, or two from the instance loader.
    """

    layout: Literal["single", "partners", "pairs"] = "single"
    identity_share: float = 0.0  # of the probes; the instance loader supplies the rest
    repeated: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # images that are oversampled,
    repeats: int = 0  # by this many more appearances in each instance pass


@dataclass(frozen=True)
class Sampler:
    """Interleaves two endless streams: instances (every image once a pass) and identities (every identity once)."""

    corpus: Corpus
    mix: Mix
    batch_size: int  # probes in the global batch
    seed: int

    def draw(self, step: int) -> tuple[np.ndarray, np.ndarray | None]:
        """The global batch's probe images, and their partners if the layout has them."""
        width = 2 if self.mix.layout == "pairs" else 1
        rows = self.batch_size // width
        identities = round(rows * self.mix.identity_share)
        by_identity = np.diff(np.arange(rows + 1) * identities // rows) > 0  # spread evenly, so every rank has both
        rng = np.random.default_rng([self.seed, 0, step])

        probes = np.empty((rows, width), np.int64)
        probes[~by_identity] = self._instances(step, (rows - identities) * width).reshape(-1, width)
        probes[by_identity, 0] = self._identities(step, identities, rng)
        if self.mix.layout == "pairs":
            probes[by_identity, 1] = self._partners(probes[by_identity, 0], rng)
        return probes.ravel(), self._partners(probes[:, 0], rng) if self.mix.layout == "partners" else None

    def _instances(self, step: int, count: int) -> np.ndarray:
        images, repeated = self.corpus.images, self.mix.repeated
        drawn = shuffled(step * count + np.arange(count), images + len(repeated) * self.mix.repeats, (self.seed, 1))
        drawn[drawn >= images] = repeated.take(drawn[drawn >= images] - images, mode="wrap")
        return drawn

    def _identities(self, step: int, count: int, rng: np.random.Generator) -> np.ndarray:
        labels = shuffled(step * count + np.arange(count), self.corpus.identities, (self.seed, 2))
        return self.corpus.member(labels, rng.integers(self.corpus.counts(labels)))

    def _partners(self, images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Another image of each image's identity, uniformly; the image itself if there is no other."""
        labels = self.corpus.labels(images)
        last = self.corpus.counts(labels) - 1
        partners = self.corpus.member(labels, rng.integers(np.maximum(last, 1)))
        return np.where(partners == images, self.corpus.member(labels, last), partners)
