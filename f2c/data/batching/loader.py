"""Batches for training: workers decode and send uint8, and the device does the rest."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from f2c import distributed
from f2c.compilation import compile_function
from f2c.data.batching.augment import Augment
from f2c.data.batching.sampling import Sampler
from f2c.errors import UserError
from f2c.images.preprocess import Preprocess
from f2c.randomness import seeded


class Batch(NamedTuple):
    """One rank's part of a step."""

    images: Tensor  # probes, [n, 3, height, width]
    labels: Tensor  # [n], int64, from 0
    partners: Tensor | None = None  # for each probe, another image of its identity
    step: int = 0
    indices: Tensor | None = None  # [n]: the probes' numbers in the corpus
    weights: Tensor | None = None  # [n]: how much each probe's label counts, if not fully
    targets: Tensor | None = None  # [n, dim]: a teacher's unit features of the probes, or zeros where it has none

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        """With `function` of each of its tensors."""
        return Batch(*(function(part) if isinstance(part, Tensor) else part for part in self))  # type: ignore[arg-type]


@dataclass
class _Calls(Dataset):
    function: Callable[[Any], Any]

    def __getitem__(self, job: Any) -> Any:
        try:
            return self.function(job)
        except UserError as error:
            return error  # raised in a worker, it would arrive with a traceback for a message


def _start_worker(_: int) -> None:
    """Only the trainer may stop a worker: it cannot save once one has died, and schedulers signal every process."""
    trainer = os.getppid()

    def obey_only_the_trainer() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != trainer:
            pass
        os._exit(0)

    os.setpgid(0, 0)  # out of reach of Ctrl-C
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=obey_only_the_trainer, daemon=True).start()
    cv2.setNumThreads(0)


def _unchanged[T](result: T) -> T:
    return result


def default_workers(device: torch.device) -> int:
    """On a CPU, workers compete with the net for its cores."""
    return min(distributed.cores() - 1, 16) if device.type == "cuda" else distributed.cores() // 8


def prefetch[T](
    function: Callable[[Any], T], jobs: Sequence[Any], device: torch.device, workers: int | None = None
) -> Iterator[T]:
    """`map(function, jobs)`, computed ahead by worker processes, with its tensors ready for a copy to `device`."""
    on_gpu = device.type == "cuda"
    workers = default_workers(device) if workers is None else workers
    loader = DataLoader(
        _Calls(function),
        batch_size=None,
        sampler=jobs,
        num_workers=min(workers, len(jobs)),
        collate_fn=_unchanged,
        pin_memory=on_gpu,
        worker_init_fn=_start_worker,
        multiprocessing_context="fork" if min(workers, len(jobs)) else None,  # others would run a user's script again
        generator=torch.Generator(),  # leaves the global random state alone
    )
    for result in loader:
        if isinstance(result, UserError):
            raise result
        yield result


def _checked(images: object, like: Tensor) -> Tensor:
    if not isinstance(images, Tensor) or images.shape != like.shape or not images.is_floating_point():
        raise UserError(f"`augment` must return a float tensor of the shape that it was given, {list(like.shape)}.")
    return images.to(like).contiguous(memory_format=torch.channels_last)


class Loader:
    """This rank's rows of each global batch, without end."""

    def __init__(
        self,
        sampler: Sampler,
        preprocess: Preprocess,
        augment: Augment,
        workers: int | None = None,
        compile_mode: str | None = None,
    ) -> None:
        self.sampler, self.preprocess, self.augment, self.workers = sampler, preprocess, augment, workers
        self.own_augmentation: Callable[[Tensor], Tensor] | None = None  # the user's, which follows `augment`
        self.annotate: Callable[[np.ndarray], dict[str, np.ndarray]] | None = None  # more of `Batch`, by the indices
        self._rows = distributed.share(sampler.batch_size)
        self.augment_pixels = compile_function(self._augment_pixels, compile_mode)

    def _augment_pixels(self, pixels: Tensor, draws: Tensor) -> Tensor:
        return self.augment.apply(self.preprocess.to_input(pixels), draws)

    def batches(self, device: torch.device, start: int = 0) -> Generator[Batch, None, None]:
        steps = range(start, sys.maxsize)
        for step, tensors in enumerate(prefetch(self.read, steps, device, self.workers), start):
            parts = {name: tensor.to(device, non_blocking=True) for name, tensor in tensors.items()}
            images = self.augment_pixels(parts.pop("pixels"), parts.pop("draws"))
            if self.own_augmentation:
                with seeded(device, self.sampler.seed, 5, step, distributed.rank()):
                    images = _checked(self.own_augmentation(images), like=images)
            count = len(parts["labels"])
            yield Batch(images[:count], partners=images[count:] if len(images) > count else None, step=step, **parts)

    def read(self, step: int) -> dict[str, Tensor]:
        """A worker's job. The pixels and the random draws are of the probes, and then of any partners."""
        sampler = self.sampler
        views = [view[self._rows] for view in sampler.draw(step) if view is not None]
        rng, probes = np.random.default_rng([sampler.seed, 3, step]), views[0]
        parts = {
            "pixels": sampler.corpus.load(np.concatenate(views), self.preprocess),
            "draws": np.concatenate(self.augment.draw(rng, len(views), sampler.batch_size)[:, self._rows]),
            "labels": sampler.corpus.labels(probes),
            "indices": probes,
        }
        parts |= self.annotate(probes) if self.annotate else {}
        return {name: torch.from_numpy(part) for name, part in parts.items()}
