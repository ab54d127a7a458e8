"""The one way in which f2c stores things.

A writer prepares its files out of sight and then renames them into place, so they appear whole or not at all, with
the permissions and owner of what they replace. Writers of one folder take turns, by a lock. Readers take no lock, so
read-only folders work: they open everything at once, and start again if the folder changed meanwhile.

Several outputs are replaced together under a journal. If the writer is killed before the last one is in place, the
next command that opens any of them puts all the old ones back.
"""

import errno
import fcntl
import glob
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import AcquireReturnProxy, FileLock, SoftFileLease, Timeout

from f2c import disk
from f2c.errors import UserError

_LEASE_SECONDS = 60.0
_RENAMING_SECONDS = 1.0  # a writer that takes longer over its renames may be dead
_OUTPUTS_FILE = "outputs.json"  # in a staging directory: all the outputs that are staged with it


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _copy_access(old: Path, new: Path) -> None:
    """Owner, group, mode and access lists, if `old` exists."""
    if not disk.exists(old):
        return
    status = old.stat()
    with suppress(PermissionError):  # a member may choose the group, and only root the owner
        os.chown(new, -1, status.st_gid)
        os.chown(new, status.st_uid, -1)
    shutil.copystat(old, new)
    with suppress(PermissionError):
        os.utime(new)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """A failed write does not say which file it was for."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


@contextmanager
def atomic_file(path: Path, like: Path | None = None) -> Iterator[Path]:
    """Yield a path to write, which replaces `path` once it is on disk. A new file gets the permissions of `like`."""
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    model = target if disk.exists(target) else like
    _remove_abandoned_files(target)
    try:
        with _naming(path):
            partial.touch(0o600 if model else 0o666)
            with open(partial, "r+b") as liveness_lock:
                with suppress(OSError):  # on a mount without locks, no file counts as abandoned
                    fcntl.flock(liveness_lock, fcntl.LOCK_EX)
                yield partial
                if model:
                    _copy_access(model, partial)
                _sync(partial)
                partial.replace(target)
            _sync(target.parent)
    finally:
        partial.unlink(missing_ok=True)


def _remove_abandoned_files(target: Path) -> None:
    """Delete the temporary files of killed writers of `target`. A live writer holds a lock on its own."""
    with suppress(PermissionError):  # a directory may be writable and not readable
        for path in disk.matching(target.parent, f".{glob.escape(target.name)}.????????.partial"):
            with suppress(OSError), open(path, "r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()


def remove_partial_files(folder: Path) -> None:
    """Those that a killed writer left. The caller holds the folder's lock."""
    for path in disk.matching(folder, ".*.????????.partial"):
        path.unlink()


def _acquire(lock_file: Path, patience: float) -> AcquireReturnProxy:
    """Some cluster mounts have no locks. There a writer holds a lease, which runs out soon after it has died."""
    try:
        return FileLock(lock_file, mode=0o666, fallback_to_soft=False).acquire(timeout=patience)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
    lease = SoftFileLease(lock_file.with_suffix(".lease"), lease_duration=_LEASE_SECONDS)
    return lease.acquire(timeout=patience + 1.5 * _LEASE_SECONDS)


@contextmanager
def locked(folder: Path, patience: float = 0, lock_file: Path | None = None) -> Iterator[None]:
    """Be the only writer of `folder`, waiting up to `patience` seconds. The lock ends with the process.

    The lock file is beside the folder, which may be replaced. It stays, since other writers may be waiting on it.
    """
    target = folder.resolve()
    lock_file = lock_file or target.with_name(f".{target.name}.lock")
    lock_file.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = _acquire(lock_file, patience)
    except Timeout:
        raise UserError(f"Another job is writing {folder}. Wait for it, or choose another folder.") from None
    with held:
        try:
            yield
        finally:
            if not disk.exists(target):  # nothing was made; filelock's waiters notice that their file has gone
                lock_file.unlink(missing_ok=True)


def _workshop(output: Path) -> Path:
    """Where its `new` version is prepared, and its `old` one is set aside."""
    target = output.resolve()
    return target.with_name(f".{target.name}.partial")


