"""Ways to run f2c: in this process, as ranks forked from a warm server, and under torchrun."""

import contextlib
import io
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import time
import warnings
import zlib
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from f2c import cli
from f2c.data.store.dataset import Dataset
from f2c.files import write_table

HEADS = {
    "f2c": ["head.name=f2c", "head.scheme=partners", "head.margin.scale=auto"],
    "probes": ["head.scheme=probes"],
    "flat": ["head.depth=3"],
    "published": ["head.scheme=published", "head.depth=2", "head.margin.name=adaface", "head.margin.scale=auto"],
    "softmax": ["head.name=softmax"],
    "partial_fc": ["head.name=partial_fc", "head.sample_rate=0.5", "head.lr=0.001", "head.margin.scale=16"],
    "sub_center": ["head.name=sub_center"],
    "center": ["head.name=center"],
    "contrastive": ["head.name=contrastive"],
    "up": ["head.name=up"],
}
CPU_ONLY = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["support", "f2c.training.job", "torch._dynamo"])


KEEP, FULL_RATE = torch.tensor(True), torch.tensor(1.0)


def tiny_run(faces, out, *changes):
    small = ["backbone.dim=16", "train.batch_size=24", "train.images=480", "train.compile=false", "train.validations=2"]
    return ["train", "demo", f"data.train={faces / 'train'}", f"out={out}", *small, *changes]


def run_command(arguments):
    with mock.patch.object(sys, "argv", ["f2c", *map(str, arguments)]):
        cli.main()


def in_process(arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed, pytest.raises(SystemExit) as stop:
        run_command(arguments)
    return stop.value.code, printed.getvalue()


def f2c(*arguments):
    """What a command that must succeed prints."""
    code, printed = in_process(arguments)
    assert not code, code
    return json.loads(printed) if "--json" in arguments else printed


def status(*arguments):
    return in_process(arguments)[0] or 0


def refused(*arguments):
    """The message of a command that must fail without a traceback."""
    code, _ = in_process(arguments)
    assert isinstance(code, str) and code.startswith("Error: "), code
    return code


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank(environment, log, function, arguments):
    os.environ.update(environment)
    torch.set_num_threads(1)
    warnings.simplefilter("error")
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    function(*arguments)


class Job:
    """Real processes on loopback, with torchrun's environment but without its seconds of start-up."""

    def __init__(self, ranks, log, function, *arguments):
        self.log = log
        shared = CPU_ONLY | {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        self.processes = [
            _SERVER.Process(target=_rank, args=(shared | {"RANK": str(rank)}, log, function, arguments))
            for rank in range(ranks)
        ]
        for process in self.processes:
            process.start()

    def kill(self):
        for process in self.processes:
            process.kill()
        self.wait()

    def wait(self, seconds=180):
        deadline = time.monotonic() + seconds
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        codes = [process.exitcode for process in self.processes]
        for process in self.processes:
            process.kill()
        return codes

    def succeed(self):
        assert not any(code != 0 for code in self.wait()), self.log.read_text()
        return self.log.read_text()


def command(ranks, log, *arguments):
    return Job(ranks, log, run_command, arguments)


def torchrun(options, arguments, log):
    with open(log, "a") as file:
        line = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *options, "-m", "f2c"]
        return subprocess.Popen([*line, *map(str, arguments)], stdout=file, stderr=file, env=os.environ | CPU_ONLY)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.002)


def final_state(run, step=None):
    """A run's newest checkpoint, with its shards put together."""
    folder = run / "checkpoints" / f"step-{step:010d}" if step else max((run / "checkpoints").iterdir())
    state = {}
    for part in map(safetensors.torch.load_file, sorted(folder.glob("rank*.safetensors"))):
        state |= {key: torch.cat([state[key], tensor]) if key in state else tensor for key, tensor in part.items()}
    return state


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def picture(width=32, height=32, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(40, 216, (4, 4, 3), np.uint8)).resize((width, height))


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def contents(path):
    data = Dataset(path)
    return [(data.paths[i], data.names[data.labels[i]], data.read(i)) for i in range(len(data))]


def tree(root, *paths):
    """A folder with a different picture at each of `paths`."""
    for path in paths:
        save(root / path, picture(seed=zlib.crc32(f"{root.name}/{path}".encode())))
    return root


def people(dataset):
    """Each identity's number of images."""
    return dict(Counter(identity for _, identity, _ in contents(dataset)))


def stored_embeddings(folder, vectors, names, templates=False):
    """A folder as `f2c embed` writes it."""
    folder.mkdir()
    vectors = np.array(vectors, "f4")
    np.save(folder / "embeddings.npy", vectors / np.linalg.norm(vectors, axis=1, keepdims=True))
    write_table(
        folder / "items.csv",
        ("path", "identity"),
        [("" if templates else f"{n}/{i}.jpg", n) for i, n in enumerate(names)],
    )
    manifest = {"version": 1, "rows": len(names), "dim": vectors.shape[1], "fingerprint": "made up"}
    (folder / "embeddings.json").write_text(json.dumps(manifest))
    return folder
