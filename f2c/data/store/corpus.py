"""Several datasets read as one, with image numbers and labels that follow on from each other."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain

import numpy as np

from f2c.data.store.dataset import Dataset
from f2c.images.preprocess import Preprocess


class Corpus:
    def __init__(self, datasets: Sequence[Dataset]) -> None:
        self.datasets = datasets
        self._first_image = np.cumsum([0, *(len(dataset) for dataset in datasets)])
        self._first_label = np.cumsum([0, *(len(dataset.starts) - 1 for dataset in datasets)])
        self.images, self.identities = int(self._first_image[-1]), int(self._first_label[-1])

    def names(self) -> Iterator[str]:
        return chain.from_iterable(dataset.names for dataset in self.datasets)

    def labels(self, indices: np.ndarray) -> np.ndarray:
        return self._look_up(indices, self._first_image, self._first_label, lambda data, rows: data.labels[rows])

    def counts(self, labels: np.ndarray) -> np.ndarray:
        """How many images each identity has."""
        ends = self._look_up(labels, self._first_label, self._first_image, lambda data, rows: data.starts[rows + 1])
        return ends - self._starts(labels)

    def member(self, labels: np.ndarray, nth: np.ndarray) -> np.ndarray:
        """Each identity's `nth` image."""
        places = self._starts(labels) + nth
        return self._look_up(places, self._first_image, self._first_image, lambda data, rows: data.members[rows])

    def load(self, indices: np.ndarray, preprocess: Preprocess) -> np.ndarray:
        """Decoded images, uint8 [n, height, width, 3]."""
        pixels = np.empty((len(indices), *preprocess.size, 3), np.uint8)
        for part, places, rows in self._split(indices, self._first_image):
            for place, data in zip(places.tolist(), self.datasets[part].read_many(rows.tolist()), strict=True):
                pixels[place] = preprocess.frame(data)
        return pixels

    def _starts(self, labels: np.ndarray) -> np.ndarray:
        return self._look_up(labels, self._first_label, self._first_image, lambda data, rows: data.starts[rows])

    def _split(self, numbers: np.ndarray, firsts: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """For each dataset: which of `numbers` fall in it, and its own numbers for them."""
        parts = np.searchsorted(firsts, numbers, side="right") - 1
        for part in range(len(self.datasets)):
            places = np.flatnonzero(parts == part)
            yield part, places, numbers[places] - firsts[part]

    def _look_up(
        self,
        numbers: np.ndarray,
        firsts: np.ndarray,
        offsets: np.ndarray,
        table: Callable[[Dataset, np.ndarray], np.ndarray],
    ) -> np.ndarray:
        values = np.empty(len(numbers), np.int64)
        for part, places, rows in self._split(numbers, firsts):
            values[places] = table(self.datasets[part], rows) + offsets[part]
        return values
