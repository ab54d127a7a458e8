"""A student searches its teacher's index, with a threshold and a screen of its own."""

import numpy as np
import pytest
import torch
from support import f2c, refused

import f2c as package
from f2c.models.file import save_model
from f2c.models.loading import read_weights


def imitation(teacher, path, space):
    spec, state, _ = read_weights(teacher)
    noisy = {key: x * (1 + 0.1 * torch.randn(x.shape)) if x.ndim > 1 else x for key, x in state.items()}
    save_model(path, spec.model_copy(update={"space": space}), {f"probe.{key}": x for key, x in noisy.items()})
    return path


def test_a_student_is_accepted_once_it_is_calibrated_and_no_other_model_is(trained, faces, tmp_path, monkeypatch):
    """The forty enrolled people are all that there are, so they serve as the strangers too."""
    monkeypatch.chdir(tmp_path)
    teacher, photo = package.load(trained), faces / "folders/s1-00000003/0000.jpg"
    student, sibling = (imitation(trained, tmp_path / name, teacher.fingerprint) for name in ("student", "sibling"))
    f2c("embed", trained, faces / "val", "staff", "--templates")
    f2c("embed", trained, faces / "val", "by-teacher")
    f2c("embed", student, faces / "val", "by-student")
    own = f2c("index", "staff", "index", "--calibrate", "by-teacher", "--json")["calibration"]
    for options in ([], ["--threshold", 0.5]):
        assert "f2c index INDEX --calibrate" in refused("search", student, "index", photo, *options)

    pair = f2c("index", "index", "--calibrate", "by-student", "--fpir", 0.05, "--json")["calibration"]
    scores = np.load("by-student/embeddings.npy") @ np.load("staff/embeddings.npy").T
    scores[np.arange(200), np.arange(200) // 5] = -1
    assert np.mean(scores.max(1) >= pair["threshold"]) == pytest.approx(0.05, abs=0.02)
    for model, calibration in ((student, pair), (trained, own)):
        found = f2c("search", model, "index", photo, "--json")
        assert (found["threshold"], found["results"][0]["identity"]) == (calibration["threshold"], "s1-00000003")
    index, loaded = package.open_index("index"), package.load(student)
    assert not np.array_equal(index.screens[loaded.fingerprint].points, index.screen.points)
    assert "too poor" in index.identify(loaded, np.zeros((32, 32, 3), np.uint8))[0]["rejected"]

    assert "not calibrated for this student" in refused("search", sibling, "index", photo)
    assert "fingerprint" in refused("search", imitation(trained, tmp_path / "other", "another"), "index", photo)
    assert "cannot add" in refused("index", "by-student", "index", "--add")
    with pytest.raises(package.UserError, match="fingerprint"):
        package.build_index(None, "by-student").identify(teacher, photo)

    index.enrol(teacher, {"s1-00000003": photo})
    index.calibrate(teacher, "by-teacher")
    assert "has grown" in refused("search", student, "index", photo)
    index.calibrate(loaded, faces / "val", fpir=0.05)
    assert index.identify(loaded, photo)[0]["identity"] == "s1-00000003"
