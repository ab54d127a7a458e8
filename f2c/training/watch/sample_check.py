"""Whether the net is learning at all, judged on its own training images, so that no validation set is needed."""

import numpy as np
import torch
import torch.nn.functional as F

from f2c.data.batching.sampling import Mix, Sampler
from f2c.data.store.corpus import Corpus
from f2c.images.preprocess import Preprocess
from f2c.training.step.learner import Learner

_DRAWN, _PAIRS, _FEWEST_PAIRS = 4096, 512, 32
_CHUNK = 64  # images in a forward pass


class SampleCheck:
    """A fixed sample of pairs of images, each pair of one identity. It is the same whatever the head."""

    def __init__(self, corpus: Corpus, preprocess: Preprocess, seed: int) -> None:
        self._corpus, self._preprocess, self._images = corpus, preprocess, np.empty((0, 2), int)
        if not corpus.images:  # none has a label
            return
        first, second = Sampler(corpus, Mix("partners"), min(_DRAWN, corpus.images), seed).draw(0)
        assert second is not None
        distinct = np.flatnonzero(first != second)[:_PAIRS]  # an identity with one image is its own partner
        self._images = np.stack([first[distinct], second[distinct]], 1)

    def tar(self, learner: Learner) -> float | None:
        """The share of the pairs that beat 99% of the pairs of two people: TAR at a FAR of 1e-2."""
        if len(self._images) < _FEWEST_PAIRS:
            return None
        chunks = np.array_split(self._images.ravel(), -(-self._images.size // _CHUNK))
        pixels = (torch.from_numpy(self._corpus.load(chunk, self._preprocess)).to(learner.device) for chunk in chunks)
        embeddings = F.normalize(torch.cat([learner.embed(self._preprocess.to_input(chunk)) for chunk in pixels]))
        cosines = (embeddings[0::2] @ embeddings[1::2].T).cpu().numpy()
        labels = self._corpus.labels(self._images[:, 0])
        strangers = cosines[labels[:, None] != labels]
        return float(np.mean(cosines.diagonal() > np.quantile(strangers, 0.99))) if len(strangers) else None
