"""A disk that fails to answer, as a network mount does now and then, is never taken for an empty one."""

import builtins
import errno
import io
import os
import re
import shutil
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from unittest import mock

from support import contents, f2c, in_process, picture, save, tiny_run, tree

from f2c import disk, storage
from f2c.data import folders

SOURCE = Path(__file__).parents[1] / "f2c"


@contextmanager
def one_stale_handle(below, nth):
    """The `nth` look at anything `below` fails. Yields a list that then holds its path."""
    looks, failed = count(), []

    def flaky(real):
        def look(path=".", *arguments, **options):
            is_reading = not (arguments and isinstance(arguments[0], str) and "r" not in arguments[0])
            if is_reading and str(path).startswith(str(below)) and next(looks) == nth:
                failed.append(path)
                raise OSError(errno.ESTALE, "Stale file handle", str(path))
            return real(path, *arguments, **options)

        return look

    with (
        mock.patch.multiple(os, **{name: flaky(getattr(os, name)) for name in ("stat", "listdir", "scandir")}),
        mock.patch.object(builtins, "open", flaky(open)),
        mock.patch.object(io, "open", flaky(io.open)),
    ):
        yield failed


def test_a_resume_never_loses_its_checkpoint(faces, tmp_path, capsys):
    run, saved = tmp_path / "run", tmp_path / "saved"
    f2c(*tiny_run(faces, run, "train.images=48"))
    (run / "summary.json").unlink()
    shutil.copytree(run, saved)
    for nth in count():
        shutil.copytree(saved, run, dirs_exist_ok=True)
        (run / "summary.json").unlink(missing_ok=True)
        with one_stale_handle(run, nth) as failed:
            code, _ = in_process(tiny_run(faces, run, "train.images=48"))
        assert code.startswith("Error: ") if code else "Resuming" in capsys.readouterr().err, failed
        assert len(list(run.glob("checkpoints/step-0000000002/*"))) == 2, failed
        if not failed:
            break
    assert nth > 20


def test_packing_leaves_nothing_out_in_silence(tmp_path):
    source = tree(tmp_path / "in", "a/1.jpg", "a/2.jpg", "b/1.jpg")
    save(source / "b/no-extension", picture(), format="PNG")
    for nth in count():
        with one_stale_handle(source, nth) as failed:
            code, _ = in_process(["pack", source, out := tmp_path / str(nth), "--workers", 1])
        if code:
            assert "Stale file handle" in code
        else:
            assert len(contents(out)) + (out / "rejected.csv").read_text().count("Stale") == 4, failed
        if not failed:
            break
    assert len(list(folders.walk(source))) == 4 < nth


def test_a_replacement_that_was_cut_off_keeps_the_old_folder(tmp_path):
    for nth in count():
        root = tree(tmp_path / str(nth), ".data.partial/old/1.jpg")
        with one_stale_handle(root, nth) as failed:
            try:
                storage.recover(root / "data")
            except OSError:
                assert failed
        storage.recover(root / "data")
        assert (root / "data/1.jpg").is_file()
        if not failed:
            break


def test_what_is_not_there(tmp_path):
    file = tree(tmp_path, "a/b/1.jpg", "a/2.jpg") / "a/2.jpg"
    for absent in (tmp_path / "nothing", file / "below", tmp_path / "a\0"):
        assert not disk.exists(absent) and disk.matching(absent) == disk.files_below(absent) == []
    assert disk.files_below(tmp_path) == [file, tmp_path / "a/b/1.jpg"]
    assert disk.matching(tmp_path / "a", "*.jpg") == disk.files_below(file) == [file]


def test_the_source_uses_no_look_up_that_hides_errors():
    hiding = re.compile(r"(?<!entry)\.(exists\(\)|is_file\(\)|is_dir\(\)|r?glob\()|os\.path\.(exists|is)|os\.walk")
    assert [str(path) for path in SOURCE.rglob("*.py") if hiding.search(path.read_text())] == []
