"""Embedding images with any net."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from f2c import distributed
from f2c.data.batching.loader import prefetch
from f2c.data.identities.people import People
from f2c.data.prepared import Prepared, prepare
from f2c.data.store.dataset import ImageSet
from f2c.data.store.views import Item, Loose, as_items
from f2c.errors import UserError
from f2c.images.decode import BadImage
from f2c.images.preprocess import Crop, Preprocess
from f2c.models.inference import InferenceEngine
from f2c.precision import Precision
from f2c.progress import Progress, say

# Pixels in a batch. On a CPU, small batches keep the feature maps in the cache.
_BATCH_PIXELS = {"cpu": 2**17, "cuda": 2**22}
_MAX_THREADS = 8  # more would mostly wait for the interpreter
type Rows = range | np.ndarray


class Embedded(NamedTuple):
    """Each image has one row of `outputs`, or one for each face if every face was asked for, or else is `rejected`."""

    outputs: Tensor  # [n, dim], unnormalised, in host memory
    rows: list[int]  # for each, its image's number in the set
    boxes: list[list[int] | None]  # and where the detector found the face
    rejected: dict[int, BadImage]

    def unit(self) -> np.ndarray:
        return F.normalize(self.outputs).numpy()


def read_crops(source: ImageSet, rows: Rows) -> Embedded:
    """Pixels in place of outputs. It works on the threads that the net is not using meanwhile; a worker has one."""

    def crops(row: int) -> list[Crop] | BadImage:
        try:
            return source.crops(row) if isinstance(source, Prepared) else [Crop(np.asarray(source.read(row)))]
        except BadImage as error:
            return error.with_traceback(None)  # which would keep the image in memory

    threads = min(torch.get_num_threads(), len(rows), _MAX_THREADS)
    numbers = list(map(int, rows))
    shares = [numbers[first::threads] for first in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        parts = (pool.map if threads > 1 else map)(lambda share: [(row, crops(row)) for row in share], shares)
        by_row = dict(outcome for part in parts for outcome in part)
    outcomes = [(row, by_row[row]) for row in numbers]
    usable = [(row, crop) for row, found in outcomes if isinstance(found, list) for crop in found]
    pixels = torch.from_numpy(np.array([crop.pixels for _, crop in usable], np.uint8))
    rejected = {row: found for row, found in outcomes if isinstance(found, BadImage)}
    return Embedded(pixels, [row for row, _ in usable], [crop.box for _, crop in usable], rejected)


class Embedder:
    """`net` maps what `preprocess.to_input` makes to embeddings [n, dim].

    Two embedders have one `fingerprint` only if their embeddings can be compared. With `mirror`, an embedding is the
    sum of the image's and its mirror's. Given a `precision`, `net` must be torch code, which may be autocast and
    compiled. Otherwise it is called as it is.
    """

    def __init__(
        self,
        net: Callable[[Tensor], Tensor],
        preprocess: Preprocess,
        fingerprint: str,
        *,
        mirror: bool = False,
        device: str | torch.device = "cpu",
        trained_on: People | None = None,
        description: dict[str, Any] | None = None,
        title: object = "The model",
        batch_pixels: int | None = None,
        precision: Precision | None = None,
    ) -> None:
        self.net, self.preprocess, self.fingerprint, self.mirror = net, preprocess, fingerprint, mirror
        self.device, self.trained_on, self._title = torch.device(device), trained_on, title
        self.description = description or {}  # what its file says of it
        self._batch_pixels, self._side_by_side = batch_pixels, False
        self.engine = InferenceEngine(self.device, precision)

    @property
    def spec(self) -> Preprocess:
        """`model.spec.size` is the size to align faces to."""
        return self.preprocess

    @property
    def space(self) -> str | None:
        """The fingerprint of its teacher, or of the model that it is an int8 copy of: the one that it imitates."""
        return self.description.get("space")

    def shares_space_with(self, other: "Embedder") -> bool:
        """Whether the two models' embeddings can be compared."""
        return bool({self.fingerprint, self.space} & {other.fingerprint, other.space} - {None})

    @cached_property
    def dim(self) -> int:
        return self(torch.zeros(1, 3, *self.preprocess.size, device=self.device)).shape[1]

    def side_by_side(self) -> Self:
        """A copy whose embedding has the mirror's features after the image's, and not added to them."""
        other = copy.copy(self)
        other._side_by_side = True
        vars(other).pop("dim", None)
        return other

    @torch.no_grad()
    def __call__(self, batch: Tensor) -> Tensor:
        """Unnormalised embeddings of the net's inputs [n, 3, height, width]."""
        if not self.mirror:
            return self.net(batch)
        views = self.net(torch.cat([batch, batch.flip(3)])).unflatten(0, (2, -1))
        return torch.cat([views[0], views[1]], 1) if self._side_by_side else views[0] + views[1]

    def embed(self, images: Item | Iterable[Item], landmarks: str | os.PathLike[str] | None = None) -> np.ndarray:
        """Unit embeddings [n, dim] of paths, encoded images, PIL images or uint8 RGB arrays, of any size.

        An image that cannot be used raises `UserError`. `try_embed` leaves it out.
        """
        source = self.prepare(Loose(as_items(images)), landmarks)
        embedded = self.run(source, workers=0)
        check_rejected(source, embedded.rejected, tolerated=())
        return embedded.unit()

    def try_embed(
        self, images: Item | Iterable[Item], landmarks: str | os.PathLike[str] | None = None
    ) -> tuple[np.ndarray, dict[int, str]]:
        """The embeddings of the usable images, in order, and why each other one is not, by its place."""
        embedded = self.run(self.prepare(Loose(as_items(images)), landmarks), workers=0)
        return embedded.unit(), {row: str(error) for row, error in embedded.rejected.items()}

    def prepare(self, source: ImageSet, landmarks: str | os.PathLike[str] | None = None) -> Prepared:
        return prepare(source, self.preprocess, Path(landmarks) if landmarks else None)

    def stream(self, source: ImageSet, rows: Rows, workers: int | None = None) -> Iterator[Embedded]:
        """Embed `rows` of a prepared set, a batch at a time."""
        height, width = self.preprocess.size
        step = max(1, (self._batch_pixels or _BATCH_PIXELS[self.device.type]) // (height * width))
        starts = range(0, len(rows), step)
        crops = prefetch(lambda start: read_crops(source, rows[start : start + step]), starts, self.device, workers)
        batches = ((batch.outputs, batch) for batch in crops)
        with Progress("embed", len(rows)) as progress:
            for outputs, batch in self.engine.run(self._embed_pixels, batches, step, len(starts)):
                if not outputs.isfinite().all():
                    raise UserError(
                        f"{self._title} gives non-finite embeddings. It has diverged: train with a lower optim.lr."
                    )
                yield batch._replace(outputs=outputs if batch.rows else self._no_outputs())
                progress.advance(min(step, len(rows) - progress.done))

    def _embed_pixels(self, pixels: Tensor) -> Tensor:
        return self(self.preprocess.to_input(pixels))

    def run(self, source: ImageSet, workers: int | None = None) -> Embedded:
        """All of a prepared set, in this process."""
        batches = list(self.stream(source, range(len(source.labels)), workers))
        return Embedded(
            torch.cat([batch.outputs for batch in batches] or [self._no_outputs()]),
            [row for batch in batches for row in batch.rows],
            [box for batch in batches for box in batch.boxes],
            {row: error for batch in batches for row, error in batch.rejected.items()},
        )

    def table(self, source: ImageSet, tolerated: tuple[type[BadImage], ...] = (BadImage,)) -> Tensor:
        """An unnormalised row for each image of a prepared set, on every rank; each rank embeds its part.

        An image that is rejected for a `tolerated` reason has a row of NaN. Any other rejection is an error.
        """
        total, ranks = len(source.labels), distributed.world_size()
        each = -(-total // ranks)
        rejected: dict[int, BadImage] = {}
        mine = range(total)[each * distributed.rank() :][:each]
        outputs = torch.full((each, self.dim), torch.nan)
        for batch in self.stream(source, mine):
            outputs[[row - mine.start for row in batch.rows]] = batch.outputs
            rejected |= batch.rejected
        check_rejected(source, distributed.merge(rejected), tolerated)
        return distributed.gather(outputs.to(self.device))[:total]

    def _no_outputs(self) -> Tensor:
        return torch.empty(0, self.dim)


def check_rejected(source: ImageSet, rejected: dict[int, BadImage], tolerated: tuple[type[BadImage], ...]) -> None:
    """Raise unless every reason is `tolerated` and some image is left. Otherwise warn."""
    fatal = {row: error for row, error in rejected.items() if not isinstance(error, tolerated)}
    if not rejected:
        return
    row, error = next(iter((fatal or rejected).items()))
    fault = f"{source.paths[row]}: {error}" + (f" ({len(rejected):,} unusable in all)" if len(rejected) > 1 else "")
    if fatal or len(rejected) == len(source.labels):
        raise UserError(f"{fault}. {error.remedy}")
    say(f"Warning: left out {fault}.")
