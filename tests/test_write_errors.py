"""No write error is lost, and the next command deletes what a killed writer left."""

import os
import resource
import signal
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as numpy_strategies
from support import Job, f2c, refused, stored_embeddings

from f2c import open_index, storage
from f2c.data.synth import synth
from f2c.files import write_array


@contextmanager
def limit_file_size(byte_count):
    """Python ignores SIGXFSZ, so a write past the limit fails as on a full disk."""
    previous = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous)


def list_partial_paths(directory):
    return sorted(path.name for path in directory.glob(".*.partial"))


@given(array=numpy_strategies.arrays(numpy_strategies.floating_dtypes(), numpy_strategies.array_shapes(min_side=0)))
def test_write_array_round_trips_through_numpy(array, tmp_path):
    for view in (array, array.T, array[::2]):
        write_array(tmp_path / "array.npy", view)
        np.testing.assert_array_equal(np.load(tmp_path / "array.npy"), view, strict=True)


@pytest.mark.parametrize("element_count", [10, 10_000])
def test_write_array_reports_an_error_in_its_last_bytes(tmp_path, element_count):
    with limit_file_size(128 + 8 * element_count - 1), pytest.raises(OSError, match="too large"):
        write_array(tmp_path / "array.npy", np.zeros(element_count))


@pytest.mark.parametrize("missing_byte_count", [1, 30_000])
def test_a_failed_faiss_write_keeps_the_old_index(tmp_path, missing_byte_count):
    vectors, names = np.random.default_rng(0).normal(size=(200, 64)), [f"p{index}" for index in range(200)]
    embeddings = stored_embeddings(tmp_path / "embeddings", vectors, names)
    for name in ("index", "reference"):
        f2c("index", embeddings, tmp_path / name)
    f2c("index", tmp_path / "reference", "--remove", "p0")
    with limit_file_size((tmp_path / "reference/index.faiss").stat().st_size - missing_byte_count):
        assert "File too large" in refused("index", tmp_path / "index", "--remove", "p0")
    assert [matches[0].identity for matches in open_index(tmp_path / "index").search(vectors)] == names


def kill_while_writing(directory):
    with (
        storage.atomic_file(directory / "model[1].onnx"),
        storage.atomic_folders([directory / "data", directory / "data-val"], "dataset.json") as staged,
    ):
        (staged[1] / "names.txt").write_text("an identity that is erased later")
        os.kill(os.getpid(), signal.SIGKILL)


def test_the_next_writer_deletes_what_a_killed_one_left(tmp_path):
    assert Job(1, tmp_path / "log", kill_while_writing, tmp_path).wait() == [-signal.SIGKILL]
    assert len(list_partial_paths(tmp_path)) == 3
    synth(tmp_path / "data", 2, 2)  # without a holdout this time
    with storage.atomic_file(tmp_path / "model[1].onnx") as path:
        path.write_text("new")
    assert list_partial_paths(tmp_path) == []


def test_a_live_writers_files_are_kept(tmp_path):
    Job(1, tmp_path / "log", kill_while_writing, tmp_path).wait()
    with storage.locked(tmp_path / "data-val"), storage.atomic_file(tmp_path / "report.html") as first:
        first.write_text("first")
        synth(tmp_path / "data", 2, 2)
        with storage.atomic_file(tmp_path / "report.html") as second:
            second.write_text("second")
    assert (tmp_path / "report.html").read_text() == "first" and ".data-val.partial" in list_partial_paths(tmp_path)
