"""What goes wrong on clusters, with stand-ins for drivers and mounts, and with nodes in network namespaces."""

import errno
import fcntl
import json
import os
import shutil
import subprocess
import sys
import time
import uuid
from functools import partial
from pathlib import Path
from unittest import mock

import lmdb
import numpy as np
import pytest
import torch
from support import CPU_ONLY, Job, command, f2c, in_process, refused, run_command, status, tiny_run
from torch import nn

from f2c import disk, distributed, storage
from f2c.data.store.corpus import Corpus
from f2c.doctor import machine
from f2c.heads import Batch
from f2c.heads.base import SGD
from f2c.heads.partial_fc import PartialFC, PartialFCConfig
from f2c.search import vectors
from f2c.search.embeddings import read_embeddings
from f2c.training import assembly, plan
from f2c.training.config import load_config
from tools.dry_run import META, outline

ROOT = Path(__file__).parents[2]


def test_gpus_that_cuda_cannot_use_are_an_error(faces, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    for arguments in (tiny_run(faces, tmp_path), ["doctor"]):
        assert "driver is too old" in refused(*arguments)


@pytest.mark.parametrize("ranks", [8, 64, 256])
def test_partial_fc_keeps_its_rate_on_many_ranks(ranks):
    config = load_config(
        "webface42m", ["head.name=partial_fc", "backbone.name=tiny", f"train.batch_size={128 * ranks}"]
    )
    with outline(config, 2_000_000, ranks) as (learner, batch):
        assert learner.head.stage(batch).count / len(learner.head.weights) == pytest.approx(0.1, abs=0.001)


def test_a_positive_that_does_not_fit_is_still_scored_and_moves_no_other_class():
    with distributed.pretending(16), mock.patch.object(distributed, "gather", lambda rows: torch.arange(128)):
        head = PartialFC(4, 16 * 200, PartialFCConfig(), SGD())
        step = head.stage(Batch(None, torch.arange(8)))  # every label is this rank's
    own = step.own.flatten()
    assert (own >= 0).sum() == step.count < 128 and step.sample[own[own >= 0]].equal(torch.arange(128)[own >= 0])
    torch.testing.assert_close(step.positives.flatten(0, 1), nn.functional.normalize(head.weights[:128]))


def test_sync_bn_leaves_the_gallery_net_alone(faces):
    config = load_config("demo", [f"data.train={faces / 'train'}", "train.sync_bn=true"])
    corpus = assembly.open_corpus(config)
    nets = assembly.build(config, corpus, assembly.model_spec(config, corpus), META)[0].nets
    assert {name: sum(isinstance(m, nn.SyncBatchNorm) for m in net.modules()) for name, net in nets.items()} == {
        "probe": 5,
        "gallery": 0,
    }


def test_the_plans_trial_has_one_ranks_shard_of_the_identities_asked_for(faces, monkeypatch):
    built = []
    monkeypatch.setattr(plan, "build", lambda *arguments: built.append(assembly.build(*arguments)) or built[-1])
    monkeypatch.setattr(plan, "_TRIAL_SECONDS", 0.1)
    f2c("plan", "demo", f"data.train={faces / 'train'}", "head.name=partial_fc", "--ranks", 8, "--identities", 80_000)
    assert len(built[0][0].head.weights) == 10_000 and not distributed.joined()


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_mount_without_locks_trains_and_still_keeps_out_a_second_writer(faces, tmp_path, monkeypatch, code):
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(code, os.strerror(code))))
    monkeypatch.setattr(storage, "_LEASE_SECONDS", 0.6)
    f2c(*tiny_run(faces, tmp_path / "run", "train.images=48"))
    with storage.locked(tmp_path / "index"):
        assert "Another job" in refused("embed", tmp_path / "run", faces / "val", tmp_path / "index")
    f2c("embed", tmp_path / "run", faces / "val", tmp_path / "index")


def test_only_reading_in_order_reads_ahead(trained, faces, tmp_path):
    data = shutil.copytree(faces / "train", tmp_path / "train")
    for arguments, ahead in (
        (["embed", trained, data, tmp_path / "out"], True),
        (["info", shutil.copytree(data, tmp_path / "a"), "--verify"], True),
        (tiny_run(faces, tmp_path / "run", f"data.train={shutil.copytree(data, tmp_path / 'b')}"), False),
    ):
        with mock.patch.object(lmdb, "open", wraps=lmdb.open) as opened:
            f2c(*arguments)
        assert {call.kwargs["readahead"] for call in opened.call_args_list} == {ahead}


