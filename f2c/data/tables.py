"""The one reader of users' lists, as people save them: any common separator, with or without titles and a header."""

import codecs
import csv
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

from f2c.errors import UserError
from f2c.files import unescape
from f2c.images.decode import EXTENSIONS

MAX_LINE = 4096
AS_ON_DISK = "surrogateescape"  # a path that is not UTF-8 is listed with its own bytes
_BLOCK, _SAMPLE = 2**16, 200
_SEPARATORS = "\t;,|"
_BLANK = ' \t,;|"\x1a'
_SPREADSHEET_ERRORS = ("#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!")  # which start no comment
_MAX_HEADINGS = 5
_NAME_HEADERS = ("exclude", "path", "identity", "name")
_ENDINGS = "|".join(extension[1:] for extension in EXTENSIONS)
# Quoted, or else up to an image's extension, since a path may hold spaces, or else up to a space.
_SPACED_FIELD = re.compile(rf'"[^"]*"|(?=\S)(?:[^.]*+\.)+?(?:{_ENDINGS})(?=\s|$)|\S+', re.IGNORECASE)
_PATH_THEN_SPACE = re.compile(rf"\.(?:{_ENDINGS}) +[^\s,;|]", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?")
_WHOLE = re.compile(r"(-?\d+)[.,](?!000$)0+")  # 1,000 and 1.000 may be a thousand


class Row(NamedTuple):
    line: int
    fields: list[str]


class _Layout(NamedTuple):
    separator: str | None  # None for spaces
    leading: int = 0  # with spaces: the words before an image's path that are columns, and not part of it

    def split(self, line: str) -> list[str]:
        if self.separator:
            fields = [
                cell.strip() for cell in next(csv.reader([line], delimiter=self.separator, skipinitialspace=True))
            ]
        elif '"' in line or "." in line:
            *columns, rest = line.split(None, self.leading)
            fields = [field.strip('"') for field in (*columns, *_SPACED_FIELD.findall(rest))]
        else:
            return line.split()
        while fields and not fields[-1]:
            fields.pop()
        return fields


def read_lines(path: Path, errors: str = "strict", longest: int = MAX_LINE) -> Iterator[tuple[int, str]]:
    """A text file's lines and their numbers, less blank ones and `#` comments. Lists can have many millions."""
    with open(path, "rb") as raw:  # Excel's "Unicode Text" is UTF-16
        encoding = "utf-16" if raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    try:
        with open(path, encoding=encoding, errors=errors) as file:
            first = 1
            while block := file.read(_BLOCK) + file.readline(longest + 1):
                lines = block.removesuffix("\n").split("\n")
                if "\0" in block or max(map(len, lines)) > longest:
                    number = next(n for n, line in enumerate(lines, first) if "\0" in line or len(line) > longest)
                    raise UserError(
                        f"{path}, line {number}: binary, or over {longest} characters. Give a list in UTF-8 text."
                    )
                yield from [
                    (number, line)
                    for number, line in enumerate(lines, first)
                    if line.strip(_BLANK) and (line[0] != "#" or line.startswith(_SPREADSHEET_ERRORS))
                ]
                first += len(lines)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _layout(path: Path, errors: str = "strict") -> _Layout:
    """The one that most of the first lines have."""
    lines = [line.strip() for _, line in islice(read_lines(path, errors), _SAMPLE)]
    if 2 * sum(bool(_PATH_THEN_SPACE.search(line)) for line in lines) <= len(lines):
        for mark in _SEPARATORS:
            if 2 * sum(mark in line for line in lines) > len(lines):
                return _Layout(mark)
    return _Layout(None, min((_columns_before_path(line) for line in lines if _ends_of_paths(line)), default=0))


def _ends_of_paths(line: str) -> list[int]:
    return [place for place, word in enumerate(line.split()) if is_image_path(word.strip('"'))]


def _columns_before_path(line: str) -> int:
    """Leading numbers are columns. So are other words if a path ends the line, since a label must be somewhere."""
    words, ends = line.partition('"')[0].split(), _ends_of_paths(line)
    first = ends[0]
    numbers = len(list(takewhile(is_number, words[:first])))
    return min(first, len(words)) if ends[-1] == len(line.split()) - 1 and not numbers else numbers


def read_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each line's number and fields."""
    split = _layout(path).split
    return ((number, fields) for number, line in read_lines(path) if (fields := split(line)))


def read_columns(path: Path, columns: Sequence[str]) -> Iterator[Row]:
    """The cells under these headings, exactly as they are. The header shows the separator, so nothing is guessed."""
    lines = read_lines(path, AS_ON_DISK)
    number, separator, places = _find_header(path, lines, columns)

    def text() -> Iterator[str]:
        nonlocal number
        for number, line in lines:  # noqa: B007
            yield line + "\n"  # a quoted cell may have several lines

    try:
        for cells in csv.reader(text(), delimiter=separator, strict=True):
            yield Row(number, [cells[place] if place < len(cells) else "" for place in places])
    except csv.Error as error:
        raise UserError(f"{path}, line {number}: its quotation marks do not pair up ({error}). Correct them.") from None


def _find_header(path: Path, lines: Iterator[tuple[int, str]], columns: Sequence[str]) -> tuple[int, str, list[int]]:
    """Its line, its separator, and the places of the `columns`."""
    for number, line in islice(lines, _MAX_HEADINGS + 1):
        for separator in _SEPARATORS:
            names = list(map(column_name, _Layout(separator).split(line)))
            if set(columns) <= set(names):
                return number, separator, list(map(names.index, columns))
    raise UserError(f"{path} has no header that names its columns. Start it with the line `{','.join(columns)}`.")


def column_name(cell: str) -> str:
    """One spelling for `Class ID` and `class_id`."""
    return cell.strip().lower().replace(" ", "_")


def sample_rows(path: Path, count: int = _SAMPLE) -> list[list[str]]:
    return [fields for _, fields in islice(read_rows(path), count)]


def parse_rows[T](
    path: Path, parse: Callable[[list[str]], T], form: str, headings: list[Row] | None = None
) -> Iterator[T]:
    """Parse each row, where `parse` raises ValueError for one that is not of the `form`.

    Rows above the first good one are titles or a header, and go to `headings`, unless they look like data.
    """
    headings, started = [] if headings is None else headings, False
    for number, fields in read_rows(path):
        try:
            value = parse(fields)
        except (ValueError, OverflowError, IndexError):
            row = Row(number, fields)
            if started or len(headings) == _MAX_HEADINGS or any(map(is_image_path, fields)):
                raise _unexpected(path, row, form) from None
            headings.append(row)
            continue
        if headings and not started:
            data = sample_rows(path)[len(headings) :]
            if mistyped := next((row for row in headings if _looks_like(row.fields, data)), None):
                raise _unexpected(path, mistyped, form)
        started = True
        yield value
    if not started and headings:
        raise _unexpected(path, headings[-1], form)
    if not started:
        raise UserError(f"{path} is empty. It needs lines of {form}.")


def _looks_like(heading: list[str], data: list[list[str]]) -> bool:
    """Whether a row that does not parse is a mistyped one of `data`, and not a title, a header or a count."""
    counts_only = len(heading) <= 2 and all(word.isdecimal() for word in " ".join(heading).split())
    numbers_columns = [field for field in heading if field] == list(map(str, range(sum(map(bool, heading)))))  # pandas
    if counts_only or numbers_columns:
        return False
    if heading[0] and any(heading[0] == row[0] and heading != row for row in data):
        return True
    columns = list(zip(heading, data[0], strict=False))
    if any(is_image_path(value) for value in data[0]):
        return any(is_image_path(value) and re.search(rf"\w[./\\]\w|({_ENDINGS})$", field) for field, value in columns)
    near_width = any(abs(len(heading) - len(row)) <= 1 for row in data)
    alike = any((is_number(field) and is_number(value)) or ("/" in field and "/" in value) for field, value in columns)
    return near_width and alike


def _unexpected(path: Path, row: Row, form: str) -> UserError:
    return UserError(f"{path}, line {row.line}: {str(row.fields)[:200]} is not {form}. Correct or remove that line.")


def is_image_path(field: str) -> bool:
    return field.lower().endswith(EXTENSIONS)


def is_utf8(text: str) -> bool:
    """Python keeps the bytes of a name that is not as surrogates."""
    return re.search("[\udc80-\udcff]", text) is None


def is_number(field: str) -> bool:
    return _NUMBER.fullmatch(field) is not None


def without_extension(path: str) -> str:
    return path.rpartition(".")[0] if is_image_path(path) else path


def clean_path(field: str) -> str:
    """As `folders.walk` spells it."""
    return field.replace("\\", "/").removeprefix("./")


def without_zero_decimals(cell: str) -> str:
    """`7` for the `7.0` or `7,00` that a spreadsheet or a data frame makes of it. Any other text stays as it is."""
    return whole[1] if (whole := _WHOLE.fullmatch(cell)) else cell


def whole_number(field: str) -> int:
    return int(field if field.isdigit() else without_zero_decimals(field))


def read_cells(path: Path, first_column: bool = False, errors: str = "strict") -> list[str]:
    """Each whole line as one name, perhaps quoted, or else its `first_column`. Spaces never divide 'Ann Lee'."""
    if first_column:
        split = _Layout(_layout(path, errors).separator or "\t").split
        return [unescape(cell) for _, line in read_lines(path, errors) for cell in split(line)[:1]]
    return [unescape(_unquoted(line.rstrip(",;\t"))) for _, line in read_lines(path, errors)]


def _unquoted(cell: str) -> str:
    bare = cell.strip()
    return bare[1:-1].replace('""', '"') if bare.startswith('"') and bare.endswith('"') else cell


def tidy_name(name: str) -> str:
    """Without what typing a name or a path may add to it."""
    return clean_path(name.strip()).rstrip("/")


def is_name_header(cell: str) -> bool:
    return cell.strip().lower() in _NAME_HEADERS


def read_names(path: Path) -> list[str]:
    """One path or identity to a line, under an optional header."""
    cells = read_cells(path)
    return list(map(tidy_name, cells[1:] if len(cells) > 1 and is_name_header(cells[0]) else cells))
