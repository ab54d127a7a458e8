"""Writing a packed dataset, one chunk of images at a time."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import lmdb
import numpy as np

from f2c.data.store import dataset as store
from f2c.errors import UserError
from f2c.files import write_array, write_json, write_table
from f2c.images.decode import Size
from f2c.storage import atomic_folders

type Record = tuple[str, str, bytes, Size]  # path, identity, encoded image and its size
# The same, where the size may be unknown; then the `store.mark` of that image, and of the file that it was made from.
type Marked = tuple[str, str, bytes, Size | None, int, int]


class _ColumnWriter:
    """Writes what `store.Strings` reads."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self._file = stack.enter_context(open(path, "wb"))  # noqa: SIM115
        self.starts = array("q", [0])

    def extend(self, texts: Iterable[str]) -> None:
        lines = [text.encode(errors="surrogateescape") + b"\n" for text in texts]
        self.starts.extend(islice(accumulate(map(len, lines), initial=self.starts[-1]), 1, None))
        self._file.write(b"".join(lines))


class Writer:
    """Numbers identities in the order in which they first appear."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.rejected: list[tuple[str, str]] = []  # path, reason
        self.facts: dict[str, Any] = {}  # for the manifest
        self._folder = folder
        self._environment = stack.enter_context(
            lmdb.open(str(folder / "data.mdb"), subdir=False, lock=False, sync=False, map_size=2**26, mode=0o666)
        )
        self._names = _ColumnWriter(folder / "names.txt", stack)
        self._paths = _ColumnWriter(folder / "paths.txt", stack)
        self._label_of: dict[str, int] = {}
        self._labels, self._checksums, self._originals = array("i"), array("I"), array("q")
        self._sizes: set[Size | None] = set()

    @property
    def names(self) -> list[str]:
        return list(self._label_of)

    def add(self, records: Iterable[Record]) -> None:
        self.add_marked([(*record, mark := store.mark(record[2]), mark) for record in records])

    def add_marked(self, records: Sequence[Marked]) -> None:
        """A column at a time, since a loop over the images would take longer than copying them."""
        if not records:
            return
        paths, identities, images, sizes, marks, originals = zip(*records, strict=True)
        newcomers = [name for name in dict.fromkeys(identities) if name not in self._label_of]
        self._label_of.update({name: label for label, name in enumerate(newcomers, len(self._label_of))})
        self._names.extend(newcomers)
        self._put(images)
        self._labels.extend(map(self._label_of.__getitem__, identities))
        self._checksums.frombytes(np.array(marks, np.int64).astype(np.uint32).tobytes())  # a mark's lower half
        self._originals.extend(originals)
        self._paths.extend(paths)
        self._sizes.update(sizes)

    def _put(self, images: Sequence[bytes]) -> None:
        rows = range(len(self._labels), len(self._labels) + len(images))
        while True:
            try:
                with self._environment.begin(write=True) as transaction:
                    transaction.cursor().putmulti(zip(map(store.key, rows), images, strict=True), append=True)
                return
            except lmdb.MapFullError:
                self._environment.set_mapsize(2 * self._environment.info()["map_size"])

    def finish(self) -> None:
        if not self._labels:
            why = ": {} was rejected ({})".format(*self.rejected[0]) if self.rejected else ""
            raise UserError(f"No usable image to pack{why}. Check the source, and the options that leave images out.")
        labels = np.asarray(self._labels)
        members, starts = store.group(labels)
        arrays = {"labels": labels, "members": members, "starts": starts, "checksums": self._checksums}
        arrays |= {"originals": self._originals, "names": self._names.starts, "paths": self._paths.starts}
        for name, values in arrays.items():
            write_array(self._folder / f"{name}.npy", np.asarray(values))
        write_table(self._folder / store.REJECTED, ("path", "reason"), self.rejected)
        manifest = {
            "version": store.VERSION,
            "images": len(labels),
            "identities": len(self._label_of),
            "rejected": len(self.rejected),
            "size": next(iter(self._sizes)) if len(self._sizes) == 1 else None,
            "aligned": False,
            "originals": True,
            "fingerprint": store.fingerprint(labels, np.asarray(self._checksums)),
        }
        write_json(self._folder / store.MANIFEST, manifest | self.facts)


@contextmanager
def create_together(outs: Sequence[Path], overwrite: bool = False) -> Iterator[list[Writer]]:
    """Yield a writer for each of `outs`, which all appear when the block ends without an error."""
    with atomic_folders(outs, store.MANIFEST, overwrite, like=outs[0]) as folders, ExitStack() as stack:
        try:
            writers = [Writer(folder, stack) for folder in folders]
            yield writers
        except lmdb.Error as error:
            raise UserError(f"Cannot write {outs[0]}: {error}. Check that its disk has room.") from None
        for writer in writers:
            writer.finish()


@contextmanager
def create(out: Path, overwrite: bool = False) -> Iterator[Writer]:
    """`create_together`, for one dataset."""
    with create_together([out], overwrite) as (writer,):
        yield writer
