"""What a run learns of its own labels, and how the user sees it."""

import json
from types import SimpleNamespace

import numpy as np
from support import contents, f2c, status
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from f2c.data.store import writer
from f2c.data.store.dataset import Dataset
from f2c.data.store.trust import read_trust
from f2c.data.synth import synth
from f2c.training.watch.alarms import failure
from f2c.training.watch.record import Record


def relabelled(source, out, share):
    rng, records = np.random.default_rng(0), contents(source)
    names = [records[rng.integers(len(records))][1] if rng.random() < share else name for _, name, _ in records]
    with writer.create(out) as dataset:
        dataset.add((path, name, data, (32, 32)) for (path, _, data), name in zip(records, names, strict=True))
    return np.array([name != record[1] for name, record in zip(names, records, strict=True)])


def test_clean_labels_are_trusted(trained, faces):
    assert json.loads((trained / "summary.json").read_text())["label_noise"] < 0.02
    assert read_trust(trained, Dataset(faces / "train")).mean() > 0.97
    assert read_trust(trained, Dataset(faces / "val")) is None


def test_wrong_labels_are_counted_found_and_shown(tmp_path):
    synth(tmp_path / "clean", 300, 12)
    wrong, run = relabelled(tmp_path / "clean", tmp_path / "dirty", 0.25), tmp_path / "run"
    budget = ["train.images=14000", "train.batch_size=64", "backbone.dim=32", "head.scheme=probes"]
    f2c("train", "demo", f"data.train={tmp_path / 'dirty'}", f"out={run}", *budget)
    assert abs(json.loads((run / "summary.json").read_text())["label_noise"] / wrong.mean() - 1) < 0.25
    doubted = read_trust(run, Dataset(tmp_path / "dirty")) < 0.5
    assert wrong[doubted].mean() > 0.85 and doubted[wrong].mean() > 0.8
    tags = EventAccumulator(str(run / "tensorboard")).Reload().Tags()
    assert "least_trusted" in tags["images"] and "train/label_noise" in tags["scalars"]


def test_a_teacher_finds_them_too(trained, tmp_path):
    synth(tmp_path / "clean", 100, 10, seed=5)
    wrong, run = relabelled(tmp_path / "clean", tmp_path / "dirty", 0.25), tmp_path / "run"
    budget = ["train.images=3000", "train.batch_size=50", "data.size=8"]
    f2c("train", "demo", f"teacher={trained}", f"data.train={tmp_path / 'dirty'}", f"out={run}", *budget)
    assert abs(json.loads((run / "summary.json").read_text())["label_noise"] / wrong.mean() - 1) < 0.35


def test_a_net_that_only_memorises_its_images_has_not_learnt(faces, tmp_path):
    synth(tmp_path / "clean", 30, 4, seed=3)
    relabelled(tmp_path / "clean", tmp_path / "mixed", 1)
    data = [f"data.train={tmp_path / 'mixed'}", f"data.val={faces / 'val'}", f"out={tmp_path / 'run'}"]
    assert status("train", "demo", *data, "train.images=3200", "train.batch_size=16", "backbone.dim=16") == 3
    assert "by heart" in json.loads((tmp_path / "run/summary.json").read_text())["failure"]


def test_a_set_that_is_added_on_resuming_cannot_show_what_was_gained():
    score = SimpleNamespace(score=0.2, misses=0.6, title="TAR", at_chance=False, standard_error=0.01)
    for first_step, fails in ((0, True), (500, False)):
        record = Record(validated=first_step)
        record.add_score("val", score)
        assert bool(failure(record, tar=0.9)) == fails
