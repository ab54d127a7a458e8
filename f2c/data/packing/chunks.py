"""A source's wanted images, a chunk at a time: copied from a dataset as they are, or else as jobs for the workers."""

from collections.abc import Iterator
from itertools import compress, islice, repeat
from pathlib import Path

import numpy as np

from f2c import disk
from f2c.data.alignment import Landmarks, folders_above
from f2c.data.packing.conform import Conformed, Job
from f2c.data.packing.sources import Source
from f2c.data.store.dataset import Dataset
from f2c.images.decode import plain_jpeg_size

_CHUNK_IMAGES, _CHUNK_BYTES = 512, 2**24
_COPY_BYTES = 2**21  # at a time, which stays in the cache


def carried(source: Source, data: Dataset, aligned: bool) -> Iterator[Conformed]:
    """A dataset's images were decoded when they were packed, so their checksums are all that needs checking."""
    rows, paths = np.flatnonzero(source.wanted), compress(source.stored_paths(), memoryview(source.wanted))
    step = max(1, _COPY_BYTES * len(data) // data.describe()["bytes"])
    for start in range(0, len(rows), step):
        part = rows[start : start + step]
        images, identities = data.read_many(part.tolist()), map(source.names.__getitem__, source.labels[part].tolist())
        marks = (np.fromiter(map(len, images), np.int64) << 32 | data.checksums[part]).tolist()
        originals = marks if data.originals is None else data.originals[part].tolist()
        sizes = repeat(data.size) if data.size else map(plain_jpeg_size, images)  # the odd ones may be left out now
        records = zip(islice(paths, step), identities, images, sizes, marks, originals, strict=False)
        yield Conformed(list(records), unaligned=not aligned)


def _jobs(source: Source, landmarks: Landmarks | None, root: Path | None) -> Iterator[Job]:
    folders = folders_above(root or (source.path.parent if disk.is_file(source.path) else source.path))
    originals = source.dataset.originals if source.dataset else None
    for row, (path, content) in enumerate(zip(source.paths, source.contents(), strict=True)):
        if source.wanted[row]:
            identity, original = source.names[source.labels[row]], None if originals is None else int(originals[row])
            points = None
            if landmarks:
                points = landmarks.of_file(path) if source.loose else landmarks.of(path, folders)
            yield source.new_paths.get(path, path), identity, content, source.boxes.get(row), original, points


def job_chunks(source: Source, landmarks: Landmarks | None, root: Path | None) -> Iterator[list[Job]]:
    """Small at first, so that a few large photographs still spread over the cores."""
    chunk: list[Job] = []
    weight = 0
    for done, job in enumerate(_jobs(source, landmarks, root)):
        chunk.append(job)
        weight += len(job[2])
        if len(chunk) >= min(_CHUNK_IMAGES, done // 16) or weight >= _CHUNK_BYTES:
            yield chunk
            chunk, weight = [], 0
    yield chunk
