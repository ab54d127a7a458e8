"""Learning from a teacher, and going on from an earlier run."""

import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from support import assert_identical, command, contents, f2c, final_state, refused, tiny_run

import f2c as package
from f2c.data.store import writer
from f2c.data.store.dataset import Dataset
from f2c.models.embedder import Embedder
from f2c.training.teacher import TeacherFeatures


def embeddings(model, data):
    return package.load(model).embed([image for _, _, image in contents(data)])


def test_a_student_learns_its_teachers_space_from_images_without_labels(trained, faces, tmp_path):
    budget = ["train.images=6400", "train.batch_size=32", "data.size=16"]
    f2c("train", "demo", f"teacher={trained}", f"data.unlabelled={faces / 'train'}", f"out={tmp_path}", *budget)
    student, teacher = package.load(tmp_path), package.load(trained)
    assert (student.dim, student.space) == (teacher.dim, teacher.fingerprint)
    assert np.vecdot(embeddings(tmp_path, faces / "val"), embeddings(trained, faces / "val")).mean() > 0.7
    assert not final_state(tmp_path)["head.memory.sums"].any()


def test_the_memory_holds_the_teachers_features(trained, faces, tmp_path):
    one_pass = ["train.images=200", "train.batch_size=20", "head.decay=1", "head.robust=false", "head.identity_share=0"]
    f2c("train", "demo", f"teacher={trained}", f"data.train={faces / 'val'}", f"out={tmp_path}", *one_pass)
    sums = np.zeros((40, 64))
    np.add.at(sums, Dataset(faces / "val").labels, embeddings(trained, faces / "val"))
    np.testing.assert_allclose(final_state(tmp_path)["head.memory.sums"].float(), sums, atol=0.03)


@pytest.mark.parametrize(("dim", "error"), [(64, 0.002), (100, 0.002), (32, 0.1)])
def test_features_of_any_length_keep_the_teachers_cosines(trained, faces, tmp_path, dim, error):
    datasets, wanted = [Dataset(faces / "val")] * 2, np.tile(embeddings(trained, faces / "val"), (2, 1))
    order = np.random.default_rng(0).permutation(400)
    found = TeacherFeatures(tmp_path, package.load(trained), datasets, dim)(order)
    assert found.shape == (400, dim)
    assert np.abs(found @ found.T - wanted[order] @ wanted[order].T).mean() < error


def test_features_are_worked_out_once_over_the_ranks_and_a_run_resumes_exactly(trained, faces, tmp_path):
    def arguments(out):
        return tiny_run(faces, tmp_path / out, f"teacher={trained}", "checkpoint.every_steps=10")

    command(2, tmp_path / "log", *arguments("two")).succeed()
    f2c(*arguments("whole"))
    assert package.load(tmp_path / "whole").space is None  # its length is not the teacher's
    parts = [sorted((tmp_path / out).glob("teacher/*/*.f16")) for out in ("two", "whole")]
    assert len(parts[0]) == 3 and all(a.read_bytes() == b.read_bytes() for a, b in zip(*parts, strict=True))

    shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    shutil.rmtree(max((tmp_path / "resumed/checkpoints").iterdir()))
    (tmp_path / "resumed/summary.json").unlink()
    max((tmp_path / "resumed").glob("teacher/*/*.f16")).write_bytes(b"cut short")
    with mock.patch.object(Embedder, "stream", autospec=True, side_effect=Embedder.stream) as stream:
        f2c(*arguments("resumed"))
    assert [call.args[2] for call in stream.call_args_list] == [range(2048, 2404)]
    assert_identical(final_state(tmp_path / "resumed"), final_state(tmp_path / "whole"))
    assert "teacher's fingerprint was" in refused(*arguments("whole"), f"teacher={tmp_path / 'two'}")


def test_images_without_labels_need_a_teacher(faces, tmp_path):
    assert "needs a teacher" in refused(*tiny_run(faces, tmp_path, f"data.unlabelled={faces / 'val'}"))


def test_init_keeps_the_memory_of_the_same_people_by_name(trained, faces, tmp_path, capsys):
    with writer.create(tmp_path / "mixed") as dataset:
        records = contents(faces / "val") + contents(faces / "train")[:-201:-1]
        dataset.add((path, name, data, (32, 32)) for path, name, data in records)
    changes = [f"data.train={tmp_path / 'mixed'}", f"init={trained}", "backbone.dim=64", "head.identity_share=0"]
    f2c(*tiny_run(faces, tmp_path / "run", *changes, "train.images=2", "train.batch_size=2"))
    assert "50 of 90 identities start from their memory" in capsys.readouterr().err
    before = dict(zip(Dataset(faces / "train").names, final_state(trained)["head.memory.sums"], strict=True))
    after = zip(Dataset(tmp_path / "mixed").names, final_state(tmp_path / "run")["head.memory.sums"], strict=True)
    unchanged = [torch.equal(row, before.get(name, 0 * row)) for name, row in after]
    assert sum(unchanged) >= 88  # all but the two that the one step saw
