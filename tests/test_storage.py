"""Stored work, under real racing processes, signals and full disks."""

import errno
import os
import shutil
import signal
import stat
import subprocess
import time
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from unittest import mock

import numpy as np
import pytest
from support import Job, command, f2c, people, refused, stored_embeddings, tree, wait_for

import f2c as package
from f2c import storage
from f2c.data.synth import synth
from f2c.search.changes import Change
from f2c.search.embeddings import read_embeddings
from f2c.search.index_folder import change_index


def vector_of(name):
    vector = np.random.default_rng(list(name.encode())).normal(size=16)
    return vector / np.linalg.norm(vector)


def named(folder, names):
    return stored_embeddings(folder, [vector_of(name) for name in names], names)


def add_remove_or_search(root):
    rank = int(os.environ["RANK"])
    if rank == 3:
        while len(list(root.glob("done*"))) < 3:
            index = package.open_index(root / "index").current()
            names = [identity for _, identity in index.items if identity]
            assert [found[0].identity for found in index.search(np.array([*map(vector_of, names)]))] == names
            time.sleep(0.01)
        return
    try:
        for turn in range(8):
            new = read_embeddings(named(root / f"{rank}-{turn}", [f"{rank}-{turn}"]))
            change_index(root / "index", Change([f"old {turn}"] * (rank == 0), new))
    finally:
        (root / f"done{rank}").touch()


def test_racing_writers_lose_nothing_and_a_reader_sees_whole_versions(tmp_path):
    f2c("index", named(tmp_path / "old", [f"old {i}" for i in range(60)]), tmp_path / "index")
    Job(4, tmp_path / "log", add_remove_or_search, tmp_path).succeed()
    expected = [f"old {i}" for i in range(8, 60)] + [f"{rank}-{turn}" for rank in range(3) for turn in range(8)]
    assert sorted(identity for _, identity in package.open_index(tmp_path / "index").items if identity) == sorted(
        expected
    )


def repack_or_read(root):
    if os.environ["RANK"] == "0":
        try:
            for turn in range(6):
                package.pack(root / str(turn % 2), root / "data", overwrite=True, workers=1)
        finally:
            (root / "done").touch()
    versions = [package.open_dataset(root / name) for name in "01"]
    while not (root / "done").exists():
        data = package.open_dataset(root / "data")
        assert (data.names[0], data.read(0)) in [(whole.names[0], whole.read(0)) for whole in versions]


def test_a_dataset_is_read_whole_while_it_is_packed_again(tmp_path):
    for seed in (0, 1):
        synth(tmp_path / str(seed), 3, 2, seed=seed)
    early = package.pack(tmp_path / "1", tmp_path / "data")
    Job(2, tmp_path / "log", repack_or_read, tmp_path).succeed()
    package.pack(tmp_path / "0", tmp_path / "data", overwrite=True)
    assert (early.names[0], early.paths[0]) == ("s1-00000000", "s1-00000000/0000.jpg")


@pytest.mark.parametrize("options", [[], ["--approximate"]])
def test_adding_a_few_leaves_the_base_alone_and_removing_leaves_no_trace(tmp_path, options):
    index = tmp_path / "index"
    f2c("index", named(tmp_path / "old", [f"old {i}" for i in range(200)]), index, *options)
    before = [(index / name).stat() for name in ("index.faiss", "items.csv")]
    for name in ("Ann", "Bo"):
        f2c("index", named(tmp_path / name, [name]), index, "--add")
        assert package.open_index(index).search(vector_of(name))[0][0].identity == name
    after = [(index / name).stat() for name in ("index.faiss", "items.csv")]
    assert [(s.st_ino, s.st_mtime_ns) for s in before] == [(s.st_ino, s.st_mtime_ns) for s in after]
    assert f2c("index", index, "--remove", "Ann", "--json")["entries"] == 201
    traces = (b"Ann,", vector_of("Ann").astype("f4").tobytes())
    assert not any(trace in path.read_bytes() for path in index.iterdir() for trace in traces)


def access(folder):
    return {(stat.S_IMODE(s.st_mode) & 0o077, s.st_uid, s.st_gid) for s in map(os.stat, (folder, *folder.iterdir()))}


def test_private_things_stay_private(faces, tmp_path):
    index, data = tmp_path / "index", tmp_path / "data"
    owner = (1234, 4321) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    f2c("index", named(tmp_path / "old", [f"old {i}" for i in range(30)]), index)
    data.mkdir()
    for path in (data, index, *index.iterdir()):
        path.chmod(0o700 if path.is_dir() else 0o600)
        os.chown(path, *owner)
    for change in ([named(tmp_path / "new", ["Ann"]), index, "--add"], [index, "--remove", "Ann"]):
        f2c("index", *change)
        assert access(index) == {(0, *owner)}
    f2c("pack", faces / "val", data, "--holdout", 5)
    for status in (data.stat(), (tmp_path / "data-val").stat()):
        assert (stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid) == (0o700, *owner)


def test_sigterm_to_pack_leaves_nothing(tmp_path):
    synth(tmp_path / "in", 1, 1, size=1000, as_folders=True)
    (tmp_path / "list.txt").write_text("in/s0-00000000/0000.jpg a\n" * 20_000)
    (tmp_path / "out").mkdir()
    job = command(1, tmp_path / "log", "pack", tmp_path / "list.txt", tmp_path / "out/data", "--size", 500)
    wait_for(lambda: any(path.stat().st_size > 10**5 for path in tmp_path.glob("out/.data.partial/new/data.mdb")))
    os.kill(job.processes[0].pid, signal.SIGTERM)
    assert job.wait() == [143] and not list((tmp_path / "out").iterdir())


