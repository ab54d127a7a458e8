"""MXNet's RecordIO, as im2rec and InsightFace write it."""

import struct
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from f2c import disk
from f2c.data import folders, tables
from f2c.data.packing.sources.base import Source
from f2c.errors import UserError
from f2c.images.decode import MAX_BYTES

_MAGIC = struct.pack("<I", 0xCED7230A)
_HEADER = struct.Struct("<IfQQ")  # how many labels follow; the label, if none do; two ids
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)


def _read_record(file: BinaryIO) -> bytes:
    """MXNet splits a record wherever it holds the magic number, which goes back between the parts."""
    parts: list[bytes] = []
    size = 0
    while True:
        magic, word = struct.unpack("<4sI", file.read(8))
        kind, length = word >> 29, word & (2**29 - 1)
        size += length + len(_MAGIC)
        if magic != _MAGIC or kind not in ((_MIDDLE, _LAST) if parts else (_WHOLE, _FIRST)):
            raise ValueError("no record starts there")
        if size > MAX_BYTES:
            raise ValueError(f"the record is over {MAX_BYTES // 2**20} MiB")
        parts.append(file.read(length + -length % 4)[:length])
        if len(parts[-1]) < length:
            raise ValueError("the file ends inside the record")
        if kind in (_WHOLE, _LAST):
            return _MAGIC.join(parts)


def _split(record: bytes) -> tuple[int, bytes]:
    """Its label and its image. InsightFace's first record and identity ranges hold no image."""
    count, label, _, _ = _HEADER.unpack_from(record)
    if count:
        label = struct.unpack_from(f"<{count}f", record, _HEADER.size)[0]
    image = record[_HEADER.size + 4 * count :]
    if image and not (label.is_integer() and abs(label) < 2**62):
        raise ValueError(f"its label {label} is not a whole number")
    return int(label) if image else 0, image


def _index_row(fields: list[str]) -> tuple[int, int]:
    key, offset = map(int, fields)
    if not (0 <= key < 2**62 and 0 <= offset < 2**62):
        raise ValueError
    return key, offset


def _images(path: Path, places: Iterable[tuple[int, int]] | None) -> Iterator[tuple[int, int, int, bytes]]:
    """Key, offset, label and image, at these keys and offsets or else straight through."""
    size = path.stat().st_size
    with open(path, "rb") as file:
        for key, offset in places or enumerate(iter(file.tell, size)):
            try:
                file.seek(min(offset, size))
                label, image = _split(_read_record(file))
            except (ValueError, struct.error) as error:
                cause = error if isinstance(error, ValueError) else "it is cut short"
                raise UserError(
                    f"{path}: record {key}, at byte {offset:,}, cannot be read: {cause}. "
                    "Download or copy the .rec file and its .idx again."
                ) from None
            if image:
                yield key, offset, label, image


class _Paths:
    """Made when they are asked for, since a set can have tens of millions."""

    def __init__(self, labels: array, keys: array) -> None:
        self._labels, self._keys = labels, keys

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, row: int) -> str:
        return f"{self._labels[row]}/{self._keys[row]}.jpg"

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))


def open_records(path: Path) -> Source:
    """Reads in the order of the keys in the `.idx` file beside `path`, or straight through if there is none."""
    index, places = path.with_suffix(".idx"), None
    if disk.is_file(index):
        table = np.fromiter(tables.parse_rows(index, _index_row, "a key and an offset"), np.dtype((np.int64, 2)))
        places = map(np.ndarray.tolist, table[np.argsort(table[:, 0], kind="stable")])
    keys, offsets, labels = array("q"), array("q"), array("q")
    for key, offset, label, _ in _images(path, places):
        keys.append(key)
        offsets.append(offset)
        labels.append(label)

    def contents() -> Iterator[bytes]:
        return (image for *_, image in _images(path, zip(keys, offsets, strict=True)))

    reading = "identities from each record's first label"
    return Source(_Paths(labels, keys), *folders.number_identities(map(str, labels)), contents, reading)
