"""The files in a zip or tar archive, without unpacking it."""

import lzma
import posixpath
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from f2c.data import folders, tables
from f2c.data.packing.sources.base import Allowance
from f2c.errors import UserError

_UTF8_FLAG = 0x800


class Member(NamedTuple):
    path: str
    size: int
    place: int  # by which its archive finds it again
    link: str | None = None  # the path that it stands for, if it does not hold its own bytes


def _link_from(path: str, target: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(path), target))


def _zip_path(archive: Path, entry: zipfile.ZipInfo) -> str:
    """Many programs write UTF-8 without saying so. Any other encoding would be a guess, which matters in a folder."""
    if entry.flag_bits & _UTF8_FLAG or entry.filename != entry.orig_filename:  # an extra field had the name
        return tables.clean_path(entry.filename)
    try:
        return tables.clean_path(entry.filename.encode("cp437").decode())
    except UnicodeDecodeError:
        path = tables.clean_path(entry.filename)
    if posixpath.dirname(path).isascii() or folders.is_in_clutter(path):
        return path
    raise UserError(
        f"{archive} does not say how its folders' names are encoded, as in {entry.filename}. Unpack it with `python -m "
        f"zipfile --metadata-encoding ENCODING -e {archive} FOLDER`, and pack that folder. Windows uses cp850 in "
        "Western Europe, cp866 in Russia, cp932 in Japan, gbk in China and cp949 in Korea."
    )


class _Zip:
    def __init__(self, archive: Path, zipped: zipfile.ZipFile) -> None:
        self._archive, self._zipped = archive, zipped

    def members(self) -> Iterator[Member]:
        allowance = Allowance(self._archive)
        for place, entry in enumerate(self._zipped.infolist()):
            allowance.spend(entry.file_size)
            if not entry.is_dir():
                path, link = _zip_path(self._archive, entry), None
                if stat.S_ISLNK(entry.external_attr >> 16):
                    link = _link_from(path, self.read(place, tables.MAX_LINE).decode(errors="replace"))
                yield Member(path, entry.file_size, place, link)

    def read(self, place: int, size: int) -> bytes:
        with self._zipped.open(self._zipped.infolist()[place]) as file:
            return file.read(size + 1)  # reaching the end checks the CRC


def _tar_path(name: str) -> str:
    """In a name that is not UTF-8, a backslash may be half of a character."""
    return tables.clean_path(name) if tables.is_utf8(name) else name.removeprefix("./")


class _Tar:
    def __init__(self, archive: Path, tar: tarfile.TarFile) -> None:
        self._archive, self._tar = archive, tar

    def members(self) -> Iterator[Member]:
        allowance, tar = Allowance(self._archive), self._tar
        while entry := tar.next():
            allowance.spend(tarfile.BLOCKSIZE + entry.size)
            path = _tar_path(entry.name)
            if entry.isfile():  # a sparse file's bytes are not in one piece, so it counts as a link to nothing
                yield Member(path, entry.size, entry.offset_data, "" if entry.issparse() else None)
            elif entry.islnk() or entry.issym():
                yield Member(path, 0, 0, _link_from(path if entry.issym() else "", _tar_path(entry.linkname)))
        tail = self.read(tar.offset, 2**24)  # tarfile ends quietly at a damaged header, so check that this is the end
        if not tail or tail.strip(b"\0"):
            raise tarfile.ReadError("it is cut short or damaged")

    def read(self, place: int, size: int) -> bytes:
        """Without parsing its header again, which takes as long as decoding a small image."""
        self._tar.fileobj.seek(place)
        return self._tar.fileobj.read(size)


@contextmanager
def opened(archive: Path) -> Iterator[_Zip | _Tar]:
    """Read its members in order, since a compressed tar file cannot go back."""
    from compression.zstd import ZstdError  # here, because the GPU check's Python lacks it

    try:
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                yield _Zip(archive, zipped)
        else:
            with tarfile.open(archive, stream=True) as tar:  # type: ignore[call-overload]  # which keeps no headers
                yield _Tar(archive, tar)
    except (
        zipfile.BadZipFile,
        tarfile.TarError,
        zlib.error,
        lzma.LZMAError,
        ZstdError,
        OSError,
        EOFError,
        RuntimeError,
        UnicodeError,
    ) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{archive} cannot be read ({cause}). Copy it again, or unpack it yourself.") from None
