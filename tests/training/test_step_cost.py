"""The count of a step's kernels and memory traffic, and its budget."""

from unittest import mock

import pytest
import torch

from f2c.compilation import compile_function
from f2c.training.step import learner
from tools.benchmark.step_cost import CostRecorder, count_f2c_step, summarize_costs
from tools.inductor_cost import count_compiled_kernels


def compile_except_backbone(function, mode):
    return compile_function(function, None if function.__name__ == "embed" else mode)


@pytest.mark.parametrize(("mode", "launches", "passes"), [(None, 4, 2 + 2 + 3 + 3), ("default", 2, 2 + 3)])
def test_a_fused_chain_counts_as_one_kernel_and_a_matrix_product_as_another(mode, launches, passes):
    recorder, matrix = CostRecorder(), torch.empty(64, 64, device="meta")
    weight = torch.empty_like(matrix)
    with count_compiled_kernels(recorder.add_kernels), recorder:
        compile_function(lambda x: (x.sin().cos() * x) @ weight, mode)(matrix)
    cost = recorder.costs[recorder.part]
    assert (cost["launches"], cost["bytes"]) == (launches, passes * matrix.nbytes)


def test_compiled_partial_fc_does_not_copy_its_table_for_each_tile():
    overrides = ["backbone.name=tiny", "head.name=partial_fc", "head.sample_rate=1", "optim.name=sgd"]
    with mock.patch.object(learner, "compile_function", compile_except_backbone):
        compiled, eager = (count_f2c_step([*overrides, f"train.compile={mode}"])["head"] for mode in (True, False))
    assert compiled["bytes"] < 0.8 * eager["bytes"]


def test_the_compiled_step_stays_within_its_budget_outside_the_backbone():
    with mock.patch.object(learner, "compile_function", compile_except_backbone):
        cost = summarize_costs(count_f2c_step(["train.compile=true"]))["outside the backbone"]
    assert 100 < cost["launches"] <= 300 and 2 < cost["gb"] <= 3
