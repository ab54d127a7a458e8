"""Every metric against brute force or scikit-learn."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy.stats import multivariate_normal
from sklearn.decomposition import PCA
from sklearn.metrics import precision_recall_curve, roc_auc_score, roc_curve
from sklearn.metrics.pairwise import cosine_similarity

from f2c.evaluation import impostors, roc
from f2c.evaluation.protocols import all_pairs, distractors
from f2c.evaluation.protocols.low_shot import coverage, low_shot
from f2c.evaluation.protocols.pairs import fold_accuracies
from f2c.evaluation.scorers.joint_bayesian import JointBayesian, PCACosine
from f2c.evaluation.scorers.neural_verifier import NeuralVerifier


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    for module in (all_pairs, distractors):
        monkeypatch.setattr(module, "TILE", 37)


def people(labels, rng, noise=1.0, dim=16):
    return (rng.normal(size=(labels.max() + 1, dim))[labels] + noise * rng.normal(size=(len(labels), dim))).astype("f4")


def signs(labels, rng):
    """Rows of +-1 in 16 dimensions: their cosines are exact in float32, and full of ties."""
    return np.sign(people(labels, rng))


def check_rates(metrics, genuine, impostor):
    far, tar, _ = roc_curve([1] * len(genuine) + [0] * len(impostor), [*genuine, *impostor], drop_intermediate=False)
    assert (metrics["genuine_pairs"], metrics["impostor_pairs"]) == (len(genuine), len(impostor))
    for key, reported in metrics["tar_at_far"].items():
        if len(impostor) < 1 / float(key) - 0.5:
            assert reported is None and metrics["threshold_at_far"][key] is None
            continue
        threshold = metrics["threshold_at_far"][key]
        assert reported == pytest.approx(tar[far <= float(key)].max()) == np.mean(genuine >= threshold)
        assert np.mean(impostor >= threshold) <= float(key)


@settings(max_examples=40)
@given(count=st.integers(4, 170), identities=st.integers(2, 40), seed=st.integers(0, 999), constant=st.booleans())
def test_all_pairs(count, identities, seed, constant, device):
    rng = np.random.default_rng(seed)
    labels = rng.integers(identities, size=count)
    assume(1 < len(set(labels)) < count)
    x = np.ones((count, 16), "f4") if constant else signs(labels, rng)
    result = all_pairs.all_pairs(torch.tensor(x, device=device), labels=labels)
    scores, same, upper = (
        (x @ x.T / 16).astype(float),
        labels[:, None] == labels,
        np.triu(np.ones((count, count), bool), 1),
    )
    check_rates(result.metrics, scores[same & upper], scores[~same & upper])
    np.fill_diagonal(scores, -9)
    ranks = [(scores[i, ~same[i]] >= scores[i, same[i]].max()).sum() for i in range(count) if same[i].sum() > 1]
    np.testing.assert_allclose(result.cmc, [np.mean(np.array(ranks) <= rank) for rank in range(20)])
    for worst, kind, pick in ((result.false_accepts, ~same, np.max), (result.false_rejects, same, np.min)):
        assert kind[worst.left, worst.right].all()
        assert worst.scores[0] == scores[worst.left[0], worst.right[0]] == pick(scores[kind & upper])


def test_a_far_too_loose_to_keep_is_left_out(monkeypatch):
    monkeypatch.setattr(impostors, "MAX_FALSE_ACCEPTS", 500)
    labels = np.arange(300) // 3
    x = torch.tensor(people(labels, np.random.default_rng(0)))
    limited = all_pairs.all_pairs(x, labels=labels).metrics["tar_at_far"]
    monkeypatch.setattr(impostors, "MAX_FALSE_ACCEPTS", 10**6)
    assert {"1e-1": limited.get("1e-1", 2), **limited} == all_pairs.all_pairs(x, labels=labels).metrics[
        "tar_at_far"
    ] | {"1e-1": 2}


def test_standard_errors_match_the_spread_over_new_people(monkeypatch):
    """People differ in how hard they are, so an error that took pairs as independent would be far too small."""
    monkeypatch.setattr(all_pairs, "TILE", 360)
    monkeypatch.setattr(roc, "_LEVELS", 10)  # the curve is not under test, and takes most of the time
    labels, outcomes = np.arange(360) // 6, []
    for rng in map(np.random.default_rng, range(40)):
        x = people(labels, rng, noise=rng.uniform(0.3, 1.5, 60)[labels, None])
        metrics = all_pairs.all_pairs(torch.tensor(x), labels=labels).metrics
        outcomes.append(
            [
                metrics[f"{name}_{kind}"]["1e-2"]
                for kind in ("at_far", "standard_error")
                for name in ("tar", "threshold")
            ]
        )
    outcomes = np.array(outcomes)
    tar, threshold = outcomes[:, 2:].mean(0) / outcomes[:, :2].std(0)
    assert 0.8 < tar < 1.25 and 1 < threshold < 2  # a jackknife counts the pairs' own noise twice, so it errs high


@given(probes=st.integers(3, 50), others=st.integers(1, 120), seed=st.integers(0, 999))
def test_distractors(probes, others, seed, device):
    rng = np.random.default_rng(seed)
    labels = rng.integers(max(1, probes // 4), size=probes)
    x = np.concatenate([signs(labels, rng), signs(np.arange(others), rng)])
    result = distractors.among_distractors(torch.tensor(x, device=device), labels=labels)
    scores = (x @ x.T / 16).astype(float)
    mates = [(i, j) for i, j in itertools.permutations(range(probes), 2) if labels[i] == labels[j]]
    check_rates(result.metrics, np.array([scores[i, j] for i, j in mates if i < j]), scores[:probes, probes:].ravel())
    ranks = np.array([(scores[i, probes:] >= scores[i, j]).sum() for i, j in mates])
    np.testing.assert_allclose(result.cmc, [np.mean(ranks <= rank) for rank in range(20)])


def test_a_noisy_probe_becomes_its_clean_centre():
    x = torch.tensor([[3.0, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 1]])
    result = distractors.among_distractors(x, labels=np.zeros(3, int), noisy=np.array([False, False, True]))
    np.testing.assert_allclose(result.false_rejects.scores, [0, 0.5**0.5, 0.5**0.5], rtol=1e-6)


@given(st.lists(st.tuples(st.integers(-4, 4), st.booleans()), min_size=10, max_size=60))
def test_fold_accuracy(rows):
    scores, same = np.array([score / 4 for score, _ in rows]), np.array([flag for _, flag in rows])
    folds = np.arange(len(rows)) % 5
    for fold, (accuracy, threshold) in enumerate(zip(*fold_accuracies(scores, same, folds), strict=True)):
        rest, held = folds != fold, folds == fold
        best = max(((scores[rest] >= t) == same[rest]).mean() for t in np.arange(-1.1, 1.2, 0.05))
        assert ((scores[rest] >= threshold) == same[rest]).mean() == best
        assert ((scores[held] >= threshold) == same[held]).mean() == accuracy


@given(
    st.lists(st.tuples(st.integers(0, 9), st.booleans()), min_size=1, max_size=50), st.sampled_from([0.5, 0.8, 0.99])
)
def test_coverage(rows, target):
    confidence, correct = map(np.array, zip(*rows, strict=True))
    assume(correct.any())
    precisions, _, thresholds = precision_recall_curve(correct, confidence)
    passing = [np.mean(confidence >= t) for p, t in zip(precisions, thresholds, strict=False) if p >= target]
    assert coverage(confidence, correct, target) == max(passing, default=0)


def test_low_shot_tells_apart_confidences_that_round_to_one():
    x = torch.tensor([[90.0, 0], [80, 0], [70, 0], [0, 9]])
    metrics = low_shot(x, np.array([0, 0, 1, 1]), torch.eye(2), None, np.array([True, True, True, False]))
    assert (metrics["coverage_at_precision"]["0.99"], metrics["novel_top1"], metrics["base_top1"]) == (2 / 3, 2 / 3, 1)


def test_pca_cosine():
    train, test = np.random.default_rng(0).normal(3, np.arange(1, 9), (2, 50, 8)).astype("f4")
    features = PCACosine(train, 4).prepare(torch.tensor(test))
    np.testing.assert_allclose(features @ features.T, cosine_similarity(PCA(4).fit(train).transform(test)), atol=1e-4)


def test_joint_bayesian_against_gaussian_densities():
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(3000), rng.integers(1, 6, 3000))
    a, b = rng.normal(size=(2, 3, 3))
    x = (rng.normal(size=(3000, 3)) @ a)[labels] + rng.normal(size=(len(labels), 3)) @ b + 5
    scorer = JointBayesian(x, labels, 3)
    between, within, axes = scorer.between, scorer.within, scorer.project(torch.tensor(np.eye(3) + x.mean(0))).numpy()
    np.testing.assert_allclose(axes @ between @ axes.T, a.T @ a, atol=0.2)
    np.testing.assert_allclose(axes @ within @ axes.T, b.T @ b, atol=0.2)

    total, faces = between + within, torch.tensor(x[:40])
    pairs = np.hstack(np.split(scorer.project(faces).numpy(), 2))
    same, different = (np.block([[total, cross], [cross, total]]) for cross in (between, 0 * between))
    ratios = multivariate_normal(cov=same).logpdf(pairs) - multivariate_normal(cov=different).logpdf(pairs)
    constant = np.linalg.slogdet(same)[1] - np.linalg.slogdet(different)[1]
    left, right = scorer.prepare(faces).chunk(2)
    np.testing.assert_allclose(scorer.pairs(left, right), 2 * ratios + constant, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(scorer.matrix(left, right).diag(), scorer.pairs(left, right), rtol=1e-4, atol=1e-4)


def test_neural_verifier_learns_to_ignore_a_group_of_noise():
    rng, labels = np.random.default_rng(0), np.arange(2400) // 4
    x = torch.tensor(np.hstack([people(labels, rng, 0.3, 4), 5 * rng.normal(size=(2400, 4))])).float()
    scorer = NeuralVerifier(x[:2000], labels[:2000], groups=2, views=1, steps=120)
    test, same = scorer.prepare(x[2000:]), labels[2000:, None] == labels[2000:]
    apart = ~np.eye(400, dtype=bool)
    assert roc_auc_score(same[apart], scorer.matrix(test, test).numpy()[apart]) > 0.95
    assert roc_auc_score(same[apart], cosine_similarity(x[2000:])[apart]) < 0.65
