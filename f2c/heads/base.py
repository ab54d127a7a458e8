"""The one seam between the trainer and a method."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from f2c import distributed
from f2c.config.section import Settings
from f2c.data.batching.loader import Batch
from f2c.data.batching.sampling import Mix
from f2c.data.store.corpus import Corpus
from f2c.errors import UserError

type Metrics = dict[str, Tensor]  # scalars, by their name in TensorBoard
ALL = slice(None)


@dataclass
class Step:
    """All that a head knows about the step in progress. A head that needs more extends it."""

    labels: Tensor  # of this rank's probes
    parts: list[Any] = field(default_factory=list, kw_only=True)  # what each `forward` leaves for `commit`
    weights: Tensor | None = field(default=None, kw_only=True)  # the batch's

    def mean(self, losses: Tensor, rows: slice) -> Tensor:
        """Of a loss for each of these `rows`, each by its weight."""
        return (losses if self.weights is None else losses * self.weights[rows]).mean()


class Doubts(NamedTuple):
    noise: float  # the estimated share of wrong labels
    trust: np.ndarray  # for each image of the corpus, the chance that its label is right


class Head(nn.Module):
    """A step is `stage`, then `forward` over the batch's rows in one or more parts, then `commit`.

    Only `commit` changes state, so a skipped step leaves nothing behind. All state is parameters, which the
    trainer's optimizer updates, or buffers.
    """

    mix = Mix()  # the batches it needs
    choice: str | None = None  # a sentence for the user, if its config decided something from the task
    sharded: tuple[str, ...] = ()  # buffers of which each rank holds its `distributed.share` of the rows

    def stage(self, batch: Batch) -> Step:
        """Begin a step, with whatever does not depend on the probes' embeddings."""
        return Step(batch.labels, weights=batch.weights)

    def forward(self, embeddings: Tensor, step: Any, rows: slice = ALL) -> tuple[Tensor, Metrics]:
        """The mean loss, given the unnormalised float32 `embeddings` of `batch.images[rows]`."""
        raise NotImplementedError

    def commit(self, backbone: nn.Module, step: Any, keep: Tensor, rate: Tensor) -> None:
        """End a step, after the optimizer's. `rate` is the learning rate as a share of its peak.

        If `keep` is false, nothing may change. Both are tensors, so that the host need not wait for their values.
        """

    def after_step(self, backbone: nn.Module, step_index: int, keep: Tensor) -> None:
        """Do periodic work. It follows `commit`, and is neither compiled nor captured, so it may depend on the step."""

    def use_half_precision(self) -> None:
        """Store as float16 whatever tolerates it. The trainer calls this on a GPU, unless `train.precision` is fp32."""

    def nets(self) -> dict[str, nn.Module]:
        """Its own copies of the backbone, which the model file keeps too."""
        return {}

    def doubts(self) -> Doubts | None:
        """What it has learnt of the labels, if it weighs them."""
        return None

    def working_bytes(self, batch_size: int, ranks: int) -> int:
        """An estimate of what a step needs on each of `ranks` devices, beyond the head's state and its gradients."""
        return 0

    def export(self, out: Path) -> None:
        """Write what later runs or evaluation need from it into the run folder. Every rank calls this."""


class SGD(NamedTuple):
    """Settings for class weights that a head updates itself."""

    lr: float = 0.1  # the peak, under the run's schedule
    momentum: float = 0.9
    weight_decay: float = 5e-4


@dataclass(frozen=True)
class Task:
    """What a head is built for."""

    backbone: nn.Module
    dim: int
    corpus: Corpus
    identities: int  # the corpus's, except in a plan for more
    batch_size: int  # global
    sgd: SGD  # what suits the run's optimizer
    groups: int = 1  # separate nets whose features make up the embedding
    seed: int = 0
    init: Path | None = None
    embed: Callable[[np.ndarray], Tensor] | None = None  # the corpus's images, by number, with the starting weights
    taught: bool = False  # whether its batches have a teacher's features
    visits: float | None = None  # how often the run shows an identity as a probe, unless its budget is a time


class HeadConfig(Settings):
    name: str

    def build(self, task: Task) -> Head:
        raise NotImplementedError


def own_identities(identities: int) -> slice:
    """This rank's rows of a table that has one for each identity."""
    if identities < distributed.world_size():
        raise UserError(f"{identities} identities cannot be sharded over more ranks than that. Use fewer ranks.")
    return distributed.share(identities)


def balanced(chosen: Tensor) -> Tensor:
    """Weights for a global batch, so that the weighted mean of its rows is the plain mean of the `chosen` ones."""
    return chosen.double() * len(chosen) / chosen.sum().clamp_min(1)


def cosine_metrics(positives: Tensor, hardest: Tensor, weights: Tensor | None = None) -> Metrics:
    """From each probe's target cosine and its largest negative one. `weights` average to 1 over the global batch."""
    values = {"cosine/positive": positives, "cosine/hardest_negative": hardest, "train/accuracy": positives > hardest}
    weights = torch.ones_like(positives) if weights is None else weights
    return {name: (value.detach() * weights).mean() for name, value in values.items()}
