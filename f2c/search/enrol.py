"""From images to entries, as a stream, on one or many ranks. Memory does not grow with the images."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from f2c import distributed
from f2c.data.prepared import Prepared
from f2c.data.store.dataset import REJECTED, Column, Dataset, ImageSet, group
from f2c.data.synth import cartoons
from f2c.errors import UserError
from f2c.files import write_json, write_table
from f2c.images.align import fit
from f2c.images.damage import DAMAGES, damaged
from f2c.images.decode import BadImage
from f2c.images.preprocess import Faces
from f2c.models.embedder import Embedder, Rows
from f2c.search import group_photos
from f2c.search.embeddings import HEADER, ITEMS, MANIFEST, SUPPORT, VECTORS, VERSION, Items, single_images
from f2c.search.parts import join_parts, own_part, shared_folder, vector_file
from f2c.search.screen import Screen
from f2c.search.vectors import Block, cosines, spaced, sums_by_label, unit

_SAMPLE, _FEWEST_DAMAGED = 32, 8  # images for a screen's limits, and for each of its points
type Entries = tuple[Items, np.ndarray, np.ndarray]  # with their vectors and their support
type Rejected = dict[int, BadImage]


def unit_blocks(
    model: Embedder, source: Prepared, rows: Rows, rejected: Rejected, workers: int | None = None
) -> Iterator[Block]:
    """The usable ones among `rows`. The others are added to `rejected`."""
    for batch in model.stream(source, rows, workers):
        rejected |= batch.rejected
        if batch.rows:
            yield np.array(batch.rows), batch.unit()


def learn_screen(model: Embedder, images: Sequence[np.ndarray], vectors: np.ndarray) -> Screen:
    """Damage some `images`, of the net's size, to find the points. `vectors` are of ordinary images, for the limits.

    Drawn faces make up the number if the images are too few. Their points are rougher than those of real ones.
    """
    rng, size = np.random.default_rng(0), model.preprocess.size
    missing = rng.random((max(0, _FEWEST_DAMAGED - len(images)), cartoons.TRAITS))
    images = [*images, *(fit(face, size) for face in (cartoons.draw(missing, max(size), rng) if len(missing) else ()))]
    ruined = [damaged(image, damage, rng) for damage in DAMAGES.values() for image in images]
    if model.mirror:  # mirroring every other image gives the same means for half the work
        model = copy.copy(model)
        model.mirror, ruined[::2] = False, [image[:, ::-1] for image in ruined[::2]]
    embedded = model.embed(ruined, landmarks="none").reshape(len(DAMAGES), len(images), -1)
    return Screen.of(list(DAMAGES), embedded, vectors)


def screen_for(model: Embedder, source: Prepared) -> Screen | None:
    """From so few images that it adds little work. A calibration sets its limits more exactly."""
    total, images = len(source.labels), []
    for row in spaced(total, _SAMPLE).tolist():
        with suppress(BadImage):
            images.append(source.read(row))
    if not images:
        return None
    to_damage = [images[place] for place in spaced(len(images), max(_FEWEST_DAMAGED, total // 250))]
    return learn_screen(model, to_damage, model.embed(images, landmarks="none"))


def by_label(images: ImageSet) -> tuple[np.ndarray, np.ndarray]:
    return (images.members, images.starts) if isinstance(images, Dataset) else group(images.labels)


def usable_faces(
    model: Embedder, source: Prepared, own: Rows, screen: Screen | None, rejected: Rejected, workers: int | None = None
) -> Iterator[Block]:
    """One face of each of the `own` images, unless that is a poor one. Photographs must come person by person."""
    labels, starts = source.labels, by_label(source.source)[1]

    def which(row: int) -> Faces:
        """A person's other photographs can tell which of several faces is theirs."""
        return "several" if starts[labels[row] + 1] - starts[labels[row]] > 1 else "main"

    faces = unit_blocks(model, replace(source, which=which), own, rejected, workers)
    for rows, vectors in group_photos.by_person(faces, labels) if source.finds_faces else faces:
        poor = screen.faults(vectors) if screen else {}
        if poor or (rows[1:] == rows[:-1]).any():
            kept = group_photos.own_faces((rows, vectors), labels, poor, rejected)
            rejected |= {int(rows[place]): fault for place, fault in poor.items() if kept[place]}
            kept[list(poor)] = False
            rows, vectors = rows[kept], vectors[kept]
        if len(rows):
            yield rows, vectors


