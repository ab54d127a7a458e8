"""compare and plan."""

import cv2
import numpy as np
import pytest
from support import f2c, refused

from f2c.data.synth import synth


def test_compare(faces, tmp_path):
    small = [f"data.train={faces / 'train'}", f"data.val={faces / 'val'}", "train.images=512", "train.compile=false"]
    arguments = ["compare", "f2c", "partial_fc,head.sample_rate=1", *small, "--out", tmp_path]
    rows = f2c(*arguments, "--json")
    assert list(rows) == ["f2c", "partial_fc,sample_rate=1"] and {row["images"] for row in rows.values()} == {512}
    assert rows["partial_fc,sample_rate=1"]["head_bytes"] == 2 * 601 * 256 * 4
    assert len((tmp_path / "table.csv").read_text().splitlines()) == 3
    assert all(cv2.imread(str(tmp_path / f"accuracy_by_{cost}.png")).std() > 0 for cost in ("seconds", "tflop"))
    written = (tmp_path / "f2c/summary.json").stat().st_mtime_ns
    assert f2c(*arguments, "--json") == rows and (tmp_path / "f2c/summary.json").stat().st_mtime_ns == written
    assert "optim.lr" in refused(*arguments, "optim.lr=0.5")
    synth(tmp_path / "val", 9, 2, seed=4)
    arguments = ["compare", "f2c", *small, f"data.val={tmp_path / 'val'}", "--out", tmp_path / "second"]
    row = f2c(*arguments, "train.metric=auc", "--seeds", 2, "--json")["f2c"]
    first, second = (
        f2c("eval", tmp_path / "second" / run, tmp_path / "val", "--json") for run in ("f2c", "f2c,seed=1")
    )
    assert row["scores"] == [first["auc"], second["auc"]] and row["score"] == pytest.approx(np.mean(row["scores"]))
    assert row["seed_standard_error"] == pytest.approx(abs(first["auc"] - second["auc"]) / 2)
    assert row["score_standard_error"] == (first["standard_error"]["auc"] + second["standard_error"]["auc"]) / 2
    arguments.append("train.metric=auc")
    synth(tmp_path / "val", 40, 5, seed=4, overwrite=True)
    assert "data that has changed" in refused(*arguments)
    assert "seed is 0 for f2c and 1" in refused(*arguments, "center,seed=1")


def test_plan(faces, monkeypatch):
    monkeypatch.setattr("f2c.training.plan._TRIAL_SECONDS", 0.1)
    arguments = ["plan", "glyphs", f"data.train={faces / 'train'}", "train.compile=false", "head.depth=1", "--json"]
    small, large = f2c(*arguments), f2c(*arguments, "--identities", 10**7, "--ranks", 8, "--no-trial")
    assert (small["steps"], small["pool_size"], large["pool_size"]) == (938, 512, 10**5)
    assert small["hours"] == pytest.approx(938 * small["seconds_per_step"] / 3600)
    assert 1 < large["head_bytes"]["partial_fc"] / (2 * 10**7 * 128 * 4 / 8) < 1.3
    assert large["head_bytes"]["f2c"] < large["head_bytes"]["partial_fc"] < large["head_bytes"]["softmax"]
    assert "multiple of 7" in refused(*arguments, "--ranks", 7)
