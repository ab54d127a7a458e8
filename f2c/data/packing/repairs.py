"""`--repairs`: a table of images to drop or move, and of people to drop, merge or rename.

Every name in it is one that the sources have before any repair, so the order of its rows makes no difference.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from f2c.data import tables
from f2c.data.identities.naming import is_unknown, spelling
from f2c.data.identities.register import loosely, meanings
from f2c.data.packing.sources import Source
from f2c.errors import UserError, suggestion
from f2c.files import unescape
from f2c.progress import say

COLUMNS = ("action", "image", "person", "to")
DROP, MOVE, MERGE, RENAME = ACTIONS = ("drop", "move", "merge", "rename")
_GONE = ""  # where a dropped image or person goes
type _Image = tuple[int, int]  # the number of its source, and its own number there


class _Row(NamedTuple):
    where: str
    action: str
    image: str
    person: str
    to: str

    def error(self, fault: str) -> UserError:
        if not tables.is_utf8(fault):  # then the likely cause is a spreadsheet's own encoding
            fault = f"{fault.encode(errors='replace').decode()}, or the file is not saved as UTF-8"
        return UserError(f"{self.where}: {fault}. Correct or delete that row. Nothing was changed.")


def _read(file: Path) -> list[_Row]:
    rows = []
    for line, (action, *cells) in tables.read_columns(file, COLUMNS):
        # A name may have spaces around it, so they go only from a blank cell or from before an escaping quote.
        cells = [cell.lstrip() if cell.lstrip()[:1] in ("", "'") else cell for cell in cells]
        row = _Row(f"{file}, line {line}", action.strip().lower(), *cells)
        if not any(row[1:]):
            continue
        if row.action not in ACTIONS:
            raise UserError(f"{row.where}: '{action}' is not an action. {suggestion(row.action, ACTIONS)}")
        if not row.person or (row.action != DROP and not row.to) or (row.action == MOVE and not row.image):
            needs = {DROP: "a person", MOVE: "an image, a person and `to`"}.get(row.action, "a person and `to`")
            raise row.error(f"a {row.action} needs {needs}")
        if row.image and row.action in (MERGE, RENAME):
            raise row.error(f"a {row.action} is of a whole person, so its image must be empty")
        rows.append(row)
    return rows


class _Finder:
    """What a file's cells stand for, after whatever a spreadsheet has done to them."""

    def __init__(self, sources: Sequence[Source], rows: Sequence[_Row]) -> None:
        self._alike: dict[str, set[str]] = defaultdict(set)
        self._people = {name for source in sources for name in source.names if name}
        for name in self._people:
            self._alike[loosely(name)].add(name)
        cells = {unescape(row.image) for row in rows if row.image}
        self._paths = meanings(cells, lambda: chain.from_iterable(source.paths for source in sources))
        self._images: dict[str, list[tuple[_Image, str]]] = defaultdict(list)
        wanted = set().union(*self._paths.values())
        for number, source in enumerate(sources if wanted else ()):
            for row in np.flatnonzero(np.fromiter(map(wanted.__contains__, source.paths), bool)).tolist():
                self._images[source.paths[row]].append(((number, row), source.names[source.labels[row]]))

    def alike(self, name: str) -> set[str]:
        return self._alike.get(loosely(name), set())

    def _candidates(self, cell: str) -> set[str]:
        """A bare `7` may have been `007`. With a quote before it, it is text."""
        if cell.startswith("'") and (exact := {cell, cell[1:]} & self._people):
            return {unescape(cell)} & exact or exact
        number = tables.without_zero_decimals(cell.strip())
        if cell in self._people and not (number.isdecimal() and number == spelling(number)):
            return {cell}
        return self.alike(unescape(number))

    def person(self, row: _Row, cell: str, other_than: str = "") -> str:
        """Nobody is moved or merged to themselves, which can tell `7` from `007`."""
        found = self._candidates(cell)
        if len(found) > 1 and len(other := self._candidates(other_than)) == 1:
            found = found - other
        if not found:
            raise row.error(f"the data has nobody called '{cell}'")
        if len(found) > 1:
            raise row.error(
                f"'{cell}' could be '{min(found)}' or '{max(found)}', since spreadsheets change names such as 007. "
                f"Write the one that is meant with a quote before it, as in '{max(found)}"
            )
        return min(found)

    def image(self, row: _Row) -> tuple[_Image, str]:
        """And its person."""
        images = [image for path in self._paths[unescape(row.image)] for image in self._images[path]]
        if not images:
            raise row.error(f"the data has no image '{row.image}'")
        people = self._candidates(row.person)
        theirs = [(image, person) for image, person in images if person in people]
        if not theirs:
            raise row.error(f"'{row.image}' belongs to '{images[0][1]}', and not to '{row.person}'")
        if len(theirs) > 1:
            raise row.error(f"'{row.person}' has {len(theirs)} images at '{row.image}', which cannot be told apart")
        return theirs[0]


