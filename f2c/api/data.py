"""Packing and opening datasets."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from f2c.api.arguments import PathLike, as_path, optional_path, path_or_images

if TYPE_CHECKING:
    from f2c.api.arguments import Data
    from f2c.data.store.dataset import Dataset


def open_dataset(path: PathLike) -> "Dataset":
    """`dataset[i]` is a uint8 RGB array and its label, and `dataset.names[label]` is that identity's name."""
    from f2c.data.store.dataset import Dataset

    return Dataset(as_path(path))


def pack(
    source: "Data | Sequence[Data]",
    out: PathLike,
    *,
    size: int | str | tuple[int, int] | None = None,
    detect: bool = False,
    landmarks: PathLike | None = None,
    root: PathLike | None = None,
    identity_depth: int | None = None,
    identity_pattern: str | None = None,
    label_column: str | None = None,
    same_people: bool | None = None,
    exclude: PathLike | None = None,
    repairs: PathLike | None = None,
    min_images: int = 1,
    holdout: float = 0,
    seed: int = 0,
    overwrite: bool = False,
    workers: int | None = None,
) -> "Dataset":
    """Pack one source or several into the dataset `out`, and open it. The options are those of `f2c pack`."""
    from f2c.data.identities.naming import Naming
    from f2c.data.packing.pack import Packing, pack, parse_size

    sources: list[Any] = list(source) if isinstance(source, list | tuple) else [source]
    options = Packing(
        size=parse_size(size),
        landmarks=optional_path(landmarks),
        detect=detect,
        root=optional_path(root),
        naming=Naming(identity_depth, identity_pattern, label_column),
        same_people=same_people,
        exclude=optional_path(exclude),
        repairs=optional_path(repairs),
        min_images=min_images,
        holdout=holdout,
        seed=seed,
        overwrite=overwrite,
        workers=workers,
    )
    pack(list(map(path_or_images, sources)), as_path(out), options)
    return open_dataset(out)
