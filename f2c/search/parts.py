"""Files that every rank writes a part of, so that no rank handles more than its own share."""

import io
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from f2c import distributed
from f2c.storage import atomic_folder


@contextmanager
def shared_folder(out: Path, marker: str, overwrite: bool) -> Iterator[Path]:
    """`atomic_folder`, for every rank to write in."""
    with ExitStack() as stack:
        own = stack.enter_context(atomic_folder(out, marker, overwrite)) if distributed.rank() == 0 else None
        folder = distributed.gather_objects(own)[0]
        assert folder is not None
        yield folder
        distributed.barrier()


def own_part(path: Path) -> Path:
    """Where this rank writes its part of `path`. The first rank's part is the start of that file itself."""
    return path.with_name(f"{path.name}.{distributed.rank()}") if distributed.rank() else path


def join_parts(path: Path) -> None:
    """Each rank copies its own closed part to its place in `path`, all at once."""
    part = own_part(path)
    sizes = distributed.gather_objects(part.stat().st_size)
    if part != path:
        with open(part, "rb") as source, open(path, "r+b") as whole:
            whole.seek(sum(sizes[: distributed.rank()]))
            shutil.copyfileobj(source, whole, 2**24)
            whole.flush()
            os.fsync(whole.fileno())
        part.unlink()
    distributed.barrier()


def _header(rows: int, dim: int) -> bytes:
    """numpy pads it, so that its length does not depend on the number of rows."""
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (rows, dim)})
    return header.getvalue()


@contextmanager
def vector_file(path: Path, dim: int) -> Iterator[BinaryIO]:
    """Yield a file for this rank's float32 rows. `path` becomes a .npy file of every rank's, in their order."""
    first = distributed.rank() == 0
    with open(own_part(path), "wb") as file:
        file.write(_header(0, dim) if first else b"")
        start = file.tell()
        yield file
        rows = (file.tell() - start) // (4 * dim)
    total = sum(distributed.gather_objects(rows))
    if first:
        with open(path, "r+b") as whole:
            whole.write(_header(total, dim))
    join_parts(path)
