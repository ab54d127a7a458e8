"""Embeddings and indexes."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from f2c import disk
from f2c.api.arguments import PathLike, as_images, as_path, path_or_images
from f2c.api.models import check_model_options, tested_model
from f2c.errors import UserError

if TYPE_CHECKING:
    from f2c.api.arguments import Data, Model
    from f2c.api.index import OpenIndex
    from f2c.models.embedder import Embedder
    from f2c.search.embeddings import Embeddings
    from f2c.search.screen import Screen


def embed(
    model: "Model",
    data: "Data",
    out: PathLike,
    *,
    templates: bool = False,
    keep_poor: bool = False,
    landmarks: PathLike | None = None,
    identity_depth: int | None = None,
    identity_pattern: str | None = None,
    overwrite: bool = False,
    **model_options: Any,
) -> dict[str, Any]:
    """Write a folder of embeddings as `f2c embed` does, and return its manifest."""
    from f2c.data.identities.naming import Naming
    from f2c.distributed import process_group
    from f2c.search.enrol import export_embeddings

    check_model_options(model, model_options)
    naming = Naming(identity_depth, identity_pattern)
    with process_group() as device:
        loaded = tested_model(model, **{"device": device} | model_options)
        images = as_images(data, naming, "enrolling")
        return export_embeddings(
            loaded, loaded.prepare(images, landmarks), as_path(out), templates, overwrite, keep_poor
        )


def model_or_none(model: "Model | None") -> "Embedder":
    from f2c.search.in_memory import NO_MODEL

    return NO_MODEL if model is None else tested_model(model)


def embedded(
    model: "Embedder", people: "Data", templates: bool, landmarks: PathLike | None, screen: "Screen | None" = None
) -> "Embeddings":
    """What `embed` would write, in memory. `people` may also have embeddings, or be a folder that `embed` wrote."""
    from f2c.data.identities.naming import Naming
    from f2c.data.prepared import open_images
    from f2c.search import embeddings, in_memory

    if isinstance(people, list | tuple):
        raise UserError("Give people as a dict, such as {'Ann': [image, image]}, or as the path of a folder.")
    if isinstance(people, Mapping) and (given := in_memory.of_vectors(model, people, templates)):
        return given
    source = path_or_images(people)
    if isinstance(source, Path) and disk.is_file(source / embeddings.MANIFEST):
        return embeddings.read_embeddings(source)
    images = open_images(source, Naming(), "enrolling") if isinstance(source, Path) else source
    return in_memory.of_images(model, images, templates, landmarks, screen)


def build_index(
    model: "Model | None",
    people: "Data",
    *,
    templates: bool = True,
    approximate: bool = False,
    landmarks: PathLike | None = None,
) -> "OpenIndex":
    """An index in memory, of each person's mean or else of every image. `people` may be empty, to enrol them later."""
    from f2c.api.index import OpenIndex
    from f2c.search.changes import build

    return OpenIndex(build(embedded(model_or_none(model), people, templates, landmarks), approximate))


def open_index(path: PathLike) -> "OpenIndex":
    """An index in a folder. It follows the changes that others make there, and stores its own at once."""
    from f2c.api.index import OpenIndex

    return OpenIndex(as_path(path))
