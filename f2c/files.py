"""f2c's own JSON, CSV and .npy files. Their cells stay text in a spreadsheet."""

import csv
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from f2c.errors import UserError, check_version
from f2c.storage import atomic_file

# A spreadsheet runs a cell that starts with one of these. The quote is here so that escaping can be undone,
# and `#` because it starts a comment in the lists that f2c reads.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'", "#")


def write_json(path: Path, content: Any) -> None:
    with atomic_file(path) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n")


def write_array(path: Path, array: np.ndarray) -> None:
    """Write a .npy file. `np.save` buffers in C, where an error in the last flush is lost."""
    array = np.ascontiguousarray(array)
    with open(path, "wb") as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
        file.write(array.data)


def read_json(path: Path, version: int | None, keys: Iterable[str] = ()) -> dict[str, Any]:
    """Read a description that f2c wrote, checking that it has `keys` and, unless that is None, this `version`."""
    try:
        content = json.loads(path.read_bytes())
        check_version(path, content["version"], version or content["version"])
        return content | {key: content[key] for key in keys}
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(f"{path} is damaged ({error!r}). Restore it from a copy, or make it again.") from None


def write_table(path: Path, header: Sequence[str] | None, rows: Iterable[Sequence[str]]) -> None:
    """Write a CSV file. A cell that a spreadsheet would run gets a leading quote, which `read_table` removes."""
    with open(path, "w", newline="", encoding="utf-8", errors="surrogateescape") as file:
        writer = csv.writer(file)
        writer.writerows([header] if header else [])
        writer.writerows(["'" + cell if cell.startswith(_FORMULA_STARTS) else cell for cell in row] for row in rows)


def unescape(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_FORMULA_STARTS) else cell


def read_table(path: Path, rows: int, columns: int) -> list[tuple[str, ...]]:
    """The cells that `write_table` was given, which must be this many."""
    with open(path, newline="", encoding="utf-8-sig", errors="surrogateescape") as file:
        try:  # the garbage collector soon ignores tuples of strings, while it would visit a million lists many times
            table = [tuple(map(unescape, row) if "'" in "".join(row) else row) for row in csv.reader(file) if row][1:]
        except csv.Error:
            table = []
    if len(table) != rows or set(map(len, table)) - {columns}:
        raise UserError(
            f"{path} should have {rows} rows of {columns} cells below its header. Restore it, or make it again."
        )
    return table
