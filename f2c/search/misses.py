"""How often a threshold misses enrolled people. The scores come from images that are held out in turn."""

import numpy as np

from f2c.data.folders import number_identities
from f2c.data.store.dataset import group
from f2c.search.embeddings import HELD_OUT, IMAGES
from f2c.search.index import Index
from f2c.search.vectors import spaced, unit

type Scores = tuple[np.ndarray, np.ndarray]  # of images with their own people, and labels for those people
NONE: Scores = np.empty(0), np.empty(0, int)
_MOST_PEOPLE, _MOST_EACH = 2000, 20  # that are sampled, and probes of each


def _of_images(index: Index) -> Scores:
    """Each image's best score with its person's other ones, for a sample of the people."""
    step = 1 + len(index.items) // _MOST_PEOPLE
    people = {name for _, name in index.items[::step]}
    theirs = (row for row, (path, name) in enumerate(index.items) if path and name in people)
    rows = np.array([row for row in theirs if row not in index.poor], int)
    labels, _ = number_identities([index.items[row][1] for row in rows])
    vectors, scores = index.vectors_of(rows), np.full(len(rows), np.nan)
    members, starts = group(labels)
    for own in np.split(members, starts[1:-1]):
        if len(own) > 1:
            probes = spaced(len(own), _MOST_EACH)
            mutual = vectors[own[probes]] @ vectors[own].T
            mutual[np.arange(len(probes)), probes] = -1
            scores[own[probes]] = mutual.max(1)
    scores = index.screen.discounted(vectors, scores) if index.screen else scores
    return scores[~np.isnan(scores)], labels[~np.isnan(scores)]


def of_enrolled(index: Index) -> Scores:
    """Templates bring their scores with them."""
    held_out = np.delete(index.support[:, HELD_OUT], list(index.poor))
    held_out, (scores, labels) = held_out[~np.isnan(held_out)], _of_images(index)
    return np.r_[scores, held_out], np.r_[labels, labels.max(initial=0) + 1 + np.arange(len(held_out))]


def of_stand_ins(index: Index, vectors: np.ndarray, labels: np.ndarray) -> Scores:
    """Of other people's first images, as if they were enrolled by as many more as the index's people are."""
    people = len({identity for _, identity in index.items} - {""})
    count = max(1, round(float(np.nansum(index.support[:, IMAGES])) / people))
    templates = any(identity and not path for path, identity in index.items)
    members, starts = group(labels)
    mated = np.flatnonzero(np.diff(starts) > 1)
    scores = []
    for label in mated[spaced(len(mated), _MOST_PEOPLE)]:
        probe, *enrolled = vectors[members[starts[label] : starts[label + 1]][: count + 1]]
        entries = unit(np.sum(enrolled, 0, keepdims=True)) if templates else np.array(enrolled)
        scores.append((entries @ probe).max())
    return np.array(scores), np.arange(len(scores))
