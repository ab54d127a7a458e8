import os
import shutil
import signal
from unittest import mock

import numpy as np
import pytest
import simplejpeg
from PIL import Image
from support import command, contents, f2c, picture, refused, save, tree, wait_for

from f2c.data.store.dataset import Dataset
from f2c.files import read_table
from f2c.images.decode import decode


def test_folders_as_people_have_them(tmp_path):
    source = tmp_path / "in"
    kept = ["Zoë/1.JPG", "a/b/deep one.PnG", "a/top.jpeg", "张三/照片.webp"]
    for name in kept:
        save(source / name, picture())
    save(source / "a/no_extension", picture(), format="PNG")
    for name in (".DS_Store", "a/._top.jpeg", "__MACOSX/a/top.jpeg", "a/Thumbs.db", "a/notes.txt", ".git/x.png"):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_bytes(b"clutter")
    (source / "a/loop").symlink_to(source)
    f2c("pack", source, tmp_path / "out", "--size", 32, "--identity-pattern", "(.*)/")
    paths = sorted([*kept, "a/no_extension"])
    assert contents(tmp_path / "out") == [(path, os.path.dirname(path), (source / path).read_bytes()) for path in paths]
    info = f2c("info", tmp_path / "out", "--verify", "--json")
    assert (info["images"], info["identities"], info["rejected"], info["size"]) == (5, 4, 0, [32, 32])


def test_unusable_files_are_listed_with_reasons(tmp_path):
    source = tmp_path / "in"
    whole = save(source / "a/good.jpg", picture(200, 200), quality=95).read_bytes()
    save(source / "loose.jpg", picture())
    bad = {"empty.png": b"", "short.jpg": whole[:2000], "holed.jpg": whole[:1500] + whole[2500:], "=x.heic": b"ftyp"}
    for name, data in bad.items():
        (source / "a" / name).write_bytes(data)
    (source / "a/gone.jpg").symlink_to("nowhere")
    os.mkfifo(source / "a/pipe.jpg")
    assert "7 were left out" in f2c("pack", source, tmp_path / "out")
    reasons = dict(read_table(tmp_path / "out/rejected.csv", 7, 2))
    assert "damaged" in reasons["a/holed.jpg"] and "damaged" in reasons["a/short.jpg"]
    assert "No such file" in reasons["a/gone.jpg"] and "identity" in reasons["loose.jpg"]
    assert len(Dataset(tmp_path / "out")) == 1


def test_other_sizes_are_fitted_without_distortion(tmp_path):
    save(tmp_path / "in/a/wide.png", Image.new("RGB", (128, 64), (255, 0, 0)))
    f2c("pack", tmp_path / "in", tmp_path / "out", "--size", 32)
    expected = np.zeros((32, 32, 3), np.uint8)
    expected[8:24, :, 0] = 255
    np.testing.assert_array_equal(decode(Dataset(tmp_path / "out").read(0)), expected)


def test_result_does_not_depend_on_the_workers_or_the_route(faces, tmp_path):
    for workers in (1, 3):
        f2c("pack", faces / "folders", tmp_path / str(workers), "--workers", workers)
        assert contents(tmp_path / str(workers)) == contents(faces / "val")


def test_nothing_is_overwritten_by_default(faces, tmp_path):
    f2c("pack", faces / "folders", tmp_path / "out")
    assert "--overwrite" in refused("pack", faces / "train", tmp_path / "out")
    (tmp_path / "empty").mkdir()
    assert "No usable image" in refused("pack", tmp_path / "empty", tmp_path / "out", "--overwrite")
    assert len(Dataset(tmp_path / "out")) == 200
    assert "something else" in refused("pack", faces / "val", faces / "folders", "--overwrite")
    (tmp_path / "out/notes.txt").write_text("mine")
    f2c("pack", faces / "train", tmp_path / "out", "--overwrite")
    assert (tmp_path / "out/notes.txt").read_text() == "mine"
    assert len(Dataset(tmp_path / "out")) == 2404
    assert sorted(path.name for path in tmp_path.iterdir()) == [".out.lock", "empty", "out"]


def test_a_killed_writer_leaves_no_dataset(tmp_path):
    job = command(1, tmp_path / "log", "synth", tmp_path / "out", "--identities", 10**6, "--images-per-identity", 2)
    wait_for(lambda: any(path.stat().st_size > 10**5 for path in tmp_path.glob(".out.partial/new/data.mdb")))
    os.kill(job.processes[0].pid, signal.SIGKILL)
    job.wait()
    assert "does not exist" in refused("info", tmp_path / "out")
    assert "not a packed dataset" in refused("info", tmp_path / ".out.partial/new")
    f2c("synth", tmp_path / "out", "--identities", 3, "--images-per-identity", 2)
    assert len(Dataset(tmp_path / "out")) == 6 and not (tmp_path / ".out.partial").exists()


