import importlib

import pytest
import torch
from formulas import classifier_loss, unit
from hypothesis import given
from hypothesis import strategies as st

from f2c import ops
from f2c.ops import grouping, sweep

MARGINS = ["cosface", "arcface", "sv", "adaface"]


@pytest.fixture(autouse=True)
def narrow_tiles(monkeypatch):
    monkeypatch.setattr(sweep, "_tile_width", lambda *_: 7)


def case(n, classes, dim, seed):
    generator = torch.Generator().manual_seed(seed)
    weights = unit(torch.randn(classes, dim, generator=generator, dtype=torch.float64))
    targets = torch.randint(classes, (n,), generator=generator)
    closeness = 4 * torch.randn(n, 1, generator=generator)  # from opposite the target to nearly on it
    x = unit(torch.randn(n, dim, generator=generator, dtype=torch.float64) + closeness * weights[targets])
    return x.requires_grad_(), weights.requires_grad_(), targets, 150 * torch.rand(n, generator=generator).double()


@pytest.mark.parametrize("name", MARGINS)
@given(n=st.integers(1, 6), classes=st.integers(1, 23), scale=st.sampled_from([1, 32, 64]), seed=st.integers(0, 999))
def test_loss_and_gradients_match_the_formula(name, n, classes, scale, seed):
    x, weights, targets, norms = case(n, classes, 5, seed)
    margin = ops.MarginConfig(name=name, scale=scale, margin=0.4).build().double()
    loss = ops.margin_cross_entropy(x, weights, targets, margin, norms)
    expected = classifier_loss(x, weights, targets, name, scale, 0.4, norms)
    torch.testing.assert_close(loss, expected, rtol=1e-9, atol=1e-9)
    torch.testing.assert_close(*(torch.autograd.grad(3 * value, (x, weights)) for value in (loss, expected)))


@pytest.mark.parametrize("name", MARGINS)
@pytest.mark.parametrize("autocast", [False, True])
def test_float32_stays_close_to_float64(name, autocast, device):
    x, weights, targets, norms = case(17, 101, 33, 0)
    expected = classifier_loss(x, weights, targets, name, 64, 0.4, norms)
    margin = ops.MarginConfig(name=name, scale=64, margin=0.4).build().to(device)
    torch.set_float32_matmul_precision("highest")
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        inputs = [tensor.float().to(device) for tensor in (x, weights, norms)]
        loss = ops.margin_cross_entropy(*inputs[:2], targets.to(device), margin, inputs[2])
    assert loss.item() == pytest.approx(expected.item(), rel=2e-6)
    for got, wanted in zip(*(torch.autograd.grad(value, (x, weights)) for value in (loss, expected)), strict=True):
        assert (got - wanted).norm() < 2e-5 * wanted.norm()


@pytest.mark.parametrize("name", MARGINS)
@pytest.mark.parametrize("sign", [1, -1])
def test_extreme_cosines_stay_finite(name, sign):
    weights = torch.eye(4)[:1].repeat(300, 1).requires_grad_()
    x = (sign * torch.eye(4)[:1].repeat(2, 1)).requires_grad_()
    margin = ops.MarginConfig(name=name, scale=64).build()
    loss = ops.margin_cross_entropy(x, weights, torch.tensor([0, 299]), margin, torch.ones(2))
    assert all(value.isfinite().all() for value in (loss, *torch.autograd.grad(loss, (x, weights))))


@pytest.mark.parametrize(
    ("theirs", "margin", "ours"),
    [("CosFaceLoss", 0.35, ops.CosFace(64, 0.35)), ("ArcFaceLoss", 0.5, ops.ArcFace(64, 0.5))],
)
def test_agrees_with_pytorch_metric_learning(theirs, margin, ours):
    x, weights, targets, _ = case(32, 50, 16, 1)
    reference = getattr(importlib.import_module("pytorch_metric_learning.losses"), theirs)(
        50, 16, margin=margin, scale=64
    )
    reference.weight.data = weights.detach().clone()
    assert ops.margin_cross_entropy(x, weights, targets, ours).item() == pytest.approx(reference(x, targets).item())


