"""The main job in small: draw, pack, train under torchrun, evaluate and embed."""

import shutil
from pathlib import Path

from f2c import api, disk
from f2c.data.synth import synth
from f2c.errors import UserError
from f2c.files import read_json
from f2c.progress import say
from f2c.training.compare import launch
from f2c.training.run import folder

_MARKER = ".demo"
_OUTPUTS = ("photos", "train", "test", "run", "embeddings")


def demo(out: Path, ranks: int) -> None:
    if disk.exists(out) and not disk.exists(out / _MARKER) and (disk.is_file(out) or any(out.iterdir())):
        raise UserError(f"{out} exists and is not an earlier demo. Choose a new or empty folder with --out.")
    photos, train, test, run, embeddings = paths = [out / name for name in _OUTPUTS]
    for path in paths:
        shutil.rmtree(path, ignore_errors=True)
    out.mkdir(parents=True, exist_ok=True)
    (out / _MARKER).touch()

    say("1. Drawing 5,000 people to train on, and 400 others to test on.")
    synth(photos, 5000, 4, as_folders=True)
    synth(test, 400, 5, seed=1)
    say("2. Packing the folders.")
    api.pack(photos, train)
    say("3. Training.")
    launch("demo", [f"data.train={train}", f"data.val={test}", f"out={run}"], ranks)
    say("4. Embedding the test people with the gallery net.")
    rows = api.embed(run, test, embeddings, templates=True, net="gallery")["rows"]

    summary = read_json(run / folder.SUMMARY, folder.VERSION)
    print(f"Verification on unseen identities, {summary['metric']}:")
    print(f"  before training  {summary['score_before']:7.2%}\n  after training   {summary['score']:7.2%}")
    print(f"{rows} templates are in {embeddings}. For the curves: tensorboard --logdir {run}")
