"""Stopping and resuming, with real processes. F2C_STRESS=1 repeats the random trials many more times."""

import glob
import os
import random
import resource
import shutil
import signal
import time

import psutil
import pytest
import torch
from support import (
    HEADS,
    Job,
    assert_identical,
    command,
    f2c,
    final_state,
    free_port,
    refused,
    run_command,
    tiny_run,
    torchrun,
    wait_for,
)

from f2c.models.loading import read_weights
from f2c.training.watch.monitor import read_history

STRESS = bool(os.environ.get("F2C_STRESS"))
ENDLESS = "train.images=1e7"


def saved_steps(run):
    receipts = glob.glob("step-*/rank*.json", root_dir=run / "checkpoints")  # Path.glob fails during pruning
    return sorted({int(path[5:15]) for path in receipts})


def has_saved(run, step=1):
    return lambda: max(saved_steps(run), default=0) >= step


@pytest.mark.parametrize("head", HEADS)
def test_kill_9_then_resume_is_bit_for_bit(faces, tmp_path, head):
    kills = 20 if STRESS else 2
    changes = [*HEADS[head], f"train.images={24 * 8 * (kills + 1)}", "checkpoint.every_steps=1", "augment.rotate=9"]
    broken, rng = tmp_path / "broken", random.Random(head)
    command(2, tmp_path / "log", *tiny_run(faces, tmp_path / "whole", *changes)).succeed()
    for _ in range(kills):
        reached = max(saved_steps(broken), default=0)
        job = command(2, tmp_path / "log", *tiny_run(faces, broken, *changes))
        wait_for(has_saved(broken, reached + 1))
        time.sleep(rng.uniform(0, 0.05))  # with a save at every step, often inside one
        job.kill()
        assert not (broken / "summary.json").exists()
    assert "Resuming" in command(2, tmp_path / "log", *tiny_run(faces, broken, *changes)).succeed()
    assert_identical(final_state(broken), final_state(tmp_path / "whole"))
    assert_identical(read_weights(broken)[1], read_weights(tmp_path / "whole")[1])


def save_again(arguments):
    """Resume, and save the same state as one step later, from this many ranks."""
    from f2c.training.step.learner import Learner, Outcome

    Learner.step = lambda *_, **__: Outcome(torch.tensor(True), torch.zeros(2).double(), {})
    run_command(arguments)


@pytest.mark.parametrize("head", HEADS)
def test_resume_on_other_numbers_of_ranks(faces, tmp_path, head):
    run, log = tmp_path / "run", tmp_path / "log"
    command(2, log, *tiny_run(faces, run, *HEADS[head], "train.images=96")).succeed()
    saved = final_state(run)
    for ranks, images in ((1, 120), (3, 144)):
        Job(ranks, log, save_again, tiny_run(faces, run, *HEADS[head], f"train.images={images}")).succeed()
        assert saved_steps(run)[-1] == images // 24
        assert_identical(final_state(run), saved)
    command(3 if head == "partial_fc" else 1, log, *tiny_run(faces, run, *HEADS[head], "train.images=192")).succeed()
    assert not final_state(run)["backbone.0.weight"].equal(saved["backbone.0.weight"])


def gone(processes):
    return lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes)


@pytest.mark.parametrize("kind", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL], ids=lambda kind: kind.name)
def test_a_signal_to_torchrun_saves_and_leaves_no_worker(faces, tmp_path, kind):
    run = tmp_path / "run"
    arguments = tiny_run(faces, run, ENDLESS, "data.workers=1", "train.log_every=1", "checkpoint.every_steps=1e6")
    agent = torchrun(["--standalone", "--nproc-per-node=2"], arguments, tmp_path / "log")
    try:
        wait_for(lambda: (run / "metrics.jsonl").exists() and read_history(run))
        family = psutil.Process(agent.pid).children(recursive=True)
    finally:
        agent.send_signal(kind)
    agent.wait(30)  # torchrun's grace period
    wait_for(gone(family), 30)
    assert len(family) >= 4 and "Stopped and saved" in (tmp_path / "log").read_text()
    assert saved_steps(run) == [read_history(run)[-1]["images"] // 24]


@pytest.mark.parametrize("head", HEADS)
def test_sigterm_to_one_rank_stops_all_at_one_step(faces, tmp_path, head):
    run = tmp_path / "run"
    job = command(2, tmp_path / "log", *tiny_run(faces, run, *HEADS[head], ENDLESS, "train.log_every=1"))
    wait_for(lambda: (run / "metrics.jsonl").exists() and read_history(run))
    job.processes[1].terminate()
    assert job.wait() == [143, 143]
    assert len(list(run.glob("checkpoints/*/*.json"))) == 2 and len(saved_steps(run)) == 1


@pytest.mark.parametrize("nodes", [1, 2])
def test_max_restarts_finishes_after_a_rank_is_killed(faces, tmp_path, nodes):
    for trial in range(10 if STRESS else 1):
        run, head = tmp_path / str(trial), list(HEADS)[(trial + 3 * nodes) % len(HEADS)]
        arguments = tiny_run(faces, run, *HEADS[head], "train.images=2400", "checkpoint.every_steps=5")
        meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", f"--nnodes={nodes}"]
        options = [*meeting, f"--nproc-per-node={2 // nodes}", "--max-restarts=3"]
        agents = [torchrun(options, arguments, tmp_path / "log") for _ in range(nodes)]
        try:
            wait_for(has_saved(run, 10))
            [rank for agent in agents for rank in psutil.Process(agent.pid).children()][trial % 2].kill()
            assert [agent.wait(240) for agent in agents] == [0] * nodes, (tmp_path / "log").read_text()
        finally:
            for agent in agents:
                agent.terminate()
        assert saved_steps(run)[-1] == 100 and (tmp_path / "log").read_text().count("Resuming") > trial


@pytest.mark.parametrize("kind", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "hung"])
def test_a_lost_rank_ends_the_job_with_a_message(faces, tmp_path, kind):
    arguments = tiny_run(faces, tmp_path / "run", ENDLESS, "checkpoint.every_steps=2", "train.timeout=8")
    job = command(2, tmp_path / "log", *arguments)
    wait_for(has_saved(tmp_path / "run"))
    os.kill(job.processes[1].pid, kind)
    job.processes[0].join(60)
    code, log = job.processes[0].exitcode, job.log.read_text()
    job.kill()
    assert code == 1 and "lost another rank" in log and "Traceback" not in log


