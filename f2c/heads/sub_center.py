"""Sub-center ArcFace (Deng et al., ECCV 2020): several centres for each identity, of which the nearest counts.

Wrongly labelled images can gather at the spare centres, and leave the main one to the identity's own.
"""

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from f2c.config.section import Count
from f2c.heads.base import ALL, Head, HeadConfig, Metrics, Step, Task
from f2c.ops.margins import MAX_SCALE, ArcFace


class SubCenter(Head):
    def __init__(self, dim: int, identities: int, centers: int, margin: ArcFace) -> None:
        super().__init__()
        self.margin = margin
        self.weight = nn.Parameter(0.01 * torch.randn(centers, identities, dim))

    def forward(self, embeddings: Tensor, step: Step, rows: slice = ALL) -> tuple[Tensor, Metrics]:
        labels = step.labels[rows, None]
        to_centers = F.normalize(embeddings) @ F.normalize(self.weight, dim=2).flatten(0, 1).T
        cosines = to_centers.view(len(labels), len(self.weight), -1).amax(1)
        logits = self.margin.scale * cosines.scatter(1, labels, self.margin.target(cosines.gather(1, labels), None))
        loss = step.mean(F.cross_entropy(logits, labels[:, 0], reduction="none"), rows)
        return loss, {"loss/margin": loss, "train/accuracy": (cosines.argmax(1) == labels[:, 0]).float().mean()}

    def working_bytes(self, batch_size: int, ranks: int) -> int:
        centers, identities, _ = self.weight.shape
        return 3 * self.weight.nbytes + 4 * batch_size // ranks * identities * (3 * centers + 4)


class SubCenterConfig(HeadConfig):
    name: str = "sub_center"
    centers: Count = 3  # of each identity
    scale: float = Field(default=16, gt=0, le=MAX_SCALE)
    margin: float = Field(default=0.3, ge=0, le=1)  # ArcFace's angle

    def build(self, task: Task) -> Head:
        return SubCenter(task.dim, task.identities, self.centers, ArcFace(self.scale, self.margin))
