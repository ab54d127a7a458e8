"""Who is who in zip and tar files, and what they can hide."""

import io
import shlex
import stat
import tarfile
import zipfile
import zlib
from unittest import mock

import numpy as np
import pytest
from support import contents, f2c, people, picture, refused, tree

from f2c.data.packing.sources import base
from f2c.files import read_table
from f2c.images.decode import encode


def image(name):
    return encode(np.asarray(picture(seed=zlib.crc32(name.encode()))), lossy=True)


def zipped(archive, *paths):
    archive.parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(archive, "w") as file:
        for path in paths:
            file.writestr(path, image(f"{archive.name}/{path}"))
    return archive


def unflagged(archive, encoding, *paths):
    """A zip whose names are in `encoding`, and which does not say so."""
    stand_ins = {str(number) * len(path.encode(encoding)): path for number, path in enumerate(paths)}
    data = zipped(archive, *stand_ins).read_bytes()
    for stand_in, path in stand_ins.items():
        data = data.replace(stand_in.encode(), path.encode(encoding))
    archive.write_bytes(data)
    return archive


def add(tar, path, data=b"", kind=tarfile.REGTYPE, target=""):
    entry = tarfile.TarInfo(path)
    entry.size, entry.type, entry.linkname = len(data), kind, target
    tar.addfile(entry, io.BytesIO(data))


@pytest.mark.parametrize(
    ("names", "paths", "option", "expected"),
    [
        (["Ann", "Bo"], ["DCIM/IMG_1.jpg"], "--different-people", ["Ann", "Bo"]),
        (["101", "102"], ["1.jpg"], "--different-people", ["101", "102"]),
        (["Ann", "Bo"], ["left/1.jpg", "right/1.jpg"], "--different-people --identity-depth 0", ["Ann", "Bo"]),
        (
            ["part1", "part2"],
            ["0/1.jpg", "1/1.jpg"],
            "--different-people",
            ["part1/0", "part1/1", "part2/0", "part2/1"],
        ),
        (["part1", "part2"], ["0/1.jpg", "1/1.jpg"], "--same-people", ["0", "1"]),
    ],
)
def test_archives_with_the_same_folders_are_refused_until_a_reading_is_chosen(tmp_path, names, paths, option, expected):
    for name in names:
        zipped(tmp_path / f"in/{name}.zip", *paths)
    assert f"  {option} gives {len(expected)} " in refused("pack", tmp_path / "in", tmp_path / "out")
    f2c("pack", tmp_path / "in", tmp_path / "out", *shlex.split(option), "--workers", 1)
    assert list(people(tmp_path / "out")) == expected
    assert len({path for path, _, _ in contents(tmp_path / "out")}) == len(names) * len(paths)


@pytest.mark.parametrize(
    ("archives", "options"),
    [
        ({"part1": ["set/Ann/1.jpg"], "part2": ["set/Ann/2.jpg", "set/Bo/1.jpg"]}, []),
        ({"a": ["Ann/1.jpg", "Ann/2.jpg"], "b": ["Bo/1.jpg"]}, []),
        ({"Ann": ["Ann/2019/1.jpg", "Ann/2020/1.jpg"], "Bo": ["Bo/2019/1.jpg"]}, ["--identity-depth", 1]),
    ],
)
def test_other_archives_are_one_tree(tmp_path, archives, options):
    for name, paths in archives.items():
        zipped(tmp_path / f"in/{name}.zip", *paths)
    f2c("pack", tmp_path / "in", tmp_path / "out", *options, "--workers", 1)
    assert people(tmp_path / "out") == {"Ann": 2, "Bo": 1}


def test_an_archive_inside_a_source_is_reported(tmp_path):
    zipped(tree(tmp_path / "folder", "Ann/1.jpg") / "Cy.zip", "1.jpg")
    f2c("pack", tmp_path / "folder", zipped(tmp_path / "outer.zip", "Bo/1.jpg", "Di.tar.gz"), tmp_path / "out")
    assert [path for path, _ in read_table(tmp_path / "out/rejected.csv", 2, 2)] == ["Cy.zip", "outer.zip/Di.tar.gz"]


def test_links_are_followed_inside_the_archive_or_else_reported(tmp_path):
    with tarfile.open(tmp_path / "links.tar.gz", "w:gz") as tar:
        add(tar, "Ann/1.jpg", kind=tarfile.SYMTYPE, target="../.store/a.jpg")
        add(tar, "./.store/a.jpg", image("a"))
        add(tar, "Bo/1.jpg", kind=tarfile.LNKTYPE, target="./.store/a.jpg")
        for path, target in (("Cy", ".store"), ("Di/1.jpg", "1.jpg"), ("Ed/1.jpg", "../../elsewhere.jpg")):
            add(tar, path, kind=tarfile.SYMTYPE, target=target)
    with zipfile.ZipFile(zipped(tmp_path / "links.zip", ".store/b.jpg"), "a") as file:
        (link := zipfile.ZipInfo("Flo/1.jpg")).external_attr = stat.S_IFLNK << 16
        file.writestr(link, "../.store/b.jpg")
    f2c("pack", tmp_path / "links.tar.gz", tmp_path / "links.zip", tmp_path / "out", "--workers", 1)
    expected = [("Ann", image("a")), ("Bo", image("a")), ("Flo", image("links.zip/.store/b.jpg"))]
    assert [record[1:] for record in contents(tmp_path / "out")] == expected
    assert all("a link" in reason for _, reason in read_table(tmp_path / "out/rejected.csv", 3, 2))


def test_hard_links_never_make_a_tar_be_searched(tmp_path):
    with tarfile.open(tmp_path / "links.tar.gz", "w:gz") as tar:
        add(tar, "Ann/0.jpg", image("a"))
        for number in range(200):
            add(tar, f"Bo/{number}.jpg", kind=tarfile.LNKTYPE, target="Ann/0.jpg")
    with mock.patch.object(tarfile.TarFile, "getmembers", side_effect=AssertionError):
        f2c("pack", tmp_path / "links.tar.gz", tmp_path / "out", "--workers", 1)
    assert people(tmp_path / "out") == {"Ann": 1, "Bo": 200}


def test_a_zip_that_expands_hugely_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "MAX_BYTES", 2**20)
    with zipfile.ZipFile(tmp_path / "small.zip", "w", zipfile.ZIP_DEFLATED) as file:
        for number in range(4):
            file.writestr(f"Ann/{number}.jpg", bytes(2**20))
    monkeypatch.setattr(zipfile.ZipFile, "open", mock.Mock(side_effect=AssertionError))
    assert "small.zip expands to over 100 times" in refused("pack", tmp_path / "small.zip", tmp_path / "out")


def test_names_in_a_zip_that_does_not_say_its_encoding(tmp_path):
    utf8 = unflagged(tmp_path / "utf8.zip", "utf-8", "Zoë/a.jpg", "Ann/a.jpg")
    f2c("pack", utf8, tree(tmp_path / "more", "Zoë/b.jpg"), tmp_path / "out", "--workers", 1)
    assert people(tmp_path / "out") == {"Zoë": 2, "Ann": 1}
    japanese = unflagged(tmp_path / "japanese.zip", "cp932", "能一/a.jpg", "能二/a.jpg")  # 能 ends in a backslash
    assert "--metadata-encoding" in refused("pack", japanese, tmp_path / "other", "--identity-depth", 1)