@pytest.mark.parametrize("options", [[], ["--templates"]])
def test_ranks_write_their_own_parts_of_the_embeddings(trained, faces, tmp_path, options):
    photos = shutil.copytree(faces / "folders", tmp_path / "photos")
    for broken in (photos / "s1-00000030/0002.jpg", *(photos / "s1-00000007").iterdir()):
        broken.write_bytes(b"not an image")
    f2c("embed", trained, photos, tmp_path / "one", *options)
    command(3, tmp_path / "log", "embed", trained, photos, tmp_path / "three", *options).succeed()
    one, three = read_embeddings(tmp_path / "one"), read_embeddings(tmp_path / "three")
    assert one.items == three.items and len(one.items) == (39 if options else 194)
    np.testing.assert_allclose(one.vectors, three.vectors, atol=1e-5)
    assert sorted(os.listdir(tmp_path / "one")) == sorted(os.listdir(tmp_path / "three"))


def test_ranks_audit_as_one_does(trained, faces, tmp_path):
    photos = shutil.copytree(faces / "folders", tmp_path / "photos")
    shutil.copy(photos / "s1-00000001/0000.jpg", photos / "s1-00000038/copy.jpg")
    f2c("audit", trained, photos, "--out", tmp_path / "one")
    command(2, tmp_path / "log", "audit", trained, photos, "--out", tmp_path / "two").succeed()
    listed = [(tmp_path / name / "exclude.csv").read_text() for name in ("one", "two")]
    assert listed[0] == listed[1] and "copy.jpg" in listed[0]
    outputs = {"audit.html", "audit.json", "exclude.csv", "findings.csv", "pictures", "repairs.csv"}
    assert set(os.listdir(tmp_path / "two")) == outputs


def test_scratch_arrays_agree_with_numpy_over_several_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(vectors, "BLOCK_ROWS", 7)
    rng = np.random.default_rng(0)
    keys, values = rng.integers(12, size=100) * 2, rng.normal(size=(100, 3))
    order, starts = vectors.Scratch(tmp_path).grouped(keys, 30)
    np.testing.assert_array_equal(order, np.argsort(keys, kind="stable"))
    np.testing.assert_array_equal(np.diff(starts), np.bincount(keys, minlength=30))
    sums = vectors.sums_by_label((keys[order[block]], values[order[block]]) for block in vectors.blocks(100))
    labels, totals = map(np.concatenate, zip(*sums, strict=True))
    np.testing.assert_allclose(totals, [values[keys == label].sum(0) for label in np.unique(keys)])
    assert labels.tolist() == np.unique(keys).tolist() and not os.listdir(tmp_path)


def checks(*arguments):
    code, printed = in_process(["doctor", *arguments, "--json"])
    answer = json.loads(printed)
    assert bool(code) != answer["fit"]
    return {row["check"]: row for row in answer["checks"]}


@pytest.fixture
def quick_doctor(monkeypatch):
    monkeypatch.setattr("f2c.doctor.job._LOADING_SECONDS", 0.3)


def test_the_doctor_passes_a_fit_machine_and_leaves_nothing(faces, tmp_path, quick_doctor):
    found = checks("demo", f"data.train={faces / 'train'}", "backbone.name=r18", f"out={tmp_path / 'runs/a'}")
    assert list(found) == ["driver", "devices", "network", "data", "step", "disk", "/dev/shm", "loader", "mode"]
    assert all(row["fit"] for row in found.values()) and not os.listdir(tmp_path)
    assert status("doctor", f"out={tmp_path}") == 0


def test_the_doctor_names_each_fault_with_a_remedy(faces, tmp_path, monkeypatch, quick_doctor):
    run = ["demo", f"data.train={faces / 'train'}", "train.batch_size=24", f"out={tmp_path}"]
    assert "f2c pack" in checks("demo", f"data.train={faces / 'folders'}", f"out={tmp_path}")["data"]["remedy"]
    with mock.patch.object(shutil, "disk_usage", lambda _: mock.Mock(free=1000)):
        found = checks(*run, "data.workers=2")
    assert "--shm-size" in found["/dev/shm"]["remedy"] and "Free some space" in found["disk"]["remedy"]
    load = Corpus.load
    monkeypatch.setattr(Corpus, "load", lambda *arguments: time.sleep(1) or load(*arguments))
    monkeypatch.setattr(machine, "NVIDIA_DRIVER", tmp_path)
    monkeypatch.setattr(torch.version, "cuda", None)
    found = checks(*run)
    assert "data.workers" in found["loader"]["remedy"] and "CUDA build" in found["driver"]["remedy"]


