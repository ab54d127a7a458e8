"""Every image against every other: TAR at FAR, and the rank of each image's best match."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from f2c.data.store.dataset import ImageSet
from f2c.errors import UserError
from f2c.evaluation.impostors import Impostors
from f2c.evaluation.jackknife import groups_of, replicates_of_mean
from f2c.evaluation.open_set import add_open_set
from f2c.evaluation.result import Pairs, Protocol, Result, Trials
from f2c.evaluation.scorers import COSINE, Scorer
from f2c.evaluation.verification import verify

RANKS = 20
TILE = 1536


@dataclass
class Genuine:
    """The pairs of one person's images, a tile at a time. `labels` are sorted, so these lie along the diagonal."""

    features: Tensor
    labels: np.ndarray
    scorer: Scorer

    def tiles(self) -> list[tuple[slice, slice]]:
        """The upper triangle of the score matrix."""
        blocks = [slice(start, min(start + TILE, len(self.labels))) for start in range(0, len(self.labels), TILE)]
        return [(rows, columns) for i, rows in enumerate(blocks) for columns in blocks[i:]]

    def mask(self, rows: slice, columns: slice) -> np.ndarray | None:
        apart = self.labels[rows.stop - 1] < self.labels[columns.start]
        return None if apart else self.labels[rows, None] == self.labels[None, columns]

    def __iter__(self) -> Iterator[Pairs]:
        for rows, columns in self.tiles():
            if (mask := self.mask(rows, columns)) is not None:
                i, j = np.nonzero(np.triu(mask, 1) if rows == columns else mask)
                scores = self.scorer.matrix(self.features[rows], self.features[columns])
                yield Pairs(
                    scores[torch.from_numpy(i), torch.from_numpy(j)].cpu().numpy(), i + rows.start, j + columns.start
                )

    def among_all(self, numbers: np.ndarray) -> Iterator[Trials]:
        """Every pair once, of either kind. `numbers` are what the rows are called."""
        for rows, columns in self.tiles():
            scores = self.scorer.matrix(self.features[rows], self.features[columns]).cpu().numpy()
            if rows == columns:
                scores[np.tri(len(scores), dtype=bool)] = -np.inf
            yield Trials(scores, numbers[rows, None], numbers[columns], self.labels[rows, None] == self.labels[columns])


def impostor_pairs(labels: np.ndarray, source: object) -> int:
    """Their number, for a set that has both kinds of pair."""
    counts = np.bincount(labels)
    if np.count_nonzero(counts) < 2 or counts.max() < 2:
        raise UserError(
            f"{source} cannot be scored: that takes two identities, and two readable images of at least one. "
            "Give one folder of images per identity."
        )
    return int(len(labels) ** 2 - (counts**2).sum()) // 2


def all_pairs_protocol(images: ImageSet, source: object) -> Protocol:
    impostor_pairs(images.labels, source)
    return Protocol(images, partial(all_pairs, labels=images.labels, source=source), complete=False)


def all_pairs(
    embeddings: Tensor, scorer: Scorer = COSINE, *, labels: np.ndarray, source: object = "The test set"
) -> Result:
    """Rows of NaN are left out. An image's rank counts the other people's images that match or beat its best mate."""
    usable = np.flatnonzero(~embeddings[:, 0].isnan().cpu().numpy())
    order = usable[np.argsort(labels[usable], kind="stable")]
    labels, features = labels[order], scorer.prepare(embeddings[torch.from_numpy(order)])
    impostors, genuine = Impostors(impostor_pairs(labels, source)), Genuine(features, labels, scorer)

    best = np.full(len(labels), -np.inf, np.float32)
    for pairs in genuine:
        np.maximum.at(best, pairs.left, pairs.scores)
        np.maximum.at(best, pairs.right, pairs.scores)
    has_mate = best > -np.inf
    ranks = torch.from_numpy(np.where(has_mate, 0, RANKS)).to(features.device)
    to_beat = torch.from_numpy(best).to(features.device)
    best_of_others = torch.full_like(to_beat, -torch.inf)

    for rows, columns in genuine.tiles():
        tile = scorer.matrix(features[rows], features[columns])
        if (mask := genuine.mask(rows, columns)) is not None:
            mask = mask | np.tri(len(mask), dtype=bool) if rows == columns else mask
            tile.masked_fill_(torch.from_numpy(mask).to(tile.device), -np.inf)
        impostors.add_tile(tile, rows.start, columns.start)
        for part, scores, largest in ((rows, tile, tile.amax(1)), (columns, tile.T, tile.amax(0))):
            best_of_others[part] = best_of_others[part].maximum(largest)
            beaten = ((largest >= to_beat[part]) & (ranks[part] < RANKS)).nonzero()[:, 0]
            ranks[part][beaten] += (scores[beaten] >= to_beat[part][beaten, None]).sum(1)

    result = verify(impostors, genuine, labels)
    result.renumber(order)
    result.trials = partial(genuine.among_all, order)
    rivals = ranks.cpu().numpy()[has_mate]
    result.cmc = [float((rivals <= rank).mean()) for rank in range(RANKS)]
    result.add("rank1", result.cmc[0], replicates_of_mean(rivals == 0, groups_of(labels[has_mate])))
    # Each image is searched for among all the others, and again as a stranger, among other people's only.
    found = np.where(rivals == 0, best[has_mate], np.float32(-np.inf))
    searches, groups = np.r_[found, best_of_others.cpu().numpy()], groups_of(np.r_[labels[has_mate], labels])
    add_open_set(result, searches, np.arange(len(searches)) < len(found), groups)
    result.metrics |= {"images": len(labels), "identities": len(np.unique(labels))}
    return result
