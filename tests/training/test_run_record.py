"""What a run folder says is what was done, and nothing around the training can end it."""

import builtins
import errno
import json
import shutil
import signal

import numpy as np
import psutil
import pytest
from support import command, f2c, final_state, refused, tiny_run, wait_for
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import f2c as package
from f2c import storage
from f2c.models.file import read_description
from f2c.training import loop
from f2c.training.run import saving
from f2c.training.watch.monitor import read_history
from f2c.training.watch.validation import Validation, Validator


@pytest.mark.parametrize("change", ["optim.lr=0.5", "augment.rotate=9", "train.images=24", "init={other}"])
def test_a_finished_run_refuses_settings_that_it_would_never_use(faces, tmp_path, change):
    for seed in (0, 1):  # two models of one name
        f2c(*tiny_run(faces, tmp_path / f"{seed}/start", f"seed={seed}", "train.images=24"))
    arguments = tiny_run(faces, tmp_path / "run", f"init={tmp_path / '0/start'}", "train.images=48")
    f2c(*arguments)
    record = {name: (tmp_path / "run" / name).read_text() for name in ("config.yaml", "summary.json", "run.json")}
    assert change.partition("=")[0] in refused(*arguments, change.format(other=tmp_path / "1/start"))
    f2c(*arguments, "data.workers=0")
    assert record == {name: (tmp_path / "run" / name).read_text() for name in record}


def test_extending_a_run_moves_the_rate_smoothly_and_is_recorded(trained, faces, tmp_path):
    start = shutil.copytree(trained, tmp_path / "start")
    arguments = tiny_run(
        faces, tmp_path / "run", f"init={start}", "backbone.dim=64", "train.log_every=1", "train.batch_size=4"
    )
    f2c(*arguments, "train.images=80")
    shutil.rmtree(start)
    f2c(*arguments, "train.images=396")
    rates = np.array([record["train/learning_rate"] for record in read_history(tmp_path / "run")])
    assert len(rates) == 99 and rates[20] < 3 * rates[19] and np.diff(rates[19:]).max() < 0.15 * rates.max()
    assert rates[20:].max() > 0.7 * rates.max() and rates[-1] < 0.01 * rates.max()
    changes = json.loads((tmp_path / "run/run.json").read_text())["changes"]
    assert changes == [{"images": 80, "settings": {"train.images": [80, 396]}}]


def test_the_best_model_survives_a_crash_after_a_slow_validation(faces, tmp_path, monkeypatch):
    scores, offer = iter([0.1, 0.9, 0.5, 0.5]), saving.Saver.offer_best

    def crash_after_the_best(self, at, score):
        offer(self, at, score)
        if score == 0.9:
            self.wait()
            raise package.UserError("crash")

    monkeypatch.setattr(loop, "_SLOW_VALIDATION", -1)
    monkeypatch.setattr(
        Validator, "__call__", lambda *_, last: Validation({}, "score", next(scores), None, False, None)
    )
    monkeypatch.setattr(saving.Saver, "offer_best", crash_after_the_best)
    arguments = tiny_run(faces, tmp_path, f"data.val={faces / 'val'}")
    assert "crash" in refused(*arguments)
    best = (tmp_path / "best.safetensors").read_bytes()
    f2c(*arguments)
    assert (tmp_path / "best.safetensors").read_bytes() == best
    assert read_description(tmp_path / "best.safetensors")["score"] == 0.9


def test_training_outlasts_a_full_disk_and_a_failing_callback(faces, tmp_path, monkeypatch, capsys):
    full, real_open, real_sync = [False], builtins.open, storage._sync

    def check(path):
        if full[0] and str(path).startswith(str(tmp_path)):
            raise OSError(errno.ENOSPC, "No space left on device")

    def fill_the_disk(record):
        full[0] = 96 <= record["images"] < 360 or (record["images"] == 480 and "val/score" in record)
        raise ConnectionError("the tracking server is down")

    monkeypatch.setattr(
        builtins,
        "open",
        lambda path, mode="r", *a, **k: ("r" not in mode and check(path)) or real_open(path, mode, *a, **k),
    )
    monkeypatch.setattr(storage, "_sync", lambda path: check(path) or real_sync(path))
    monkeypatch.setattr(saving.time, "sleep", lambda seconds: seconds and full.insert(0, False))
    changes = tiny_run(faces, tmp_path, f"data.val={faces / 'val'}", "train.log_every=1", "checkpoint.every_steps=3")[
        2:
    ]
    assert package.train("demo", changes, callbacks=[fill_the_disk])["images"] == 480
    assert final_state(tmp_path)["head.pool.clock"] == 480
    assert [r["images"] for r in read_history(tmp_path) if "loss/total" in r] == list(range(24, 481, 24))
    assert EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss/total")[-1].step == 480
    log = capsys.readouterr().err
    assert log.count("tracking server") == 1 and "could not be saved" in log and "Traceback" not in log


def test_sigterm_to_every_process_of_a_job_saves_it(faces, tmp_path):
    run = tmp_path / "run"
    job = command(2, tmp_path / "log", *tiny_run(faces, run, "train.images=1e7", "data.workers=1", "train.log_every=1"))
    wait_for(lambda: (run / "metrics.jsonl").exists() and read_history(run))
    ranks = [psutil.Process(process.pid) for process in job.processes]
    workers = [worker for rank in ranks for worker in rank.children()]
    for process in (*workers, *ranks):
        process.send_signal(signal.SIGTERM)
    assert job.wait() == [143, 143] and len(workers) == 2, job.log.read_text()
    assert final_state(run)["head.pool.clock"] == read_history(run)[-1]["images"]


def test_a_stopped_run_resumes_without_its_models_and_can_be_ended_early(faces, tmp_path):
    arguments = tiny_run(faces, tmp_path, f"data.val={faces / 'val'}", "train.log_every=1")
    with pytest.raises(package.Stopped):
        package.train("demo", arguments[2:], callbacks=[lambda record: record["images"] and signal.raise_signal(2)])
    for name in ("model", "best"):
        (tmp_path / f"{name}.safetensors").write_bytes(b"damaged")
    f2c(*arguments, "train.images=24")
    assert package.load(tmp_path).dim == 16 and json.loads((tmp_path / "summary.json").read_text())["images"] == 48


def test_the_history_stays_json_lines_after_a_kill_in_mid_line(faces, tmp_path):
    for images, torn in ((48, ""), (96, '{"images": 9'), (144, "")):
        f2c(*tiny_run(faces, tmp_path, f"train.images={images}"))
        with open(tmp_path / "metrics.jsonl", "a") as file:
            file.write(torn)
    records = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert [record["images"] for record in records if "images" in record] == [48, 96, 144]
