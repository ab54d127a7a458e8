"""How two embeddings become a score."""

import torch
import torch.nn.functional as F
from torch import Tensor


class Scorer:
    """Cosine similarity; the learned scorers override it."""

    def prepare(self, embeddings: Tensor) -> Tensor:
        """The features that `pairs` and `matrix` take. May overwrite `embeddings`."""
        return F.normalize(embeddings, out=embeddings)

    def pairs(self, left: Tensor, right: Tensor) -> Tensor:
        """Row by row: [n]."""
        return torch.linalg.vecdot(left, right)

    def matrix(self, left: Tensor, right: Tensor) -> Tensor:
        """Every row with every row: [n, m]."""
        return left @ right.T


COSINE = Scorer()
