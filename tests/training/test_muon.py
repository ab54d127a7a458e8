"""Muon's grouping of matrices, and its updates on several ranks."""

import math
import os
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import KEEP, Job, assert_identical
from torch import nn

from f2c import distributed
from f2c.training.step import muon
from f2c.training.step.optim_config import OptimConfig

SHAPES = [(6, 2, 3, 3), (6, 18), (6, 18), (6, 18), (6, 3, 1, 1), (4, 5), (9, 4), (1027,)]


def run_steps(optimizer_name, device="cpu"):
    """Return the weights and the moments after three steps on seeded gradients."""
    generator = torch.Generator().manual_seed(0)

    def draw_values(shape):
        values = (torch.randint(-999, 999, shape, generator=generator) / 999).to(device)
        return values.contiguous(memory_format=torch.channels_last) if len(shape) == 4 else values

    parameters = {f"layer{index}.weight": nn.Parameter(draw_values(shape)) for index, shape in enumerate(SHAPES)}
    optimizers = OptimConfig(name=optimizer_name, weight_decay=0.1).build(parameters, {})
    for _ in range(3):
        for parameter in parameters.values():
            parameter.grad = draw_values(parameter.shape)
        for optimizer in optimizers:
            optimizer.step(torch.tensor(0.7, device=device), KEEP.to(device), torch.tensor(1.3, device=device))
    moments = {}
    for optimizer in optimizers:
        optimizer.synchronize_moments()
        moments |= optimizer.moments
    return {name: parameter.detach() for name, parameter in parameters.items()}, moments


def test_orthogonalize_keeps_singular_vectors_and_brings_singular_values_near_one():
    for matrices in (torch.randn(3, 8, 30), torch.randn(3, 30, 8)):
        matrices[1] *= 1000
        u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
        for inner in u.mT @ muon.orthogonalize(matrices) @ vh.mT:
            torch.testing.assert_close(inner, inner.diag().diag(), atol=1e-4, rtol=0)
            assert inner.diag().min() > 0.65 and inner.diag().max() < 1.25


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [1e-9, 1, 1e4])
def test_orthogonalize_matches_the_polynomial_on_singular_values(dtype, scale):
    matrices = scale * torch.randn(3, 8, 30)
    matrices[1], matrices[2] = matrices[1, :1], 0  # of rank 1, whose singular value is the norm, and of rank 0
    actual = muon.orthogonalize(matrices, dtype).double()
    u, values, vh = torch.linalg.svd(matrices[0].double(), full_matrices=False)
    values /= values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    expected = u @ values.diag() @ vh
    assert (actual[0] - expected).norm() < 16 * max(torch.finfo(dtype).eps, 1e-6) * expected.norm()
    assert torch.linalg.matrix_norm(actual[1], 2) < 1.3 and not actual[2].any()


@given(
    shapes=st.lists(st.tuples(st.integers(1, 3), st.integers(1, 12)), min_size=1, max_size=12),
    max_padding_fraction=st.sampled_from([0, 1 / 3]),
    rank_count=st.integers(1, 9),
)
def test_groups_partition_the_matrices_within_the_padding_limit(shapes, max_padding_fraction, rank_count):
    groups = muon.group_matrices(dict(enumerate(shapes)), max_padding_fraction, rank_count)
    assert sorted(index for group in groups for index in group) == list(range(len(shapes)))
    assert all(shapes[i][0] == shapes[group[0]][0] and shapes[i] <= shapes[group[0]] for group in groups for i in group)
    padded_size = sum(len(group) * math.prod(shapes[group[0]]) for group in groups)
    assert sum(map(math.prod, shapes)) >= (1 - max_padding_fraction) * padded_size - 1e-9


def test_padding_does_not_change_the_update(device, monkeypatch):
    group_matrices, results, group_counts = muon.group_matrices, [], []
    for fraction in (0, 1 / 3):

        def group_with_fraction(shapes, _, rank_count, fraction=fraction):
            group_counts.append(len(groups := group_matrices(shapes, fraction, rank_count)))
            return groups

        monkeypatch.setattr(muon, "group_matrices", group_with_fraction)
        results.append(run_steps("muon", device))
    assert group_counts == [4, 3]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def run_steps_with_different_kernels(output_directory):
    """Each rank rounds its Newton-Schulz iterations and its fused optimizers differently."""
    rank, orthogonalize = int(os.environ["RANK"]), muon.orthogonalize
    perturbed = mock.Mock(side_effect=lambda *arguments: orthogonalize(*arguments) * (1 + 1e-6 * rank))

    def perturb_weights(kernel):
        return lambda weights, *args, **kwargs: kernel(weights, *args, **kwargs) or weights[0].mul_(1 + 2e-7 * rank)

    with (
        distributed.process_group(),
        mock.patch.object(muon, "orthogonalize", perturbed),
        mock.patch.object(torch, "_fused_sgd_", perturb_weights(torch._fused_sgd_)),
        mock.patch.object(torch, "_fused_adamw_", perturb_weights(torch._fused_adamw_)),
        mock.patch.object(torch.backends.cpu, "get_cpu_capability", lambda: f"instruction set {rank}"),
    ):
        results = {name: run_steps(name) for name in ("muon", "sgd", "adamw")}
    matrix_count = sum(len(call.args[0]) for call in perturbed.call_args_list) // 3
    torch.save((results, matrix_count), output_directory / f"{rank}.pt")


def test_ranks_with_different_kernels_share_the_work_and_keep_identical_weights(tmp_path):
    Job(3, tmp_path / "log", run_steps_with_different_kernels, tmp_path).succeed()
    results, matrix_counts = zip(*(torch.load(tmp_path / f"{rank}.pt") for rank in range(3)), strict=True)
    assert sum(matrix_counts) == 7 and min(matrix_counts) > 0
    for name, (weights, moments) in results[0].items():
        torch.testing.assert_close((weights, moments), run_steps(name))
        for other in results[1:]:
            assert_identical(other[name][0], weights)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_precision_update_survives_a_tiny_learning_rate(dtype):
    weight = nn.Parameter(torch.zeros(4, 8))
    weight.grad = torch.eye(4, 8)
    muon.Muon({"weight": weight}, 1e-9, 0.9, 0, dtype, None).step(torch.tensor(1.0), KEEP, torch.tensor(1.0))
    assert ((weight.diagonal() < -0.6e-9) & (weight.diagonal() > -1.3e-9)).all()