def test_holdout_takes_whole_identities_by_seed(faces, tmp_path):
    held = []
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        f2c("pack", faces / "val", tmp_path / name, "--holdout", 10, "--seed", seed)
        train, val = contents(tmp_path / name), contents(tmp_path / f"{name}-val")
        assert sorted(train + val) == contents(faces / "val")
        held.append({identity for _, identity, _ in val})
        assert len(held[-1]) == 10 and len(val) == 50
    assert held[0] == held[1] != held[2]
    assert "Leave some" in refused("pack", faces / "val", tmp_path / "d", "--holdout", 40)


def test_a_dataset_changes_without_an_image_being_decoded(faces, tmp_path):
    (tmp_path / "drop.txt").write_text("s1-00000003\ns1-00000004/0001.jpg\n")
    new, out = tree(tmp_path / "new", "line\nbreak/1.png"), tmp_path / "out"
    with mock.patch.object(simplejpeg, "decode_jpeg", side_effect=AssertionError):
        f2c("pack", faces / "val", new, out, "--size", 32, "--exclude", tmp_path / "drop.txt")
    kept = [record for row, record in enumerate(contents(faces / "val")) if row // 5 != 3 and row != 21]
    assert contents(out) == [*kept, ("line\nbreak/1.png", "line\nbreak", (new / "line\nbreak/1.png").read_bytes())]
    assert list(Dataset(out).names)[-2:] == ["s1-00000039", "line\nbreak"]
    assert f2c("info", out, "--verify", "--json")["size"] == [32, 32]


def test_a_dataset_has_one_size_once_its_odd_image_is_left_out(tmp_path):
    save(tree(tmp_path / "in", "Ann/1.jpg") / "Bo/1.jpg", picture(40, 20))
    (tmp_path / "drop.txt").write_text("Bo")
    f2c("pack", tmp_path / "in", tmp_path / "a")
    f2c("pack", tmp_path / "a", tmp_path / "b", "--exclude", tmp_path / "drop.txt")
    assert [Dataset(tmp_path / name).size for name in "ab"] == [None, (32, 32)]


@pytest.mark.parametrize("name", ["data.mdb", "labels.npy"])
def test_damage_is_not_carried_into_a_new_dataset(faces, tmp_path, name):
    content = bytearray((shutil.copytree(faces / "val", tmp_path / "data") / name).read_bytes())
    content[content.index(Dataset(faces / "val").read(7)) + 900 if name == "data.mdb" else -4] ^= 1
    (tmp_path / "data" / name).write_bytes(content)
    assert "is damaged" in refused("pack", tmp_path / "data", tmp_path / "out")


def test_info_on_an_index_says_what_it_is(tmp_path):
    (tmp_path / "index.json").write_text("{}")
    assert "is an index" in (message := refused("info", tmp_path)) and "f2c pack" not in message


def test_exclude_and_min_images(faces, tmp_path):
    source = shutil.copytree(faces / "folders", tmp_path / "in")
    (source / "s1-00000003/0000.jpg").write_bytes(b"broken")
    (tmp_path / "drop.txt").write_text("\ufeffs1-00000000\r\n\r\n.\\s1-00000001\\0002.jpg\r\n")
    f2c("pack", source, tmp_path / "a", "--exclude", tmp_path / "drop.txt")
    f2c("pack", source, tmp_path / "b", "--exclude", tmp_path / "drop.txt", "--min-images", 5)
    assert [(len(data), len(data.names)) for data in map(Dataset, (tmp_path / "a", tmp_path / "b"))] == [
        (193, 39),
        (185, 37),
    ]
    (tmp_path / "drop.txt").write_text("nobody\n")
    assert "nobody" in refused("pack", source, tmp_path / "c", "--exclude", tmp_path / "drop.txt")


@pytest.mark.parametrize(
    ("content", "left"),
    [
        ("2\nAnn Lee\t3\nbob\t1\n", ["Ann", "Ann, Lee"]),
        ("name,why\nAnn Lee,asked\nbob/1.png,blurred\n", ["Ann", "Ann, Lee"]),
        ("identity,reason\nAnn,asked\nbob,\nAnn Lee,asked\n", ["Ann, Lee"]),
        ("Ann, Lee\n", ["Ann", "Ann Lee", "bob"]),
    ],
)
def test_exclude_takes_a_tables_first_column(tmp_path, content, left):
    for name in ("Ann", "Ann Lee", "Ann, Lee", "bob"):
        save(tmp_path / "in" / name / "1.png", picture())
    (tmp_path / "drop.csv").write_text(content)
    f2c("pack", tmp_path / "in", tmp_path / "out", "--exclude", tmp_path / "drop.csv")
    assert list(Dataset(tmp_path / "out").names) == left
