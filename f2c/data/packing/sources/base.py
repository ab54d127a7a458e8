"""What every source is: a listing of who is in which image, and a stream of the images' bytes."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from f2c.data.identities.naming import title_of
from f2c.data.store.dataset import Column, Dataset
from f2c.errors import UserError
from f2c.images.decode import MAX_BYTES

type Box = tuple[int, int, int, int]  # left, top, right, bottom
_MOST_EXPANSION = 100  # images hardly compress, so this is generous


@dataclass
class Source:
    """Packing first edits the listing, which needs no image, and then reads the images once."""

    paths: Column  # by image
    labels: np.ndarray  # by image
    names: list[str]  # by label; one may be NOBODY, and several may be the same
    contents: Callable[[], Iterator[bytes | str]]  # in order: each encoded image, or the file that holds it
    reading: str  # how it was understood, for the user to check
    boxes: Mapping[int, Box] = field(default_factory=dict)  # by image, the part that shows its identity
    unread: list[tuple[str, str]] = field(default_factory=list)  # path and reason, for what was not opened
    root: Path | None = None  # where the paths start, if they are files
    dataset: Dataset | None = None
    loose: bool = False  # whether each image was given by its own path
    path: Path = Path("images")  # as it was given
    counted: bool = False  # whether its numbered people are known to come from a source that counts from 0
    new_paths: dict[str, str] = field(default_factory=dict)  # to store in place of those that an earlier source has

    def __post_init__(self) -> None:
        self.wanted = np.ones(len(self.labels), bool)

    @property
    def title(self) -> str:
        return title_of(self.path)

    @property
    def aligned(self) -> bool | None:
        """Only a dataset knows."""
        return self.dataset.manifest["aligned"] if self.dataset else None

    def stored_paths(self) -> Iterator[str]:
        return (self.new_paths.get(path, path) for path in self.paths) if self.new_paths else iter(self.paths)

    def rename(self, new_names: Mapping[str, str]) -> None:
        self.names = [new_names.get(name, name) for name in self.names]

    def leave_out(self, people: set[str]) -> None:
        self.wanted &= np.array([name not in people for name in self.names], bool)[self.labels]


def image_counts(sources: Iterable[Source]) -> Counter[str]:
    """Each identity's wanted images."""
    counts = Counter[str]()
    for source in sources:
        for name, count in zip(source.names, np.bincount(source.labels[source.wanted]).tolist(), strict=False):
            if name and count:
                counts[name] = counts.get(name, 0) + count
    return counts


def distinct(paths: list[str], places: Iterable[str]) -> Sequence[str]:
    """`paths`, or if any is there twice, each after its place."""
    if len(set(paths)) == len(paths):
        return paths
    return [f"{place}/{path}" for place, path in zip(places, paths, strict=True)]


class Allowance:
    """The bytes that a compressed file may expand to."""

    def __init__(self, file: Path) -> None:
        self._file, self.left = file, max(MAX_BYTES, _MOST_EXPANSION * file.stat().st_size)

    def spend(self, size: int) -> None:
        self.left -= size
        if self.left < 0:
            raise UserError(
                f"{self._file} expands to over {_MOST_EXPANSION} times its size, which photographs never do. If you "
                "trust it, unpack it yourself."
            )
