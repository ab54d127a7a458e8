"""A set of people, as hashes of their names: enough to notice one of them elsewhere, without keeping the names.

Numbers need care, because unrelated datasets all call their people 0, 1, 2. Two sets that both count so are taken to
hold different people, unless a number has the very same picture in both, before or after packing.
"""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from f2c.data.hashing import scramble
from f2c.data.identities.naming import shared_folders, spelling
from f2c.data.store.dataset import Dataset, ImageSet, mark
from f2c.images.decode import BadImage

_MOST_PICTURES = 2**17


def stable_hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="surrogateescape"), digest_size=8).digest(), signed=True)


def counts_from_zero(names: Sequence[str]) -> bool:
    """Whether these are just 0, 1, 2 or 1, 2, 3, give or take some that were left out."""
    if not all(name.isdecimal() and len(name) < 10 for name in names):
        return False
    numbers = list(map(int, names))
    return bool(numbers) and min(numbers) <= 1 and max(numbers) <= 2 * len(numbers)


class Roll(NamedTuple):
    """The identities of one image set."""

    images: ImageSet
    labels: np.ndarray  # those that have an image
    names: list[str]  # theirs, without a folder that all share
    hashes: np.ndarray
    counted: bool

    @classmethod
    def of(cls, images: ImageSet) -> "Roll":
        every = list(images.names)
        above, labels = shared_folders(every), np.unique(images.labels)
        every = [name.removeprefix(above) for name in every]
        names = [every[label] for label in labels.tolist()]
        hashes = np.fromiter((stable_hash(spelling(name)) for name in names), np.int64, len(names))
        counted = (isinstance(images, Dataset) and images.counted) or counts_from_zero(every)
        return cls(images, labels, names, hashes, counted)

    def pictures(self, most: int | None = None) -> np.ndarray:
        """A hash of each image with its identity, for the `most` images at most. Packing may have given it two."""
        rows = np.arange(len(self.images.labels))[:: -(-len(self.images.labels) // most) if most else 1]
        if not isinstance(self.images, Dataset):
            checksums = np.array([_checksum(self.images, row) for row in rows.tolist()])
        elif self.images.originals is None:
            checksums = self.images.checksums[rows]
        else:
            checksums = np.stack([self.images.checksums[rows], self.images.originals[rows] % 2**32])
        owners = self.hashes[np.searchsorted(self.labels, self.images.labels[rows])]
        return np.unique(scramble(owners.view(np.uint64) + checksums.astype(np.uint64)).view(np.int64))


def _checksum(images: ImageSet, row: int) -> int:
    with suppress(BadImage):
        if isinstance(data := images.read(row), bytes):
            return mark(data) % 2**32
    return 0


class Overlap(NamedTuple):
    names: list[str]  # of the people on both sides
    same_numbers: int = 0  # how many more only have a number in common, in two sets that both count from 0


class People(NamedTuple):
    """Each field is an array of int64 hashes."""

    named: np.ndarray
    counted: np.ndarray  # the numbers of the sets that count from 0,
    pictures: np.ndarray  # and a sample of their images

    @classmethod
    def of(cls, images: ImageSet) -> "People":
        roll = Roll.of(images)
        if not roll.counted:
            return cls(roll.hashes, _NONE, _NONE)
        numbers = np.array([name.isdecimal() for name in roll.names])
        return cls(roll.hashes[~numbers], roll.hashes[numbers], roll.pictures(_MOST_PICTURES))

    @classmethod
    def union(cls, sets: Iterable["People"]) -> "People":
        return cls(*(np.unique(np.concatenate(field)) for field in zip(cls(_NONE, _NONE, _NONE), *sets, strict=True)))

    def overlap(self, images: ImageSet) -> Overlap:
        roll = Roll.of(images)
        shared, same_number = np.isin(roll.hashes, self.named), np.isin(roll.hashes, self.counted)
        if same_number.any() and (not roll.counted or np.isin(roll.pictures(), self.pictures).any()):
            shared |= same_number
        return Overlap([roll.names[i] for i in np.flatnonzero(shared)], int((same_number & ~shared).sum()))


_NONE = np.empty(0, np.int64)
