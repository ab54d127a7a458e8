"""Scorers that start from PCA: cosine, and Joint Bayesian (Chen et al., ECCV 2012)."""

import numpy as np
import torch
from scipy.linalg import eigh, svd
from torch import Tensor

from f2c.evaluation.scorers import Scorer


class PCACosine(Scorer):
    def __init__(self, features: np.ndarray, components: int) -> None:
        count, dim = features.shape
        kept, self.mean = min(components, count - 1, dim), features.mean(0, dtype=np.float64)
        centred = features - self.mean
        if count < dim:
            self.axes = svd(centred, full_matrices=False)[2][:kept]
        else:  # the covariance is the smaller matrix
            self.axes = eigh(centred.T @ centred, subset_by_index=(dim - kept, dim - 1))[1].T[::-1].copy()

    def project(self, embeddings: Tensor) -> Tensor:
        mean, axes = (torch.from_numpy(array).to(embeddings) for array in (self.mean, self.axes))
        return (embeddings - mean) @ axes.T

    def prepare(self, embeddings: Tensor) -> Tensor:
        return super().prepare(self.project(embeddings))


def fit_covariances(x: np.ndarray, labels: np.ndarray, iterations: int = 30) -> tuple[np.ndarray, np.ndarray]:
    """EM for centred x = identity + variation, both Gaussian. Returns their covariances."""
    labels = np.unique(labels, return_inverse=True)[1]
    counts, sums = np.bincount(labels), np.zeros((labels.max() + 1, x.shape[1]))
    np.add.at(sums, labels, x)
    scatter = x.T @ x
    floor = 1e-6 * np.trace(scatter) / x.size * np.eye(x.shape[1])  # keeps both invertible
    between = within = scatter / (2 * len(x)) + floor
    # People with equally many images share a posterior, so EM needs only these sums.
    groups = [(m, int((counts == m).sum()), sums[counts == m].T @ sums[counts == m]) for m in np.unique(counts)]
    for _ in range(iterations):
        identity, variation = np.zeros_like(scatter), scatter.copy()
        for m, people, outer in groups:
            gain = np.linalg.solve(m * between + within, between).T
            moment = gain @ outer @ gain.T + people * (between - m * gain @ between)
            identity += moment
            variation += m * moment - gain @ outer - outer @ gain.T
        between, within = (identity + identity.T) / (2 * len(counts)), (variation + variation.T) / (2 * len(x))
        between, within = between + floor, within + floor
    return between, within


class JointBayesian(PCACosine):
    """Twice the log-likelihood ratio of "same person" to "different people", up to a constant."""

    def __init__(self, features: np.ndarray, labels: np.ndarray, components: int) -> None:
        super().__init__(features, components)
        self.between, self.within = fit_covariances(self.project(torch.from_numpy(features).double()).numpy(), labels)
        precision = np.linalg.inv(self.within)
        cross = -np.linalg.solve(2 * self.between + self.within, self.between) @ precision
        own = np.linalg.inv(self.between + self.within) - (precision + cross)
        values, vectors = np.linalg.eigh(-2 * cross)
        self._own, self._root = torch.from_numpy(own), torch.from_numpy(vectors * np.sqrt(values.clip(0)))

    def prepare(self, embeddings: Tensor) -> Tensor:
        """The last column is a face's own term; the others' dot product is a pair's."""
        x = self.project(embeddings.double())
        return torch.cat([x @ self._root.to(x), (x @ self._own.to(x) * x).sum(1, keepdim=True)], 1).float()

    def pairs(self, left: Tensor, right: Tensor) -> Tensor:
        return super().pairs(left[:, :-1], right[:, :-1]) + left[:, -1] + right[:, -1]

    def matrix(self, left: Tensor, right: Tensor) -> Tensor:
        return super().matrix(left[:, :-1], right[:, :-1]) + left[:, -1:] + right[:, -1]
