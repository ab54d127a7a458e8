"""What is kept of the impostor pairs' scores, which need not fit in memory."""

import numpy as np
import torch
from torch import Tensor

from f2c.evaluation.result import Pairs, join

DECADES = range(1, 7)  # FAR 1e-1 to 1e-6
MAX_FALSE_ACCEPTS = 6_000_000  # a FAR that allows more than this is left out: its scores would have to be kept
_SAMPLE = 200_000


def _places_above(scores: Tensor, floor: float) -> Tensor:
    if scores.is_cpu:  # numpy is several times faster at this
        return torch.from_numpy(np.flatnonzero(scores.numpy() > floor))
    return (scores > floor).nonzero()[:, 0]


class Impostors:
    """Keeps the highest of `total` impostor scores, and a uniform sample of them all."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.decades = [decade for decade in DECADES if total // 10**decade <= MAX_FALSE_ACCEPTS] or [DECADES[-1]]
        self._keep = total // 10 ** self.decades[0] * 5 // 4 + 1000  # to spare, for the jackknife
        self._floor = -np.inf
        self._top: list[Pairs] = []
        self._sample: list[Pairs] = []
        self._rng = np.random.default_rng(0)

    def add(self, pairs: Pairs) -> None:
        self._sample.append(pairs.take(self._draw(len(pairs.scores))))
        self._hold(pairs.take(pairs.scores > self._floor))

    def add_tile(self, tile: Tensor, top: int, left: int) -> None:
        """Add a block of the score matrix, whose corner is (top, left). Its other kinds of pair are -inf."""
        scores = tile.flatten()

        def pairs(places: Tensor) -> Pairs:  # only these leave the device
            rows, columns = np.divmod(places.int().cpu().numpy(), tile.shape[1])
            return Pairs(scores[places].cpu().numpy(), rows + top, columns + left)

        drawn = pairs(torch.from_numpy(self._draw(len(scores))).to(tile.device))
        self._sample.append(drawn.take(drawn.scores > -np.inf))
        self._hold(pairs(_places_above(scores, self._floor)))

    def ranked(self) -> Pairs:
        """The highest, from the top down."""
        top = join(self._top).highest(self._keep)
        return top.take(np.argsort(-top.scores))

    def sample(self) -> Pairs:
        return join(self._sample)

    def _draw(self, count: int) -> np.ndarray:
        if self.total <= _SAMPLE:
            return np.arange(count)
        return self._rng.integers(max(count, 1), size=self._rng.binomial(count, _SAMPLE / self.total))

    def _hold(self, pairs: Pairs) -> None:
        self._top.append(pairs)
        if sum(len(part.scores) for part in self._top) > 2 * self._keep:
            self._top = [join(self._top).highest(self._keep)]
            self._floor = float(self._top[0].scores.min())
