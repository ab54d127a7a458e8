"""Reading a packed dataset: encoded images in LMDB, beside an index of memory-mapped arrays."""

import hashlib
import mmap
import struct
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Protocol
from weakref import WeakValueDictionary

import lmdb
import numpy as np
from zlib_ng.zlib_ng import crc32  # six times as fast as the standard library's

from f2c import disk
from f2c.errors import UserError
from f2c.files import read_json
from f2c.images.decode import Picture, Size, decode
from f2c.progress import Progress
from f2c.storage import read_whole, settle

VERSION = 1
MANIFEST = "dataset.json"
REJECTED = "rejected.csv"
key = struct.Struct(">Q").pack  # of an image in LMDB, from its number
_OTHER_FOLDERS = {"index.json": "an index", "embeddings.json": "a folder of embeddings", "run.json": "a training run"}

# lmdb refuses to open one file twice in a process. Without locks, a forked worker can use its parent's.
_environments: WeakValueDictionary[tuple[int, int], lmdb.Environment] = WeakValueDictionary()


def mark(data: bytes) -> int:
    """A file's length above its CRC-32, by which it is known again."""
    return len(data) << 32 | crc32(data)


def open_lmdb(file: Path, in_order: bool) -> lmdb.Environment:
    """Open a finished LMDB file for reading, without locks, so that NFS and read-only folders work.

    Reading ahead saves a round trip for each page if the file is read `in_order`, and otherwise wastes the disk's time.
    """
    status = file.stat()
    identity = (status.st_dev, status.st_ino)
    environment = _environments.get(identity)
    if environment is None:
        try:
            environment = lmdb.open(str(file), subdir=False, readonly=True, lock=False, readahead=in_order)
        except lmdb.Error as error:
            raise UserError(f"{file} is not a readable LMDB file ({error}). Copy or pack it again.") from None
        _environments[identity] = environment
    expected = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
    if status.st_size < expected:  # reading past the end would be a SIGBUS
        raise UserError(f"{file} is truncated: {status.st_size:,} of {expected:,} bytes. Copy or pack it again.")
    return environment


def map_array(path: Path, shape: tuple[int, ...], kinds: str) -> np.ndarray:
    """Memory-map a `.npy` file, which must have this `shape` and one of these `kinds` of number."""
    try:
        array = np.lib.format.open_memmap(path, mode="r")
        if array.shape != shape or array.dtype.kind not in kinds:
            raise ValueError(f"it holds {array.dtype} {array.shape}, where {shape} is expected")
    except Exception as error:  # numpy's header parser raises many kinds
        raise UserError(f"{path} is damaged or is another folder's: {error}. Copy or make the folder again.") from None
    return np.asarray(array)


