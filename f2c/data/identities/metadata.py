"""The Hugging Face hub's image folders, in which a metadata file says who is who, and the folders are mere storage."""

import re
from pathlib import Path

from f2c import disk
from f2c.errors import UserError

NAMES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
START = 4096  # bytes, within which it names its columns
_ABOUT_IMAGES = re.compile(rb"^PAR1|file_name|\b(label|identity)\b.*\.(jpe?g|png)", re.IGNORECASE | re.DOTALL)


def is_named(path: str) -> bool:
    return path.rpartition("/")[2].lower() in NAMES


def _describes_images(start: bytes) -> bool:
    return bool(_ABOUT_IMAGES.search(start.replace(b"\0", b"")))  # the zeros are those of UTF-16


def is_metadata(path: Path) -> bool:
    """Others give these names to files about anything."""
    if not (is_named(path.name) and disk.is_file(path)):
        return False
    with open(path, "rb") as file:
        return _describes_images(file.read(START))


def _unread(source: Path, name: str, remedy: str) -> UserError:
    return UserError(
        f"Who is who in {source} is ambiguous, since it has a {name}, which may overrule its folders. To use that "
        f"file, {remedy}. To use the folders, give --identity-depth or --identity-pattern."
    )


def check_folder(folder: Path) -> None:
    """For the commands that read a folder without packing it."""
    for name in NAMES:
        if is_metadata(folder / name):
            raise _unread(folder, name, f"run `f2c pack {folder} OUT` first")


def check_member(archive: Path, name: str, start: bytes) -> None:
    """`name` is a file in the archive, with this `start`."""
    if _describes_images(start):
        raise _unread(archive, name, "unpack the archive")
