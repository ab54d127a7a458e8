"""Scoring listed pairs of images or of templates: ten-fold accuracy, and TAR at FAR."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from f2c.errors import UserError
from f2c.evaluation.impostors import Impostors
from f2c.evaluation.jackknife import replicates_of_mean
from f2c.evaluation.protocols.pair_lists import PairList
from f2c.evaluation.result import Pairs, Result, Trials
from f2c.evaluation.scorers import COSINE, Scorer
from f2c.evaluation.verification import verify

_CHUNK_VALUES = 2**19


class Templates(NamedTuple):
    """Template t is the weighted sum of the images in `rows` whose owner is t."""

    rows: np.ndarray
    owners: np.ndarray
    weights: np.ndarray
    unit_images: bool  # whether each image is normalised first

    def pool(self, embeddings: Tensor) -> Tensor:
        embeddings = F.normalize(embeddings, out=embeddings) if self.unit_images else embeddings
        shape = (self.owners.max() + 1, len(embeddings))
        pooling = coo_array((self.weights.astype(np.float32), (self.owners, self.rows)), shape).tocsr()
        return torch.from_numpy(pooling @ embeddings.cpu().numpy()).to(embeddings.device)

    def first_rows(self) -> np.ndarray:
        return self.rows[np.unique(self.owners, return_index=True)[1]]


def fold_accuracies(scores: np.ndarray, same: np.ndarray, folds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each fold's accuracy, and its threshold: the lowest of those that do best on the other folds."""
    order = np.argsort(scores)
    scores, same, folds = scores[order].astype(np.float64), same[order], folds[order]
    outcomes = []
    for fold in np.unique(folds):
        held = folds == fold
        edges = np.concatenate([[np.nextafter(scores[0], -np.inf)], scores[~held], [scores[-1] + 1e-9]])
        gains = np.concatenate([[0], np.where(same[~held], -1.0, 1.0).cumsum()])  # from rejecting the lowest k
        cut = np.where(np.diff(edges) > 0, gains, -np.inf).argmax()  # no threshold falls between tied scores
        threshold = edges[cut : cut + 2].mean()
        outcomes.append((((scores[held] >= threshold) == same[held]).mean(), threshold))
    return np.array(outcomes)[:, 0], np.array(outcomes)[:, 1]


def _people(pairs: PairList, labels: np.ndarray) -> np.ndarray:
    """Entries are one person if they share a label or a genuine pair."""
    left, right = labels[pairs.sides[pairs.same]].T
    links = coo_array((np.ones(len(left), bool), (left, right)), (labels.max() + 1,) * 2)
    return connected_components(links, directed=False)[1][labels]


def _without_missing(pairs: PairList, templates: Templates, missing: np.ndarray) -> PairList:
    """A template does without its `missing` images, and a pair is left out if either side has none."""
    images_left = np.bincount(templates.owners, ~missing[templates.rows])
    kept = (images_left[pairs.sides] > 0).all(1)
    if not kept.any():
        raise UserError("No listed pair has two usable images. Check the data, and its alignment.")
    return pairs._replace(sides=pairs.sides[kept], same=pairs.same[kept], folds=pairs.folds[kept])


def _verify(scored: Pairs, same: np.ndarray, chosen: np.ndarray | np.bool, people: np.ndarray) -> Result:
    impostors = Impostors(int((chosen & ~same).sum()))
    impostors.add(scored.take(chosen & ~same))
    return verify(impostors, [scored.take(chosen & same)], people)


def _add_mean_of_folds(result: Result, name: str, values: np.ndarray) -> None:
    if not np.isnan(values).any():
        result.add(name, values.mean(), replicates_of_mean(values, np.arange(len(values))))
        result.metrics[f"{name}_std"] = float(values.std())


def score_pairs(
    embeddings: Tensor, scorer: Scorer = COSINE, *, pairs: PairList, templates: Templates, labels: np.ndarray
) -> Result:
    """`labels` has, for each of the list's entries, what is known of its identity."""
    if (missing := embeddings[:, 0].isnan().cpu().numpy()).any():
        pairs, embeddings = _without_missing(pairs, templates, missing), embeddings.nan_to_num_()
    features, sides = scorer.prepare(templates.pool(embeddings)), pairs.sides
    scores, step = np.empty(len(sides), np.float32), max(1, _CHUNK_VALUES // features.shape[1])
    for start in range(0, len(sides), step):
        left, right = torch.from_numpy(sides[start : start + step]).to(features.device).T
        scores[start : start + step] = scorer.pairs(
            features.index_select(0, left), features.index_select(0, right)
        ).cpu()
    scored, people = Pairs(scores, sides[:, 0], sides[:, 1]), _people(pairs, labels)
    result = _verify(scored, pairs.same, np.True_, people)
    result.renumber(templates.first_rows())
    result.trials = lambda: [Trials(*scored.renumbered(templates.first_rows()), pairs.same)]
    if len(templates.rows) > len(pairs.entries):
        result.metrics["templates"] = True
    if len(np.unique(pairs.folds)) > 1 and 0 < pairs.same.sum() < len(sides):  # one kind alone is always "right"
        accuracies, thresholds = fold_accuracies(scores, pairs.same, pairs.folds)
        _add_mean_of_folds(result, "accuracy", accuracies)
        threshold = thresholds.mean().clip(-1, 1) if scorer is COSINE else thresholds.mean()
        result.metrics["accuracy_threshold"] = float(threshold)
        if pairs.curves_by_fold:
            folds = [_verify(scored, pairs.same, pairs.folds == fold, people) for fold in np.unique(pairs.folds)]
            for name in ("eer", "auc"):
                _add_mean_of_folds(result, name, np.array([fold.metrics.get(name, np.nan) for fold in folds]))
    return result
