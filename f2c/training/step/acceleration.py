"""Ways to make a step faster or smaller that leave its result as it is."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from f2c.data.batching.loader import Batch
from f2c.errors import UserError


def average_gradients(dtype: torch.dtype, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """DDP's hook. The gradients travel as `dtype`. torch's own hook for that refuses to run without NCCL."""
    gradients = bucket.buffer()
    sent = gradients if gradients.dtype == dtype else torch.empty_like(gradients, dtype=dtype)
    torch.div(gradients, dist.get_world_size(), out=sent)

    def receive(summing: torch.futures.Future) -> Tensor:
        summing.value()  # which raises if the sending failed
        return gradients.copy_(sent)

    return dist.all_reduce(sent, async_op=True).get_future().then(receive)


def data_parallel(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    with warnings.catch_warnings():  # the newer spelling of this option would broadcast the pool and shards
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
        parallel = DistributedDataParallel(module, broadcast_buffers=False, gradient_as_bucket_view=True)
    parallel.register_comm_hook(dtype, average_gradients)
    return parallel


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that are items of a sequence and have layers of their own."""
    for child in module.children():
        is_block = bool(list(child.children())) and not isinstance(child, nn.ModuleList)
        if is_block and isinstance(module, nn.Sequential | nn.ModuleList):
            yield child
        else:
            yield from _blocks(child)


def checkpoint_blocks(net: nn.Module) -> None:
    """Keep only each block's input, and run the block again in the backward pass."""
    blocks = list(_blocks(net))
    if not blocks:
        raise UserError("train.checkpoint_activations: this backbone has no sequence of blocks. Leave the key out.")
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)


class Captured[T]:
    """`function` as one CUDA graph. Each call overwrites the result of the one before."""

    def __init__(self, function: Callable[[Batch], T], example: Batch, stream: torch.cuda.Stream) -> None:
        self._inputs = example.map(Tensor.clone)
        self._graph = torch.cuda.CUDAGraph()
        # The loader's thread goes on pinning memory meanwhile, which would break a capture of every thread.
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            self._result = function(self._inputs)

    def __call__(self, batch: Batch) -> T:
        for fixed, part in zip(self._inputs, batch, strict=True):
            if isinstance(fixed, Tensor):
                fixed.copy_(part)  # type: ignore[arg-type]
        self._graph.replay()
        return self._result

    def release(self) -> None:
        torch.cuda.synchronize()
        self._graph.reset()


def on_stream[T](stream: torch.cuda.Stream | None, work: Callable[[], T]) -> T:
    """Do `work` on `stream`, in order with the current one. torch needs what precedes a capture to be done so."""
    if stream is None:
        return work()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        result = work()
    torch.cuda.current_stream().wait_stream(stream)
    return result
