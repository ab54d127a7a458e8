"""Asking what is on disk, in a way that raises an error if the disk does not answer.

pathlib's `exists`, `is_file`, `is_dir` and `glob` take any error to mean that nothing is there. After one stale handle
on a network mount, a checkpoint would seem to be missing, and a run would start again over it.
"""

import fnmatch
import os
import stat
from pathlib import Path

_NOT_THERE = (FileNotFoundError, NotADirectoryError, ValueError)  # the last is for a name that no file can have


def _mode(path: Path) -> int:
    try:
        return os.stat(path).st_mode
    except _NOT_THERE:
        return 0


def exists(path: Path) -> bool:
    return _mode(path) != 0


def is_file(path: Path) -> bool:
    return stat.S_ISREG(_mode(path))


def is_folder(path: Path) -> bool:
    return stat.S_ISDIR(_mode(path))


def matching(folder: Path, pattern: str = "*") -> list[Path]:
    """The entries of `folder` whose names match a shell `pattern`, in order; none if there is no such folder."""
    try:
        names = os.listdir(folder)
    except _NOT_THERE:
        return []
    return [folder / name for name in sorted(fnmatch.filter(names, pattern))]


def files_below(path: Path) -> list[Path]:
    """The files at any depth in a folder, or `path` itself if it is a file. Links to folders are not followed."""
    files = [path] if is_file(path) else []
    for entry in matching(path):
        if is_file(entry) or not stat.S_ISLNK(entry.lstat().st_mode):
            files += files_below(entry)
    return files
