"""With `train.compile`, every part of the step is one graph, and computes what the eager step does."""

import json
import os
import time
import warnings
from unittest import mock

import pytest
import torch
from support import HEADS, Job, assert_identical, f2c, final_state, tiny_run
from torch import nn

from f2c import backbones, distributed
from f2c.backbones.layers import FinalLinear
from f2c.compilation import compile_function
from f2c.training.assembly import build, model_spec, open_corpus
from f2c.training.config import load_config

TORCH_COMPILE = torch.compile
AUGMENTATION = "augment={colour: 0.2, grey: 0.1, blur: 0.1, erase: 0.1, crop: 0.1, low_resolution: 0.1, rotate: 5}"


def patch_backend(backend):
    """Within this, a graph break is an error."""
    torch.compiler.reset()
    return mock.patch.object(
        torch, "compile", lambda function, **_: TORCH_COMPILE(function, backend=backend, dynamic=False, fullgraph=True)
    )


def build_smooth_net(dim, size):
    """A ReLU would turn a rounding error into another gradient."""
    layers = nn.Conv2d(3, 4, 4, 4, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(256, dim)
    return nn.Sequential(*layers)


def train_four_steps(faces, device, compiled, *overrides):
    """Return the state. The third batch is not finite, and no step after the first may recompile."""
    common = [f"data.train={faces / 'val'}", "train.batch_size=24", "backbone.dim=8", "train.precision=fp32"]
    config = load_config("demo", [*common, f"train.compile={compiled}", "train.capture=false", *overrides])
    corpus = open_corpus(config)
    with mock.patch.dict(backbones.BACKBONES, tiny=build_smooth_net):
        learner, loader = build(config, corpus, model_spec(config, corpus), device)
    learner.head.float()  # the memory's bfloat16 would amplify rounding errors
    batches = loader.batches(device)
    assert learner.step(next(batches), 0.1).kept
    with torch.compiler.set_stance("fail_on_recompile"):
        for divisor in (1, 0, 1):
            batch = next(batches)
            assert learner.step(batch._replace(images=batch.images / divisor), 0.1).kept == divisor
    return learner.state()


def assert_compiled_matches_eager(faces, device, backend, *overrides):
    with patch_backend(backend):
        compiled = train_four_steps(faces, device, True, *overrides)
    tolerance = 2e-2 if device.type == "cuda" else 2e-4  # a GPU's convolutions use TF32
    eager = train_four_steps(faces, device, False, *overrides)
    torch.testing.assert_close(compiled, eager, rtol=tolerance, atol=tolerance / 10)
    return compiled


@pytest.mark.parametrize("head", sorted(HEADS.keys() - {"f2c", "softmax"}))  # center and up include softmax
def test_each_head_compiles_without_a_graph_break(faces, head):
    assert_compiled_matches_eager(faces, torch.device("cpu"), "eager", *HEADS[head], "optim.name=sgd")


def compare_on_each_rank(faces, output_directory):
    warnings.filterwarnings("ignore", "The .grad attribute")  # as in pyproject.toml
    with distributed.process_group() as device:
        state = assert_compiled_matches_eager(
            faces, device, "aot_eager", *HEADS["f2c"], "optim.name=muon", AUGMENTATION
        )
        replicated = {key: tensor for key, tensor in state[0].items() if "running_" not in key}
        torch.save(replicated, output_directory / f"{distributed.rank()}.pt")


def test_collectives_compile_and_the_ranks_stay_identical(faces, tmp_path):
    Job(2, tmp_path / "log", compare_on_each_rank, faces, tmp_path).succeed()
    assert_identical(torch.load(tmp_path / "0.pt"), torch.load(tmp_path / "1.pt"))


@pytest.mark.parametrize("head", ["f2c", "partial_fc"])
def test_inductor_matches_eager(faces, device, head):
    if device.type == "cpu" and "F2C_STRESS" not in os.environ:
        pytest.skip("compiling C++ takes minutes: set F2C_STRESS=1")
    overrides = [*HEADS[head], "train.batch_size=8"] if head == "partial_fc" else [*HEADS[head], AUGMENTATION]
    assert_compiled_matches_eager(faces, device, "inductor", "optim.name=muon", *overrides)


def test_all_parts_are_compiled_before_the_clock_starts(faces, tmp_path, monkeypatch):
    graphs, clock = [], time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 1e6 * len(graphs))
    with patch_backend(lambda graph, inputs: graphs.append(graph) or graph):
        for compiled in ("false", "true"):
            f2c(
                *tiny_run(faces, tmp_path / compiled, f"train.compile={compiled}", "train.images=96", "optim.name=muon")
            )
    # Augmentation, stage, backbone, loss, the check of the gradients, Muon's two halves, and commit.
    assert len(graphs) == 8 and json.loads((tmp_path / "true/summary.json").read_text())["seconds"] < 1e6
    torch.testing.assert_close(final_state(tmp_path / "true"), final_state(tmp_path / "false"))


def test_a_compiled_last_layer_takes_float32_gradients():
    layer, inputs = FinalLinear(64, 8), torch.randn(16, 64)
    with patch_backend("aot_eager"), torch.autocast("cpu", torch.bfloat16):
        outputs = compile_function(layer.forward, "default")(inputs)
    outputs.sum().backward()
    torch.testing.assert_close(layer.weight.grad[0], inputs.sum(0))
