import importlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from formulas import classifier_loss, softmax_loss, unit
from support import FULL_RATE, KEEP, assert_identical, f2c, refused, tiny_run

from f2c.data.synth import synth
from f2c.heads import Batch
from f2c.heads.base import SGD
from f2c.heads.center import Center
from f2c.heads.classifier import read_classifier
from f2c.heads.contrastive import Contrastive
from f2c.heads.partial_fc import PartialFC, PartialFCConfig
from f2c.heads.softmax import Softmax
from f2c.heads.sub_center import SubCenterConfig
from f2c.heads.up import UP
from f2c.ops import MarginConfig, sweep
from tools.reproduce import UNSPOILT

LABELS = torch.tensor([3, 3, 0, 7, 7, 7, 1, 8])


def check(head, formula):
    """Compare the loss and every gradient, and return the embeddings and the step."""
    x = torch.randn(8, 6, dtype=torch.float64, requires_grad=True)
    step = head.double().stage(Batch(x, LABELS))
    loss, expected, inputs = head(x, step)[0], formula(x), [x, *head.parameters()]
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(torch.autograd.grad(loss, inputs), torch.autograd.grad(expected, inputs))
    return x.detach(), step


def test_softmax():
    head = Softmax(6, 9)
    head.bias.data.normal_()
    check(head, lambda x: softmax_loss(x, head.weight, head.bias, LABELS))


def test_each_group_has_its_own_softmax():
    head = Softmax(6, 9, bias=False, groups=2)
    parts = [(slice(0, 3), slice(0, 9)), (slice(3, 6), slice(9, 18))]
    check(head, lambda x: sum(softmax_loss(x[:, columns], head.weight[rows], None, LABELS) for columns, rows in parts))


def test_the_nearest_sub_center_counts():
    head = SubCenterConfig(scale=10, margin=0.2).build(SimpleNamespace(dim=6, identities=9))

    def formula(x):
        losses = []
        for row, label in zip(x, LABELS, strict=True):
            cosines = [max(row @ w / row.norm() / w.norm() for w in head.weight[:, j]) for j in range(9)]
            cosines[label] = (cosines[label].acos() + 0.2).cos()
            losses.append(-((10 * cosines[label]).exp() / sum((10 * cosine).exp() for cosine in cosines)).log())
        return sum(losses) / 8

    check(head, formula)


def test_center_loss_and_update():
    head = Center(6, 9, strength=0.1, alpha=0.5)
    before = head.centres.normal_().double()

    def formula(x):
        pull = sum((row - before[y]).square().sum() for row, y in zip(x, LABELS, strict=True))
        return softmax_loss(x, head.weight, head.bias, LABELS) + 0.1 / 2 * pull / 8

    x, step = check(head, formula)
    head.commit(None, step, KEEP, FULL_RATE)
    for j in range(9):
        mine = x[j == LABELS]
        torch.testing.assert_close(head.centres[j], before[j] - 0.5 * (before[j] - mine).sum(0) / (1 + len(mine)))


def test_contrastive():
    head = Contrastive(6, 9, strength=0.1, margin=5.0)

    def formula(x):
        terms = []
        for i in range(0, 8, 2):
            d = (x[i] - x[i + 1]).square().sum().sqrt()
            terms.append((d if LABELS[i] == LABELS[i + 1] else (5 - d).clamp(min=0)) ** 2 / 2)
        return softmax_loss(x, head.weight, head.bias, LABELS) + 0.1 * sum(terms) / 4

    check(head, formula)


@pytest.mark.parametrize("term", ["up", "shrink", "equal", "none"])
def test_up(term):
    head = UP(6, torch.arange(9) >= 6, term, strength=0.7)

    def formula(x):
        squares = [w @ w for w in head.weight]
        terms = {
            "up": sum((s - sum(squares[:6]) / 6) ** 2 for s in squares[6:]) / 3,
            "shrink": sum(squares),
            "equal": sum((s - sum(squares) / 9) ** 2 for s in squares),
            "none": 0,
        }
        return softmax_loss(x, head.weight, None, LABELS) + 0.7 * terms[term]

    check(head, formula)


