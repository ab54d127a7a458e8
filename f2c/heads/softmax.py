"""The plain classifier: a linear layer over every identity, on every rank."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from f2c import distributed
from f2c.heads.base import ALL, Head, HeadConfig, Metrics, Step, Task
from f2c.heads.classifier import Classifier


class Softmax(Head):
    """With several `groups`, each equal slice of the embedding has a classifier of its own, as DeepID's nets do."""

    def __init__(self, dim: int, identities: int, bias: bool = True, groups: int = 1) -> None:
        super().__init__()
        bound = 1 / math.sqrt(dim // groups)
        self.groups = groups
        self.weight = nn.Parameter(torch.empty(groups * identities, dim // groups).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(groups * identities)) if bias else None
        self.names: Callable[[], Iterable[str]] | None = None  # if set, the run folder gets the classifier too
        self.novel: Tensor | None
        self.register_buffer("novel", None)

    def forward(self, embeddings: Tensor, step: Step, rows: slice = ALL) -> tuple[Tensor, Metrics]:
        labels, losses, hits = step.labels[rows], [], []
        weights = [self.weight] if self.groups == 1 else self.weight.chunk(self.groups)  # chunks copy their gradient
        biases = [None] * self.groups if self.bias is None else self.bias.chunk(self.groups)
        for features, weight, bias in zip(embeddings.chunk(self.groups, 1), weights, biases, strict=True):
            logits = F.linear(features, weight, bias)
            losses.append(step.mean(F.cross_entropy(logits, labels, reduction="none"), rows))
            hits.append(logits.argmax(1) == labels)
        loss = torch.stack(losses).sum()
        return loss, {"loss/softmax": loss / self.groups, "train/accuracy": torch.cat(hits).float().mean()}

    def working_bytes(self, batch_size: int, ranks: int) -> int:
        kept = len(self.weight) // self.groups * (self.groups + 2)  # log-probabilities, and two gradients like them
        return 4 * batch_size // ranks * kept

    def export(self, out: Path) -> None:
        if distributed.rank() == 0 and self.names and self.groups == 1:
            Classifier(list(self.names()), self.weight, self.bias, self.novel).save(out)


class SoftmaxConfig(HeadConfig):
    name: str = "softmax"
    bias: bool = True

    def build(self, task: Task) -> Head:
        head = Softmax(task.dim, task.identities, self.bias, task.groups)
        head.names = task.corpus.names
        return head
