"""Reading lists of pairs: LFW's, CALFW's and CPLFW's, YTF's, and plain tables of two images and a flag."""

from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from f2c.data import tables
from f2c.errors import UserError

FOLDS = 10
_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "-1": False, "false": False, "no": False}
_Parser = Callable[[list[str]], tuple[str, str, bool, int]]  # gives the two entries, the flag and any fold


class PairList(NamedTuple):
    entries: list[str]  # images, folders or templates, as the list spells them
    sides: np.ndarray  # [pairs, 2], into `entries`
    same: np.ndarray
    folds: np.ndarray
    curves_by_fold: bool = False  # whether its EER and AUC are means over the folds, as CFP has them


def balanced_folds(same: np.ndarray, count: int = FOLDS) -> np.ndarray:
    """Each kind of pair is cut into folds on its own, so it does not matter how a list interleaves the two."""
    folds = np.empty(len(same), int)
    for kind in (same, ~same):
        folds[kind] = np.repeat(np.arange(count), [len(part) for part in np.array_split(kind[kind], count)])
    return folds


@lru_cache
def _flag(field: str) -> bool:
    """Spreadsheets write 1 as 1.0 too."""
    word = str(tables.whole_number(field)) if tables.is_number(field) else field.lower()
    if word not in _FLAGS:
        raise ValueError
    return _FLAGS[word]


def _is_flag(field: str) -> bool:
    try:
        _flag(field)
    except ValueError:
        return False
    return True


def _lfw_image(name: str, number: str) -> str:
    return f"{name}/{name}_{tables.whole_number(number):04d}.jpg"


def _lfw(fields: list[str]) -> tuple[str, str, bool, int]:
    first, i, second, j = [*fields[:2], fields[0], fields[2]] if len(fields) == 3 else fields
    return _lfw_image(first, i), _lfw_image(second, j), len(fields) == 3, 0


def _ytf(fields: list[str]) -> tuple[str, str, bool, int]:
    fold, _, first, second, flag, *_ = fields
    return first, second, _flag(flag), tables.whole_number(fold) % 2**15


def _columns(rows: list[list[str]], kind: Callable[[str], bool]) -> list[int]:
    """Those that are of this kind in nearly all the rows. The others may be headings or typos."""
    spare = min(5 + len(rows) // 20, (len(rows) - 1) // 2)
    return [
        place for place, column in enumerate(zip(*rows, strict=True)) if sum(map(kind, column)) >= len(rows) - spare
    ]


def _plain(path: Path, rows: list[list[str]]) -> _Parser:
    """Finds the columns in `rows`, which are of one width. A column that numbers the rows is passed over."""
    width, images = len(rows[0]) if rows else 3, _columns(rows, tables.is_image_path)
    others = list(range(width))[-3:] if len(images) != 2 else [place for place in range(width) if place not in images]
    flags = [place for place in _columns(rows, _is_flag) if place in others]
    varying = [place for place in flags if len({row[place] for row in rows if _is_flag(row[place])}) > 1]
    if len(images) == 2 and len(varying) > 1 and len(rows) > 2:
        raise UserError(f"In {path}, columns {varying[0] + 1} and {varying[1] + 1} could both be the flag. Remove one.")
    flag = (varying or flags or [width - 1])[-1]
    sides = images if len(images) == 2 else [place for place in others if place != flag]

    def parse(fields: list[str]) -> tuple[str, str, bool, int]:
        if len(fields) != width or width < 3:
            raise ValueError
        return fields[sides[0]], fields[sides[1]], _flag(fields[flag]), 0

    return parse


def _calfw(fields: list[str]) -> tuple[str, int]:
    image, label = fields
    if not tables.is_image_path(image):
        raise ValueError
    return image, tables.whole_number(label)


def _read_calfw(path: Path) -> PairList:
    """Two lines to a pair."""
    lines = list(tables.parse_rows(path, _calfw, "an image and its label"))
    labels = np.array([label > 0 for _, label in lines])
    if len(lines) % 2 or (labels[0::2] != labels[1::2]).any():
        raise UserError(f"{path} does not have two lines with one label for each pair. Restore the missing line.")
    entries, sides = np.unique(np.array([image for image, _ in lines], object), return_inverse=True)
    return PairList(entries.tolist(), sides.reshape(-1, 2), labels[0::2], balanced_folds(labels[0::2]))


def _is_numbered(rows: list[list[str]]) -> bool:
    """Whether the first column counts the rows, as pandas writes it."""
    numbers = [int(row[0]) for row in rows if row[0].isdecimal()]
    return 2 * len(numbers) > len(rows) and numbers == list(range(numbers[0], numbers[0] + len(numbers)))


def _parser(path: Path, sample: list[list[str]]) -> tuple[_Parser, str]:
    widths = list(map(len, sample)) or [3]
    width = max(set(widths), key=lambda each: (widths.count(each), each))
    usual = [fields for fields in sample if len(fields) == width]
    if len(_columns(usual, tables.is_image_path)) != 2 and not (width == 4 and _is_numbered(usual)):
        if width >= 5:
            return _ytf, "a fold, a pair's number, two videos, then 0 or 1"
        if any(len(fields) == 4 and fields[3][0].isdigit() for fields in sample):
            return _lfw, "`name i j` or `name1 i name2 j`"
    return _plain(path, usual), "two images or folders, and 1 for the same person or 0"


def read_pairs(path: Path) -> PairList:
    sample = tables.sample_rows(path, 5000)
    if 2 * sum(len(fields) == 2 and tables.is_image_path(fields[0]) for fields in sample) > len(sample):
        return _read_calfw(path)
    parse, form = _parser(path, sample)
    numbers = defaultdict[str, int](count().__next__)
    headings: list[tables.Row] = []
    rows = ((numbers[a], numbers[b], flag, fold) for a, b, flag, fold in tables.parse_rows(path, parse, form, headings))
    table = np.fromiter(chain.from_iterable(rows), np.int32).reshape(-1, 4)
    same = table[:, 2] > 0
    folds = table[:, 3] if parse is _ytf else balanced_folds(same, _declared_folds(path, headings, len(table)))
    return PairList(list(numbers), table[:, :2], same, folds)


def _declared_folds(path: Path, headings: list[tables.Row], pairs: int) -> int:
    """LFW's header counts the folds, and each kind of pair in one. Copies have the last number, or the total."""
    words = " ".join(headings[-1].fields).split() if headings else []
    if not words or len(words) > 2 or not all(word.isdecimal() for word in words):
        return FOLDS
    *folds, each = map(int, words)
    if pairs not in ([2 * each * folds[0]] if folds else [each, 2 * each, 2 * each * FOLDS]):
        raise UserError(
            f"{path} has {pairs:,} pairs, which its header '{' '.join(words)}' contradicts. Get a whole copy."
        )
    return folds[0] if folds and folds[0] > 1 else FOLDS
