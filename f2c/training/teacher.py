"""A teacher's features of every training image, which are worked out once and kept with the run.

They are of the stored images, as `f2c embed` gives them. However an image is mirrored or spoilt, the student learns to
give what the teacher would have enrolled.
"""

import hashlib
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from pydantic import Field

from f2c import disk, distributed
from f2c.config.section import Location, Settings
from f2c.data.prepared import Prepared
from f2c.data.store.dataset import Dataset
from f2c.errors import UserError
from f2c.files import write_array
from f2c.images.preprocess import Channels
from f2c.models import loading
from f2c.models.embedder import Embedder
from f2c.progress import say
from f2c.search.vectors import unit
from f2c.storage import atomic_file, remove_partial_files

VERSION = 1
_MOST_PARTS, _SMALLEST_PART = 256, 1024  # files for a dataset; images in a file
_SAMPLE = 4096  # images by which the teacher's features are shortened, and by which its use for the data is judged


class TeachingConfig(Settings):
    weight: float = Field(default=30, ge=0)  # of 1 - cosine with the teacher's feature, beside the head's loss
    # As for `f2c embed`:
    channels: Channels | None = None
    scaling: tuple[float, ...] | None = None
    landmarks: Location | None = None

    def load(self, teacher: Path, device: torch.device) -> Embedder:
        return loading.load(teacher, "probe", device, None, self.channels, self.scaling)  # type: ignore[arg-type]


class _Part(NamedTuple):
    """A file of float16 rows, which one rank writes whole. So a job that was stopped goes on with the missing ones."""

    path: Path
    images: Prepared
    rows: range

    def write(self, teacher: Embedder) -> None:
        """An image that the teacher cannot use has a row of zeros."""
        with atomic_file(self.path) as partial, open(partial, "wb") as file:
            file.truncate(2 * teacher.dim * len(self.rows))
            for batch in teacher.stream(self.images, self.rows):
                for row, feature in zip(batch.rows, batch.unit().astype(np.float16), strict=True):
                    file.seek(feature.nbytes * (row - self.rows.start))
                    file.write(feature.tobytes())

    def is_whole(self, dim: int) -> bool:
        return disk.exists(self.path) and self.path.stat().st_size == 2 * dim * len(self.rows)


def _parts(folder: Path, teacher: Embedder, datasets: Sequence[Dataset], landmarks: Path | None) -> list[_Part]:
    parts: list[_Part] = []
    for dataset in datasets:
        images, rows = teacher.prepare(dataset, landmarks), range(len(dataset))
        size = max(_SMALLEST_PART, -(-len(rows) // _MOST_PARTS))
        for start in rows[::size]:
            parts.append(_Part(folder / f"{len(parts):05d}.f16", images, rows[start : start + size]))
    return parts


def _projection(features: np.ndarray, dim: int) -> np.ndarray:
    """[teacher's dim, `dim`]. It keeps the main directions, and spreads them evenly, as a net's last BatchNorm does."""
    main = np.linalg.eigh(features.T @ features).eigenvectors[:, -dim:]
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(dim, main.shape[1]))).Q
    return (main @ turn.T).astype(np.float32)


class TeacherFeatures:
    """Called with images' numbers, it gives their `Batch.targets`, of length `dim`. Every rank makes one."""

    def __init__(
        self, run: Path, teacher: Embedder, datasets: Sequence[Dataset], dim: int, landmarks: Path | None = None
    ) -> None:
        facts = VERSION, teacher.fingerprint, [data.manifest["fingerprint"] for data in datasets], str(landmarks)
        folder = run / "teacher" / hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
        parts = _parts(folder, teacher, datasets, landmarks)
        if distributed.rank() == 0:
            for other in disk.matching(folder.parent, "[0-9a-f]" * 16):
                if other != folder:
                    shutil.rmtree(other)
            remove_partial_files(folder)
        missing = distributed.gather_objects([not part.is_whole(teacher.dim) for part in parts])[0]
        if todo := [part for part, is_missing in zip(parts, missing, strict=True) if is_missing]:
            say(f"Working out the teacher's features of {sum(len(part.rows) for part in todo):,} images.")
        for part in todo[distributed.rank() :: distributed.world_size()]:
            part.write(teacher)
        distributed.barrier()

        self._tables = [np.memmap(part.path, np.float16, "r").reshape(-1, teacher.dim) for part in parts]
        self._starts = np.cumsum([0, *map(len, self._tables)])
        sample = self._read(np.unique(np.linspace(0, self._starts[-1] - 1, _SAMPLE).astype(int)))
        _check_usable(1 - sample.any(1).mean())
        self._projection = None if dim == teacher.dim else _kept(folder / f"to-{dim}.npy", sample, dim)

    def __call__(self, indices: np.ndarray) -> np.ndarray:
        features = self._read(indices)
        if self._projection is not None:
            features = features @ self._projection
        return unit(features)

    def _read(self, indices: np.ndarray) -> np.ndarray:
        parts = np.searchsorted(self._starts, indices, side="right") - 1
        rows = indices - self._starts[parts]
        return np.array([self._tables[part][row] for part, row in zip(parts, rows, strict=True)], np.float32)


def _check_usable(unusable: float) -> None:
    if unusable > 0.5:
        raise UserError(
            f"teacher: it finds no face in {unusable:.0%} of the training images. If they are aligned already, add "
            "teaching.landmarks=none. Otherwise pack them with --detect."
        )
    if unusable:
        say(
            f"Warning: the teacher finds no face in about {unusable:.1%} of the images, so it teaches nothing of those."
        )


def _kept(path: Path, sample: np.ndarray, dim: int) -> np.ndarray:
    """The projection is stored, since another machine might round it differently, or turn its signs."""
    if distributed.rank() == 0 and not disk.exists(path):
        with atomic_file(path) as partial:
            write_array(partial, _projection(sample.astype(np.float64), dim))
    distributed.barrier()
    return np.load(path)


def lesson(features: TeacherFeatures, labelled: int | None, indices: np.ndarray) -> dict[str, np.ndarray]:
    """The teacher's part of a `Batch`. If only the first images are `labelled`, the others' labels have no weight."""
    weights = {} if labelled is None else {"weights": (indices < labelled).astype(np.float32)}
    return {"targets": features(indices)} | weights
