"""`f2c doctor`: a short trial of a config, and then each check against what that config needs."""

import gc
import os
import socket
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import repeat
from typing import Any, NamedTuple

import torch

from f2c import distributed
from f2c.data.batching.loader import Batch, Loader, default_workers
from f2c.doctor import machine
from f2c.doctor.machine import Verdict
from f2c.doctor.step_modes import check_step_modes
from f2c.errors import UserError
from f2c.training.assembly import build, model_spec, open_corpus, tuned_for_training
from f2c.training.config import Config
from f2c.training.plan import time_steps
from f2c.training.step.learner import Learner
from f2c.training.watch.monitor import peak_memory

_PATIENCE, _LOADING_SECONDS, _LONG_STEP = 45, 3.0, 0.5
_BATCHES_IN_FLIGHT = 3  # for each worker: two that wait, and one that it is making


class Needs(NamedTuple):
    """Of one rank."""

    images_per_second: float = 0
    step_seconds: float = 0
    gradient_bytes: int = 0
    checkpoint_bytes: int = 0
    row_count: int = 0  # of the batch that was timed


def _first(rows: int, batch: Batch) -> Batch:
    return batch.map(lambda tensor: tensor[:rows])


def _try_steps(learner: Learner, batch: Batch, config: Config) -> Needs:
    """A CPU could take minutes over a whole batch, so it starts with a few images and stops once a step is long."""
    whole = len(batch.labels)
    rows = whole if learner.device.type == "cuda" else min(whole, 4 * config.train.accumulate)
    while (seconds := time_steps(learner, repeat(_first(rows, batch)), 0)) < _LONG_STEP and rows < whole:
        rows = min(whole, 4 * rows)
    common, shards = (sum(tensor.nbytes for tensor in part.values()) for part in learner.state())
    checkpoint = (config.checkpoint.keep + 1) * (common + shards * distributed.world_size())
    gradients = sum(p.numel() for p in learner.parameters.values()) * learner.dtype.itemsize
    return Needs(rows / seconds, seconds * whole / rows, gradients, checkpoint, rows)


def _loader(loader: Loader, device: torch.device, needs: Needs) -> Verdict:
    with closing(loader.batches(device, start=1)) as batches:
        next(batches)
        began, images = time.perf_counter(), 0
        while time.perf_counter() - began < _LOADING_SECONDS:
            images += len(next(batches).labels)
        speed = images / (time.perf_counter() - began)
    remedy = "Raise data.workers and the cores for each rank, pack with --size, and keep the dataset on a local disk."
    found = f"reads {speed:,.0f} probes a second for a rank, which trains on {needs.images_per_second:,.0f}"
    return Verdict(found, remedy if speed < needs.images_per_second else None)


def _gradients(needs: Needs, link_speed: float) -> Verdict:
    seconds = needs.gradient_bytes / link_speed
    remedy = "Raise train.accumulate with train.batch_size, or name a faster network in NCCL_SOCKET_IFNAME."
    found = f"take {1e3 * seconds:,.0f} ms to average, in a step of {1e3 * needs.step_seconds:,.0f} ms"
    return Verdict(found, remedy if seconds > 0.8 * needs.step_seconds else None)


def _shared_memory(config: Config, device: torch.device, loader: Loader) -> Verdict:
    workers = default_workers(device) if config.data.workers is None else config.data.workers
    batches = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) * workers * _BATCHES_IN_FLIGHT
    return machine.shared_memory(batches * sum(tensor.nbytes for tensor in loader.read(0).values()))


def _data(config: Config) -> Verdict:
    try:
        corpus = open_corpus(config)
        found = [dataset.manifest["fingerprint"] for dataset in corpus.datasets]
        verdict = Verdict(f"{corpus.images:,} images of {corpus.identities:,} identities")
    except UserError as error:
        found, verdict = None, Verdict("cannot be opened", str(error))
    everyones = distributed.gather_objects(found)
    if found and any(other != found for other in everyones):
        return Verdict("is not the same on every node", "Copy one dataset to the same path on each.")
    return verdict


def _trial(config: Config, device: torch.device, link_speed: float) -> Iterator[tuple[str, Verdict]]:
    """The resources are checked against the eager step, and the step's other modes come last."""
    config = config.model_copy(update={"init": None}).without_starting_weights()
    eager = config.model_copy(update={"train": config.train.model_copy(update={"compile": False, "capture": False})})
    corpus = open_corpus(config)
    try:
        learner, loader = build(eager, corpus, model_spec(config, corpus), device)
        first = Loader(loader.sampler, loader.preprocess, loader.augment, workers=0)
        with tuned_for_training(device):
            needs = _try_steps(learner, next(first.batches(device)), config)
    except torch.OutOfMemoryError:
        yield "step", Verdict("runs out of memory", "Raise train.accumulate, or use more ranks. See `f2c plan`.")
        return
    yield "step", Verdict(f"takes about {needs.step_seconds:,.3f} s, in {peak_memory(device) / 1e9:.1f} GB")
    if distributed.world_size() > 1:
        yield "gradients", _gradients(needs, link_speed)
    yield "disk", machine.shared_disk(config.out, needs.checkpoint_bytes)
    yield "/dev/shm", (room := _shared_memory(config, device, loader))
    if not any(distributed.gather_objects(room.remedy)):  # else a worker would crash
        yield "loader", _loader(loader, device, needs)
    del learner
    gc.collect()  # the child processes need its memory
    torch.cuda.empty_cache()
    yield from check_step_modes(config, device, needs.row_count)


def _checks(config: Config, device: torch.device) -> Iterator[tuple[str, Verdict]]:
    yield "driver", machine.driver(device)
    yield "devices", machine.devices(device, compiling=bool(config.train.compile_mode(device)))
    link_speed = machine.link_speed(device)
    yield "network", machine.network(device, link_speed)
    data = _data(config) if config.data.train else Verdict("not given: add data.train=DATASET to try the loader too")
    yield "data", data
    if config.data.train and not data.remedy:
        yield from _trial(config, device, link_speed)
    else:
        yield "disk", machine.shared_disk(config.out, 0)
        yield "/dev/shm", machine.shared_memory(2**30 if device.type == "cuda" else 0)


def examine(config: Config) -> list[dict[str, Any]]:
    """For each check, the first rank that is unfit, or else the first rank."""
    with distributed.process_group(_PATIENCE) as device:
        rows = []
        for check, own in _checks(config, device):
            verdicts = distributed.gather_objects((own, socket.gethostname()))
            rank = next((rank for rank, (verdict, _) in enumerate(verdicts) if verdict.remedy), 0)
            (found, remedy), host = verdicts[rank]
            rows.append(
                {"check": check, "fit": not remedy, "found": found, "remedy": remedy, "rank": rank, "host": host}
            )
    return rows
