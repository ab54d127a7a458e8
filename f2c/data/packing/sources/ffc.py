"""The F2C authors' LMDB: protobuf messages that hold a JPEG, with keys and labels in a `_kv.txt` file."""

import glob
from collections.abc import Iterator
from pathlib import Path

import lmdb
from google.protobuf.message import DecodeError

from f2c import disk
from f2c.data import folders, tables
from f2c.data.packing.sources.base import Source
from f2c.data.packing.sources.tfrecord import field
from f2c.data.store.dataset import open_lmdb
from f2c.errors import UserError

_IMAGE_FIELDS = (1, 4)  # in their packer's schema, and in their trainer's


def _row(fields: list[str]) -> tuple[str, str]:
    key, label = fields
    return key, str(tables.whole_number(label))


def open_ffc(folder: Path, listing: Path | None = None) -> Source:
    found = [listing] if listing else disk.matching(folder, "*_kv.txt")
    found = found or disk.matching(folder.parent, f"{glob.escape(folder.name)}_kv.txt")
    if len(found) != 1:
        raise UserError(
            f"{folder} holds an LMDB with {len(found)} *_kv.txt files of keys and labels, where one is needed. "
            "Put that file in the folder, and give it as the source."
        )
    environment = open_lmdb(folder / "data.mdb", in_order=True)

    keys, identities = zip(*tables.parse_rows(found[0], _row, "a key and a whole-number label"), strict=True)

    def contents() -> Iterator[bytes]:
        for key in keys:
            try:
                with environment.begin() as transaction:
                    message = transaction.get(key.encode())
                if message is None:
                    raise UserError(
                        f"{found[0]} lists the key '{key}', which {folder} lacks. Use the list made with it."
                    )
                image = field(message, *_IMAGE_FIELDS)
            except (lmdb.Error, DecodeError) as error:
                raise UserError(
                    f"{folder}: the record '{key}' cannot be read ({error}). Copy the LMDB again."
                ) from None
            yield image

    return Source(keys, *folders.number_identities(identities), contents, f"identities from {found[0].name}")
