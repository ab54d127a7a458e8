"""TFace's TFRecord shards. A record holds only an image, and a list beside the shards says whose it is."""

import struct
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import BinaryIO

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from f2c import disk
from f2c.data import folders, tables
from f2c.data.identities.naming import Naming
from f2c.data.packing.sources.base import Source
from f2c.errors import UserError
from f2c.images.decode import MAX_BYTES

SUFFIXES = (".tfrecord", ".tfrecords")
_HEADER = struct.Struct("<QI")  # the record's length, and a checksum of that
type _Row = tuple[str, int, int]  # the set's name or the image's path, the shard's number, and the offset in it


def _fields(message: bytes, numbers: Sequence[int]) -> Iterator[bytes]:
    found = UnknownFieldSet(Empty.FromString(message))
    return (each.data for each in found if each.field_number in numbers and isinstance(each.data, bytes))


def field(message: bytes, *numbers: int) -> bytes:
    """The first string or inner message with one of these numbers in a protobuf message, whose schema is not needed."""
    return next(_fields(message, numbers), b"")


def _image_at(file: BinaryIO, offset: int) -> bytes:
    """A record is an Example. Its features map names to lists, and the image is the first in a list of strings."""
    file.seek(offset)
    length, _ = _HEADER.unpack(file.read(_HEADER.size))
    if length > MAX_BYTES or len(example := file.read(length)) < length:
        raise ValueError
    feature = next(entry for entry in _fields(field(example, 1), [1]) if field(entry, 1) == b"image")
    return field(field(field(feature, 2), 1), 1)


def _contents(folder: Path, rows: Sequence[_Row]) -> Iterator[bytes]:
    for (name, shard), places in groupby(rows, lambda row: row[:2]):
        path = folder / name / f"{name}-{shard:05d}.tfrecord"
        if not disk.is_file(path):
            raise UserError(f"The TFRecord file {path} is missing. Put it there, or give its set's parent as --root.")
        with open(path, "rb") as file:
            for *_, offset in places:
                try:
                    yield _image_at(file, offset)
                except (ValueError, struct.error, DecodeError, StopIteration):
                    raise UserError(
                        f"{path} has no TFRecord of an image at byte {offset:,}. Copy it and its list again."
                    ) from None


def _row(fields: list[str]) -> _Row:
    name, shard, offset = fields
    if not 0 <= int(offset) < 2**62:
        raise ValueError
    return name, int(shard), int(offset)


def is_list(path: Path) -> bool:
    """Whether its lines are a set's name and three numbers."""
    return path.suffix.lower() == ".txt" and any(
        len(row) == 4 and not tables.is_image_path(row[0]) and all(map(str.isdecimal, row[1:]))
        for row in tables.sample_rows(path, 2)
    )


def open_list(path: Path, root: Path) -> Source:
    form = "a TFRecord set's name, a shard, an offset and a label"
    listed = tables.parse_rows(path, lambda fields: (_row(fields[:-1]), str(tables.whole_number(fields[-1]))), form)
    rows, identities = zip(*sorted(listed), strict=True)
    paths = [f"{name}/{shard}/{offset}.jpg" for name, shard, offset in rows]
    reading = "TFRecord shards, with identities from the list's last column"
    return Source(paths, *folders.number_identities(identities), lambda: _contents(root, rows), reading)


def open_folder(folder: Path, naming: Naming) -> Source:
    """Its `.index` file has the paths that the images came from."""
    folder = folder.resolve()
    index = folder / f"{folder.name}.index"
    if not disk.is_file(index):
        raise unlisted(folder)
    listed = list(tables.parse_rows(index, _row, "an image's path, a shard and an offset"))
    paths, rows = [tables.clean_path(row[0]) for row in listed], [(folder.name, *row[1:]) for row in listed]
    labels, names = folders.number_identities(naming.identities(paths, folder))
    reading = f"TFRecord shards, with identities from the paths in {index.name}"
    return Source(paths, labels, names, lambda: _contents(folder.parent, rows), reading)


def unlisted(path: Path) -> UserError:
    return UserError(
        f"{path} holds TFRecords, which f2c reads only in TFace's layout. Give the set's .txt list, or its folder with "
        "the .index file. Otherwise write the images out with TensorFlow, to a folder for each person, and pack that."
    )
