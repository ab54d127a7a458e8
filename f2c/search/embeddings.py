"""A folder of exported embeddings. Reading one needs no torch, so `f2c index` starts at once."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from f2c import disk
from f2c.data.identities.naming import file_name
from f2c.data.store.dataset import map_array
from f2c.errors import UserError
from f2c.files import read_json, read_table
from f2c.search.screen import Screen
from f2c.storage import read_whole

VERSION = 2
MANIFEST, VECTORS, ITEMS, SUPPORT = "embeddings.json", "embeddings.npy", "items.csv", "support.npy"
# The columns of a row's support: the length of the sum of its images' unit vectors, which is its weight when more are
# added; the cosine of one of those images with the others' sum, which shows how often its person is missed; and how
# many they are.
WEIGHT, HELD_OUT, IMAGES = range(3)
HEADER = ("path", "identity")
type Items = list[tuple[str, ...]]  # a template has no path


class Embeddings(NamedTuple):
    vectors: np.ndarray  # of unit length
    items: Items
    fingerprint: str  # of the model
    support: np.ndarray  # [rows, 3]
    screen: Screen | None = None  # version 1 has none
    trained_on: int = 0  # how many of these people the model is known to be trained on
    space: str | None = None  # the fingerprint of the model's teacher
    source: object = "The input"  # for messages
    left_out: Sequence[dict[str, str]] = ()  # a folder has these in its rejected.csv


def single_images(count: int) -> np.ndarray:
    """The support of rows that are each one image, or of which nothing more is known."""
    return np.broadcast_to(np.array([1, np.nan, 1], np.float32), (count, 3))


def read_embeddings(folder: Path) -> Embeddings:
    return read_whole(folder, MANIFEST, partial(_read, folder))


def _read(folder: Path) -> Embeddings:
    if not disk.is_file(folder / MANIFEST):
        raise UserError(f"{folder} has no {MANIFEST}. Give a folder that `f2c embed` wrote.")
    manifest = read_json(folder / MANIFEST, VERSION, ("rows", "dim", "fingerprint"))
    rows, dim = manifest["rows"], manifest["dim"]
    vectors, items = map_array(folder / VECTORS, (rows, dim), "f"), read_table(folder / ITEMS, rows, 2)
    named = [item if item[1] else (item[0], file_name(item[0])) for item in items]  # version 1 left some blank
    support = map_array(folder / SUPPORT, (rows, 3), "f") if manifest["version"] > 1 else single_images(rows)
    screen = Screen.from_json(manifest["screen"], dim, folder / MANIFEST) if manifest.get("screen") else None
    trained_on, space = manifest.get("trained_on", 0), manifest.get("space")
    return Embeddings(vectors, named, manifest["fingerprint"], support, screen, trained_on, space, folder)