class _Plan:
    def __init__(self, rows: Sequence[_Row], finder: _Finder) -> None:
        self.images: dict[_Image, list[tuple[_Row, str]]] = defaultdict(list)  # where rows send each
        self.people: dict[str, list[tuple[_Row, str]]] = defaultdict(list)
        self.new_names: dict[str, str] = {}
        self._ends: dict[str, str] = {}
        renames = []
        for row in rows:
            if row.image:
                image, person = finder.image(row)
                to = _GONE if row.action == DROP else finder.person(row, row.to, other_than=f"'{person}")
                self.images[image].append((row, to))
            elif row.action == RENAME:
                renames.append((row, finder.person(row, row.person)))
            elif row.action == DROP:
                self.people[finder.person(row, row.person)].append((row, _GONE))
            else:
                person = finder.person(row, row.person, other_than=row.to)
                self.people[person].append((row, finder.person(row, row.to, other_than=row.person)))
        self._rename(renames, finder)

    def _rename(self, renames: list[tuple[_Row, str]], finder: _Finder) -> None:
        owners: dict[str, str] = {}
        for row, person in renames:
            name = unescape(row.to.strip())
            name = name[1:] if name.startswith("'") and name[1:].isdecimal() else name
            if finder.alike(name) - {person} or owners.setdefault(loosely(name), person) != person:
                raise row.error(f"someone else is called '{name}'. To make them one person, use `merge`")
            if is_unknown(name):
                raise row.error(f"'{name}' is not a person's name. To leave someone out, use `drop`")
            if person in self.people or self.new_names.setdefault(person, name) != name:
                raise row.error(f"another row drops, merges or renames '{person}'")

    def end_of(self, person: str) -> str:
        """Who they are once all merges are done. Chains can be long, so this keeps its own stack."""
        trail = {person: None}
        while trail:
            last = next(reversed(trail))
            claims = self.people.get(last, [])
            row, to = next(((row, to) for row, to in claims if to and to not in self._ends), (None, ""))
            if row is None:
                self._ends[last] = self.agreed(claims, f"'{last}'") if claims else last
                del trail[last]
            elif to in trail:
                raise row.error(f"the merges lead from '{to}' back to '{to}', so no name is left")
            else:
                trail[to] = None
        return self._ends[person]

    def agreed(self, claims: list[tuple[_Row, str]], subject: str) -> str:
        """Where all these rows send an image or a person."""
        ends = [to and (self._ends.get(to) or self.end_of(to)) for _, to in claims]
        for (row, to), end in zip(claims, ends, strict=True):
            if to and not end:
                raise row.error(f"another row drops '{to}'")
            if end != ends[0]:
                raise row.error(f"{claims[0][0].where} does something else with {subject}")
        return ends[0]


def repair(sources: Sequence[Source], file: Path) -> dict[str, str]:
    """Edit the sources' listings. Returns the former name of each person who has a new one."""
    rows = _read(file)
    plan = _Plan(rows, _Finder(sources, rows))
    ends = {person: plan.end_of(person) for person in plan.people}
    moves = {image: plan.agreed(claims, f"'{claims[0][0].image}'") for image, claims in plan.images.items()}
    for source in sources:
        source.labels = np.array(source.labels)  # a dataset's are read-only
    for (number, row), person in moves.items():
        source = sources[number]
        source.labels[row] = len(source.names)
        source.names.append(person)
        source.wanted[row] &= person != _GONE
    for source in sources:
        source.leave_out({person for person, end in ends.items() if end == _GONE})
        source.rename(ends)
        source.rename(plan.new_names)
    images, people = (sum(end == _GONE for end in each.values()) for each in (moves, ends))
    say(
        f"{file} drops {images:,} images and moves {len(moves) - images:,}. It drops {people:,} people, merges "
        f"{len(ends) - people:,} and renames {len(plan.new_names):,}."
    )
    return {new: old for old, new in plan.new_names.items()}
