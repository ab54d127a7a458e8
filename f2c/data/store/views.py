"""Image sets made from other image sets, or from images in memory."""

import os
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from f2c.data import folders
from f2c.data.store.dataset import ImageSet
from f2c.images.decode import Picture

type Item = str | os.PathLike[str] | Picture  # an image's file, or the image


def as_items(items: Item | Iterable[Item]) -> list[Item]:
    """Let one image stand for a list of one."""
    if isinstance(items, np.ndarray):
        return [items] if items.ndim == 3 else list(items)
    return list(items) if isinstance(items, Iterable) and not isinstance(items, str | bytes) else [items]


class Subset:
    def __init__(self, source: ImageSet, rows: np.ndarray) -> None:
        self._source, self._rows = source, rows
        self.labels, self.names, self.paths = source.labels[rows], source.names, [source.paths[row] for row in rows]

    def read(self, index: int) -> Picture:
        return self._source.read(int(self._rows[index]))


class Joined:
    """One set after another, with distinct labels."""

    def __init__(self, first: ImageSet, second: ImageSet) -> None:
        self._first, self._second = first, second
        self.labels = np.concatenate([first.labels, second.labels + len(first.names)])
        self.names, self.paths = [*first.names, *second.names], [*first.paths, *second.paths]

    def read(self, index: int) -> Picture:
        split = len(self._first.labels)
        return self._first.read(index) if index < split else self._second.read(index - split)


class Loose:
    """Image files and images in memory. Without `identities`, each is an identity of its own."""

    def __init__(self, items: Sequence[Item], identities: Sequence[str] | None = None) -> None:
        self._items = items
        self.paths = [os.fspath(x) if isinstance(x, str | os.PathLike) else f"image {i}" for i, x in enumerate(items)]
        self.labels, self.names = folders.number_identities(self.paths if identities is None else identities)

    @classmethod
    def of_people(cls, people: Mapping[str, Item | Iterable[Item]]) -> "Loose":
        listed = [(item, str(name)) for name, items in people.items() for item in as_items(items)]
        return cls([item for item, _ in listed], [name for _, name in listed])

    def read(self, index: int) -> Picture:
        item = self._items[index]
        return folders.read_file(os.fspath(item)) if isinstance(item, str | os.PathLike) else item
