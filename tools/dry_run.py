"""Whole training steps on tensors with no values, as one of many ranks, with a record of every operation.

Reading a meta tensor's value raises an error, so a step that gets through never waits for its device.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from f2c import distributed
from f2c.backbones.layout import lay_out
from f2c.data.batching.loader import Batch
from f2c.training.assembly import task_for
from f2c.training.config import Config
from f2c.training.step import learner as step
from f2c.training.step.acceleration import average_gradients

META = torch.device("meta")


class Operation(NamedTuple):
    name: str
    arguments: tuple  # for a tensor, its shape and type; and every Python number
    on_host: bool  # whether it took or made any value in host memory
    sent: int  # bytes that a rank sends in a ring, if this is a collective
    moved: int  # bytes that it reads and writes

    @property
    def is_collective(self) -> bool:
        return self.name.startswith("c10d")


def _sent(name: str, tensors: list[torch.Tensor]) -> int:
    if not name.startswith("c10d"):
        return 0
    others = 1 - 1 / distributed.world_size()
    return round((2 if "allreduce" in name else 1) * others * tensors[0].nbytes)  # a gather's first is its whole output


def _count_bytes(values: object) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor))


def _count_moved_bytes(operator, args: tuple, kwargs: dict, result: object) -> int:
    """Return the bytes that an operation reads and writes, if it accesses each element once."""
    name, schema = str(operator), operator._schema
    if operator.is_view or "empty" in name or "_unsafe_view" in name:
        return 0
    if "new_" in name or "_like" in name or "broadcast_" in name:  # a broadcast's source reads, and the others write
        return _count_bytes(result)
    if name.startswith(("aten.index", "aten.gather", "aten.scatter")):  # only some rows of the table are accessed
        return 2 * _count_bytes(args[1:] if schema.is_mutable else result)
    values = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    mutated = [values.get(a.name) for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    if "out" in kwargs or name.startswith(("aten.copy_", "aten._foreach_copy_", "aten.fill_", "aten.zero_")):
        return _count_bytes(values)  # the destination is not read
    passes = 2 if "batch_norm" in name else 1  # it reduces over the batch before it can write
    return passes * _count_bytes(values) + _count_bytes(mutated or result)


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Operation] = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, leaves = str(operator), tree_leaves((args, kwargs))
        inputs = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        no_kernel = name.startswith("aten._fused_") and inputs[0].is_meta  # the fused optimizers, which work in place
        result = None if no_kernel else operator(*args, **(kwargs or {}))
        tensors = inputs + [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        numbers = [leaf for leaf in leaves if isinstance(leaf, int | float)]
        arguments = (*((tuple(t.shape), t.dtype) for t in tensors), *map(repr, numbers))
        moved = _count_moved_bytes(operator, args, kwargs or {}, result)
        on_host = any(t.is_cpu and t.numel() for t in tensors)
        self.operations.append(Operation(name, arguments, on_host, _sent(name, inputs), moved))
        return result


def _stand_in_for_ddp(module: torch.nn.Module, dtype: torch.dtype) -> torch.nn.Module:
    """DDP refuses meta tensors. This gives f2c's hook all the gradients at once, as a backward pass ends."""
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    bucket = torch.empty(sum(parameter.numel() for parameter in trained), device=META)
    hook = lambda _: average_gradients(dtype, SimpleNamespace(buffer=lambda: bucket)) and None  # noqa: E731
    trained[0].register_post_accumulate_grad_hook(hook)
    return module


@contextmanager
def outline(config: Config, identities: int, ranks: int) -> Iterator[tuple[step.Learner, Batch]]:
    """The first rank's learner, and a batch for it."""
    size, share = config.data.size, config.train.batch_size // ranks
    corpus = mock.Mock(identities=identities, images=20 * identities, counts=lambda labels: np.full(len(labels), 20))
    corpus.member = lambda labels, nth: 20 * labels + nth
    with distributed.pretending(ranks), mock.patch.object(step, "data_parallel", _stand_in_for_ddp):
        with META:
            backbone = lay_out(config.backbone.build(size), size, built_in=True)
            head = config.head.build(task_for(config, backbone, corpus))
            images = torch.empty(share, 3, *size).contiguous(memory_format=torch.channels_last)
            numbers = torch.empty(share, dtype=torch.long)
            batch = Batch(images, numbers, images if head.mix.layout == "partners" else None, indices=numbers)
        yield step.Learner(backbone, head, config.optim, config.train, META, config.seed), batch


def record(learner: step.Learner, batch: Batch, rate: float = 0.5, host_values: tuple = (0, 0)) -> list[Operation]:
    with Recorder() as recorder:
        learner.step(batch, rate, host_values)
    return recorder.operations
