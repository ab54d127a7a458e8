"""From training to evaluation under torchrun, on every GPU there is. Even one rank runs DDP and every collective."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
from support import CPU_ONLY, tiny_run


def test_train_resume_and_evaluate(faces, tmp_path, device):
    ranks = min(torch.cuda.device_count(), 2) if device.type == "cuda" else 1

    def launched(*arguments):
        torchrun = [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={ranks}",
        ]
        line = [sys.executable, *torchrun, "-m", "f2c", *map(str, arguments)]
        environment = os.environ | (CPU_ONLY if device.type == "cpu" else {})
        done = subprocess.run(line, capture_output=True, text=True, env=environment)
        assert done.returncode == 0 and not re.search(r"\wWarning", done.stderr), done.stderr
        return done

    run = tiny_run(faces, tmp_path, f"data.val={faces / 'val'}", "train.batch_size=64", "backbone.dim=64")
    assert f"on {ranks} x {device.type}" in launched(*run, "train.images=3200").stderr
    assert "Resuming" in launched(*run, "train.images=12800").stderr
    metrics = json.loads(launched("eval", tmp_path, faces / "val", "--json").stdout)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert metrics["tar_at_far"]["1e-4"] == pytest.approx(summary["score"], abs=0.01)
    assert metrics["tar_at_far"]["1e-2"] > 0.7