@pytest.mark.parametrize("damage", ["truncated", "flipped", "receipt", "missing"])
def test_a_damaged_checkpoint_gives_way_to_the_previous_one(faces, tmp_path, damage):
    arguments = tiny_run(faces, tmp_path / "run", *HEADS["partial_fc"], "checkpoint.every_steps=5")
    command(2, tmp_path / "log", *arguments).succeed()
    assert saved_steps(tmp_path / "run") == [15, 20]
    expected, part = final_state(tmp_path / "run"), max(tmp_path.glob("run/checkpoints/*/*.safetensors"))
    data = part.read_bytes()
    if damage == "missing":
        part.unlink()
    elif damage == "receipt":
        part.with_suffix(".json").write_text("{")
    else:
        part.write_bytes(data[:100] if damage == "truncated" else data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
    log = command(2, tmp_path / "log", *arguments).succeed()
    assert "is damaged" in log and "at step 15" in log
    assert_identical(final_state(tmp_path / "run"), expected)


def test_no_intact_checkpoint_is_an_error_and_nothing_is_removed(faces, tmp_path):
    f2c(*tiny_run(faces, tmp_path))
    (part,) = tmp_path.glob("checkpoints/*/*.safetensors")
    part.write_bytes(b"")
    assert "No checkpoint" in refused(*tiny_run(faces, tmp_path)) and part.exists()


def with_a_full_disk(arguments):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))  # a write past this fails, as on a full disk
    run_command(arguments)


def test_a_full_disk_loses_nothing(faces, tmp_path):
    run, common = tmp_path / "run", ["checkpoint.every_steps=5", "train.images=960"]
    command(2, tmp_path / "log", *tiny_run(faces, run, common[0])).succeed()
    state, model = final_state(run), read_weights(run)[1]
    job = Job(2, tmp_path / "full", with_a_full_disk, tiny_run(faces, run, *common))
    assert job.wait() == [1, 1]
    assert "could not be saved" in job.log.read_text() and "Traceback" not in job.log.read_text()
    assert saved_steps(run) == [15, 20]
    assert_identical((final_state(run), read_weights(run)[1]), (state, model))
    assert "at step 20" in command(2, tmp_path / "log", *tiny_run(faces, run, *common)).succeed()


def test_training_goes_on_while_a_checkpoint_is_written(tmp_path, monkeypatch):
    import threading

    from f2c.training.run import checkpoint

    release, write, weights = threading.Event(), checkpoint._write, torch.zeros(3)
    monkeypatch.setattr(checkpoint, "_write", lambda *arguments: release.wait(60) and write(*arguments))
    saver = checkpoint.Checkpoints(tmp_path)
    saver.save(1, {"w": weights}, {}, {})
    weights += 1
    assert not list(tmp_path.iterdir())
    release.set()
    assert saver.finish() and saver.latest().state["w"].tolist() == [0, 0, 0]


def test_the_best_model_outlives_a_worse_one(trained, faces, tmp_path):
    changes = [f"init={trained}", "backbone.dim=64", f"data.val={faces / 'val'}", "optim.lr=5"]
    f2c(*tiny_run(faces, tmp_path, *changes))
    assert_identical(read_weights(tmp_path / "best.safetensors")[1], read_weights(trained)[1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("data.train={faces}/val", "data.train was"),
        ("head.name=softmax", "head.name was f2c and is now softmax"),
        ("backbone.dim=32", "backbone.dim was 16 and is now 32"),
        ("train.batch_size=48", "train.batch_size was 24"),
    ],
)
def test_another_run_is_refused(faces, tmp_path, change, message):
    f2c(*tiny_run(faces, tmp_path / "run", "train.images=48"))
    assert message in refused(*tiny_run(faces, tmp_path / "run", change.format(faces=faces)))
    f2c(*tiny_run(faces, tmp_path / "run", f"data.train={shutil.copytree(faces / 'train', tmp_path / 'moved')}"))


def test_two_jobs_cannot_share_a_folder(faces, tmp_path):
    arguments = tiny_run(faces, tmp_path / "run", ENDLESS, "checkpoint.every_steps=2")
    job = command(1, tmp_path / "log", *arguments)
    try:
        wait_for(has_saved(tmp_path / "run"))
        assert "Another job" in refused(*arguments)
        wait_for((tmp_path / "run/model.safetensors").exists)  # a running job's model can be used
    finally:
        job.kill()
