"""Landmarks files: five points for each face, by the path of its image."""

import os
from pathlib import Path

import numpy as np

from f2c.data import tables
from f2c.errors import UserError
from f2c.images.align import TEMPLATE, align, similarity
from f2c.images.decode import BadImage

__all__ = ["Landmarks", "Unlisted", "align", "parse_points", "read_landmarks"]

_COLUMNS = [f"{axis}{point}" for point in range(1, 6) for axis in "xy"]
_XY, _X_THEN_Y = np.arange(10).reshape(5, 2), np.arange(10).reshape(2, 5).T
_ORDERS = (_XY, _X_THEN_Y, _XY[[1, 0, 2, 4, 3]])  # the last starts at the person's left, and not the image's
_MAX_MISFIT, _MAX_NUMBERS = 10, 20


class Unlisted(BadImage):
    remedy = "Add a line to that file with the image's path, then x and y of five points."

    def __init__(self, reason: str = "not in the landmarks file") -> None:
        super().__init__(reason)


class Landmarks:
    def __init__(self, listed: dict[str, np.ndarray]) -> None:
        self._listed = listed  # [faces, 5, 2], by a path with no slash at its start
        self._by_stem = {tables.without_extension(path): faces for path, faces in listed.items()}

    def of(self, path: str, folders: list[str]) -> np.ndarray | None:
        """For the image at `path`, which the file may spell after any of these `folders`, and with any extension."""
        spellings = [(folder + path).lstrip("/") for folder in folders]
        for table, keys in ((self._listed, spellings), (self._by_stem, map(tables.without_extension, spellings))):
            for key in keys:
                if key in table:
                    return table[key]
        return None

    def of_file(self, path: str) -> np.ndarray | None:
        """For a file that was given by its own path, by the longest ending of that path which is listed."""
        folder, name = os.path.split(path)
        return self.of(name, folders_above(Path(folder))[::-1])


def folders_above(root: Path) -> list[str]:
    """What a landmarks file may put before a path that starts at `root`: nothing, its name, and so on up."""
    parts = Path(os.path.abspath(root)).parts
    return ["", *(os.path.join(*parts[start:], "") for start in reversed(range(len(parts))))]


def parse_points(fields: list[str]) -> np.ndarray:
    numbers = np.array([float(field.replace(",", ".")) for field in fields], np.float32)
    if len(numbers) != 10 or not (np.abs(numbers) < 1e6).all():
        raise ValueError
    return numbers.reshape(5, 2)


def _path_column(fields: list[str]) -> int:
    return next((column for column, field in enumerate(fields) if tables.is_image_path(field)), 0)


def _misfit(fields: list[str], columns: list[int]) -> float:
    """How far the points in those columns stay from the template once they are aligned, in its pixels."""
    try:
        points = parse_points([fields[column] for column in columns])
        matrix = similarity(points, TEMPLATE)
    except (ValueError, IndexError, BadImage):
        return np.inf
    return float(np.linalg.norm(points @ matrix[:, :2].T + matrix[:, 2] - TEMPLATE, axis=1).mean())


def _point_columns(path: Path) -> list[int]:
    """Where x1, y1 to x5, y5 are. Labels, boxes and scores may be beside them, so the columns that form faces win."""
    sample = tables.sample_rows(path, 50)
    rows = [fields for fields in sample if sum(map(tables.is_number, fields)) >= 10]
    if not rows:
        return list(range(1, 11))  # reading the file will name its first bad line
    starts = range(_path_column(rows[0]) + 1, min(max(map(len, rows)), _MAX_NUMBERS) - 9)
    choices = [(start + order).ravel().tolist() for start in starts for order in _ORDERS]
    for names in ([field.lower() for field in fields] for fields in sample):
        if set(_COLUMNS) <= set(names):
            choices.append([names.index(name) for name in _COLUMNS])
    misfits = [np.median([_misfit(fields, columns) for fields in rows]) for columns in choices]
    if min(misfits, default=np.inf) > _MAX_MISFIT:
        raise UserError(
            f"The points in {path} do not form faces. Give them as x1 y1 x2 y2 and so on: the eyes, the nose and the "
            "corners of the mouth, with the image's left first."
        )
    return choices[int(np.argmin(misfits))]


def read_landmarks(path: Path) -> Landmarks:
    """An image with several faces has a line for each."""
    columns = _point_columns(path)

    def parse(fields: list[str]) -> tuple[str, np.ndarray]:
        image = tables.clean_path(fields[_path_column(fields)]).lstrip("/")
        return image, parse_points([fields[column] for column in columns])

    listed: dict[str, np.ndarray] = {}
    for image, points in tables.parse_rows(path, parse, "an image's path, then x and y of five points"):
        if image not in listed:
            listed[image] = points[None]
        elif not (listed[image] == points).all((1, 2)).any():
            listed[image] = np.concatenate([listed[image], points[None]])
    return Landmarks(listed)
