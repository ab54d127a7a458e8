"""The kernels that Inductor would generate for a GPU, counted on meta tensors.

Each graph goes through Inductor's own lowering and fusion, with Triton's rules and an H100's number of
multiprocessors. No code is generated, so this needs no GPU. It relies on Inductor's internals.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
from torch._inductor import config, lowering, scheduler
from torch._inductor.codegen import common
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.dependencies import MemoryDep
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch.utils._python_dispatch import _disable_current_modes

_H100 = DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, warp_size=32)


class Kernel(NamedTuple):
    name: str
    moved: int  # bytes that it reads and writes


class _FusionFinished(BaseException):  # not an Exception, which Inductor would wrap
    pass


def _is_launch(node: scheduler.BaseSchedulerNode) -> bool:
    if isinstance(node, scheduler.NopKernelSchedulerNode):
        return False
    return not node.is_extern() or not type(node.node).__name__.startswith(("MultiOutput", "_Wait", "Assert"))


def _count_bytes(node: scheduler.BaseSchedulerNode) -> int:
    """Return the bytes of each buffer that `node` accesses. An indexed access touches only some rows of its table."""
    if type(node.node).__name__ == "IndexPutFallback":
        return 2 * node.node.inputs[1].get_numel() * node.node.get_dtype().itemsize
    if node.is_extern():
        return int(node.get_read_write_buffers_sizes())
    fused_names, total = node.get_operation_names(), 0
    for dependencies in (node.read_writes.reads, node.read_writes.writes):
        element_counts = Counter()
        for access in (each for each in dependencies if isinstance(each, MemoryDep)):
            buffer = node.scheduler.name_to_buf.get(access.name)
            is_internal = node.scheduler.can_buffer_be_removed_through_fusion(access.name, fused_names) if buffer else 0
            if not is_internal or buffer.get_mutations():
                element_counts[access.name] += math.prod(access.size) if access.is_indirect() else access.get_numel()
        for name, count in element_counts.items():
            total += min(count, V.graph.get_numel(name)) * V.graph.get_dtype(name).itemsize
    return int(total)


def _compile_to_counter(report: Callable[[list[Kernel]], None], graph, inputs, **options):
    kernels: list[Kernel] = []

    def collect_kernels(nodes):
        for node in filter(_is_launch, nodes):
            name = getattr(node.node, "python_kernel_name", None) if node.is_extern() else None
            kernels.append(Kernel(name or type(node).__name__, _count_bytes(node)))
        raise _FusionFinished

    with config.patch(_post_fusion_custom_pass=collect_kernels):
        outputs = [getattr(node, "meta", {}).get("val", node) for node in graph.graph.output_node().args[0]]
        with suppress(_FusionFinished):
            compile_fx_inner(graph, inputs, **options)

    def run(arguments):
        report(kernels)
        with _disable_current_modes():
            return [
                torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
                if isinstance(value, torch.Tensor)
                else value
                for value in outputs
            ]

    run._boxed_call = True
    return run


@contextmanager
def count_compiled_kernels(report: Callable[[list[Kernel]], None]) -> Iterator[None]:
    """Make each compiled graph report its kernels instead of computing. A graph break is an error."""
    backend = partial(compile_fx, inner_compile=partial(_compile_to_counter, report))
    compile_counting = partial(torch.compile, backend=backend, fullgraph=True)
    common.init_backend_registration()
    common.register_backend_for_device("meta", TritonScheduling, PythonWrapperCodegen)
    with (
        mock.patch.object(
            torch, "compile", lambda function, mode, dynamic: compile_counting(function, dynamic=dynamic)
        ),
        mock.patch.object(DeviceProperties, "create", lambda device: _H100),
        mock.patch.object(lowering, "unsupported_input_tensor", lambda *_: False),  # true for any meta tensor
        mock.patch.object(torch._C, "_conv_determine_backend_memory_format", lambda *_: torch.channels_last),
        config.patch(fx_graph_cache=False, joint_graph_constant_folding=False),  # it folds any meta tensor
    ):
        yield
