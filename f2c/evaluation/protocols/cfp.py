"""The lists of Celebrities in Frontal-Profile (Sengupta et al., 2016), as its authors distribute them.

`Protocol/Split/FF` and `FP` each have ten folders with `same.txt` and `diff.txt`, whose lines are two numbers.
`Protocol/Pair_list_F.txt` and `Pair_list_P.txt` give the frontal and the profile image of each number.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import count
from pathlib import Path

import numpy as np

from f2c import disk
from f2c.data import tables
from f2c.errors import UserError
from f2c.evaluation.protocols.pair_lists import PairList


def _ending(path: str) -> str:
    """The person, the view and the image: what stays the same wherever the images are kept."""
    return tables.without_extension("/".join(path.replace("\\", "/").split("/")[-3:]))


def _numbered_image(fields: list[str]) -> tuple[int, str]:
    number, image = fields
    return tables.whole_number(number), _ending(image)


def _two_numbers(fields: list[str]) -> tuple[int, int]:
    first, second = map(tables.whole_number, fields)
    return first, second


def _read_numbers(file: Path) -> list[tuple[int, int]]:
    headings: list[tables.Row] = []
    pairs = list(tables.parse_rows(file, _two_numbers, "two images' numbers", headings))
    if any(all(map(tables.is_number, filter(None, row.fields))) for row in headings):
        raise UserError(f"{file} starts with a line of numbers that is not a pair. Correct or remove that line.")
    return pairs


def read_cfp(split: Path, paths: Iterable[str]) -> PairList:
    """Its entries are among `paths`, where the data has them."""
    views = split.resolve().name.upper()
    folds = [fold for fold in disk.matching(split) if disk.exists(fold / "same.txt")]
    if views not in ("FF", "FP") or not folds:
        raise UserError(f"{split} is a folder. Give a list of pairs, or CFP's Protocol/Split/FF or Protocol/Split/FP.")
    lists = [split.resolve().parents[1] / f"Pair_list_{view}.txt" for view in views]
    images = [dict(tables.parse_rows(path, _numbered_image, "a number and an image")) for path in lists]
    entries, rows = defaultdict[str, int](count().__next__), []
    for fold, folder in enumerate(folds):
        for file, same in ((folder / "same.txt", True), (folder / "diff.txt", False)):
            for numbers in _read_numbers(file):
                for number, known, path in zip(numbers, images, lists, strict=True):
                    if number not in known:
                        raise UserError(f"{file} has the number {number}, which {path} lacks. Get whole copies.")
                rows.append((entries[images[0][numbers[0]]], entries[images[1][numbers[1]]], same, fold))
    table, found = np.array(rows, np.int32), defaultdict[str, list[str]](list)
    for path_in_data in paths:
        found[_ending(path_in_data)].append(path_in_data)
    if twice := next((found[entry] for entry in entries if len(found[entry]) > 1), None):
        raise UserError(f"The data has both {twice[0]} and {twice[1]}. Give the folder of one copy of CFP's images.")
    named = [found[entry][0] if found[entry] else entry for entry in entries]
    return PairList(named, table[:, :2], table[:, 2] > 0, table[:, 3], curves_by_fold=True)
