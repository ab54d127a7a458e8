"""What the functions take, and the paths and images that they make of it."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from f2c.errors import UserError

if TYPE_CHECKING:
    from f2c.data.identities.naming import Naming
    from f2c.data.prepared import Purpose
    from f2c.data.store.dataset import Dataset, ImageSet
    from f2c.data.store.views import Item
    from f2c.models.embedder import Embedder

    Model = str | os.PathLike[str] | Embedder
    # A path, an open dataset, or images by the name of their person.
    Data = str | os.PathLike[str] | Dataset | Mapping[str, Item | Iterable[Item]]

type PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UserError(f"A path is needed here, and not a {type(path).__name__}. See the function's help.")
    return Path(path).expanduser()


def optional_path(path: PathLike | None) -> Path | None:
    return None if path is None else as_path(path)


def path_or_images(data: "Data") -> "Path | ImageSet":
    from f2c.data.store.dataset import Dataset
    from f2c.data.store.views import Loose

    if isinstance(data, Mapping):
        return Loose.of_people(data)
    return data.path if isinstance(data, Dataset) else as_path(data)


def as_images(data: "Data", naming: "Naming", purpose: "Purpose") -> "ImageSet":
    from f2c.data.prepared import open_images

    source = path_or_images(data)
    return open_images(source, naming, purpose) if isinstance(source, Path) else source
