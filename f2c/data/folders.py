"""Images in folders."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from f2c import disk
from f2c.errors import UserError
from f2c.images.decode import EXTENSIONS, MAX_BYTES, BadImage, is_image_file

_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def is_in_clutter(path: str) -> bool:
    return any(map(is_clutter, path.split("/")))


def walk(root: Path, also: tuple[str, ...] = ()) -> Iterator[str]:
    """The images below `root`, and `also` the files with these endings, as relative paths in the order of names."""
    if not disk.is_folder(root):
        raise UserError(f"{root} is not a folder. Give a folder that holds one folder of images per identity.")
    return _walk(str(root), "", {root.stat().st_ino}, EXTENSIONS + also)


def _walk(folder: str, prefix: str, ancestors: set[int], endings: tuple[str, ...]) -> Iterator[str]:
    with os.scandir(folder) as scan:
        entries = sorted(scan, key=lambda entry: entry.name)
    for entry in entries:
        if is_clutter(entry.name):
            continue
        if entry.is_dir():
            if (inode := entry.stat().st_ino) not in ancestors:  # a link back up would never end
                yield from _walk(entry.path, f"{prefix}{entry.name}/", ancestors | {inode}, endings)
        elif entry.name.lower().endswith(endings) or (entry.is_file() and is_image_file(entry.path)):
            yield prefix + entry.name


def read_file(path: str) -> bytes:
    try:
        size = os.stat(path).st_size
        if size > MAX_BYTES:
            raise BadImage(f"larger than {MAX_BYTES // 2**20} MiB")
        if size == 0:  # pipes and devices too, which would block
            return b""
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except (OSError, ValueError) as error:
        raise BadImage(getattr(error, "strerror", None) or str(error)) from None


def number_identities(identities: Iterable[str]) -> tuple[np.ndarray, list[str]]:
    """Each image's label, counting from 0 in order of first appearance, and each label's name."""
    label_of: dict[str, int] = {}
    labels = np.fromiter((label_of.setdefault(identity, len(label_of)) for identity in identities), int)
    return labels, list(label_of)


class Files:
    """An `ImageSet` of files below `root`."""

    def __init__(self, root: Path, paths: Sequence[str], identities: Sequence[str]) -> None:
        self.root, self.paths = root, list(paths)
        self.labels, self.names = number_identities(identities)

    def read(self, index: int) -> bytes:
        return read_file(os.path.join(self.root, self.paths[index]))