def as_entries(faces: Iterable[Block], source: ImageSet, templates: bool) -> Iterator[Entries]:
    """For `templates`, each person's faces must come one after another."""
    if templates:
        yield from _templates(faces, source.labels, source.names)
        return
    for rows, vectors in faces:
        items: Items = [(source.paths[row], source.names[source.labels[row]]) for row in rows.tolist()]
        yield items, vectors, single_images(len(rows))


def _templates(images: Iterable[Block], labels: np.ndarray, names: Column) -> Iterator[Entries]:
    def with_firsts() -> Iterator[Block]:
        """Beside each vector is a 1 to count it, and a copy if it is its person's first, to have that one apart."""
        previous = -1
        for rows, vectors in images:
            is_first, previous = np.diff(labels[rows], prepend=previous) != 0, labels[rows[-1]]
            yield labels[rows], np.hstack([vectors, vectors * is_first[:, None], np.ones_like(vectors[:, :1])])

    for owners, totals in sums_by_label(with_firsts()):
        (sums, firsts), counts = np.hsplit(totals[:, :-1], 2), totals[:, -1]
        held_out = np.where(counts > 1, cosines(firsts, unit(sums - firsts)), np.nan)
        support = np.stack([np.linalg.norm(sums, axis=1), held_out, counts], 1)
        yield [("", names[owner]) for owner in owners.tolist()], unit(sums), support


def trained_on(model: Embedder, images: ImageSet) -> int:
    """How many of their people the model is known to be trained on."""
    return len(model.trained_on.overlap(images).names) if model.trained_on else 0


def export_embeddings(
    model: Embedder,
    source: Prepared,
    out: Path,
    templates: bool = False,
    overwrite: bool = False,
    keep_poor: bool = False,
) -> dict[str, Any]:
    """Write a unit row for each usable image or, with `templates`, each identity's mean."""
    labels, paths, rejected = source.labels, source.paths, dict[int, BadImage]()
    if not (total := len(labels)):
        raise UserError("There is no image to embed. Give at least one.")
    first, (members, starts) = distributed.rank() == 0, by_label(source.source)
    people, by_person = distributed.share(len(starts) - 1), templates or source.finds_faces
    own = members[starts[people.start] : starts[people.stop]] if by_person else range(total)[distributed.share(total)]
    with shared_folder(out, MANIFEST, overwrite) as folder:
        screen = screen_for(model, source)
        faces = usable_faces(model, source, own, None if keep_poor else screen, rejected)
        with vector_file(folder / VECTORS, model.dim) as file, vector_file(folder / SUPPORT, 3) as support_file:

            def items() -> Iterator[tuple[str, ...]]:
                for some, vectors, support in as_entries(faces, source, templates):
                    file.write(vectors.tobytes())
                    support_file.write(support.tobytes())
                    yield from some

            write_table(own_part(folder / ITEMS), HEADER if first else None, items())
        join_parts(folder / ITEMS)
        reasons = dict(sorted(distributed.merge(rejected).items()))
        if len(reasons) == total:
            raise UserError(f"No image is usable. {paths[0]}: {reasons[0]}. {reasons[0].remedy}")
        losses = Counter(labels[list(reasons)].tolist())
        absent = sum(int(lost == starts[y + 1] - starts[y]) for y, lost in losses.items())
        summary = {
            "version": VERSION,
            "rows": len(starts) - 1 - absent if templates else total - len(reasons),
            "identities": len(starts) - 1 - absent,
            "dim": model.dim,
            "templates": templates,
            "rejected": len(reasons),
            "rejected_identities": absent,
            "trained_on": trained_on(model, source.source),
            "fingerprint": model.fingerprint,
            "space": model.space,
        }
        if first:
            write_table(folder / REJECTED, ("path", "reason"), ((paths[i], str(why)) for i, why in reasons.items()))
            write_json(folder / MANIFEST, summary | {"screen": screen and screen.to_json()})
    return summary
