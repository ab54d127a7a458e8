"""Which of the sources' images go into the dataset: `--exclude` and `--min-images`."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from f2c.data import tables
from f2c.data.identities.register import meanings
from f2c.data.packing.sources.base import Source, image_counts
from f2c.data.store.writer import Marked
from f2c.errors import UserError
from f2c.progress import say


def exclude(sources: Sequence[Source], file: Path) -> None:
    excluded = _resolve(sources, file)
    for source in sources:
        source.leave_out(excluded)
    if paths := excluded.difference(*(source.names for source in sources)):
        for source in sources:
            source.wanted &= ~np.fromiter(map(paths.__contains__, source.paths), bool)


def _resolve(sources: Sequence[Source], file: Path) -> set[str]:
    """The paths and identities in it, as the sources spell them."""
    matches = _matches(sources, tables.read_cells(file, errors=tables.AS_ON_DISK))
    if not all(matches.values()):  # names may hold separators, so a table's first column comes second
        by_column = _matches(sources, tables.read_cells(file, first_column=True, errors=tables.AS_ON_DISK))
        if sum(map(bool, by_column.values())) > sum(map(bool, matches.values())):
            say(f"Reading {file} as a table, with the names in its first column.")
            matches = by_column
    if unmatched := [cell for cell, names in matches.items() if not names]:
        if not all(map(tables.is_utf8, unmatched)):
            raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.")
        fault = f"{len(unmatched):,} lines of {file} name nothing in the source, such as '{min(unmatched)}'"
        if len(unmatched) == len(matches):
            raise UserError(f"{fault}. List identities, or paths relative to the source, one to a line.")
        say(f"Warning: {fault}.")
    for cell, names in matches.items():
        if len(names) > 1:
            raise UserError(
                f"{file}: '{cell}' could be '{min(names)}' or '{max(names)}'. Spell it exactly as the one that is "
                "meant, or list both."
            )
    return set().union(*matches.values())


def _matches(sources: Sequence[Source], cells: list[str]) -> dict[str, set[str]]:
    people = [name for source in sources for name in source.names if name]
    headers = set(filter(tables.is_name_header, cells)).difference(people)
    return meanings(set(cells) - headers, lambda: chain(people, *(source.paths for source in sources)))


class DeepEnough:
    """Leaves out the identities with too few images, and holds each other's back until enough have proved readable."""

    def __init__(self, sources: Sequence[Source], min_images: int) -> None:
        self._min_images = min_images
        self._waiting: dict[str, list[Marked]] = {}
        self._deep: set[str] = set()
        if min_images > 1:
            shallow = {name for name, count in image_counts(sources).items() if count < min_images}
            for source in sources:
                source.leave_out(shallow)

    def passed(self, records: list[Marked]) -> list[Marked]:
        if self._min_images == 1:
            return records
        passed = []
        for record in records:
            if (identity := record[1]) in self._deep:
                passed.append(record)
            else:
                self._waiting.setdefault(identity, []).append(record)
                if len(self._waiting[identity]) == self._min_images:
                    self._deep.add(identity)
                    passed += self._waiting.pop(identity)
        return passed