class Column(Protocol):
    """Strings by number."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> str: ...
    def __iter__(self) -> Iterator[str]: ...


class ImageSet(Protocol):
    """Labelled images: a dataset, a folder, or those that a protocol lists."""

    @property
    def labels(self) -> np.ndarray: ...  # [images], numbered from 0
    @property
    def names(self) -> Column: ...  # by label
    @property
    def paths(self) -> Column: ...  # by image
    def read(self, index: int) -> Picture: ...


class Strings:
    """A memory-mapped column: UTF-8 text, and where each string starts in it."""

    def __init__(self, text: mmap.mmap, starts: np.ndarray) -> None:
        self._text, self._starts = text, starts

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> str:
        return self._text[self._starts[index] : self._starts[index + 1] - 1].decode(errors="surrogateescape")

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(self._block(range(len(self))[start:][:4096]) for start in range(0, len(self), 4096))

    def _block(self, rows: range) -> list[str]:
        text = self._text[self._starts[rows.start] : self._starts[rows.stop] - 1]
        lines = text.decode(errors="surrogateescape").split("\n")
        return lines if len(lines) == len(rows) else [self[row] for row in rows]  # a name may hold a line break

    def is_intact(self) -> bool:
        ends = self._starts[1:] - 1
        return bool((np.diff(self._starts) > 0).all() and (np.frombuffer(self._text, np.uint8)[ends] == 10).all())


class Dataset:
    """A packed dataset. Identity `y` owns the images `members[starts[y] : starts[y + 1]]`."""

    def __init__(self, path: str | Path, in_order: bool = False) -> None:
        self.path, self._in_order = Path(path), in_order
        read_whole(self.path, MANIFEST, self._open)

    def _open(self) -> None:
        """Everything is mapped now, so that it stays as it is even if the folder is replaced."""
        path = self.path
        if not disk.exists(path):
            raise UserError(f"{path} does not exist. Check the path, or make the dataset with `f2c pack`.")
        if not is_dataset(self.path):
            for name, kind in _OTHER_FOLDERS.items():
                if disk.is_file(path / name):
                    raise UserError(f"{path} is {kind}, and not a dataset. Its {name} describes it.")
            raise UserError(f"{path} is not a packed dataset: it has no {MANIFEST}. Run `f2c pack {path} OUT` first.")
        fields = ("images", "identities", "rejected", "size", "aligned", "fingerprint")
        self.manifest = read_json(self.path / MANIFEST, VERSION, fields)
        images, identities = self.manifest["images"], self.manifest["identities"]
        if not all(isinstance(count, int) and count > 0 for count in (images, identities)):
            raise self._damaged(f"{MANIFEST} does not count its images and identities")
        self.labels = self._array("labels", images)
        self.members = self._array("members", images)
        self.starts = self._array("starts", identities + 1)
        self.checksums = self._array("checksums", images)
        # The `mark` of the file that each image was made from. The first two releases did not record this.
        self.originals = self._array("originals", images) if self.manifest.get("originals") else None
        self.names, self.paths = self._strings("names", identities), self._strings("paths", images)
        self._environment = open_lmdb(self.path / "data.mdb", self._in_order)
        if self._environment.stat()["entries"] != images:
            raise self._damaged("data.mdb and the index count different numbers of images")

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.path, self.manifest["fingerprint"])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        """An image as uint8 RGB [height, width, 3], and its label, which `names` names."""
        index = range(len(self))[index]
        return decode(self.read(index)).copy(), int(self.labels[index])

    @property
    def size(self) -> Size | None:
        """That of every image, if they all have one size."""
        return tuple(self.manifest["size"] or ()) or None  # type: ignore[return-value]

    @property
    def resized(self) -> bool:
        """Whether it holds whole images that were brought to another size. The first release did not record this."""
        return bool(self.manifest.get("resized"))

    @property
    def counted(self) -> bool:
        """Whether its source numbered people from 0, which may no longer show once some have been left out."""
        return bool(self.manifest.get("counted"))

    def check_takes_landmarks(self) -> None:
        """Landmarks are places in the original photographs."""
        if self.manifest["aligned"] or self.resized:
            raise UserError(
                f"{self.path} was {'resized' if self.resized else 'aligned'} when it was packed, so the landmarks no "
                "longer fit its images. Leave out the landmarks, or give the original photographs."
            )

    def read(self, index: int) -> bytes:
        return self.read_many([index])[0]

    def read_many(self, indices: Sequence[int]) -> list[bytes]:
        """Encoded images, each checked against its checksum in the index."""
        try:
            with self._environment.begin() as transaction:
                records = [transaction.get(key(index), b"") for index in indices]
        except lmdb.Error as error:
            raise self._damaged(f"data.mdb cannot be read ({error})") from None
        if (found := list(map(crc32, records))) != (expected := self.checksums[list(indices)].tolist()):
            raise self._damaged(
                f"image {indices[np.not_equal(found, expected).argmax()]} in data.mdb does not match the index"
            )
        return records

    def verify(self) -> None:
        """Check the index against itself, and every record against the index."""
        self.verify_index()
        with Progress("verify", len(self)) as progress:
            for start in range(0, len(self), 256):
                progress.advance(len(self.read_many(range(len(self))[start : start + 256])))

    def verify_index(self) -> None:
        counts = np.diff(self.starts)
        if self.starts[0] or counts.min() < 1 or self.starts[-1] != len(self):
            raise self._damaged("starts.npy does not divide the images among the identities")
        digest = fingerprint(self.labels, self.checksums)
        if digest != self.manifest["fingerprint"]:
            raise self._damaged(f"labels.npy or checksums.npy does not match {MANIFEST}")
        members, starts = group(self.labels)
        if not (np.array_equal(members, self.members) and np.array_equal(starts, self.starts)):
            raise self._damaged("members.npy or starts.npy does not match labels.npy")
        if not (self.names.is_intact() and self.paths.is_intact()):
            raise self._damaged("names.txt or paths.txt does not match its index")

    def describe(self) -> dict[str, Any]:
        counts = np.diff(self.starts)
        spread = {"min": int(counts.min()), "median": float(np.median(counts)), "max": int(counts.max())}
        public = {key: value for key, value in self.manifest.items() if key not in ("counted", "holdout", "originals")}
        return public | {"images_per_identity": spread, "bytes": (self.path / "data.mdb").stat().st_size}

    def _damaged(self, cause: str) -> UserError:
        return UserError(f"{self.path} is damaged: {cause}. Copy or pack it again.")

    def _array(self, name: str, length: int) -> np.ndarray:
        return map_array(self.path / f"{name}.npy", (length,), "iu")

    def _strings(self, name: str, length: int) -> Strings:
        starts, path = self._array(name, length + 1), self.path / f"{name}.txt"
        if path.stat().st_size != starts[-1]:
            raise self._damaged(f"{path.name} does not match {name}.npy")
        with open(path, "rb") as file:
            return Strings(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), starts)


def _reopen(path: Path, expected: str) -> Dataset:
    data = Dataset(path)
    if data.manifest["fingerprint"] != expected:
        raise UserError(f"{path} was packed again while it was in use. Open it afresh.")
    return data


def is_dataset(path: Path) -> bool:
    settle(path)
    return disk.is_file(path / MANIFEST)


def fingerprint(labels: np.ndarray, checksums: np.ndarray) -> str:
    digest = hashlib.sha256(labels.data)
    digest.update(checksums.data)
    return digest.hexdigest()[:16]


def group(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Images ordered by identity, and where each identity starts among them."""
    return np.argsort(labels, kind="stable"), np.concatenate([[0], np.bincount(labels).cumsum()])
