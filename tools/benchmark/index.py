"""Changing and searching an index, from the shell and from Python, on made-up templates of 128 dimensions."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np

import f2c
from f2c.files import write_json, write_table
from f2c.search.vectors import unit

if TYPE_CHECKING:  # it needs faiss, which the rows for a GPU do not
    from f2c.api.index import OpenIndex

DIM, STRANGERS = 128, 1000
SCRIPT = {
    "build": "staff index",
    "add ten": "new index --add",
    "calibrate": "index --calibrate strangers",
    "remove one": "index --remove staff_7",
}


def _cpu_seconds(work: Callable[[], object]) -> float:
    def now() -> float:
        return time.process_time() + os.times().children_user + os.times().children_system

    began = now()
    work()
    return round(now() - began, 4)


def people(title: str, count: int) -> dict[str, np.ndarray]:
    vectors = unit(np.random.default_rng(list(title.encode())).standard_normal((count, DIM), np.float32))
    return {f"{title}_{number}": vector for number, vector in enumerate(vectors)}


def store(folder: Path, some: dict[str, np.ndarray], templates: bool = True) -> None:
    """In the first format of `f2c embed`, which every release reads."""
    folder.mkdir()
    np.save(folder / "embeddings.npy", np.array(list(some.values())))
    write_table(folder / "items.csv", ("path", "identity"), (("" if templates else f"{n}.jpg", n) for n in some))
    write_json(folder / "embeddings.json", {"version": 1, "rows": len(some), "dim": DIM, "fingerprint": "none"})


def _calls(index: "OpenIndex", strangers: dict[str, np.ndarray]) -> dict[str, float]:
    """Each change is followed by a search, which may have to read the folder again."""
    probe = np.ones(DIM)
    calls = {
        "enrol one": lambda: (index.enrol(None, {"Ann": probe}), index.search(probe)),
        "update one": lambda: (index.enrol(None, {"Ann": probe}), index.search(probe)),
        "calibrate": lambda: index.calibrate(None, strangers),
        "identify one": lambda: index.identify(None, probe),
        "verify": lambda: index.verify(None, probe, probe),
        "remove one": lambda: (index.remove("Ann"), index.search(probe)),
    }
    return {name: _cpu_seconds(call) for name, call in calls.items()}


def _of_size(entries: int) -> dict:
    staff, strangers, built = people("staff", entries), people("stranger", STRANGERS), []
    for name, some in (("staff", staff), ("new", people("new", 10)), ("strangers", strangers)):
        store(Path(name), some, templates=some is not strangers)
    command, run = [sys.executable, "-m", "f2c", "index"], partial(subprocess.run, check=True, capture_output=True)
    shell = {name: _cpu_seconds(partial(run, command + line.split())) for name, line in SCRIPT.items()}
    building = {"build": _cpu_seconds(lambda: built.append(f2c.build_index(None, staff)))}
    in_memory = building | _calls(built[0], strangers) | {"save": _cpu_seconds(lambda: built[0].save("saved"))}
    return {"shell": shell, "in memory": in_memory, "in a folder": _calls(f2c.open_index("index"), strangers)}


def index_changes(work: Path) -> dict:
    """CPU seconds on 1,000 and on 1M entries. A command's include its start-up."""
    f2c.build_index(None, people("imports", 1))
    results = {}
    for entries in (1000, 10**6):
        with TemporaryDirectory(dir=work.resolve()) as folder, chdir(folder):
            results[f"{entries} entries"] = _of_size(entries)
    return results


ROWS = [index_changes]
