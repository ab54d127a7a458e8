"""Embeddings that pass through no file: of images, or as the caller gives them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from f2c.data.store.dataset import ImageSet
from f2c.data.store.views import Loose
from f2c.errors import UserError
from f2c.images.decode import BadImage
from f2c.images.preprocess import Preprocess
from f2c.models.embedder import Embedder, check_rejected
from f2c.progress import say
from f2c.search.embeddings import Embeddings, single_images
from f2c.search.enrol import Entries, as_entries, by_label, screen_for, trained_on, usable_faces
from f2c.search.screen import Screen
from f2c.search.vectors import blocks, unit


def _no_net(_: object) -> NoReturn:
    raise UserError("No model was given. Give one, or else give at least one embedding, as an array of floats.")


NO_MODEL = Embedder(_no_net, Preprocess((8, 8), aligned=False), "none")  # for another program's embeddings


def _parts(given: Any) -> Sequence[Any]:
    return given if isinstance(given, list | tuple) else [given]


def given_vectors(given: Any) -> np.ndarray | None:
    """Unit rows, if `given` is a float array of one or two dimensions, or a list of such. None if it may be images."""
    parts = _parts(given)
    lengths = {
        x.shape[-1] if isinstance(x, np.ndarray) and x.dtype.kind == "f" and 0 < x.ndim < 3 else 0 for x in parts
    }
    if not any(lengths):
        return None
    if len(lengths) > 1:
        raise UserError("Give either images or embeddings, and only embeddings of one length.")
    vectors = np.concatenate(parts, axis=None, dtype=np.float32).reshape(-1, *lengths)
    if not (np.isfinite(vectors).all() and vectors.any(1).all()):
        raise UserError("An embedding is all zeros, or holds NaN or infinity. Leave it out.")
    return unit(vectors)


def of_vectors(model: Embedder, people: Mapping[str, Any], templates: bool) -> Embeddings | None:
    """None if `people` have images."""
    if (vectors := given_vectors([part for given in people.values() for part in _parts(given)])) is None:
        return None
    counts = (sum(part.size for part in _parts(given)) // vectors.shape[1] for given in people.values())
    owners = [str(name) for name, count in zip(people, counts, strict=True) for _ in range(count)]
    source, rows = Loose([b""] * len(owners), owners), np.arange(len(owners))
    return _gathered(model, source, as_entries(((rows[b], vectors[b]) for b in blocks(len(rows))), source, templates))


def of_images(model: Embedder, images: ImageSet, templates: bool, landmarks: Any, screen: Screen | None) -> Embeddings:
    """Without a `screen`, it learns one from these images."""
    source, rejected = model.prepare(images, landmarks), dict[int, BadImage]()
    screen = screen or screen_for(model, source)
    faces = usable_faces(model, source, by_label(images)[0], screen, rejected, workers=0)
    found = _gathered(model, images, as_entries(faces, images, templates))
    check_rejected(images, rejected, tolerated=(BadImage,))
    if absent := set(images.names) - {name for _, name in found.items}:
        say(f"Warning: {len(absent):,} people have no usable image, such as {min(absent)!r}. Give better ones.")
    left_out = [
        {"image": images.paths[row], "identity": images.names[images.labels[row]], "reason": str(reason)}
        for row, reason in sorted(rejected.items())
    ]
    return found._replace(screen=screen, left_out=left_out)


def _gathered(model: Embedder, people: ImageSet, entries: Iterable[Entries]) -> Embeddings:
    if not all(name.strip() for name in people.names):
        raise UserError("A person has an empty name. Give each one a name.")
    parts = list(entries) or [([], np.empty((0, model.dim), np.float32), single_images(0))]
    items = [item for some, _, _ in parts for item in some]
    vectors, support = np.concatenate([part[1] for part in parts]), np.concatenate([part[2] for part in parts])
    return Embeddings(vectors, items, model.fingerprint, support, None, trained_on(model, people), model.space)
