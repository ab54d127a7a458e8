"""MegaFace's protocol: find each probe's mates among many distractors."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from f2c.data import tables
from f2c.data.store.dataset import ImageSet
from f2c.data.store.views import Joined, Subset
from f2c.errors import UserError
from f2c.evaluation.impostors import Impostors
from f2c.evaluation.jackknife import groups_of, replicates_of_mean
from f2c.evaluation.protocols.all_pairs import RANKS, TILE, Genuine
from f2c.evaluation.result import Protocol, Result
from f2c.evaluation.scorers import COSINE, Scorer
from f2c.evaluation.verification import verify


def _key(path: str) -> str:
    """Copies of FaceScrub differ in extension, and in spaces or underscores."""
    return path.rpartition(".")[0].replace(" ", "_")


def _listed(images: ImageSet, noise: set[str]) -> tuple[np.ndarray, set[str]]:
    """Which images are in `noise`, by path or by name, and the entries that matched."""
    keys = [key if key in noise else key.rpartition("/")[2] for key in map(_key, images.paths)]
    return np.array([key in noise for key in keys], bool), noise.intersection(keys)


def _check(labels: np.ndarray, distractors: int) -> None:
    if not distractors or np.bincount(labels, minlength=1).max() < 2:
        raise UserError("This protocol needs a distractor, and two probe images of one identity. Check both folders.")


def distractor_protocol(probes: ImageSet, distractors: ImageSet, noise_lists: Sequence[Path] = ()) -> Protocol:
    lists = {path: {_key(line.rpartition("\t")[2]) for line in tables.read_names(path)} for path in noise_lists}
    noise: set[str] = set().union(*lists.values())
    (noisy, matched), (removed, more) = _listed(probes, noise), _listed(distractors, noise)
    for path, entries in lists.items():
        if not entries & (matched | more):
            raise UserError(f"{path} names no probe or distractor. Give the folders where its paths start.")
    _check(probes.labels, int((~removed).sum()))
    images = Joined(probes, Subset(distractors, np.flatnonzero(~removed)))
    return Protocol(images, partial(among_distractors, labels=probes.labels, noisy=noisy))


def _replace_noisy(probes: Tensor, labels: np.ndarray, noisy: np.ndarray) -> None:
    """InsightFace's cleaning: a noisy probe becomes its person's clean centre."""
    F.normalize(probes, out=probes)
    for label in np.intersect1d(labels[noisy], labels[~noisy]):
        mine = labels == label
        probes[torch.from_numpy(mine & noisy)] = probes[torch.from_numpy(mine & ~noisy)].mean(0)


def among_distractors(
    embeddings: Tensor, scorer: Scorer = COSINE, *, labels: np.ndarray, noisy: np.ndarray | None = None
) -> Result:
    """The first `len(labels)` rows are the probes. Ranks are over every ordered pair of one person's images."""
    usable = ~embeddings[:, 0].isnan().cpu().numpy()
    if not usable.all():
        probes = usable[: len(labels)]
        embeddings, labels = embeddings[torch.from_numpy(usable)], labels[probes]
        noisy = None if noisy is None else noisy[probes]
        _check(labels, len(embeddings) - len(labels))
    count = len(labels)
    if noisy is not None and noisy.any():
        _replace_noisy(embeddings[:count], labels, noisy)
    features = scorer.prepare(embeddings)
    impostors = Impostors(count * (len(features) - count))
    nearest = features.new_full((count, RANKS), -torch.inf)  # each probe's best distractors, descending
    for left in range(count, len(features), TILE):
        for top in range(0, count, TILE):
            best = nearest[top : top + TILE]
            tile = scorer.matrix(features[top : top + len(best)], features[left : left + TILE])
            impostors.add_tile(tile, top, left)
            rows = (tile.amax(1) > best[:, -1]).nonzero()[:, 0]
            best[rows] = torch.cat([best[rows], tile[rows]], 1).topk(RANKS).values

    order, to_beat = np.argsort(labels, kind="stable"), nearest.cpu().numpy()
    genuine = Genuine(features[torch.from_numpy(order)], labels[order], scorer)
    hits, trials = np.zeros((count, RANKS)), np.bincount(labels)[labels] - 1  # for each probe
    for pairs in genuine:
        for side in (order[pairs.left], order[pairs.right]):
            np.add.at(hits, side, pairs.scores[:, None] > to_beat[side])
    people = np.concatenate([labels, np.arange(len(features) - count)])
    result = verify(impostors, (pairs.renumbered(order) for pairs in genuine), people)
    result.renumber(np.flatnonzero(usable))
    result.cmc = (hits.sum(0) / trials.sum()).tolist()
    result.add("rank1", result.cmc[0], replicates_of_mean(hits[:, 0] / trials.clip(1), groups_of(labels), trials))
    result.metrics |= {"cmc": result.cmc, "probes": count, "distractors": len(features) - count}
    return result
