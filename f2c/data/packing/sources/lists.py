"""Tables of image files and their labels: lists, CSV, JSON Lines, and Parquet files that hold no images."""

import json
import os
import posixpath
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from f2c.data import folders, tables
from f2c.data.packing.sources import parquet
from f2c.data.packing.sources.base import Source
from f2c.data.packing.sources.columns import Entry, find_columns, no_label, with_one_form
from f2c.errors import UserError

_INSIGHTFACE_WIDTHS = (3, 7, 17)  # "aligned", path and label; then perhaps a box; then perhaps landmarks
_LONGEST_JSON = 2**20


def _unheaded_label(path: Path, first: list[str], image: int) -> tuple[int, int] | None:
    """The label's column and the most that a row may have, in the layouts that need no header."""
    width, suffix = len(first), path.suffix.lower()
    if width < 2:
        raise ValueError
    if width == 2:
        return 1 - image, 2
    if suffix == ".lst" and image == width - 1:  # MXNet's: number, labels, path
        return 1, width
    if suffix in (".lst", "") and image == 1 and width in _INSIGHTFACE_WIDTHS and first[0] in ("0", "1"):
        return 2, max(_INSIGHTFACE_WIDTHS)
    return None


class _TextRows:
    """Parses a list's rows in the layout that its header and its first row show."""

    def __init__(self, path: Path, label: str | None, needs_header: bool) -> None:
        self._path, self._chosen, self._needs_header = path, label, needs_header or bool(label)
        self.headings: list[tables.Row] = []
        self.reading = ""

    def _start(self, first: list[str]) -> None:
        self._image = [tables.is_image_path(field) for field in first].index(True)
        self._header = self.headings[-1].fields if self.headings else []
        others = self._header[: self._image] + self._header[self._image + 1 :]
        self._columns = find_columns(tuple(others), self._chosen)
        if self._columns.label and len(self._header) >= len(first):
            self._label, self._widest, self.reading = None, len(self._header), str(self._columns)
        elif not self._needs_header and (unheaded := _unheaded_label(self._path, first, self._image)):
            self._label, self._widest = unheaded[0], max(unheaded[1], len(self._header))
            self.reading = f"identities from column {self._label + 1}"
        elif len(self._header) >= len(first):
            raise no_label(self._path, self._header, self._chosen)
        else:
            raise UserError(
                f"{self._path} has {len(first)} columns, and none is headed 'label'. Add a header, or keep only path "
                "and label."
            )

    def parse(self, fields: list[str]) -> Entry:
        if not self.reading:
            self._start(fields)
        if len(fields) > self._widest or "." not in (image := tables.clean_path(fields[self._image])):
            raise ValueError
        if self._label is None:  # a header names the column, so its cell may be blank
            row = dict(zip(self._header, fields, strict=False))
            return Entry(image, self._columns.identity_in(row), self._columns.box_in(row))
        if not fields[self._label]:
            raise ValueError
        return Entry(image, tables.without_zero_decimals(fields[self._label]))


def _read_text(path: Path, label: str | None, needs_header: bool) -> tuple[list[Entry], str]:
    rows = _TextRows(path, label, needs_header)
    form = "an image's path and its label (and four numbers, if the header has a box)"
    return list(tables.parse_rows(path, rows.parse, form, rows.headings)), rows.reading


def _read_json_lines(path: Path, label: str | None) -> tuple[list[Entry], str]:
    entries, reading, row = [], "", {}
    for number, line in tables.read_lines(path, longest=_LONGEST_JSON):
        try:
            row = json.loads(line)
            columns = find_columns(tuple(row) if isinstance(row, dict) else (), label)
            if not (columns.path and isinstance(row[columns.path], str)):
                raise ValueError("it has no 'file_name'")
            entries.append(Entry(tables.clean_path(row[columns.path]), columns.identity_in(row), columns.box_in(row)))
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{path}, line {number} cannot be read: {error}. Each line should be like "
                '{"file_name": "1.jpg", "label": "Ann"}.'
            ) from None
        reading = reading or (str(columns) if columns.label else "")
    if not reading:
        raise no_label(path, row, label)
    return entries, reading


def _read(path: Path, label: str | None, needs_header: bool) -> tuple[list[Entry], str]:
    """Its entries, and how they were read."""
    if parquet.is_parquet(path.name):
        return parquet.read_entries(path, label)
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        return _read_json_lines(path, label)
    return _read_text(path, label, needs_header)


def _source(entries: list[Entry], root: Path, reading: str) -> Source:
    """Each person's images are put together, so that they lie together on disk."""
    labels, names = folders.number_identities(with_one_form(entry.identity for entry in entries))
    order = np.argsort(labels, kind="stable")
    paths = [entries[row].path for row in order.tolist()]
    boxes = {place: box for place, row in enumerate(order.tolist()) if (box := entries[row].box)}

    def files() -> Iterator[str]:
        return (os.path.join(root, path) for path in paths)

    return Source(paths, labels[order], names, files, reading, boxes, root=root)


def open_list(path: Path, root: Path, label: str | None) -> Source:
    entries, reading = _read(path, label, needs_header=False)
    return _source(entries, root, reading)


def open_metadata(root: Path, files: Sequence[str], images: Sequence[str], label: str | None) -> Source:
    """A folder of `images` that its metadata `files` label. Each one's paths start at its own folder."""
    entries, reading = list[Entry](), ""
    for file in files:
        found, reading = _read(root / file, label, needs_header=True)
        folder = posixpath.dirname(file)
        entries += [entry._replace(path=posixpath.join(folder, entry.path)) for entry in found] if folder else found
    source, listed = _source(entries, root, f"{reading} of {files[0]}"), {entry.path for entry in entries}
    source.unread = [(path, f"not listed in {posixpath.basename(files[0])}") for path in images if path not in listed]
    return source
