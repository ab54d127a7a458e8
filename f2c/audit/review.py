"""The page on which a user accepts or rejects each repair. It works offline, from the audit's folder."""

import csv
import hashlib
from collections.abc import Sequence
from itertools import batched
from pathlib import Path

import numpy as np

from f2c.audit.repairs import Repair
from f2c.images.decode import encode
from f2c.images.preprocess import Preprocess
from f2c.progress import Progress
from f2c.reports.pages import render

_ROWS = 100  # that the page shows at a time. Their pictures are one file.


def _write_pictures(folder: Path, repairs: Sequence[Repair], side: int) -> None:
    folder.mkdir()
    thumbnail = Preprocess((side, side))
    with Progress("pictures", len(repairs)) as progress:
        for page, some in enumerate(batched(repairs, _ROWS)):
            strips = [np.hstack([thumbnail.frame(images.read(row)) for images, row in each.pictures]) for each in some]
            (folder / f"{page}.jpg").write_bytes(encode(np.vstack(strips), lossy=True))
            progress.advance(len(some))


def write_review(table: Path, repairs: Sequence[Repair], counts: dict[str, int], side: int) -> None:
    """`table` is the repairs' file. The page takes its cells byte for byte, so that it saves the same rows."""
    _write_pictures(table.with_name("pictures"), repairs, side)
    with open(table, newline="", encoding="latin-1") as file:
        header, *rows = csv.reader(file)
    key = hashlib.sha256(table.read_bytes()).hexdigest()[:16]
    data = {"header": header, "rows": rows, "each": _ROWS, "key": f"f2c-{key}"}
    render("review.html", table.with_name("audit.html"), counts=counts, data=data)
