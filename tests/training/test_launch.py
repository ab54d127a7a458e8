"""The launch scripts, with stand-ins for Slurm's commands."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import CPU_ONLY, tiny_run, wait_for

from f2c.training.watch.monitor import read_history

ROOT = Path(__file__).parents[2]
STAND_INS = {
    "srun": 'echo $$ > step; exec "$@"',
    "scancel": 'kill -TERM "$(cat step)"',
    "scontrol": "case $2 in hostnames) echo 127.0.0.1;; job) echo PreemptTime=$PREEMPTED;; *) echo $* > asked;; esac",
    "torchrun": 'trap "exit 1" TERM; echo "$@" > started; while [ ! -e end ]; do sleep 0.02; done; exit "$(cat end)"',
}


@pytest.fixture
def submit(tmp_path):
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)

    def start(**settings):
        job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1", "SLURM_SUBMIT_DIR": str(ROOT), "PREEMPTED": "None"}
        environment = os.environ | job | settings | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
        script = subprocess.Popen([ROOT / "launch/slurm.sh"], env=environment, cwd=tmp_path, stderr=subprocess.PIPE)
        wait_for((tmp_path / "started").exists, 20)
        return script

    yield start
    (tmp_path / "end").write_text("0")


@pytest.mark.parametrize(
    ("event", "settings", "outcome"),
    [
        ("warning", {"LEAST_SECONDS": "0"}, "requeued"),
        ("warning", {}, "refused"),
        ("term", {"PREEMPTED": "2027-01-08T08:00:00"}, "requeued"),
        ("term", {}, "failed"),
    ],
)
def test_slurm_requeues_only_a_job_that_can_go_on(submit, tmp_path, event, settings, outcome):
    script = submit(**settings)
    if event == "warning":
        script.send_signal(signal.SIGUSR1)
    else:
        os.kill(int((tmp_path / "step").read_text()), signal.SIGTERM)
    message = script.communicate(timeout=20)[1].decode()
    assert (tmp_path / "asked").exists() == (script.returncode == 0) == (outcome == "requeued")
    assert ("--time=10" in message) == (outcome == "refused")


def test_the_doctor_runs_once_and_to_its_end(submit, tmp_path):
    script = submit(F2C_COMMAND="doctor")
    script.send_signal(signal.SIGUSR1)
    (tmp_path / "status").write_text("3")
    (tmp_path / "status").rename(tmp_path / "end")
    script.communicate(timeout=20)
    assert script.returncode == 3 and "--max-restarts 0" in (tmp_path / "started").read_text()


def test_one_node_saves_when_it_is_stopped(faces, tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    arguments = tiny_run(faces, tmp_path, "train.log_every=1", "train.images=1e7")[1:]
    script = subprocess.Popen(
        [ROOT / "launch/one_node.sh", *arguments], env=os.environ | CPU_ONLY | {"PATH": path, "RANKS": "1"}
    )
    try:
        wait_for(lambda: (tmp_path / "metrics.jsonl").exists() and read_history(tmp_path))
    finally:
        script.terminate()
    assert script.wait(60) != 0  # by which slurm.sh knows that the run is unfinished
    assert int(max((tmp_path / "checkpoints").iterdir()).name.removeprefix("step-")) > 0
