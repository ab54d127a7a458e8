"""Damaged files end in a result or a clear error: never a crash, a hang or a traceback."""

import contextlib
import pickle
import shutil

import lmdb
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Job, f2c, refused, tiny_run

from f2c import load, open_index
from f2c.cli.faults import explain
from f2c.data import alignment, tables
from f2c.data.packing.sources import open_source
from f2c.data.store.dataset import Dataset
from f2c.evaluation.protocols.insightface_bin import read_bin
from f2c.evaluation.protocols.pair_lists import read_pairs
from f2c.images.align import fit
from f2c.images.decode import BadImage, decode, encode
from f2c.training.config import load_config
from f2c.training.run.checkpoint import Checkpoints

PIECES = [
    b"\n",
    b" ",
    b",",
    b'"',
    b"\t",
    b"-1",
    b"9" * 30,
    b"1e999",
    b"nan",
    b"{",
    b"[",
    b"null",
    b"\xff" * 4,
    b"\0" * 4,
]
EDITS = st.lists(
    st.tuples(st.integers(0, 10**6), st.integers(0, 6), st.sampled_from(PIECES) | st.binary(max_size=3)),
    min_size=1,
    max_size=3,
)


def survives(path, original, edits, read):
    data = bytearray(original)
    for place, length, piece in edits:
        place %= min(len(data), 2000) + 1
        data[place : place + length] = piece
    path.write_bytes(data)
    try:
        read(path)
    except Exception as error:
        if explain(error) is None:
            raise
    finally:
        path.write_bytes(original)


def drain(path):
    return list(open_source([path]).contents())


def record(label, body):
    payload = np.array([1, 0, 0, 0, 0, 0], "<u4").tobytes() + np.float32(label).tobytes() + body
    return np.array([0xCED7230A, len(payload)], "<u4").tobytes() + payload


def read_image(path):
    with contextlib.suppress(BadImage):
        fit(decode(path.read_bytes()), (16, 16))


PICTURE = np.arange(192, dtype=np.uint8).reshape(8, 8, 3)
SAMPLES = {
    "list.csv": (b'path,label\na/1.jpg,1\n"b/2 x.jpg",2\nc.jpg,3\n', drain),
    "train.rec": (record(1, b"abcd") + record(2, b"efgh"), drain),
    "train.idx": (b"0\t0\n1\t40\n", lambda path: drain(path.with_suffix(".rec"))),
    "db_kv.txt": (b"a 1\nb 2\n", drain),
    "names.txt": (b'a\n"b, c"\n', lambda path: list(tables.read_names(path))),
    "points.txt": (
        b"a.jpg 38 52 74 52 56 72 42 92 71 92\nb.jpg 9 9 20 9 14 15 10 21 19 21 0.9\n",
        alignment.read_landmarks,
    ),
    "lfw.txt": (b"2\t1\nA\t1\t2\nA\t1\tB\t2\nC\t1\t2\nC\t1\tB\t2\n", read_pairs),
    "calfw.txt": (b"a.jpg 1\nb.jpg 1\nc.jpg 0\nd.jpg 0\n", read_pairs),
    "ytf.txt": (b"1, 1, A/1, A/2, 1\n2, 1, A/1, B/2, 0\n", read_pairs),
    "plain.txt": (b"a.jpg b.jpg 1\na.jpg c.jpg 0\n", read_pairs),
    "set.bin": (pickle.dumps(([np.arange(3, dtype=np.uint8), b"xyz"], [True]), 2), read_bin),
    "config.yaml": (
        b"base: glyphs\nhead: {name: up}\ndata:\n  size: 32\n  val: [a, {data: b}]\n",
        lambda p: load_config(str(p)),
    ),
    "image.jpg": (encode(PICTURE, lossy=True), read_image),
    "image.png": (encode(PICTURE, lossy=False), read_image),
}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    root = tmp_path_factory.mktemp("samples")
    (root / "db").mkdir()
    with lmdb.open(str(root / "db")) as environment, environment.begin(write=True) as transaction:
        transaction.cursor().putmulti([(b"a", b"\x0a\x01x"), (b"b", b"\x22\x01y")])
    paths = {name: root / ("db" if "kv" in name else "") / name for name in SAMPLES}
    for name, path in paths.items():
        path.write_bytes(SAMPLES[name][0])
    for name, path in paths.items():
        SAMPLES[name][1](path)
    return paths


@pytest.mark.parametrize("name", SAMPLES)
@given(edits=EDITS)
def test_mutated_input(samples, name, edits):
    survives(samples[name], SAMPLES[name][0], edits, SAMPLES[name][1])


@pytest.fixture(scope="module")
def stored(faces, tmp_path_factory):
    root = tmp_path_factory.mktemp("stored")
    shutil.copytree(faces / "val", root / "data")
    f2c(*tiny_run(faces, root / "run", "train.images=24"))
    f2c("embed", root / "run", root / "data", root / "embeddings", "--templates")
    f2c("index", root / "embeddings", root / "index")
    return root


def use_dataset(path):
    Dataset(path.parent).verify()
    Dataset(path.parent).describe()


STORED = {
    **dict.fromkeys(["data/dataset.json", "data/labels.npy", "data/starts.npy", "data/names.npy"], use_dataset),
    **dict.fromkeys(["index/index.json", "index/items.csv"], lambda path: open_index(path.parent).search(np.ones(16))),
    "run/model.safetensors": load,
    "run/checkpoints/step-0000000001/rank00000-of-1.json": lambda path: Checkpoints(path.parents[1]).latest(),
}


@pytest.mark.parametrize("name", STORED)
@given(edits=EDITS)
def test_mutated_stored_files(stored, name, edits):
    survives(stored / name, (stored / name).read_bytes(), edits, STORED[name])


def check_damage(faces, root):
    """In a process of its own, since the failure to guard against is a SIGBUS or an abort."""
    whole = (faces / "val/data.mdb").read_bytes()
    zeroed = [
        whole[:start] + bytes(length) + whole[start + length :]
        for start, length in ((0, len(whole)), (len(whole) // 2, 4096))
    ]
    zeroed += [whole[:start].ljust(len(whole), b"\0") for start in (4096, 8192, 3 * 4096, len(whole) // 2)]
    truncated = [whole[:size] for size in (0, 100, 4096, 8192, len(whole) // 2, len(whole) - 1)]
    for number, content in enumerate([*zeroed, *truncated, (faces / "train/data.mdb").read_bytes()]):
        copy = shutil.copytree(faces / "val", root / str(number))
        (copy / "data.mdb").write_bytes(content)
        assert "pack it again" in refused("info", copy, "--verify")
        if number % 4 == 1:  # a lost page, a lost end and a short file, as a worker meets them
            assert "pack it again" in refused(
                *tiny_run(faces, root / f"run{number}", f"data.train={copy}", "data.workers=1")
            )


def test_damaged_lmdb(faces, tmp_path):
    Job(1, tmp_path / "log", check_damage, faces, tmp_path).succeed()


@pytest.mark.parametrize("name", ["labels.npy", "members.npy", "checksums.npy", "paths.txt"])
def test_an_index_from_another_dataset(faces, tmp_path, name):
    copy = shutil.copytree(faces / "val", tmp_path / "copy")
    shutil.copy(faces / "train" / name, copy)
    assert name in refused("info", copy, "--verify")


def test_nccl_keeps_its_cause():
    assert "Duplicate GPU" in explain(RuntimeError("NCCL error: invalid usage\nLast error:\nDuplicate GPU"))
    assert "lost another rank" in explain(RuntimeError("NCCL error: remote process exited"))
