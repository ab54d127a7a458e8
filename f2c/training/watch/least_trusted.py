"""A picture of the images whose labels a run trusts least."""

import numpy as np

from f2c.data.store.corpus import Corpus
from f2c.images.preprocess import Preprocess

_SHOWN = 16


def least_trusted(trust: np.ndarray, corpus: Corpus, preprocess: Preprocess) -> np.ndarray:
    """uint8 [2 * height, n * width, 3]: each is above the most trusted image that has the same label."""
    doubted = np.argpartition(trust, min(_SHOWN, len(trust) - 1))[:_SHOWN]
    best = []
    for label in corpus.labels(doubted)[:, None]:
        count = corpus.counts(label)[0]
        own = corpus.member(label.repeat(count), np.arange(count))
        best.append(own[trust[own].argmax()])
    return np.vstack([np.hstack(list(corpus.load(row, preprocess))) for row in (doubted, np.array(best))])
