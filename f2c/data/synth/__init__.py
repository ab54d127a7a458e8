"""Datasets of cartoon faces, for trying f2c at any scale without anyone's photographs."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from f2c.data.parallel import parallel_map
from f2c.data.store import writer
from f2c.data.synth import cartoons
from f2c.images.decode import encode
from f2c.progress import Progress
from f2c.storage import atomic_folder

_CHUNK_PIXELS = 2**18
_MARKER = ".cartoons"


def _draw_chunk(rows: range, per_identity: int, size: int, seed: int) -> list[writer.Record]:
    identities = [row // per_identity for row in rows]
    traits = {i: np.random.default_rng([seed, 0, i]).random(cartoons.TRAITS) for i in set(identities)}
    drawn = cartoons.draw(np.stack([traits[i] for i in identities]), size, np.random.default_rng([seed, 1, rows[0]]))
    names = [f"s{seed}-{identity:08d}" for identity in identities]
    return [
        (f"{name}/{row % per_identity:04d}.jpg", name, encode(image, lossy=True), (size, size))
        for row, name, image in zip(rows, names, drawn, strict=True)
    ]


def _draw(total: int, per_identity: int, size: int, seed: int) -> Iterator[list[writer.Record]]:
    step = max(1, _CHUNK_PIXELS // size**2)
    chunks = (range(start, min(start + step, total)) for start in range(0, total, step))
    with Progress("synth", total) as progress:
        for records in parallel_map(partial(_draw_chunk, per_identity=per_identity, size=size, seed=seed), chunks):
            yield records
            progress.advance(len(records))


def synth(
    out: Path,
    identities: int,
    per_identity: int,
    size: int = 32,
    seed: int = 0,
    as_folders: bool = False,
    overwrite: bool = False,
) -> None:
    """Write a packed dataset, or folders of JPEG files. Different seeds give different people."""
    chunks = _draw(identities * per_identity, per_identity, size, seed)
    if not as_folders:
        with writer.create(out, overwrite) as dataset:
            for records in chunks:
                dataset.add(records)
        return
    with atomic_folder(out, _MARKER, overwrite, keep_others=False) as folder:
        (folder / _MARKER).touch()
        for path, identity, data in (record[:3] for record in chain.from_iterable(chunks)):
            (folder / identity).mkdir(exist_ok=True)
            (folder / path).write_bytes(data)
