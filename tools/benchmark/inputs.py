"""The data path, and the commands around it."""

import io
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import psutil
import torch
from PIL import Image

import f2c
from f2c import distributed
from f2c.allocator import reuse_freed_memory
from f2c.data.batching.augment import Augment
from f2c.data.batching.loader import Loader
from f2c.data.batching.sampling import Mix, Sampler
from f2c.data.parallel import parallel_map
from f2c.data.store import writer
from f2c.data.store.corpus import Corpus
from f2c.data.store.dataset import Dataset
from f2c.data.synth import synth
from f2c.images.decode import encode
from f2c.images.preprocess import Preprocess
from f2c.training.assembly import build, model_spec, open_corpus
from f2c.training.config import load_config
from tools.benchmark.harness import DEVICE, Step, race, ratio, resident
from tools.benchmark.steps import faces, fill


def _imdecode(records: list[bytes]) -> None:
    for record in records:
        cv2.imdecode(np.frombuffer(record, np.uint8), cv2.IMREAD_COLOR_RGB)


def _pillow(records: list[bytes]) -> None:
    for record in records:
        np.asarray(Image.open(io.BytesIO(record)))


def _bare_decoding(decoder: Callable[[list[bytes]], None], path: Path) -> Step:
    return partial(decoder, Dataset(path).read_many(range(2048)))


def _worker(path: Path) -> Step:
    reuse_freed_memory()
    loader = Loader(Sampler(Corpus([Dataset(path)]), Mix("partners", 0.5), 128, 0), Preprocess((112, 112)), Augment())
    steps = iter(range(10**6))

    def step() -> None:
        for number in islice(steps, 8):
            loader.read(number)

    return step


def loader(work: Path) -> dict:
    """What one worker does for 2,048 112x112 JPEGs, against bare decoding by Pillow and by OpenCV."""
    bare = {
        name: partial(_bare_decoding, how, faces(work)) for name, how in (("pillow", _pillow), ("opencv", _imdecode))
    }
    results = race({"loader": partial(_worker, faces(work))} | bare)
    return results | {"share_of_bare_speed": {name: ratio(results, name, "loader") for name in bare}}


def _decode_files(paths: list[Path]) -> None:
    _pillow([path.read_bytes() for path in paths])


def _bare_pack(folder: Path) -> Step:
    paths = [str(path) for path in folder.glob("*/*.jpg")]
    chunks = [list(map(Path, paths[start : start + 512])) for start in range(0, len(paths), 512)]
    return lambda: {"chunks": len(list(parallel_map(_decode_files, chunks)))}


def _packing(folder: Path, out: Path) -> Step:
    return lambda: {"images": len(f2c.pack(folder, out, overwrite=True))}


def pack(work: Path) -> dict:
    """20,000 112x112 JPEG files, against reading and decoding them on the same cores."""
    if not (work / "photos").exists():
        synth(work / "photos", 1000, 20, size=112, as_folders=True)
    contenders = {
        "pack": partial(_packing, work / "photos", work / "packed"),
        "decode": partial(_bare_pack, work / "photos"),
    }
    results = race(contenders, rounds=3, warm_up=1)
    return results | {"over_decoding": ratio(results, "pack", "decode"), "cores": distributed.cores()}


def _command(*arguments: object) -> Step:
    line = [sys.executable, "-m", "f2c", *map(str, arguments)]
    return lambda: {"exit": subprocess.run(line, check=True, capture_output=True).returncode}


def crowd(work: Path, identities: int) -> Path:
    """Five copies of one small image for each identity: the index is what matters here."""
    path, data = work / f"crowd{identities}", encode(np.zeros((8, 8, 3), np.uint8), lossy=False)
    if not path.exists():
        with writer.create(path) as dataset:
            for start in range(0, identities, 10_000):
                dataset.add([("x", name, data, (8, 8)) for name in map(str, range(start, start + 10_000))] * 5)
    return path


def start_up(work: Path) -> dict:
    """`f2c --help`, and `f2c info` on 20,000 and on 50M images."""
    commands = {"help": ["--help"], "info": ["info", faces(work)], "info_50m": ["info", crowd(work, 10**7)]}
    return {
        name: result["seconds"]
        for name, result in race({n: partial(_command, *a) for n, a in commands.items()}).items()
    }


def _fixed_pool(path: Path, threads: int) -> Step:
    torch.set_num_threads(threads)
    reuse_freed_memory()
    for file in path.iterdir():  # out of the page cache, as most of a large dataset is
        with open(file, "rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    config = load_config("glyphs", [f"data.train={path}", "head.pool_size=10000", "head.depth=3", "data.workers=1"])
    corpus = open_corpus(config)
    learner, loader = build(config, corpus, model_spec(config, corpus), DEVICE)
    batches, _ = loader.batches(DEVICE), fill(learner.head)

    def step() -> dict:
        learner.step(next(batches), 0.1)
        worker = max(resident("RssAnon", child.pid) for child in psutil.Process().children())
        private = {"trainer_private_mb": round(resident("RssAnon") / 1e6), "worker_private_mb": round(worker / 1e6)}
        return private | {"head_bytes": learner.head_bytes()}

    return step


def growth(work: Path) -> dict:
    """`tiny` with a pool of 10,000, on 100,000 identities and on 10M (50M images), read from disk by one worker."""
    record, cores = {}, distributed.cores()
    for name, threads in (("worker_on_its_own_core", max(1, cores - 1)), ("worker_sharing_the_cores", cores)):
        contenders = {str(count): partial(_fixed_pool, crowd(work, count), threads) for count in (10**5, 10**7)}
        results = race(contenders, rounds=9, steps=20)
        record[name] = results | {"slow_down": ratio(results, str(10**7), str(10**5))}
    return record


ROWS = [loader, pack, start_up, growth]
