"""A trainer that names its problem."""

import copy
import json
import resource
import time

import numpy as np
import pytest
import torch
from support import HEADS, Job, assert_identical, f2c, final_state, refused, run_command, status, tiny_run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from f2c import distributed
from f2c.data.store import writer
from f2c.data.store.corpus import Corpus
from f2c.data.store.dataset import Dataset
from f2c.training.assembly import build, model_spec, open_corpus
from f2c.training.config import load_config
from f2c.training.step.learner import Learner


def poison_one_rank(faces):
    with distributed.process_group() as device:
        for head in HEADS.values():
            config = load_config("demo", [f"data.train={faces / 'train'}", "train.batch_size=24", *head])
            corpus = open_corpus(config)
            learner, loader = build(config, corpus, model_spec(config, corpus), device)
            batches = loader.batches(device)
            for view, value in (("images", torch.nan), ("images", 1e30), ("partners", torch.inf)):
                assert learner.step(next(batches), 1.0).kept
                before, batch = copy.deepcopy(learner.state()), next(batches)
                if getattr(batch, view) is not None:
                    getattr(batch, view)[0] = value if distributed.rank() else 0
                    assert not learner.step(batch, 1.0).kept, (head, view, value)
                    assert_identical(learner.state(), before)


def test_a_non_finite_value_on_one_rank_changes_nothing_on_any(faces, tmp_path):
    Job(2, tmp_path / "log", poison_one_rank, faces).succeed()


def test_repeated_non_finite_steps_stop_the_run(faces, tmp_path, monkeypatch):
    step = Learner.step

    def spoilt_from_step_12(learner, batch, *others, **options):
        return step(learner, batch._replace(images=batch.images / (batch.step < 12)), *others, **options)

    monkeypatch.setattr(Learner, "step", spoilt_from_step_12)
    message = refused(*tiny_run(faces, tmp_path, "train.images=9999", "checkpoint.every_steps=5"))
    assert "25 steps in a row" in message and "resume from the checkpoint of step 10." in message
    assert final_state(tmp_path)["head.pool.clock"] == 10 * 24
    assert all(tensor.isfinite().all() for tensor in final_state(tmp_path).values())


def test_a_run_that_ends_in_non_finite_steps_does_not_finish(faces, tmp_path):
    assert "nothing was saved" in refused(*tiny_run(faces, tmp_path, "optim.lr=1e38"))
    assert not (tmp_path / "model.safetensors").exists()


def alarms(run, log):
    tags = EventAccumulator(str(run / "tensorboard")).Reload().Tags()["tensors"]
    names = [tag.split("/")[1] for tag in tags if tag.startswith("alarm/")]
    assert all(f"ALARM {name}: " in log for name in names)
    return names


def rewritten(source, out, rows):
    """The labels of `source`, with the images in `rows`."""
    data = Dataset(source)
    with writer.create(out) as dataset:
        dataset.add(
            (data.paths[i], data.names[data.labels[i]], data.read(int(j)), (32, 32)) for i, j in enumerate(rows)
        )
    return out


@pytest.mark.parametrize("head", HEADS)
def test_collapse_alarm(faces, tmp_path, capsys, head):
    """With only two pictures in the data, every embedding is one vector or its opposite."""
    data = rewritten(faces / "val", tmp_path / "data", np.arange(200) % 2)
    changes = [f"data.train={data}", "augment.mirror=false", "train.log_every=2", "optim.lr=0.001"]
    f2c(*tiny_run(faces, tmp_path / "run", *HEADS[head], *changes))
    assert alarms(tmp_path / "run", capsys.readouterr().err) == ["collapse"]


def test_chance_alarm(faces, tmp_path, capsys):
    scrambled = rewritten(faces / "train", tmp_path / "val", np.random.default_rng(0).permutation(2404)[:600])
    changes = [f"data.train={faces / 'val'}", f"data.val={scrambled}", "train.images=4800", "train.log_every=10"]
    assert status(*tiny_run(faces, tmp_path / "run", *changes)) == 3
    log = capsys.readouterr().err
    assert "chance" in alarms(tmp_path / "run", log) and "has not learnt. Validation went" in log