def _journal(output: Path) -> Path:
    """It exists while `output` is being renamed, and lists all that changes with it. The workshop is private."""
    return _workshop(output).with_suffix(".journal")


def _make_relative(outputs: Sequence[Path], target: Path) -> list[str]:
    """Return `outputs` relative to the directory of `target`, which may be moved."""
    return [os.path.relpath(output, target.parent) for output in outputs]


def _write_journal(target: Path, group: Sequence[Path], keep_others: bool) -> None:
    draft = _workshop(target) / "journal"
    draft.write_text(json.dumps([_make_relative(group, target), keep_others]))
    _sync(draft)
    draft.rename(_journal(target))
    _sync(target.parent)


def _read_journal(target: Path) -> tuple[list[Path], bool] | None:
    if not disk.exists(_journal(target)):
        return None
    outputs, keep_others = json.loads(_journal(target).read_bytes())
    return [(target.parent / output).resolve() for output in outputs], keep_others


def _group(target: Path) -> list[Path]:
    """The outputs of the replacement that `target` is in the middle of, or else `target` alone."""
    journal = _read_journal(target)
    others = (
        [output for output in journal[0] if output != target and _read_journal(output) == journal] if journal else []
    )
    return [target, *others]


def _is_unfinished(group: Sequence[Path]) -> bool:
    """A replacement counts from the moment when its last output is in place."""
    return any(disk.exists(_workshop(target) / "new") for target in group)


def _conclude(group: Sequence[Path], keep_others: bool) -> None:
    """Undo an unfinished replacement, or clear up after a finished one. If this is cut off, it can be done again."""
    unfinished = _is_unfinished(group)
    for target in group:
        old, new, journal = _workshop(target) / "old", _workshop(target) / "new", _read_journal(target)
        if journal and unfinished and disk.exists(target) and not disk.exists(new):
            target.rename(new)
        if disk.exists(old) and not disk.exists(target):
            old.rename(target)
        for entry in disk.matching(old) if (journal[1] if journal else keep_others) else ():
            if not disk.exists(target / entry.name):
                entry.rename(target / entry.name)
    for target in (target for target in group if disk.exists(_journal(target))):
        _sync(target.parent)
        _journal(target).unlink()
    for target in reversed(group):  # the first lists the others
        shutil.rmtree(_workshop(target), ignore_errors=True)


def _list_staged_companions(target: Path) -> list[Path]:
    """Return the other outputs of the job that last staged `target`, if their staging directories still exist."""
    try:
        paths = json.loads((_workshop(target) / _OUTPUTS_FILE).read_bytes())
    except (FileNotFoundError, ValueError):  # there is no such job, or it was killed before it staged another output
        return []
    outputs = {(target.parent / path).resolve() for path in paths} - {target}
    return [output for output in outputs if disk.exists(_workshop(output))]


def recover(folder: Path, keep_others: bool = True) -> None:
    """Conclude a replacement of `folder` that was cut off, with all its other outputs. The caller holds the lock."""
    target = folder.resolve()
    with ExitStack() as stack:
        for other in _group(target)[1:]:
            stack.enter_context(locked(other, _RENAMING_SECONDS))
        for other in _list_staged_companions(target):
            if not disk.exists(_journal(other)):
                with suppress(UserError), locked(other):  # a live writer holds the lock
                    _conclude([other], keep_others)
        _conclude(_group(target), keep_others)


def _make_durable(new: Path, target: Path, like: Path | None) -> None:
    for path in filter(disk.is_file, disk.matching(new)):
        _copy_access(target / path.name, path)
        _sync(path)
    _copy_access(target if disk.exists(target) else like or target, new)
    _sync(new)


