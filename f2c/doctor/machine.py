"""Checks of the hardware and the disks. Every rank runs each one."""

import ctypes.util
import os
import shutil
import socket
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch

from f2c import disk, distributed
from f2c.precision import choose_dtype
from f2c.storage import locked

NVIDIA_DRIVER, INFINIBAND, SHARED_MEMORY = Path("/proc/driver/nvidia"), Path("/sys/class/infiniband"), Path("/dev/shm")
_SENT_BYTES = 2**25


class Verdict(NamedTuple):
    found: str
    remedy: str | None = None  # if this is unfit


def driver(device: torch.device) -> Verdict:
    """A driver that is too old has already been refused, in choosing the `device`."""
    if device.type == "cuda":
        return Verdict(f"runs CUDA {torch.version.cuda}")
    if disk.exists(NVIDIA_DRIVER) and not torch.version.cuda:
        return Verdict("there is an NVIDIA driver, but torch is a CPU build", "Install torch's CUDA build.")
    if disk.exists(NVIDIA_DRIVER) and "CUDA_VISIBLE_DEVICES" not in os.environ:
        return Verdict("there is an NVIDIA driver, but no GPU is visible", "Ask for GPUs, as with docker --gpus all.")
    return Verdict("no GPU is in use")


def devices(device: torch.device, compiling: bool) -> Verdict:
    dtype = choose_dtype("auto", device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{distributed.cores()} CPU cores"
    ones = torch.ones(64, 64, device=device, dtype=dtype)
    if not (ones @ ones == 64).all():
        return Verdict(f"{name} multiplies matrices wrongly", "Take this device out of service.")
    if compiling:
        try:  # a compiler may be there and still lack Python.h, or a linker
            torch.compile(lambda values: values + 1)(ones)
        except torch._dynamo.exc.TorchDynamoException as error:
            causes = [line for line in str(error).splitlines() if "error" in line.lower()] or [type(error).__name__]
            remedy = "Install g++ and Python's headers (python3-dev), or set train.compile=false."
            return Verdict(f"torch.compile fails ({causes[-1].strip()[:200]})", remedy)
    return Verdict(f"{name}, with {str(dtype).removeprefix('torch.')}")


def link_speed(device: torch.device) -> float:
    """Bytes of gradients that the ranks can average in a second, or NaN if the sums come out wrong."""
    values = distributed.sum_(torch.ones(_SENT_BYTES // 4, device=device))  # the first also connects
    right, began = bool((values == distributed.world_size()).all()), time.perf_counter()
    distributed.sum_(values)[0].item()
    return _SENT_BYTES / (time.perf_counter() - began) if right else float("nan")


def network(device: torch.device, speed: float) -> Verdict:
    nodes = len(set(distributed.gather_objects(os.environ.get("GROUP_RANK", socket.gethostname()))))
    if not distributed.joined():
        return Verdict("not tested: run this under torchrun, as you would the training")
    found = f"{'NCCL' if device.type == 'cuda' else 'gloo'} joins {distributed.world_size()} ranks on {nodes} nodes"
    if not speed > 0:
        return Verdict(f"{found}, but its sums are wrong", "Check that all nodes have one version of torch and NCCL.")
    if device.type == "cuda" and nodes > 1 and disk.matching(INFINIBAND) and not ctypes.util.find_library("ibverbs"):
        return Verdict(f"{found} by TCP, though there is InfiniBand", "Install libibverbs1 and ibverbs-providers.")
    return Verdict(f"{found}, at {speed / 1e9:.1f} GB/s")


def shared_memory(needed: int) -> Verdict:
    """The loader's workers hand over their batches there."""
    free = shutil.disk_usage(SHARED_MEMORY).free
    remedy = "Enlarge it, as with docker --ipc host or --shm-size, or lower data.workers." if free < needed else None
    return Verdict(f"{free / 1e6:,.0f} MB free, and the loader needs {needed / 1e6:,.0f}", remedy)


def shared_disk(out: Path, needed: int) -> Verdict:
    """Each rank leaves a file where the run will be, and the first looks for them all."""
    place = next(folder for folder in (out.resolve(), *out.resolve().parents) if disk.exists(folder))
    own, fault = None, None
    try:
        own = Path(tempfile.mkdtemp(prefix=".f2c-doctor-", dir=place))
        with locked(own / "run"):
            pass
    except OSError as error:
        fault = Verdict(f"{place} cannot be written ({error.strerror})", "Choose another `out`, or allow writing.")
    everyones = distributed.gather_objects(own)
    unseen = [rank for rank, folder in enumerate(everyones) if folder and not disk.exists(folder)]
    distributed.barrier()
    if own:
        shutil.rmtree(own)
    if fault:
        return fault
    if unseen:
        return Verdict(f"{place} is not shared with rank {unseen[0]}", "Put `out` on a disk that every node mounts.")
    free = shutil.disk_usage(place).free
    remedy = "Free some space, or choose another `out`." if free < needed else None
    return Verdict(f"{place} has {free / 1e9:,.1f} GB free, and checkpoints need {needed / 1e9:,.1f}", remedy)