def test_the_doctor_compiles_something(monkeypatch):
    def headless(*_):
        raise RuntimeError("C++ compile error\nfatal error: Python.h: No such file or directory")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=headless))
    found, remedy = machine.devices(torch.device("cpu"), compiling=True)
    assert "Python.h" in found and "python3-dev" in remedy


def test_a_macs_gpu_falls_back_to_the_cpu():
    assert distributed.own_device("mps") == torch.device("cpu")


def in_own_folder(root, arguments):
    """With a disk of its own, on which the other rank's files do not exist."""
    (own := root / os.environ["RANK"]).mkdir()
    os.chdir(own)
    exists = disk.exists
    with mock.patch.object(disk, "exists", lambda p: exists(p) and (root not in p.parents or own in (p, *p.parents))):
        run_command(arguments)


def test_the_doctor_notices_a_disk_that_is_not_shared(tmp_path):
    job = Job(2, tmp_path / "log", in_own_folder, tmp_path, ["doctor", "out=run"])
    assert job.wait() == [1, 0] and "is not shared with rank 1" in job.log.read_text()


@pytest.fixture
def two_nodes(tmp_path):
    """Two network namespaces on one cable. As on Debian, each maps its own name to 127.0.1.1."""
    names = [f"f2c{uuid.uuid4().hex[:6]}{node}" for node in "ab"]

    def ip(*words):
        subprocess.run(["ip", *words], check=True, capture_output=True)

    def start(node, *line, **environment):
        hosts = tmp_path / f"hosts{node}"
        hosts.write_text(f"127.0.0.1 localhost\n127.0.1.1 node{node}\n10.99.0.{2 - node} node{1 - node}\n")
        script = f'hostname node{node} && mount --bind {hosts} /etc/hosts && exec "$@"'
        inside = ["ip", "netns", "exec", names[node], "unshare", "--uts", "--mount", "sh", "-c", script, "-", *line]
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        with open(tmp_path / f"log{node}", "w") as log:
            environment = os.environ | CPU_ONLY | {"PATH": path} | environment
            return subprocess.Popen(list(map(str, inside)), stdout=log, stderr=log, env=environment)

    try:
        try:
            for name in names:
                ip("netns", "add", name)
            ip("link", "add", "eth9", "netns", names[0], "type", "veth", "peer", "name", "eth9", "netns", names[1])
            for node, name in enumerate(names):
                ip("-n", name, "addr", "add", f"10.99.0.{node + 1}/24", "dev", "eth9")
                for link in ("lo", "eth9"):
                    ip("-n", name, "link", "set", link, "up")
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs iproute2, and the right to make network namespaces")
        if start(0, "true").wait():
            pytest.skip("needs the right to give a namespace its own host name")
        yield start
    finally:
        for name in names if shutil.which("ip") else ():
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


@pytest.mark.parametrize("name", ["train", "doctor"])
def test_two_nodes_whose_names_map_to_loopback(two_nodes, faces, tmp_path, name):
    arguments = tiny_run(faces, tmp_path / "run", "head.name=partial_fc", f"data.val={faces / 'val'}")[1:]
    cluster = {"NODES": "2", "HEAD": "node0", "RANKS": "1", "RESTARTS": "0", "F2C_COMMAND": name}
    nodes = [two_nodes(node, ROOT / "launch/many_nodes.sh", *arguments, **cluster) for node in (0, 1)]
    try:
        codes = [node.wait(150) for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    log = "".join((tmp_path / f"log{node}").read_text() for node in (0, 1))
    if name == "doctor":  # whether so small a step outruns the loader depends on the machine's load
        assert "joins 2 ranks on 2 nodes" in log and "disk       ok" in log, log
    else:
        assert codes == [0, 0] and json.loads((tmp_path / "run/summary.json").read_text())["ranks"] == 2, log
