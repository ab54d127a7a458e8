"""From images or their embeddings to names, and to whether two are of one person."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from f2c import disk
from f2c.data import folders
from f2c.data.store.views import Item, Loose, as_items
from f2c.errors import UserError
from f2c.images.detect import NoFace
from f2c.models.embedder import Embedder, check_rejected
from f2c.progress import say
from f2c.search.enrol import learn_screen
from f2c.search.in_memory import NO_MODEL, given_vectors
from f2c.search.index import Index
from f2c.search.screen import ENOUGH, Screen
from f2c.search.vectors import spaced

_MOST_ORDINARY = 1024  # entries to fit a screen on
_TOO_WEAK = "too poor to be sure of so weak a match"
type Result = dict[str, Any]


def _screen(index: Index, model: Embedder) -> Screen | None:
    """An index of an older format has none, and one that began small has a rough one. Its entries then stand in."""
    screen = index.screens.get(model.fingerprint)
    if model is NO_MODEL or (screen.images if screen else 0) >= min(ENOUGH, index.vectors.ntotal):
        return screen
    if not screen:
        say(
            "Warning: this index is from arrays or from an older f2c, and catches only the poorest images. To catch "
            "the others, embed the strangers again from their images, and calibrate the index on them."
        )
    rows = np.flatnonzero([bool(identity) for _, identity in index.items])
    ordinary = index.vectors_of(rows[spaced(len(rows), _MOST_ORDINARY)])
    screen = screen.fitted(ordinary) if screen else learn_screen(model, [], ordinary)
    index.use_screen(screen, model.fingerprint)
    return screen


def _left_out(reason: object) -> Result:
    return {"identity": None, "matches": [], "rejected": str(reason)}


def _judged(index: Index, model: Embedder, vectors: np.ndarray, threshold: float | None, top: int) -> Iterator[Result]:
    """For each unit embedding: its `identity` or None, its `matches` unless it is poor, and why it is `rejected`."""
    screen, found = _screen(index, model), index.search(vectors, top)
    scores = np.array([matches[0].score if matches else -np.inf for matches in found], np.float32)
    poor, discounted = (screen.faults(vectors), screen.discounted(vectors, scores)) if screen else ({}, scores)
    for place, matches in enumerate(found):
        unnamed = {"identity": None, "matches": [match._asdict() for match in matches]}
        if place in poor:
            yield _left_out(poor[place])
        elif threshold is None or not matches or not scores[place] >= threshold:  # which NaN never is
            yield unnamed
        elif discounted[place] < threshold:
            yield unnamed | {"rejected": _TOO_WEAK}
        else:
            yield unnamed | {"identity": matches[0].identity}


def _with_folders_opened(items: list[Item]) -> Iterator[Item]:
    for item in items:
        if not (isinstance(item, str | os.PathLike) and disk.is_folder(Path(item))):
            yield item
        elif names := list(folders.walk(Path(item))):
            yield from (Path(item) / name for name in names)
        else:
            raise UserError(f"{item} holds no image. Give image files, or folders of them.")


def identify(
    index: Index, model: Embedder, images: Item | Iterable[Item], threshold: float | None, top: int, landmarks: Any
) -> list[Result]:
    """A face's `identity` is None if its best score is under the threshold, or if there is no threshold.

    An image's faces come with the most prominent first. One without a face has one result, which says why.
    So does a face that is too poor to name.
    """
    index.check("The model", model.fingerprint, model.space)
    threshold = index.threshold(model.fingerprint, threshold)
    if (vectors := given_vectors(images)) is not None:
        return list(_judged(index, model, vectors, threshold, top))
    given = Loose(list(_with_folders_opened(as_items(images))))
    source = replace(model.prepare(given, landmarks), which=lambda _: "every")
    embedded = model.run(source, workers=0)
    check_rejected(source, {row: e for row, e in embedded.rejected.items() if not isinstance(e, NoFace)}, tolerated=())
    verdicts = _judged(index, model, embedded.unit(), threshold, top)
    faceless = [(row, None, _left_out(error)) for row, error in embedded.rejected.items()]
    in_order = sorted([*zip(embedded.rows, embedded.boxes, verdicts, strict=True), *faceless], key=lambda x: x[0])
    return [{"image": source.paths[row], "box": box} | verdict for row, box, verdict in in_order]


def verify(index: Index, model: Embedder, pair: list[Item], threshold: float | None, landmarks: Any) -> Result:
    """The entries play no part. The index gives its screen, and the threshold that it has for a pair."""
    index.check("The model", model.fingerprint, model.space)
    calibration = index.calibrations.get(model.fingerprint)
    if threshold is None and (threshold := calibration.pair_threshold if calibration else None) is None:
        raise UserError("The index has no threshold for a pair. Calibrate it on several people, or give a threshold.")
    given, screen = given_vectors(pair), _screen(index, model)
    vectors, unusable = model.try_embed(pair, landmarks) if given is None else (index.fitting(given), {})
    if len(vectors) + len(unusable) != 2:
        raise UserError(f"A pair is two embeddings, and these are {len(vectors):,}. Give one on each side.")
    for place, reason in (unusable or (screen.faults(vectors) if screen else {})).items():
        return {"same": False, "score": None, "rejected": f"image {place}: {reason}"}
    score = float(vectors[0] @ vectors[1])
    same = bool((screen.discounted(vectors, np.full(2, score)).min() if screen else score) >= threshold)
    return {"same": same, "score": score} | ({"rejected": _TOO_WEAK} if score >= threshold and not same else {})
