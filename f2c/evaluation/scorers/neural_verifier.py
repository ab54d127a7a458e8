"""DeepID's neural verifier: a locally connected layer with one group for each patch, then a full one."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from f2c.data.store.dataset import group
from f2c.evaluation.scorers import Scorer

UNITS = 80  # for each group, in both hidden layers
_PAIRS, _DROPOUT = 256, 0.2


class _Grouped(nn.Module):
    """A linear layer for each group: [groups, n, inputs] to [groups, n, outputs]."""

    def __init__(self, groups: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(groups, inputs, outputs) / inputs**0.5)
        self.bias = nn.Parameter(torch.zeros(groups, 1, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


class _Merge(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.transpose(0, 1).flatten(1)[None]


def _top(groups: int, units: int) -> list[nn.Module]:
    return [_Grouped(groups, units, units), nn.ReLU(), nn.Dropout(_DROPOUT), _Grouped(groups, units, 1)]


class NeuralVerifier(Scorer):
    """Takes features [n, views * groups * dim]. Scores are logits, the same for a pair in either order."""

    def __init__(self, features: Tensor, labels: np.ndarray, groups: int, views: int, steps: int = 1000) -> None:
        self._shape = (views, groups, -1)
        self._mean, self._deviation = features.mean(0), features.std(0) + features.std() / 10
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            local = [_Grouped(groups, 2 * features.shape[1] // groups, UNITS), nn.ReLU(), nn.Dropout(_DROPOUT)]
            one_group_nets = nn.Sequential(*local, *_top(groups, UNITS))
            self.net = nn.Sequential(*local, _Merge(), *_top(1, groups * UNITS))
            for seed, net in enumerate((one_group_nets, self.net)):  # the first leaves the second its local layer
                self._train(net.to(features.device), self.prepare(features), labels, steps, seed)
        self.net.eval().requires_grad_(False)

    def prepare(self, embeddings: Tensor) -> Tensor:
        return (embeddings - self._mean) / self._deviation

    def pairs(self, left: Tensor, right: Tensor) -> Tensor:
        return (self.net(self._inputs(left, right)) + self.net(self._inputs(right, left))).flatten() / 2

    def matrix(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.stack([self.pairs(row.expand_as(right), right) for row in left])

    def _inputs(self, left: Tensor, right: Tensor) -> Tensor:
        """Each group gets both faces' features of its patch, from every view."""
        return torch.cat([side.unflatten(1, self._shape) for side in (left, right)], 1).permute(2, 0, 1, 3).flatten(2)

    def _train(self, net: nn.Module, features: Tensor, labels: np.ndarray, steps: int, seed: int) -> None:
        rng, (members, starts) = np.random.default_rng(seed), group(labels)
        counts = np.diff(starts)
        optimizer = torch.optim.AdamW(net.parameters(), 1e-3, weight_decay=0.1)
        for step in range(steps):
            people = rng.choice(np.flatnonzero(counts > 1), _PAIRS)
            first = rng.integers(counts[people])
            left = members[starts[people] + first]
            right = members[starts[people] + (first + rng.integers(1, counts[people])) % counts[people]]
            right[: _PAIRS // 2] = np.roll(right[: _PAIRS // 2], 1)  # half become pairs of strangers
            logits = net(self._inputs(features[left], features[right]))[..., 0]
            same = torch.from_numpy(labels[left] == labels[right]).to(logits).expand_as(logits)
            optimizer.param_groups[0]["lr"] = 1e-3 * (1 - step / steps)
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(logits, same).backward()
            optimizer.step()