def test_adaface_follows_the_norms():
    margin, norms = ops.AdaFace(), torch.tensor([10.0, 30.0, 500.0])
    margin.observe(norms, torch.tensor(0.0), torch.tensor(True))
    assert margin.mean.item() == pytest.approx(0.99 * 20 + 0.01 * 140 / 3)
    assert margin.deviation.item() == pytest.approx(99 + 0.01 * torch.tensor([10.0, 30, 100]).std().item())


def test_hardest_negatives_skip_dead_rows():
    x, weights, _, _ = case(5, 30, 8, 2)
    dead = torch.arange(30) % 3 == 0
    torch.testing.assert_close(
        ops.hardest_negatives(x, weights.detach(), dead, 4), (x @ weights[~dead].T).topk(4).values
    )


def test_a_scale_that_would_overflow_is_refused():
    with pytest.raises(ValueError, match="at most 64"):
        ops.CosFace(scale=100)


@given(n=st.integers(1, 6), classes=st.integers(2, 23), seed=st.integers(0, 999))
def test_overconfidence_is_the_slope_of_the_margin_free_loss_by_the_log_scale(n, classes, seed):
    x, weights, targets, _ = case(n, classes, 5, seed)
    swept = ops.Sweep(x, weights[targets], ops.CosFace("auto", 0.4).double())
    swept.add(weights, targets)
    log_scale = swept.margin.scale.log().requires_grad_()
    loss = classifier_loss(x, weights, targets, "cosface", log_scale.exp(), 0)
    torch.testing.assert_close(swept.overconfidence().mean(), *torch.autograd.grad(loss, log_scale))


def test_the_automatic_scale_is_larger_for_a_better_net_and_stays_in_bounds():
    weights, targets, noise = unit(torch.randn(200, 64)), torch.arange(200), unit(torch.randn(200, 64))
    scales = []
    for signal in (-1, 0.1, 0.2, 0.4):
        margin = ops.CosFace("auto")
        for _ in range(400):
            swept = ops.Sweep(unit(noise + signal * weights), weights, margin)
            swept.add(weights, targets)
            margin.observe(None, swept.overconfidence().mean(), torch.tensor(True))
        scales.append(margin.scale.item())
    assert 1 == scales[0] < scales[1] < scales[2] < scales[3] <= 64


@given(labels=st.lists(st.integers(0, 5), min_size=1, max_size=12))
def test_grouping_matches_loops(labels):
    values, tensor = torch.randn(len(labels), 3), torch.tensor(labels)

    def last(label, rows):
        return max((row for row in rows if labels[row] == label), default=-1)

    assert grouping.last_row(tensor, torch.arange(7)).tolist() == [last(y, range(len(labels))) for y in range(7)]
    assert grouping.previous_row(tensor).tolist() == [last(y, range(row)) for row, y in enumerate(labels)]
    expected = torch.stack([values[tensor == label].sum(0) for label in labels])
    torch.testing.assert_close(grouping.sum_by_label(values, tensor), expected)


@pytest.mark.parametrize("name", MARGINS)
@pytest.mark.parametrize("ignored_count", [0, 50, 101])
def test_float16_weights_stay_close_to_float32(name, ignored_count, device):
    x, weights, targets, norms = (tensor.to(device) for tensor in case(17, 101, 33, 0))
    x, weights, results = x.float(), weights.detach().float(), []
    for dtype in (torch.float16, torch.float32):
        swept = ops.Sweep(x, weights[targets], ops.MarginConfig(name=name, scale=64).build().to(device))
        swept.add(weights.to(dtype), targets, torch.arange(101, device=device) < ignored_count)
        log_sum_exp = swept.log_sum_exp()
        results.append((log_sum_exp, *torch.autograd.grad(log_sum_exp.sum(), x), swept.losses(log_sum_exp, norms)))
    for actual, reference in zip(*results, strict=True):
        assert (actual - reference).norm() <= 1e-2 * reference.norm()
