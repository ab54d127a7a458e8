"""Softmax plus a contrastive term on pairs: model B of the center-loss paper."""

import math

import torch
from pydantic import Field
from torch import Tensor

from f2c.config.section import Share
from f2c.data.batching.sampling import Mix
from f2c.heads.base import ALL, Head, HeadConfig, Metrics, Step, Task
from f2c.heads.softmax import Softmax


class Contrastive(Softmax):
    def __init__(self, dim: int, identities: int, strength: float, margin: float, identity_share: float = 0.5) -> None:
        super().__init__(dim, identities)
        self.mix, self.strength, self.margin = Mix("pairs", identity_share), strength, margin

    def forward(self, embeddings: Tensor, step: Step, rows: slice = ALL) -> tuple[Tensor, Metrics]:
        loss, metrics = super().forward(embeddings, step, rows)
        labels, distances = step.labels[rows], (embeddings[0::2] - embeddings[1::2]).norm(dim=1)
        gaps = torch.where(labels[0::2] == labels[1::2], distances, (self.margin - distances).clamp_min(0))
        term = step.mean(gaps.square().repeat_interleave(2), rows) / 2
        return loss + self.strength * term, metrics | {"loss/contrastive": term}


class ContrastiveConfig(HeadConfig):
    name: str = "contrastive"
    strength: float = Field(default=0.003, ge=0, alias="lambda")
    margin: float | None = Field(default=None, gt=0)  # by default, the distance between unrelated embeddings
    identity_share: Share = 0.5  # of the pairs, which are then of one identity

    def build(self, task: Task) -> Head:
        margin = self.margin or math.sqrt(2 * task.dim)
        return Contrastive(task.dim, task.identities, self.strength, margin, self.identity_share)
