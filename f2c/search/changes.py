"""Building an index in memory, and changing it: removing people, adding them, and calibrating."""

from collections.abc import Collection, Iterable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from f2c.data.identities.naming import spelling
from f2c.errors import UserError
from f2c.progress import say
from f2c.search import neighbours
from f2c.search.calibration import calibrate
from f2c.search.embeddings import HELD_OUT, IMAGES, ITEMS, WEIGHT, Embeddings, Items
from f2c.search.index import Index, person
from f2c.search.vectors import unit

FPIR = 0.01


def _listed(names: Iterable[str]) -> str:
    ordered = sorted(set(names))
    return ", ".join(map(repr, ordered[:10])) + (f" and {len(ordered) - 10:,} more" if len(ordered) > 10 else "")


def _erase(index: Index, rows: Collection[int]) -> None:
    index.vectors.remove_ids(np.array(rows, np.int64))
    index.support, index.poor = np.array(index.support), index.poor.difference(rows)
    index.support[list(rows)] = np.nan
    for row in rows:
        index.items[row] = ("", "")


def _extend(index: Index, vectors: np.ndarray, items: Items, support: np.ndarray) -> None:
    rows = len(index.items) + np.arange(len(items))
    neighbours.add(index.vectors, vectors, len(index.items))
    index.items, index.support = index.items + items, np.concatenate([index.support, support])
    index.poor = index.poor.union(index.poor_among(rows, vectors))


def _outdate(index: Index, since: str) -> None:
    for model, calibration in index.calibrations.items():
        if calibration.since != "added":
            index.calibrations[model] = calibration._replace(since=since)


def _remove(index: Index, names: Collection[str]) -> Iterator[str]:
    def last_part(name: str) -> str:
        return spelling(name.rpartition("/")[2])

    people, parts = set(map(person, names)), set(map(last_part, names))
    alike = {row: name for row, (_, name) in enumerate(index.items) if name and last_part(name) in parts}
    gone = {row: name for row, name in alike.items() if person(name) in people}
    staying = {name for row, name in alike.items() if row not in gone}
    if missing := [name for name in names if person(name) not in set(map(person, gone.values()))]:
        close = [name for name in staying if last_part(name) == last_part(min(missing))]
        remedy = f"It has {_listed(close)}: give the whole name." if close else f"Spell it as its {ITEMS} does."
        raise UserError(f"The index has no identity '{min(missing)}'. {remedy}")
    _erase(index, list(gone))
    _outdate(index, "removed")
    yield f"Removed {_listed(gone.values())}."
    if staying:
        yield f"Warning: the index still has {_listed(staying)}. If that is the same person, remove that name too."


def _merge(index: Index, groups: list[list[int]]) -> None:
    """Each group of rows becomes one template, which is the mean of all their images."""
    rows = np.sort(np.concatenate(groups))
    weighted = index.vectors_of(rows) * index.support[rows, WEIGHT, None]
    sums, support = [], []
    for group in groups:
        parts, known = weighted[np.searchsorted(rows, group)], index.support[group, HELD_OUT]
        sums.append(parts.sum(0))
        last, others = unit(np.stack([parts[-1], parts[:-1].sum(0)]))
        held_out = last @ others if np.isnan(known).all() else known[~np.isnan(known)][0]
        support.append([np.linalg.norm(sums[-1]), held_out, index.support[group, IMAGES].sum()])
    items: Items = [index.items[group[0]] for group in groups]
    _erase(index, rows.tolist())
    _extend(index, unit(np.array(sums)), items, np.array(support))


def _add(index: Index, new: Embeddings, templates: list[int]) -> Iterator[str]:
    """What is new of a person goes into their template, if it is among `templates`."""
    index.check(new.source, new.fingerprint)
    files = {item for item in new.items if item[0] and not item[0].startswith("image ")}  # as one in memory is called
    if files and (again := files.intersection(index.items)):
        yield (
            f"Warning: the index already has {len(again):,} of these entries, such as {min(again)[1]}'s, and now "
            "has them twice. To replace a person's entries, give --remove with --add."
        )
    if not (first := len(index.items)) and new.screen:
        index.use_screen(new.screen, new.fingerprint)
    _extend(index, index.fitting(new.vectors), new.items, new.support)
    index.trained_on |= new.trained_on > 0
    _outdate(index, "added")
    groups: dict[str, list[int]] = {}
    for row in (*templates, *range(first, len(index.items))) if templates else ():
        if index.items[row][1] and row not in index.poor:
            groups.setdefault(person(index.items[row][1]), []).append(row)
    if updated := [rows for rows in groups.values() if rows[0] < first <= rows[-1]]:
        yield f"Updated the template of {_listed(index.items[rows[0]][1] for rows in updated)}."
        _merge(index, updated)


def _poor_entries(index: Index, rows: Collection[int]) -> Iterator[str]:
    if shown := _listed(index.items[row][0] or index.items[row][1] for row in rows):
        warning = f"Warning: {len(rows):,} entries are too poor to tell who they are, so searches leave them out"
        yield f"{warning}: {shown}. Enrol better images of those people."


def build(new: Embeddings, approximate: bool = False, strangers: Embeddings | None = None, fpir: float = FPIR) -> Index:
    if approximate and not new.items:
        raise UserError("An approximate index learns its lists from its first entries. Give some people.")
    vectors, recall = neighbours.approximate(new.vectors) if approximate else (neighbours.exact(new.vectors), None)
    index = Index(vectors, new.items, new.fingerprint, new.support, recall, trained_on=new.trained_on > 0)
    if new.screen:
        index.use_screen(new.screen, new.fingerprint)
    if strangers:
        calibrate(index, strangers, fpir)
    for note in _poor_entries(index, index.poor):
        say(note)
    return index


class Change(NamedTuple):
    """Its parts are made in this order, so that one change can replace a person's entries."""

    remove: Collection[str] = ()
    add: Embeddings | None = None
    strangers: Embeddings | None = None
    fpir: float = FPIR

    def templates_among(self, items: Items) -> list[int]:
        """The rows that are templates of the people whom it adds."""
        people = {person(name) for _, name in self.add.items} if self.add else set()
        endings = {name[-3:] for name in people}

        @cache
        def may_end_so(ending: str) -> bool:
            """Plain letters and digits only change their case, which spares spelling a million names."""
            return ending.lower() in endings or not (ending.isascii() and ending.isalnum())

        alike = (row for row, (path, name) in enumerate(items) if not path and may_end_so(name[-3:]))
        return [row for row in alike if person(items[row][1]) in people] if people else []

    def apply(self, index: Index, templates: list[int]) -> list[str]:
        """Returns what to tell the user once the change is stored. After an error, `index` is of no use."""
        was_poor, notes = index.poor, list[str]()
        notes += _remove(index, self.remove) if self.remove else []
        notes += _add(index, self.add, templates) if self.add and self.add.items else []
        if self.strangers:
            calibrate(index, self.strangers, self.fpir)
        return [*notes, *_poor_entries(index, index.poor - was_poor)]
