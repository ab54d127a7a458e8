"""Parquet files as the Hugging Face hub has them: a column of encoded images, and a column of labels."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from f2c.data import folders, tables
from f2c.data.identities.naming import Naming
from f2c.data.packing.sources.base import Allowance, Box, Source, distinct
from f2c.data.packing.sources.columns import Entry, find_columns, no_label, with_one_form
from f2c.errors import UserError
from f2c.images.decode import MAX_BYTES

_BATCH_ROWS, _BATCH_BYTES = 1024, 2**22
_VALUE_BYTES = 256  # about what a value takes once it is read, however well it compresses


def is_parquet(name: str) -> bool:
    return name.lower().endswith(".parquet")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import pyarrow.parquet  # here, since it is slow to load

    try:  # these options read a page at a time, and not a whole group of rows
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{path} cannot be read as Parquet ({cause}). Download or copy it again.") from None


def _rows(path: Path, file: Any, columns: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Only these columns, within the file's allowance. `image.path` is one field of the column `image`."""
    allowance, declared, within = Allowance(path), Allowance(path), tuple(f"{name}." for name in columns)
    sizes = []
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        chunks = [c for c in map(group.column, range(group.num_columns)) if f"{c.path_in_schema}.".startswith(within)]
        sizes.append((group.num_rows, max(1, sum(chunk.total_uncompressed_size for chunk in chunks))))
        declared.spend(max([sizes[-1][1], *(_VALUE_BYTES * chunk.num_values for chunk in chunks)]))
    for group, (rows, size) in enumerate(sizes):
        # A dictionary can repeat one value that is as large as all of the group, so allow for that in each row.
        batch_size = max(1, min(_BATCH_ROWS, _BATCH_BYTES * rows // size, allowance.left // 8 // size))
        for batch in file.iter_batches(batch_size, [group], columns, use_threads=False):
            allowance.spend(batch.nbytes)
            yield from batch.to_pylist()


def _image_column(path: Path, schema: Any) -> str | None:
    """The hub's images are pairs of `bytes` and `path`. Others store plain bytes."""
    kinds = {field.name: field.type for field in schema}
    found = [name for name, kind in kinds.items() if "bytes" in getattr(kind, "names", ())]
    found = found or [name for name, kind in kinds.items() if "binary" in str(kind) and not kind.num_fields]
    if len(found) > 1 and "image" not in found:
        raise UserError(f"{path} has images in the columns {', '.join(found)}. Save a copy with only one of them.")
    return "image" if "image" in found else next(iter(found), None)


def _class_names(schema: Any, column: str | None) -> dict[str, str]:
    """What the numbers in a ClassLabel column stand for."""
    try:
        names = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["names"]
        return {str(number): str(name) for number, name in enumerate(names)}
    except (TypeError, KeyError, ValueError):
        return {}


def holds_images(path: Path) -> bool:
    with _opened(path) as file:
        return _image_column(path, file.schema_arrow) is not None


def read_entries(path: Path, label: str | None, needs_labels: bool = True) -> tuple[list[Entry], str]:
    """And how they were read. A row that has no path gets its number."""
    with _opened(path) as file:
        schema = file.schema_arrow
        image = _image_column(path, schema)
        columns = find_columns(tuple(name for name in schema.names if name != image), label)
        if not (image or columns.path):
            raise UserError(f"{path} has neither images nor a 'file_name' column. Give the files that hold the images.")
        if needs_labels and not columns.label:
            raise no_label(path, schema.names, label)
        own_path = image and "path" in getattr(schema.field(image).type, "names", ())
        wanted = [f"{image}.path" if own_path else None, columns.path, columns.label, *columns.box]
        names, entries = _class_names(schema, columns.label), list[Entry]()
        for number, row in enumerate(_rows(path, file, list(filter(None, wanted)))):
            name = row.get(columns.path or "") or (row.get(image or "") or {}).get("path") or f"{path.stem}/{number}"
            try:
                identity, box = columns.identity_in(row), columns.box_in(row)
            except ValueError as error:
                raise UserError(f"{path}, row {number + 1} cannot be read: {error}. Correct that column.") from None
            entries.append(Entry(tables.clean_path(str(name)), names.get(identity, identity), box))
    return entries, str(columns)


def _contents(path: Path) -> Iterator[bytes | str]:
    with _opened(path) as file:
        column = _image_column(path, file.schema_arrow)
        if column is None:
            raise UserError(f"{path} holds no images, unlike the files beside it. Move it elsewhere.")
        for row in _rows(path, file, [column]):
            image = row[column]
            if isinstance(image, dict):  # which may only name a file
                image = image["bytes"] or (image.get("path") and os.path.join(path.parent, image["path"]))
            if image and len(image) > MAX_BYTES:
                raise UserError(f"{path} has an image of over {MAX_BYTES // 2**20} MiB. Remove it from there.")
            yield image or b""


def open_parquet(source: Path, files: Sequence[Path], naming: Naming) -> Source:
    """They are read as one table."""
    paths, identities, boxes, counts, reading = list[str](), list[str](), dict[int, Box](), [], ""
    for file in files:
        entries, reading = read_entries(file, naming.column, needs_labels=not naming.given)
        boxes |= {row: entry.box for row, entry in enumerate(entries, len(paths)) if entry.box}
        paths += [entry.path for entry in entries]
        identities += [entry.identity for entry in entries]
        counts.append(len(entries))
    if naming.given:
        identities, reading = naming.identities(paths, source), "identities from the images' paths"
    places = (f"{file.stem}/{row}" for file, count in zip(files, counts, strict=True) for row in range(count))
    labels, names = folders.number_identities(with_one_form(identities))
    return Source(
        distinct(paths, places), labels, names, lambda: chain.from_iterable(map(_contents, files)), reading, boxes
    )