@pytest.mark.parametrize(("head", "fault"), [("f2c", "shuffled labels"), ("softmax", "no rate")])
def test_a_run_that_does_not_learn_says_so_early_and_fails_without_validation(faces, tmp_path, capsys, head, fault):
    shuffled = rewritten(faces / "train", tmp_path / "data", np.random.default_rng(0).permutation(2404))
    change = "optim.lr=1e-9" if fault == "no rate" else f"data.train={shuffled}"
    arguments = tiny_run(faces, tmp_path / "run", *HEADS[head], change, "train.batch_size=8", "train.images=2400")
    assert status(*arguments) == 3
    log = capsys.readouterr().err
    assert alarms(tmp_path / "run", log) == ["stalled"] and "has not learnt. TAR on training images" in log
    assert (
        EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Tensors("alarm/stalled/text_summary")[0].step
        == 1600
    )
    assert json.loads((tmp_path / "run/summary.json").read_text())["failure"]
    assert status(*arguments) == 3  # running it again does not clear the failure


def test_fine_tuning_fails_only_if_it_does_harm(trained, faces, tmp_path, capsys):
    start = [f"init={trained}", "backbone.dim=64", f"data.val={faces / 'val'}", "train.images=4800"]
    assert status(*tiny_run(faces, tmp_path / "gentle", *start, "optim.lr=1e-6")) == 0
    assert status(*tiny_run(faces, tmp_path / "harsh", *start, "optim.lr=50")) == 3
    assert "worse" in alarms(tmp_path / "harsh", capsys.readouterr().err)


def test_starved_alarm(faces, tmp_path, capsys, monkeypatch):
    load = Corpus.load
    monkeypatch.setattr(Corpus, "load", lambda *arguments: time.sleep(0.4) or load(*arguments))
    f2c(*tiny_run(faces, tmp_path, "train.images=144", "train.log_every=1", "data.workers=0"))
    assert alarms(tmp_path, capsys.readouterr().err) == ["starved"]


def capped(*commands):
    """Run each command with 1 GB more address space than this process has, and print its message."""
    import psutil

    limit = psutil.Process().memory_info().vms + 2**30
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    for arguments in commands:
        with pytest.raises(SystemExit) as stop:
            run_command(arguments)
        print(stop.value.code, flush=True)


def test_out_of_memory_ends_in_advice(faces, tmp_path):
    log = Job(1, tmp_path / "log", capped, tiny_run(faces, tmp_path / "run", "head.pool_size=1e9")).succeed()
    assert "Out of memory" in log and "f2c plan" in log and "Traceback" not in log


def test_input_past_the_limits_is_refused_in_little_memory(trained, tmp_path):
    import cv2

    for kind in ("png", "jpg", "file"):
        (tmp_path / kind / "a").mkdir(parents=True)
    cv2.imwrite(str(tmp_path / "png/a/x.png"), np.zeros((12000, 12000), np.uint8))
    small = bytearray(cv2.imencode(".jpg", np.zeros((8, 8), np.uint8))[1])
    small[(frame := small.index(b"\xff\xc0")) + 5 : frame + 9] = b"\xea\x60\xea\x60"  # 60,000 x 60,000
    (tmp_path / "jpg/a/x.jpg").write_bytes(small)
    for name in ("file/a/x.jpg", "big.yaml", "big.txt", "big.bin", "big.rec"):
        with open(tmp_path / name, "wb") as file:
            file.write(b"\x0a\x23\xd7\xce\xff\xff\xff\x1f" * name.endswith("rec"))
            file.truncate(2**33)
    packs = [
        ["pack", tmp_path / name, tmp_path / "out", "--workers", 1]
        for name in ("png", "jpg", "file", "big.txt", "big.rec")
    ]
    log = Job(
        1, tmp_path / "log", capped, *packs, ["train", tmp_path / "big.yaml"], ["eval", trained, tmp_path / "big.bin"]
    ).succeed()
    limits = ["134,217,728 pixels", "134,217,728 pixels", "256 MiB", "4096 characters", "256 MiB", "256 KiB", "2 GiB"]
    errors = [line for line in log.splitlines() if not line.startswith("Reading")]
    assert all(limit in line for limit, line in zip(limits, errors, strict=True)), log
