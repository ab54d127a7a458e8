"""The process group, and collectives that do nothing without one."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from f2c.cores import usable_cores
from f2c.errors import NotLearning, Stopped, UserError
from f2c.network import join

_PATIENT = 7 * 24 * 3600  # seconds; outside training, one rank may have hours more to do than another


def joined() -> bool:
    """Whether there is a process group. torchrun's may be of one rank, which still runs every collective."""
    return dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if joined() else 0


def world_size() -> int:
    return dist.get_world_size() if joined() else 1


def cores() -> int:
    """This rank's share of the node's CPU cores."""
    return max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def share(total: int) -> slice:
    """This rank's contiguous part of `total` rows."""
    return slice(total * rank() // world_size(), total * (rank() + 1) // world_size())


def own_device(chosen: str | torch.device | None = None) -> torch.device:
    """Unless one is `chosen`: this rank's GPU, or the CPU on a machine that has none."""
    usable = torch.cuda.is_available()
    if chosen:
        if not re.fullmatch(r"cpu|mps|cuda(:\d+)?" if usable else "cpu|mps", str(chosen)):
            raise UserError(f"There is no device '{chosen}' here. Give cpu, or cuda on a machine with a GPU.")
        return torch.device("cpu" if str(chosen) == "mps" else chosen)  # a Mac's GPU lacks float64, which scores need
    gpus = torch.cuda.device_count()  # this asks the driver, and so works even where CUDA cannot start
    if gpus and not usable:
        raise UserError(
            f"This machine has {gpus} GPUs, but CUDA {torch.version.cuda}, which torch was built for, cannot start. "
            "Most often the driver is too old: upgrade it, or install a torch for the CUDA version that nvidia-smi "
            "shows. To use the CPUs, set CUDA_VISIBLE_DEVICES to nothing."
        )
    if not usable:
        return torch.device("cpu")
    index = int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else torch.cuda.current_device()
    if index >= gpus:
        raise UserError(f"This node has more ranks than its {gpus} GPUs. Give torchrun --nproc-per-node {gpus}.")
    return torch.device("cuda", index)


@contextmanager
def process_group(timeout: float = _PATIENT) -> Iterator[torch.device]:
    """Join torchrun's ranks, if there are any, and yield this rank's device."""
    device = own_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    joins = not joined() and (int(os.environ.get("WORLD_SIZE", 1)) > 1 or "TORCHELASTIC_RUN_ID" in os.environ)
    if joins:
        join("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout)  # host values need not wait for a GPU
    ending: Exception | None = None
    try:
        yield device
    except (Stopped, NotLearning) as error:  # every rank ends so together
        ending = error
    if joins:  # not after another error: the other ranks may be gone, and NCCL would wait for them
        barrier()
        dist.destroy_process_group()
    if ending:
        raise ending


@contextmanager
def pretending(ranks: int) -> Iterator[None]:
    """Be the first of so many ranks, with its shards and shapes. Collectives send nothing, so results mean nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if ranks > 1:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        yield
    finally:
        if ranks > 1:
            dist.destroy_process_group()


def gather(rows: Tensor) -> Tensor:
    """Every rank's [n, ...] rows as [ranks * n, ...], without gradient."""
    rows = rows.detach()
    if not joined():
        return rows
    gathered = rows.new_empty(world_size() * len(rows), *rows.shape[1:])
    collect = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed in torch 2.13
    collect(gathered, rows.contiguous())
    return gathered


def gather_objects[T](value: T) -> list[T]:
    """Every rank's small Python value. Also a barrier."""
    values: list[Any] = [value] * world_size()
    if joined():
        dist.all_gather_object(values, value)
    return values


def merge[T](part: dict[int, T]) -> dict[int, T]:
    """Every rank's entries, in one dict."""
    return {key: value for each in gather_objects(part) for key, value in each.items()}


def barrier() -> None:
    host_max([0.0])


def sum_(tensor: Tensor) -> Tensor:
    if joined():
        dist.all_reduce(tensor)
    return tensor


def max_(tensor: Tensor) -> Tensor:
    if joined():
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor


def host_max(values: list[float]) -> list[float]:
    """The largest of each value over the ranks."""
    return max_(torch.tensor(values, dtype=torch.float64)).tolist()


def broadcast(tensor: Tensor, source_rank: int = 0) -> None:
    if joined():
        dist.broadcast(tensor, source_rank)
