"""`f2c doctor` compares the compiled and the captured step with the eager one, in child processes."""

import sys
from unittest import mock

import pytest
import torch
from support import Job

from f2c import distributed
from f2c.doctor import step_modes
from f2c.doctor.step_modes import Mode, check_step_modes
from f2c.training.config import load_config

CPU = torch.device("cpu")
# The real child, but with a backend that compiles no C++, and that applies a fault to the embeddings.
CHILD = """
import runpy, torch, f2c.training.plan as plan
def backend(graph, inputs):
    return lambda *arguments: [{fault} if getattr(x, "shape", 0) == (12, 8) and x.requires_grad else x for x in graph(*arguments)]
torch.compile = lambda function, real=torch.compile, **_: real(function, backend=backend, dynamic=False)
plan.time_steps = lambda learner, batches, _, real=plan.time_steps: real(learner, batches, 0)
runpy.run_module("f2c.doctor.step_trial", run_name="__main__")
"""  # noqa: E501


def make_config(faces, *overrides):
    common = [f"data.train={faces / 'val'}", "train.batch_size=24", "backbone.dim=8", "train.compile=true"]
    return load_config("demo", [*common, "optim.name=sgd", "head.scheme=probes", "train.precision=fp32", *overrides])


def check_with_a_wrong_gradient(faces):
    fault = "2 * x.detach() - x"  # the right value, with the opposite gradient
    with (
        mock.patch.object(step_modes, "TRIAL_COMMAND", [sys.executable, "-c", CHILD.format(fault=fault)]),
        distributed.process_group(),
    ):
        rows = dict(check_step_modes(make_config(faces), CPU, 12))
    assert "images/s" in rows["eager"].found, rows
    assert rows["compiled"].found.startswith("is wrong") and "loss by 0.00%" in rows["compiled"].found, rows
    assert rows["mode"].remedy == "Set train.compile=false train.capture=false."


def test_a_wrong_gradient_is_found_on_two_ranks(faces, tmp_path):
    Job(2, tmp_path / "log", check_with_a_wrong_gradient, faces).succeed()


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("import os; os.abort()", "fails (signal SIGABRT)"),
        ("raise MemoryError('no room')", "fails (exit status 1: MemoryError: no room)"),
        ("import time; time.sleep(60)", "fails (timed out after 1 s)"),
    ],
)
def test_a_crash_or_a_hang_becomes_a_row(faces, code, expected, monkeypatch):
    monkeypatch.setattr(step_modes, "TRIAL_COMMAND", [sys.executable, "-c", code])
    monkeypatch.setattr(step_modes, "TIMEOUT_SECONDS", 1 if "sleep" in code else 60)
    rows = dict(check_step_modes(make_config(faces), CPU, 24))
    assert rows["eager"].found == expected and rows["mode"].found.startswith("not compared")


@pytest.mark.parametrize(
    ("captured_seconds", "captured_loss", "expected"),
    [
        (1.0, 5.0, "set train.compile=true train.capture=true, which is 2.00 times as fast as the config"),
        (1.99, 5.0, "keep train.compile=true train.capture=false"),
        (1.0, 6.0, "keep train.compile=true train.capture=false"),
        (1.0, torch.nan, "keep train.compile=true train.capture=false"),
        (None, 5.0, "keep train.compile=true train.capture=false"),
    ],
)
def test_the_fastest_mode_that_agrees_is_recommended(faces, captured_seconds, captured_loss, expected, monkeypatch):
    def run_in_child(config, mode, row_count):
        seconds = {Mode(False, False): 3.0, Mode(True, False): 2.0, Mode(True, True): captured_seconds}[mode]
        if seconds is None:
            raise step_modes.TrialError("signal SIGSEGV")
        values = {"step_seconds": seconds, "warm_up_seconds": 9, "loss": captured_loss if mode.capture else 5.0}
        values |= {"perturbed_loss": 5.01, "gradient": [1.0, 2.0], "perturbed_gradient": [1.0, 2.1]}
        return {name: torch.tensor(value) for name, value in values.items()}

    monkeypatch.setattr(step_modes, "_run_in_child", run_in_child)
    rows = dict(check_step_modes(make_config(faces, "train.capture=false"), torch.device("cuda"), 24))
    assert list(rows) == ["eager", "compiled", "captured", "mode"] and rows["mode"] == (expected, None)


@pytest.mark.cuda
def test_every_mode_passes_on_a_gpu(faces):
    config = make_config(faces, "optim.name=muon", "train.precision=auto")
    rows = dict(check_step_modes(config, torch.device("cuda"), 24))
    assert all(rows[name].found[0].isdigit() for name in ("eager", "compiled", "captured")), rows
