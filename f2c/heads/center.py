"""Center loss (Wen et al., ECCV 2016): softmax, plus a pull towards each identity's centre."""

import torch
from pydantic import Field
from torch import Tensor, nn

from f2c import distributed
from f2c.config.section import Share
from f2c.heads.base import ALL, Head, HeadConfig, Metrics, Step, Task
from f2c.heads.softmax import Softmax
from f2c.ops.grouping import sum_by_label, write_rows


class Center(Softmax):
    centres: Tensor

    def __init__(self, dim: int, identities: int, strength: float = 0.003, alpha: float = 0.5) -> None:
        super().__init__(dim, identities)
        self.strength, self.alpha = strength, alpha
        self.register_buffer("centres", torch.zeros(identities, dim))

    def forward(self, embeddings: Tensor, step: Step, rows: slice = ALL) -> tuple[Tensor, Metrics]:
        loss, metrics = super().forward(embeddings, step, rows)
        offsets = embeddings - self.centres[step.labels[rows]]
        step.parts.append(offsets.detach())
        pull = step.mean(offsets.square().sum(1), rows) / 2
        return loss + self.strength * pull, metrics | {"loss/center": pull}

    @torch.no_grad()
    def commit(self, backbone: nn.Module, step: Step, keep: Tensor, rate: Tensor) -> None:
        labels, offsets = distributed.gather(step.labels), distributed.gather(torch.cat(step.parts))
        counts = sum_by_label(torch.ones_like(offsets[:, :1]), labels)
        moved = self.centres[labels] + self.alpha * sum_by_label(offsets, labels) / (1 + counts)
        write_rows(self.centres, labels, moved, keep)


class CenterConfig(HeadConfig):
    name: str = "center"
    strength: float = Field(default=0.003, ge=0, alias="lambda")
    alpha: Share = 0.5

    def build(self, task: Task) -> Head:
        return Center(task.dim, task.identities, self.strength, self.alpha)
