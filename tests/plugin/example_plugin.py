"""A package that adds a backbone and a head to f2c."""

import torch
import torch.nn.functional as F
from torch import nn

from f2c.heads import Head, HeadConfig


def perceptron(dim, size):
    return nn.Sequential(
        nn.Flatten(), nn.Linear(3 * size[0] * size[1], 64), nn.ReLU(), nn.Linear(64, dim), nn.BatchNorm1d(dim)
    )


class NormFace(Head):
    def __init__(self, dim, identities, scale):
        super().__init__()
        self.weight, self.scale = nn.Parameter(0.1 * torch.randn(identities, dim)), scale

    def forward(self, embeddings, step, rows):
        cosines = F.normalize(embeddings) @ F.normalize(self.weight).T
        loss = F.cross_entropy(self.scale * cosines, step.labels[rows])
        return loss, {"loss/normface": loss}


class NormFaceConfig(HeadConfig):
    name: str = "normface"
    scale: float = 16

    def build(self, task):
        return NormFace(task.dim, task.identities, self.scale)