def test_a_full_disk_is_reported_with_its_path_and_a_traceback_on_request(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    embeddings = named(tmp_path / "old", ["Ann"])
    monkeypatch.setattr(storage, "_sync", full)
    message = refused("index", embeddings, tmp_path / "index")
    assert str(tmp_path) in message and "No space left" in message and not (tmp_path / "index").exists()
    monkeypatch.setenv("F2C_TRACEBACK", "1")
    with pytest.raises(OSError, match="No space"):
        f2c("index", embeddings, tmp_path / "index")


@pytest.fixture
def growing(tmp_path):
    """Each call gives a folder with the datasets D and D-val, and a function that adds a person to them."""
    package.pack(tree(tmp_path / "old", *(f"{name}/1.jpg" for name in "abcd")), tmp_path / "start/D", holdout=3)
    (tmp_path / "start/D/notes.txt").write_text("mine")
    new = tree(tmp_path / "new", "e/1.jpg")

    def start(root):
        shutil.copytree(tmp_path / "start", root, dirs_exist_ok=True)
        return partial(
            package.pack, [root / "D", root / "D-val", new], root / "D", holdout=1, overwrite=True, workers=1
        )

    return start


def sides(root, first="D"):
    """How many people each has, which is (1, 3) before and (4, 1) after. `first` is opened first."""
    package.open_dataset(root / first)
    assert (root / "D/notes.txt").read_text() == "mine"
    return len(people(root / "D")), len(people(root / "D-val"))


@contextmanager
def failing_write(nth, lasting):
    """Fail the `nth` change to the disk. A `lasting` fault fails all later ones too, which leaves what a kill would."""
    calls, failed = count(), []

    def faulty(function):
        def call(*arguments, **options):
            if next(calls) == nth or (failed and lasting):
                failed.append(function)
                raise OSError(errno.EIO, "Input/output error")
            return function(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("mkdir", "rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, faulty(getattr(os, name)))
        patch.setattr(np, "save", faulty(np.save))
        patch.setattr(os, "fsync", faulty(lambda _: None))
        patch.setattr(storage, "_RENAMING_SECONDS", 0)
        yield failed


@pytest.mark.parametrize(("lasting", "stride"), [(False, 9), (True, 4)], ids=["error", "kill"])
def test_a_split_is_replaced_whole_whichever_write_fails(growing, tmp_path, monkeypatch, lasting, stride):
    """A sample of the writes, since most are of the datasets' own files. The last test here fails every one."""
    monkeypatch.setattr(storage, "_RENAMING_SECONDS", 0)
    seen = set()
    for nth in count(step=stride):
        grow, succeeded = growing(root := tmp_path / str(nth)), False
        with failing_write(nth, lasting) as failed, suppress(OSError, package.UserError):
            succeeded = bool(grow())
        seen.add(found := sides(root.rename(tmp_path / f"moved-{nth}"), ("D", "D-val")[nth % 2]))
        assert found == ((4, 1) if succeeded else (1, 3)) or (lasting and found == (4, 1)), failed
        if not failed:
            break
    assert seen == {(1, 3), (4, 1)} and nth > 50


def test_recovery_may_itself_be_cut_off(growing, tmp_path, monkeypatch):
    def killed_before_the_last_rename(source, target):
        if str(source).endswith(".D-val.partial/new"):
            monkeypatch.setattr(storage, "_conclude", mock.Mock(side_effect=OSError))
            raise OSError
        rename(source, target)

    grow, rename = growing(tmp_path / "killed"), os.rename
    monkeypatch.setattr(os, "rename", killed_before_the_last_rename)
    with pytest.raises(OSError):
        grow()
    monkeypatch.undo()
    monkeypatch.setattr(storage, "_RENAMING_SECONDS", 0)
    assert not (tmp_path / "killed/D-val").exists()
    for nth in count():
        root = shutil.copytree(tmp_path / "killed", tmp_path / str(nth))
        with failing_write(nth, lasting=True) as failed, suppress(OSError, package.UserError):
            package.open_dataset(root / "D")
        assert sides(root, "D-val") == (1, 3)
        if not failed:
            break
    grow()
    assert sides(tmp_path / "killed") == (4, 1)
    assert sorted(os.listdir(tmp_path / "killed")) == [".D-val.lock", ".D.lock", "D", "D-val"]


def test_a_split_on_a_disk_that_fills_up(growing, tmp_path):
    (root := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", root], capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    try:
        grow = growing(root)
        (root / "ballast").write_bytes(bytes(room := shutil.disk_usage(root).free))
        for free in range(0, room, 12_288):
            os.truncate(root / "ballast", room - free)
            with suppress(OSError, package.UserError):
                grow()
                break
            assert sides(root) == (1, 3)
        assert free > 50_000 and sides(root) == (4, 1)
    finally:
        subprocess.run(["umount", "--lazy", root], check=True)


@pytest.mark.parametrize("lasting", [False, True], ids=["error", "kill"])
def test_a_file_and_a_folder_are_replaced_together(tmp_path, monkeypatch, lasting):
    def write(text):
        with storage.replacing_together(outputs) as (file, folder):
            folder.mkdir()
            for path in (file, folder / "plot.png"):
                path.write_text(text)

    monkeypatch.setattr(storage, "_RENAMING_SECONDS", 0)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    outputs, seen = [tmp_path / "table.csv", tmp_path / "plots"], set()
    for nth in count():
        write("old")
        with failing_write(nth, lasting) as failed, suppress(OSError):
            write("new")
        storage.settle(outputs[nth % 2])
        seen.add(found := (outputs[0].read_text(), (outputs[1] / "plot.png").read_text()))
        if not failed:
            break
    assert seen == {("old", "old"), ("new", "new")} and found == ("new", "new")
    assert sorted(path for path in tmp_path.iterdir() if path.suffix != ".lock") == sorted(outputs)
