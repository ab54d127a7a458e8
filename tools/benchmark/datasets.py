"""Changing a large dataset, and packing sets as they are published. Times are CPU seconds, children's included."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import batched
from pathlib import Path

import cv2
import numpy as np
import pyarrow.parquet

import f2c
from f2c.data.packing.repairs import COLUMNS
from f2c.data.store import writer
from f2c.data.synth import cartoons
from f2c.files import write_table
from f2c.images.decode import encode

_PER_PERSON = 20


def _images(count: int, side: int = 112) -> Iterator[tuple[str, str, bytes]]:
    """Path, person and JPEG. A few drawings are repeated, each time with a comment that makes the file its own."""
    rng = np.random.default_rng(0)
    drawn = [encode(face, lossy=True) for face in cartoons.draw(rng.random((64, cartoons.TRAITS)), side, rng)]
    for row in range(count):
        person, jpeg = f"person{row // _PER_PERSON}", drawn[row % len(drawn)]
        yield f"{person}/{row}.jpg", person, jpeg[:20] + b"\xff\xfe\0\x0a" + row.to_bytes(8) + jpeg[20:]


def cpu_race(contenders: dict[str, Callable[[], object]], rounds: int, between: Callable[[], object] = list) -> dict:
    """The median CPU seconds and seconds on the clock of each, as they take turns."""
    times: dict[str, list] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            between()
            began = os.times()
            work()
            spent = np.subtract(os.times(), began)
            times[name].append((spent[:4].sum(), spent[4]))
    between()
    medians = {name: np.median(each, axis=0).round(2).tolist() for name, each in times.items()}
    return {name: {"cpu": cpu, "clock": clock} for name, (cpu, clock) in medians.items()}


def _run(*line: object) -> None:
    subprocess.run(list(map(str, line)), check=True, capture_output=True)


def change(work: Path, images: int = 10**6, side: int = 112, rounds: int = 1) -> dict:
    """Removing, renaming and adding one person, and 1% of repairs, in 1M 112x112 JPEGs, against `cp` and `sync`."""
    data, out, new = work / f"large{images}x{side}", work / "changed", work / "newcomer"
    if not data.exists():
        with writer.create(data) as dataset:
            for chunk in batched(_images(images, side), 512):
                dataset.add((*image, (side, side)) for image in chunk)
    (new / "Zoe").mkdir(parents=True, exist_ok=True)
    (new / "Zoe/1.jpg").write_bytes(next(_images(1, side))[2])
    (work / "remove.txt").write_text("person7\n")
    write_table(work / "rename.csv", COLUMNS, [("rename", "", "person7", "Ann")])
    moves = [("move", path, person, "person0") for path, person, _ in _images(images, 8) if path.endswith("99.jpg")]
    write_table(work / "repairs.csv", COLUMNS, moves)

    def copy() -> None:
        _run("cp", "-r", "--reflink=never", data, out)
        _run("sync", *out.iterdir())

    pack = partial(_run, sys.executable, "-m", "f2c", "pack", data)
    contenders = {
        "cp": copy,
        "remove": partial(pack, out, "--exclude", work / "remove.txt"),
        "rename": partial(pack, out, "--repairs", work / "rename.csv"),
        "add": partial(pack, new, out, "--size", side),
        "repair": partial(pack, out, "--repairs", work / "repairs.csv"),
    }
    results = cpu_race(contenders, rounds, partial(shutil.rmtree, out, ignore_errors=True))
    return results | {"over_cp": {name: round(each["cpu"] / results["cp"]["cpu"], 2) for name, each in results.items()}}


def write_published(folder: Path, count: int) -> None:
    """The same images as a Parquet file, a WebDataset shard, and a folder with a metadata.jsonl."""
    (folder / "files").mkdir(parents=True)
    with tarfile.open(folder / "shard.tar", "w") as tar, open(folder / "files/metadata.jsonl", "w") as listing:
        for row, (_, person, jpeg) in enumerate(_images(count)):
            (folder / f"files/{row}.jpg").write_bytes(jpeg)
            print(note := json.dumps({"file_name": f"{row}.jpg", "label": person}), file=listing)
            for name, content in ((f"{row}.jpg", jpeg), (f"{row}.json", note.encode())):
                (entry := tarfile.TarInfo(name)).size = len(content)
                tar.addfile(entry, io.BytesIO(content))
    rows = [{"image": {"bytes": jpeg, "path": path}, "label": person} for path, person, jpeg in _images(count)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "table.parquet", row_group_size=100)


def _read_parquet(path: Path) -> Iterator[bytes]:
    for batch in pyarrow.parquet.ParquetFile(path).iter_batches(100, use_threads=False):
        yield from (row["image"]["bytes"] for row in batch.to_pylist())


def _read_shard(path: Path) -> Iterator[bytes]:
    with tarfile.open(path) as tar:
        for entry in tar:
            content = tar.extractfile(entry).read()
            if entry.name.endswith(".json"):
                json.loads(content)
            else:
                yield content


def _read_files(folder: Path) -> Iterator[bytes]:
    with open(folder / "metadata.jsonl") as listing:
        yield from ((folder / json.loads(line)["file_name"]).read_bytes() for line in listing)


def _decode_all(read: Callable[[Path], Iterator[bytes]], path: Path) -> None:
    for data in read(path):
        cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)


def published(work: Path, count: int = 10_000, rounds: int = 3) -> dict:
    """Packing 10,000 112x112 JPEGs from Parquet, a shard and metadata.jsonl, against reading and OpenCV decoding."""
    folder, record = work / f"published{count}", {}
    if not folder.exists():
        write_published(folder, count)
    for name, read in (("table.parquet", _read_parquet), ("shard.tar", _read_shard), ("files", _read_files)):
        pack = partial(f2c.pack, folder / name, work / "packed", overwrite=True, workers=1)
        results = cpu_race({"pack": pack, "bare": partial(_decode_all, read, folder / name)}, rounds)
        record[name] = results | {"share_of_bare_speed": round(results["bare"]["cpu"] / results["pack"]["cpu"], 2)}
    return record


ROWS = [change, published]
