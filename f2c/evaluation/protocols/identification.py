"""Searching a gallery for each probe: ranks, mean average precision, and open-set error rates.

A probe is *mated* if the gallery has its identity, and is a *stranger* if not. A probe is never compared with
an entry of its own *view*, which is its person as one camera saw them: finding that would be too easy.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from f2c.data.folders import number_identities
from f2c.data.store.dataset import ImageSet
from f2c.data.store.views import Joined
from f2c.errors import UserError
from f2c.evaluation.impostors import Impostors
from f2c.evaluation.jackknife import groups_of, replicates_of_mean
from f2c.evaluation.open_set import add_open_set
from f2c.evaluation.protocols.all_pairs import RANKS, impostor_pairs
from f2c.evaluation.result import Pairs, Protocol, Result, Trials
from f2c.evaluation.scorers import COSINE, Scorer
from f2c.evaluation.verification import verify

_TILE_SCORES, _FEWEST_PROBES = 2**22, 64  # in a tile, which spans the whole gallery


def _check(probe_labels: np.ndarray, gallery_labels: np.ndarray) -> None:
    if not np.isin(probe_labels, gallery_labels).any():
        raise UserError(
            "No probe's identity is in the gallery. Give the two sets' folders the same names. If the files' names "
            "say who is who, give --identity-pattern."
        )


def identification_protocol(
    probes: ImageSet, gallery: ImageSet, cameras: Sequence[str] = (), distractors: ImageSet | None = None
) -> Protocol:
    """Identities are matched by name. `cameras` are the probes' and then the gallery's, and blank where unknown."""
    numbers = {name: label for label, name in enumerate(gallery.names)}
    probe_labels = np.array([numbers.setdefault(name, len(numbers)) for name in probes.names])[probes.labels]
    _check(probe_labels, gallery.labels)
    nobodys = len(numbers) + np.arange(len(distractors.labels) if distractors else 0)
    labels, views = np.concatenate([probe_labels, gallery.labels, nobodys]), None
    if any(cameras):
        views = np.arange(len(labels))
        seen = [row for row, camera in enumerate(cameras) if camera]
        views[seen] = len(labels) + number_identities([f"{labels[row]} {cameras[row]}" for row in seen])[0]
    score = partial(identify, labels=labels, probes=len(probe_labels), views=views)
    images = Joined(probes, Joined(gallery, distractors) if distractors else gallery)
    return Protocol(images, score, complete=False, probes=len(probe_labels))


def two_sided_all_pairs(images: ImageSet, source: object) -> Protocol:
    """Each image is searched for among all the others, which another model may have embedded."""
    impostor_pairs(images.labels, source)
    labels, views = np.tile(images.labels, 2), np.tile(np.arange(len(images.labels)), 2)
    score = partial(identify, labels=labels, probes=len(images.labels), views=views, all_as_strangers=True)
    return Protocol(Joined(images, images), score, complete=False, probes=len(images.labels))


def _average_precisions(scores: Tensor, is_mate: Tensor) -> Tensor:
    """For each row of `scores` [probes, gallery]: the mean over its mates of the share of mates among the entries
    that score at least as much. It is NaN for a row without mates."""
    counts = is_mate.sum(1, keepdim=True)
    mates = scores.masked_fill(~is_mate, torch.inf).topk(max(1, int(counts.max())), largest=False).values  # rising
    mates_reached = torch.searchsorted(mates, scores, right=True)
    reaching = counts.new_zeros(len(mates), mates.shape[1] + 1)
    reaching.scatter_add_(1, mates_reached, counts.new_ones(()).expand_as(mates_reached))
    entries_as_high = scores.shape[1] - reaching.cumsum(1)[:, :-1]
    mates_as_high = counts - torch.searchsorted(mates, mates)
    return (mates_as_high / entries_as_high.clamp_min(1)).sum(1) / counts[:, 0]


def _tiles(
    features: Tensor, labels: Tensor, views: Tensor, probes: int, scorer: Scorer
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """For some probes at a time: the first one's row, their scores with the gallery, and which are with mates."""
    step = max(_FEWEST_PROBES, _TILE_SCORES // (len(labels) - probes))
    for top in range(0, probes, step):
        rows = slice(top, min(top + step, probes))
        scores, own_view = scorer.matrix(features[rows], features[probes:]), views[rows, None] == views[probes:]
        yield top, scores.masked_fill_(own_view, -torch.inf), (labels[rows, None] == labels[probes:]) & ~own_view


def _in_gallery(keys: np.ndarray, probes: int) -> np.ndarray:
    """For each probe, how many entries have its key."""
    return np.bincount(keys[probes:], minlength=keys.max(initial=0) + 1)[keys[:probes]]


def identify(
    embeddings: Tensor,
    scorer: Scorer = COSINE,
    *,
    labels: np.ndarray,
    probes: int,
    views: np.ndarray | None = None,
    all_as_strangers: bool = False,
) -> Result:
    """The first `probes` rows are the probes, and the rest the gallery. Rows of NaN are left out.

    With `all_as_strangers`, each probe is searched for again among other people's entries only.
    """
    views = np.arange(len(labels)) if views is None else views
    usable = np.flatnonzero(~embeddings[:, 0].isnan().cpu().numpy())
    labels, views, probes = labels[usable], views[usable], int(np.searchsorted(usable, probes))
    _check(labels[:probes], labels[probes:])
    features = scorer.prepare(embeddings[torch.from_numpy(usable)])
    own_person, own_view = _in_gallery(labels, probes), _in_gallery(views, probes)
    mated, strangers = own_person > own_view, (own_person == 0) | all_as_strangers
    if not mated.any():
        raise UserError("No probe's person is in the gallery from another camera. Give --camera-pattern none.")
    impostors, genuine, outcomes = Impostors(int((len(labels) - probes - own_person).sum())), [], []

    on_device = partial(torch.as_tensor, device=features.device)
    tiles = partial(_tiles, features, on_device(labels), on_device(views), probes, scorer)
    for top, scores, is_mate in tiles():
        rows, columns = is_mate.nonzero().T.cpu().numpy()
        genuine.append(Pairs(scores[is_mate].cpu().numpy(), rows + top, columns + probes))
        precisions, best_mate = _average_precisions(scores, is_mate), scores.masked_fill(~is_mate, -torch.inf).amax(1)
        others = scores.masked_fill_(is_mate, -torch.inf)
        impostors.add_tile(others, top, probes)
        outcomes.append(torch.stack([precisions, best_mate, others.amax(1), (others >= best_mate[:, None]).sum(1)]))
    precision, best_of_mates, best_of_others, rivals = torch.cat(outcomes, 1).cpu().numpy()

    result, groups = verify(impostors, genuine, labels), groups_of(labels[:probes])
    result.renumber(usable)
    result.trials = lambda: (
        Trials(scores.cpu().numpy(), usable[top : top + len(scores), None], usable[probes:], is_mate.cpu().numpy())
        for top, scores, is_mate in tiles()
    )
    result.cmc = [float((rivals[mated] <= rank).mean()) for rank in range(RANKS)]
    result.add("rank1", result.cmc[0], replicates_of_mean(rivals[mated] == 0, groups[mated]))
    result.add("map", precision[mated].mean(), replicates_of_mean(precision[mated], groups[mated]))
    found = np.where(rivals == 0, best_of_mates, np.float32(-np.inf))
    searches = np.r_[found[mated], best_of_others[strangers]]
    add_open_set(result, searches, np.arange(len(searches)) < mated.sum(), np.r_[groups[mated], groups[strangers]])
    counts = {"mated_probes": int(mated.sum()), "strangers": int(strangers.sum()), "gallery": len(labels) - probes}
    result.metrics |= {"cmc": result.cmc} | counts
    if own_view.any() and not all_as_strangers:
        result.metrics |= {"same_camera_pairs": int(own_view.sum()), "skipped_probes": int((~mated & ~strangers).sum())}
    return result
