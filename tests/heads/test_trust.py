"""Weighing labels, against a float64 loop and against mixtures whose share of wrong labels is known."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import KEEP
from torch import nn

from f2c.heads import Batch
from f2c.heads.f2c_robust import RobustF2C
from f2c.heads.pool import Pool
from f2c.heads.trust import Trust
from f2c.ops import CosFace


def full_pool(centres):
    pool = Pool(*centres.shape)
    pool.labels.copy_(torch.arange(len(centres)))
    pool.weights.copy_(centres)
    return pool


@pytest.mark.parametrize("people", [8, 300])
@pytest.mark.parametrize("noise", [0, 0.2, 0.4])
def test_it_finds_the_share_of_wrong_labels_and_its_trust_is_calibrated(noise, people, device):
    centres = F.normalize(torch.randn(people, 64))
    pool, trust, centres = full_pool(centres).to(device), Trust(512).to(device), centres.to(device)
    for _ in range(100):
        truth, wrong = torch.randint(people, (512,), device=device), torch.rand(512, device=device) < noise
        labels = torch.where(wrong, torch.randint_like(truth, people), truth)
        features = F.normalize(centres[truth] + 0.3 * torch.randn(512, 64, device=device))
        places = trust.place(features, centres[labels], labels, pool)
        trust.observe(places, torch.arange(512, device=device), KEEP.to(device))
    mistaken, chances = labels != truth, trust.of(places)
    assert trust.noise.item() == pytest.approx(noise, abs=0.03)
    assert chances[~mistaken].mean() > 0.75 and not (chances[mistaken].mean() > 0.3)
    assert chances.mean().item() == pytest.approx(1 - noise, abs=0.05)


def slow_trust(feature, centre, rivals, counts, edges):
    noise = min(0.6, 2 * counts[-1] / counts.sum()) if counts.any() else 0
    place = np.zeros(len(counts))
    if not (centre.any() and len(rivals)):
        return 1 - noise, place, noise
    nearer, trust = sum(feature @ rival > feature @ centre for rival in rivals), 0
    for b in range(len(counts)):
        low, high = max(edges[b], nearer / (len(rivals) + 1)), min(edges[b + 1], (nearer + 1) / (len(rivals) + 1))
        place[b] = max(0, high - low) * (len(rivals) + 1)
        density = counts[b] / counts.sum() / (edges[b + 1] - edges[b]) if counts.any() else 0
        trust += place[b] * max(0.02, 1 - noise / max(density, 1e-6))
    return trust, place, noise


def test_the_loss_and_the_memory_match_the_formula():
    people, rows, rng = 12, 6, np.random.default_rng(0)
    head = RobustF2C(99, nn.Identity(), 8, 16, CosFace(8.0, 0.2), None, identities=people).double()
    faces, edges = rng.normal(size=(people, 8)), head.trust.edges.numpy()
    sums, counts, unit = np.zeros((people, 8)), np.zeros(len(edges) - 1), lambda v: v / (np.linalg.norm(v) or 1)
    for _ in range(25):
        labels = rng.permutation(people)[:rows]
        shown = np.where(rng.random(rows) < 0.25, rng.integers(people, size=rows), labels)
        x = np.array([unit(face) for face in faces[shown] + 0.3 * rng.normal(size=(rows, 8))])
        expected, weighed = 0, []
        for feature, label in zip(x, labels, strict=True):
            rivals = [unit(sums[j]) for j in range(people) if j != label and sums[j].any()]
            trust, place, noise = slow_trust(feature, unit(sums[label]), rivals, counts, edges)
            weighed.append((trust**2, place))
            if sums[label].any():
                gaps = [8 * (feature @ rival - feature @ unit(sums[label]) + 0.2) for rival in rivals]
                expected += trust**2 / (1 - noise) * np.log1p(np.exp(gaps).sum()) / sums[labels].any(1).sum()
        for feature, label, (weight, _) in zip(x, labels, weighed, strict=True):
            sums[label] = 0.7**weight * sums[label] + weight * feature
        counts += 0.05 * (sum(place for _, place in weighed) - counts)

        head.stage(Batch(torch.from_numpy(x), torch.from_numpy(labels), indices=torch.arange(rows)))
        assert head(torch.from_numpy(x))[0].item() == pytest.approx(expected, abs=1e-9)
        head.commit(nn.Identity())
        np.testing.assert_allclose(head.memory.sums, sums, atol=1e-9)
    assert 0.1 < head.doubts().noise < 0.6
