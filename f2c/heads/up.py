"""Under-represented classes promotion (Guo and Zhang, 2017): novel classes' weights get the base classes' norm."""

from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from f2c import disk
from f2c.config.section import Count, Location
from f2c.data import tables
from f2c.data.batching.sampling import Mix
from f2c.data.store.corpus import Corpus
from f2c.errors import UserError
from f2c.heads.base import ALL, Head, HeadConfig, Metrics, Step, Task
from f2c.heads.classifier import FILE_NAME, Classifier, read_classifier
from f2c.heads.softmax import Softmax
from f2c.ops.grouping import sum_by_label
from f2c.progress import say

type Term = Literal["up", "shrink", "equal", "none"]
_IMPRINTED_IMAGES = 16  # of each new class, at most


class UP(Softmax):
    """`novel` marks the under-represented classes. `strength` weighs the term against the mean cross-entropy."""

    novel: Tensor

    def __init__(self, dim: int, novel: Tensor, term: Term = "up", strength: float = 1.0) -> None:
        super().__init__(dim, len(novel), bias=False)
        self.novel, self.term, self.strength = novel, term, strength

    def forward(self, embeddings: Tensor, step: Step, rows: slice = ALL) -> tuple[Tensor, Metrics]:
        loss, metrics = super().forward(embeddings, step, rows)
        squares = self.weight.square().sum(1)
        base, novel = _mean(squares, ~self.novel), _mean(squares, self.novel)
        if self.term == "up":
            term = _mean((squares - base).square(), self.novel)
        elif self.term == "equal":
            term = (squares - squares.mean()).square().sum()
        else:
            term = squares.sum() * (self.term == "shrink")
        metrics |= {"loss/norm_term": term, "norm/base_squared": base, "norm/novel_squared": novel}
        return loss + self.strength * term, metrics

    def working_bytes(self, batch_size: int, ranks: int) -> int:
        return max(super().working_bytes(batch_size, ranks), 2 * self.weight.nbytes) + self.weight.nbytes

    @torch.no_grad()
    def inherit(self, names: list[str], earlier: Classifier) -> np.ndarray:
        """Take the weights of the classes that `earlier` has too, and return their labels."""
        ours, theirs = earlier._replace(names=names).labels(), earlier.labels()
        shared = [name for name in ours if name in theirs]
        labels = [ours[name] for name in shared]
        self.weight[labels] = earlier.weight[[theirs[name] for name in shared]]
        return np.array(labels, int)

    @torch.no_grad()
    def imprint(self, labels: np.ndarray, features: Tensor, like: np.ndarray) -> None:
        """Point each class among `labels` at the mean of its `features`, with the mean length of the classes `like`.

        From a random start, a class learns only what tells its one image from the other training images.
        """
        classes = torch.from_numpy(labels)
        directions = F.normalize(sum_by_label(F.normalize(features), classes))
        self.weight[classes] = directions * self.weight[like].norm(dim=1).mean()


def _mean(values: Tensor, where: Tensor) -> Tensor:
    return (values * where).sum() / where.sum().clamp_min(1)


def _images_of(corpus: Corpus, labels: np.ndarray, most: int | None = None) -> np.ndarray:
    counts = corpus.counts(labels).clip(0, most)
    nth = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    return corpus.member(np.repeat(labels, counts), nth)


class UPConfig(HeadConfig):
    name: str = "up"
    term: Term = "up"
    strength: float = Field(default=1.0, ge=0)  # beside the cross-entropy summed over the global batch, as in the paper
    novel_images: int = Field(default=1, ge=0)  # an identity with at most this many images is novel,
    novel_list: Location | None = None  # unless this file names the novel ones
    imprint: bool = True  # in the second stage, new classes start from their features, and not at random
    oversample: Count = 100  # times that a novel image appears in each pass

    def build(self, task: Task) -> Head:
        corpus, labels = task.corpus, self._novel(task.corpus)
        novel = torch.as_tensor(np.isin(np.arange(task.identities), labels))
        head = UP(task.dim, novel, self.term, self.strength / task.batch_size)
        head.mix, head.names = Mix(repeated=_images_of(corpus, labels), repeats=self.oversample - 1), corpus.names
        if task.init and disk.is_file(task.init / FILE_NAME):
            inherited = head.inherit(list(corpus.names()), read_classifier(task.init))
            say(f"{len(inherited):,} of {task.identities:,} classes start from their weights in {task.init}.")
            new = np.setdiff1d(np.arange(min(corpus.identities, task.identities)), inherited)
            if self.imprint and task.embed and len(new) and len(inherited):
                images = _images_of(corpus, new, _IMPRINTED_IMAGES)
                head.imprint(corpus.labels(images), task.embed(images), like=inherited)
        return head

    def _novel(self, corpus: Corpus) -> np.ndarray:
        if self.novel_list is None:
            labels = np.flatnonzero(corpus.counts(np.arange(corpus.identities)) <= self.novel_images)
        else:
            listed = set(tables.read_names(self.novel_list))
            found = {label: name for label, name in enumerate(corpus.names()) if name in listed}
            if missing := listed - set(found.values()):
                raise UserError(
                    f"{self.novel_list} lists '{min(missing)}', which data.train lacks. Correct or remove it."
                )
            labels = np.array(list(found), int)
        if len(labels) == corpus.identities:
            raise UserError("head: every identity is novel. Lower head.novel_images, or add base identities.")
        return labels