@pytest.mark.parametrize("name", ["cosface", "arcface", "sv", "adaface"])
@pytest.mark.parametrize(("rate", "conflict"), [(1, None), (0.4, None), (0.4, 0.4)])
def test_partial_fc_is_sgd_on_the_sampled_rows_alone(name, rate, conflict, device, monkeypatch):
    monkeypatch.setattr(sweep, "_tile_width", lambda *_: 7)
    margin = MarginConfig(name=name, scale=32, margin=0.3)
    config = PartialFCConfig(sample_rate=rate, conflict=conflict, margin=margin)
    head, samples = PartialFC(6, 40, config, SGD(0.01, 0.9, 0.1)).double().to(device), set()
    head.margin.observe = lambda *_: None  # the formula has AdaFace's starting statistics
    for number in range(3):
        x = torch.randn(8, 6, dtype=torch.float64, device=device, requires_grad=True)
        weights, momenta = head.weights.clone(), head.momenta.clone()
        step = head.stage(Batch(x, LABELS.to(device), step=number))
        rows = list(range(40)) if rate == 1 else step.sample.tolist()
        assert len(set(rows)) == 40 * rate
        samples.add(tuple(rows))
        sampled, targets = weights[rows].requires_grad_(), [rows.index(y) for y in LABELS]
        expected = classifier_loss(unit(x), unit(sampled), targets, name, 32, 0.3, x.detach().norm(dim=1), conflict)
        loss = (head(x[:4], step, slice(0, 4))[0] + head(x[4:], step, slice(4, 8))[0]) / 2
        by_x, by_weights = torch.autograd.grad(expected, (x, sampled))
        torch.testing.assert_close((loss, torch.autograd.grad(loss, x)[0]), (expected, by_x))
        assert_identical(head.weights, weights)
        head.commit(None, step, KEEP.to(device), FULL_RATE.to(device) / 2)
        momenta[rows] = 0.9 * momenta[rows] + by_weights + 0.1 * weights[rows]
        weights[rows] -= 0.005 * momenta[rows]
        torch.testing.assert_close((head.weights, head.momenta), (weights, momenta))
    assert len(samples) == (1 if rate == 1 else 3)


@pytest.mark.parametrize(
    ("theirs", "name", "margin"), [("CosFaceLoss", "cosface", 0.5), ("ArcFaceLoss", "arcface", 0.5)]
)
def test_partial_fc_agrees_with_pytorch_metric_learning(theirs, name, margin):
    config = PartialFCConfig(sample_rate=1, margin=MarginConfig(name=name, scale=64, margin=0.5))
    head = PartialFC(6, 9, config, SGD())
    theirs = getattr(importlib.import_module("pytorch_metric_learning.losses"), theirs)
    reference, x = theirs(9, 6, margin=margin, scale=64), torch.randn(8, 6, requires_grad=True)
    reference.weight.data = head.weights.clone()
    torch.testing.assert_close(head(x, head.stage(Batch(x, LABELS)))[0], reference(x, LABELS))


@pytest.mark.parametrize("by_list", [False, True])
def test_up_stage_two_starts_from_stage_one(faces, tmp_path, by_list):
    synth(tmp_path / "novel", 5, 1, seed=7)
    synth(tmp_path / "more", 5, 3, seed=7)
    f2c(*tiny_run(faces, tmp_path / "one", "head.name=up"))
    second = ["head.name=up", f"data.train=[{tmp_path / 'novel'},{faces / 'train'}]", f"init={tmp_path / 'one'}"]
    if by_list:
        (tmp_path / "novel.txt").write_text("".join(f"s7-{i:08d}\r\n" for i in range(5)))
        second += ["head.novel_images=0", f"head.novel_list={tmp_path / 'novel.txt'}"]
    f2c(*tiny_run(faces, tmp_path / "two", *second, "optim.lr=1e-10"))
    one, two = read_classifier(tmp_path / "one"), read_classifier(tmp_path / "two")
    assert np.flatnonzero(two.novel).tolist() == list(range(5))
    torch.testing.assert_close(two.weight[5:], one.weight)
    metrics = f2c("eval", tmp_path / "two", tmp_path / "more", "--low-shot", "--json")
    assert (metrics["novel_images"], metrics["base_top1"]) == (15, None)
    assert "not trained on" in refused("eval", tmp_path / "one", tmp_path / "more", "--low-shot")


def test_ups_two_stages_name_people_from_one_photograph(faces, tmp_path):
    synth(tmp_path / "novel", 30, 1, seed=7)
    synth(tmp_path / "more", 30, 5, seed=7)
    small = ["train.batch_size=64", "backbone.dim=64", "train.compile=false", *UNSPOILT]  # colour tells cartoons apart
    f2c("train", "up", f"data.train={faces / 'train'}", f"out={tmp_path / 'one'}", "train.images=48000", *small)
    second = [f"data.train=[{faces / 'train'},{tmp_path / 'novel'}]", f"init={tmp_path / 'one'}", "train.images=1280"]
    scores = {}
    for imprint in ("true", "false"):
        f2c("train", "up_stage2", *second, *small, f"head.imprint={imprint}", f"out={tmp_path / imprint}")
        scores[imprint] = f2c("eval", tmp_path / imprint, tmp_path / "more", "--low-shot", "--json")
    assert scores["true"]["novel_top1"] > 0.6 > 0.3 > scores["false"]["novel_top1"]
    assert f2c("eval", tmp_path / "true", faces / "train", "--low-shot", "--json")["base_top1"] > 0.9
