"""A change to an index is made whole or not at all, touches only the people named, and reaches those who search it."""

import builtins
import errno
import itertools
import os
import shutil
from contextlib import suppress

import numpy as np
import pytest
from support import f2c, refused, stored_embeddings
from typer.main import get_command

import f2c as package
from f2c import cli, storage
from f2c.search.neighbours import faiss


def made_up(folder, names, templates=False):
    vectors = np.random.default_rng(list(folder.name.encode())).normal(size=(len(names), 16))
    return stored_embeddings(folder, vectors, names, templates)


def names_in(index):
    return sorted(identity for _, identity in package.open_index(index).items if identity)


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


CHANGES = [
    "new index --add",
    "index --calibrate strangers --fpir 0.1",
    "new index --add --remove p3 --calibrate strangers",
    "new index --overwrite --calibrate strangers",
]


@pytest.fixture
def office(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made_up(tmp_path / "new", ["Cy"])
    made_up(tmp_path / "few", ["Di"])
    made_up(tmp_path / "strangers", [f"stranger {n}" for n in range(120)])
    f2c("index", made_up(tmp_path / "staff", [f"p{n}" for n in range(40)]), "index")
    f2c("index", made_up(tmp_path / "late", ["Bo"]), "index", "--add", "--calibrate", "strangers")
    return tmp_path / "index"


@pytest.mark.parametrize("change", CHANGES[1:])
def test_a_refused_calibration_changes_nothing(office, change):
    before = files_of(office)
    assert "too few" in refused("index", *change.replace("strangers", "few").split())
    assert files_of(office) == before


class Disk:
    """Fails at the write with a given number."""

    def __init__(self, patch, failing):
        self._left, real_open = failing, open
        for owner, name in ((os, "fsync"), (os, "rename"), (os, "replace"), (os, "mkdir"), (faiss, "write_index")):
            patch.setattr(owner, name, self._counted(getattr(owner, name)))
        writing = self._counted(real_open)
        patch.setattr(builtins, "open", lambda f, mode="r", **k: (writing if "w" in mode else real_open)(f, mode, **k))

    def _counted(self, function):
        def counted(*arguments, **options):
            self._left -= 1
            if self._left == -1:
                raise OSError(errno.ENOSPC, "No space left on device")
            return function(*arguments, **options)

        return counted

    @property
    def failed(self):
        return self._left < 0


@pytest.mark.parametrize("change", CHANGES)
def test_failing_at_every_write_in_turn(office, tmp_path, monkeypatch, change):
    def state():
        index = package.open_index(office).current()
        return index.items, index.calibrations, index.search(np.eye(16), 3)

    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(storage, "_RENAMING_SECONDS", 0)
    original, before = shutil.copytree(office, tmp_path / "original"), state()
    f2c("index", *change.split())
    after, unchanged, command = state(), 0, get_command(cli.app)  # built once, since that takes longer than a change
    for failing in itertools.count():
        shutil.rmtree(office)
        shutil.copytree(original, office)
        with monkeypatch.context() as patch, suppress(OSError):
            disk, succeeded = Disk(patch, failing), False
            command(["index", *change.split()], standalone_mode=False)
            succeeded = True
        if state() != after:
            assert not succeeded and files_of(office) == files_of(original)
            unchanged += 1
        if not disk.failed:
            break
    assert before != after and unchanged >= 5


def test_an_open_index_follows_its_folder(office, tmp_path):
    index, query = package.open_index("index"), np.load("late/embeddings.npy")
    assert index.search(query)[0][0].identity == "Bo"
    f2c("index", "index", "--remove", "Bo")
    os.chdir("late")
    assert index.search(query)[0][0].identity != "Bo"
    shutil.rmtree(office)
    with pytest.raises(package.UserError, match=r"no index\.json"):
        index.search(query)


@pytest.mark.parametrize(
    ("first", "later"), [("Ann LEE", "ann_lee_"), ("Bo ", "BO"), ("Zoe\u0308", "ZO\u00cb"), ("Voß", "VOSS")]
)
def test_any_spelling_of_a_name_updates_its_template(first, later):
    for names in ((first, later), (later, first)):
        index = package.build_index(None, {names[0]: np.eye(2)[0]})
        index.enrol(None, {names[1]: np.eye(2)[1]})
        assert index.search(np.ones(2), 2) == [[(names[0], pytest.approx(2**0.5), "")]]


def test_removing_takes_one_person_and_names_who_stays(tmp_path, capsys):
    index = tmp_path / "index"
    f2c("index", made_up(tmp_path / "staff", ["7", "007", "Ann Lee", "ann_lee", "March/Ann Lee", "Bo"]), index)
    f2c("index", index, "--remove", "Ann Lee", "--remove", "7")
    assert names_in(index) == ["007", "Bo", "March/Ann Lee"]
    assert "still has '007', 'March/Ann Lee'" in capsys.readouterr().err
    assert "It has '007'" in refused("index", index, "--remove", "7", "--remove", "Bo")
    assert "It has 'March/Ann Lee'" in refused("index", index, "--remove", "Ann Lee")
    assert names_in(index) == ["007", "Bo", "March/Ann Lee"]


@pytest.mark.parametrize(("options", "templates"), [([], False), (["--approximate"], True)])
def test_adding_to_a_template_gives_the_mean_of_all_the_images(trained, faces, tmp_path, options, templates):
    people = {folder.name: sorted(folder.iterdir()) for folder in sorted((faces / "folders").glob("s1-*"))[:12]}
    photos, index = people["s1-00000003"], tmp_path / "index"
    package.embed(trained, people | {"s1-00000003": photos[:2]}, tmp_path / "first", templates=True)
    f2c("index", tmp_path / "first", index, *options)
    for turn, later in enumerate((photos[2:4], photos[4:])):
        package.embed(trained, {"S1-00000003": later}, tmp_path / str(turn), templates=templates)
        assert f2c("index", tmp_path / str(turn), index, "--add", "--json")["entries"] == 12
    mean = package.load(trained).embed(photos).sum(0)
    best = package.open_index(index).search(mean / np.linalg.norm(mean))[0][0]
    assert best == ("s1-00000003", pytest.approx(1, abs=1e-4), "")
    assert package.open_index(index).support[-1, [0, 2]] == pytest.approx([np.linalg.norm(mean), 5], abs=1e-3)
