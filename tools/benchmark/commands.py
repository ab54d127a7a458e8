"""Every command and Python call, as a user calls it."""

import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import f2c

_RUN = "glyphs data.train=data data.val=data-val train.images=20000 train.validations=1"
_PHOTO = "photos/s5-00000001/0000.jpg"
SCRIPT = {
    "synth": "synth photos --identities {identities} --images-per-identity 7 --size 48 --seed 5 --folders",
    "unknown": "synth unknown --identities 200 --images-per-identity 2 --seed 6",
    "pack": "pack photos data --size 32 --holdout 0.1",
    "info": "info data --verify",
    "doctor": f"doctor {_RUN}",
    "plan": f"plan {_RUN}",
    "train": f"train {_RUN} out=run",
    "compare": f"compare glyphs glyphs,head.name=partial_fc {_RUN.removeprefix('glyphs')} --out compared",
    "eval": "eval run data-val --report report.html",
    "against": "eval run data-val --against compared/glyphs",
    "gallery": "eval run data-val --gallery enrolled",
    "export": "export run model.onnx",
    "embed": "embed run photos gallery",
    "strangers": "embed model.onnx unknown strangers",
    "index": "index gallery index",
    "calibrate": "index index --calibrate strangers",
    "search": f"search run index {_PHOTO}",
    "audit": "audit run data --test data-val",
}
ENROLLED = "synth enrolled --identities {identities} --images-per-identity 1 --seed 5"
# The same through Python, in one process that has imported torch.
CALLS = {
    "pack": lambda: f2c.pack("photos", "py-data", size=32, holdout=0.1),
    "open_dataset, and 400 images": lambda: list(islice(f2c.open_dataset("data"), 400)),
    "train": lambda: f2c.train("glyphs", [*_RUN.split()[1:], "out=py-run"]),
    "evaluate": lambda: f2c.evaluate("run", "data-val"),
    "embed": lambda: f2c.embed("run", "data", "py-gallery"),
    "export": lambda: f2c.export("run", "py-model.onnx"),
    "load, open_index and identify": lambda: f2c.open_index("index").identify(f2c.load("run"), _PHOTO),
}


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return round(time.perf_counter() - began, 1)


def _run(line: str) -> None:
    finished = subprocess.run([sys.executable, "-m", "f2c", *line.split()], stdout=subprocess.DEVNULL)
    if not line.startswith("doctor"):  # which may find the machine unfit
        finished.check_returncode()


def commands(work: Path) -> dict:
    """Seconds for each command, start-up included, and for each Python call, on 490 and on 210,000 JPEG files."""
    results = {}
    for identities in (70, 30_000):
        with TemporaryDirectory(dir=work.resolve()) as folder, chdir(folder):
            _run(ENROLLED.format(identities=identities))
            shell = {name: timed(partial(_run, line.format(identities=identities))) for name, line in SCRIPT.items()}
            results[f"{7 * identities} images"] = {"shell": shell, "python": {n: timed(c) for n, c in CALLS.items()}}
    return results


ROWS = [commands]