@contextmanager
def replacing_together(
    outputs: Sequence[Path], keep_others: bool = True, like: Path | None = None
) -> Iterator[list[Path]]:
    """Yield a path for each output, at which to make a file or a folder. Then all are replaced, or none is.

    The caller holds the lock. With `keep_others`, whatever else has been put in a folder stays in it. A new output
    gets the permissions of `like`.
    """
    targets = [output.resolve() for output in outputs]
    for output, target in zip(outputs, targets, strict=True):
        if target.is_mount():
            raise UserError(f"{output} is a mount point, which cannot be replaced in one step. Choose a folder in it.")
        _conclude(_group(target), keep_others)
    try:
        with _naming(outputs[0]):
            for target in targets:
                _workshop(target).mkdir(0o700)
                (_workshop(target) / _OUTPUTS_FILE).write_text(json.dumps(_make_relative(targets, target)))
            yield [_workshop(target) / "new" for target in targets]
            for target in targets:
                _make_durable(_workshop(target) / "new", target, like)
            for target in targets:
                _write_journal(target, targets, keep_others)
            for target in targets:
                if disk.exists(target):
                    target.rename(_workshop(target) / "old")
                (_workshop(target) / "new").rename(target)
    finally:
        with suppress(OSError):  # the outcome is decided, and the next command concludes what is left
            _conclude(targets, keep_others)


@contextmanager
def replacing(folder: Path, keep_others: bool = True, like: Path | None = None) -> Iterator[Path]:
    """`replacing_together`, for one folder. The caller holds the lock, and has called `recover`."""
    with replacing_together([folder], keep_others, like) as (new,):
        new.mkdir()
        yield new


@contextmanager
def atomic_folders(
    folders: Sequence[Path], marker: str, overwrite: bool = False, keep_others: bool = True, like: Path | None = None
) -> Iterator[list[Path]]:
    """`replacing_together`, under the locks. Only a folder of the kind being written, with `marker`, is overwritten."""
    with ExitStack() as stack:
        for folder in folders:
            stack.enter_context(locked(folder))
            recover(folder, keep_others)
            if disk.is_file(folder) or disk.matching(folder):
                if not disk.exists(folder / marker):
                    raise UserError(f"{folder} exists and holds something else. Choose a new or empty folder.")
                if not overwrite:
                    raise UserError(f"{folder} already exists. Choose another folder, or pass --overwrite.")
        new_folders = stack.enter_context(replacing_together(folders, keep_others, like))
        for new in new_folders:
            new.mkdir()
        yield new_folders


@contextmanager
def atomic_folder(
    folder: Path, marker: str, overwrite: bool = False, keep_others: bool = True, like: Path | None = None
) -> Iterator[Path]:
    """`atomic_folders`, for one."""
    with atomic_folders([folder], marker, overwrite, keep_others, like) as (new,):
        yield new


def _is_renaming(folder: Path) -> bool:
    return folder.resolve().name != "" and disk.exists(_journal(folder))


def settle(folder: Path) -> None:
    """For a reader: wait while a writer renames `folder`, and recover it if that writer was killed."""
    deadline = time.monotonic() + _RENAMING_SECONDS
    while _is_renaming(folder) and time.monotonic() < deadline:
        time.sleep(0.01)
    if not _is_renaming(folder):
        return
    try:
        with locked(folder, _LEASE_SECONDS):
            recover(folder)
    except (UserError, OSError) as error:
        if len(_group(folder.resolve())) > 1:  # one folder alone is whole, or else absent
            raise UserError(
                f"A job stopped while it replaced {folder}, which cannot be put in order now ({error}). Nothing is "
                "lost. Run the command again, as a user who may write there."
            ) from None


def stamp(folder: Path, manifest: str) -> tuple[int, int] | None:
    """It tells a stored folder's versions apart, since every change gives it a new manifest."""
    for _ in range(2):  # a writer may start its renames just after `settle`
        settle(folder)
        with suppress(FileNotFoundError, NotADirectoryError):
            status = (folder / manifest).stat()
            return status.st_ino, status.st_ctime_ns
    return None


def read_whole[T](folder: Path, manifest: str, read: Callable[[], T]) -> T:
    """What `read` makes of one version of `folder`, though a writer may be replacing it."""
    while True:
        before = stamp(folder, manifest)
        try:
            result = read()
        except (UserError, OSError):
            if stamp(folder, manifest) == before:
                raise
        else:
            if stamp(folder, manifest) == before:
                return result
