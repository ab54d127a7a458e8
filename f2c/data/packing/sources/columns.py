"""Which columns of a table hold an image's label and its box. Lists, JSON and Parquet all name them alike."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from f2c.data import tables
from f2c.data.identities.naming import NOBODY, is_unknown
from f2c.data.packing.sources.base import Box
from f2c.errors import UserError

# In order of preference, should a table have several.
_LABELS = (
    *("label", "identity", "identity_id", "class", "class_id", "person", "person_id", "subject", "subject_id"),
    *("celeb_id", "cls"),
)
_PATHS = ("file_name", "image_file_name", "path", "filename", "file", "image_path", "image")
# The headings of a box, and whether it ends with a width and a height, or else with its far corner.
_BOXES = {
    ("bbox",): True,
    ("bbox_x", "bbox_y", "bbox_w", "bbox_h"): True,
    ("bbox_x", "bbox_y", "bbox_width", "bbox_height"): True,
    ("xmin", "ymin", "xmax", "ymax"): False,
    ("x_min", "y_min", "x_max", "y_max"): False,
    ("left", "top", "right", "bottom"): False,
    ("x", "y", "w", "h"): True,
    ("x", "y", "width", "height"): True,
}


class Entry(NamedTuple):
    """What a table says of one image."""

    path: str
    identity: str
    box: Box | None = None


class Columns(NamedTuple):
    """By their headings, as the table spells them."""

    path: str | None
    label: str | None
    box: tuple[str, ...]
    box_has_size: bool

    def __str__(self) -> str:
        ends = "width, height" if self.box_has_size else "right, bottom"
        cut = f", cut to the box that starts in '{self.box[0]}' (left, top, {ends})" if self.box else ""
        return f"identities from column '{self.label}'{cut}"

    def identity_in(self, row: Mapping[Any, Any]) -> str:
        label = row.get(self.label)
        if not isinstance(label, str | int | float | None):
            raise ValueError(f"its '{self.label}' is not one name or number")
        return NOBODY if label is None else tables.without_zero_decimals(str(label).strip())

    def box_in(self, row: Mapping[str, Any]) -> Box | None:
        if not self.box:
            return None
        cells = [row.get(column) for column in self.box]
        if len(cells) == 1 and isinstance(parts := cells[0], dict):
            return find_columns(tuple(parts)).box_in(parts)
        texts = re.split(r"[\s,;]+", str(cells[0]).strip("[]() ")) if len(cells) == 1 else list(map(str, cells))
        if all(not text or is_unknown(text) for text in texts):
            return None
        try:
            left, top, right, bottom = (float(text.replace(",", ".")) for text in texts)
            if self.box_has_size:
                right, bottom = left + right, top + bottom
            return round(left), round(top), round(right), round(bottom)
        except (ValueError, OverflowError):
            raise ValueError("its box is not four numbers") from None


@lru_cache(64)  # every line of a JSON file brings its own headings
def find_columns(headings: tuple[str, ...], label: str | None = None) -> Columns:
    """`label` is the user's choice of column."""
    spelt = {tables.column_name(heading): heading for heading in reversed(headings)}

    def first(names: Sequence[str]) -> str | None:
        return next((spelt[name] for name in names if name in spelt), None)

    box = next((box for box in _BOXES if set(box) <= set(spelt)), ())
    labels = [tables.column_name(label)] if label else _LABELS
    return Columns(first(_PATHS), first(labels), tuple(spelt[name] for name in box), _BOXES.get(box, True))


def no_label(table: object, headings: Iterable[str], label: str | None) -> UserError:
    return UserError(
        f"{table} has no column headed '{label or 'label'}', only {', '.join(map(repr, headings))[:300]}. Give the one "
        "that says who is who with --label-column. For a folder, a shard or a Parquet file, --identity-depth or "
        "--identity-pattern takes identities from the paths instead."
    )


def with_one_form(labels: Iterable[str]) -> list[str]:
    """Unicode has two ways to write an accent, which look the same. The first that a label comes in is kept."""
    first_form: dict[str, str] = {}
    return [first_form.setdefault(unicodedata.normalize("NFC", label), label) for label in labels]
