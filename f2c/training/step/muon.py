"""Muon (Jordan et al., 2024): Nesterov SGD with orthogonalized updates.

Matrices are stacked into groups, and each group has one owner rank. The owner keeps the group's momentum, computes
its update and broadcasts it. Every rank then does one subtraction, which rounds identically in any kernel, so the
replicas stay bit-identical on mixed hardware.

torch's own Muon takes no convolution kernels, and always works in bfloat16, which many CPUs only emulate.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from f2c import distributed
from f2c.compilation import compile_function
from f2c.training.step.optimizers import Named, Optimizer

type Shape = tuple[int, int]

_MAX_PADDING_FRACTION = 1 / 3  # of a group's elements, on a GPU: each group costs about 25 kernel launches


def orthogonalize(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Bring the singular values of `matrices` [k, m, n] near 1, by five Newton-Schulz iterations in `dtype`."""
    if dtype == torch.float16:  # too narrow a range for the Gram matrix of unnormalized gradients
        matrices = F.normalize(matrices, dim=(1, 2))
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = (matrices.mT if is_tall else matrices).to(dtype)
    identity = torch.eye(x.shape[1], dtype=dtype, device=x.device)

    def evaluate_polynomial(gram: Tensor) -> Tensor:
        return (3.4445 * identity).add(gram, alpha=-4.775).add(gram @ gram, alpha=2.0315)

    # The Gram matrix's trace is the squared Frobenius norm, so normalizing takes no pass over `x`.
    gram = x @ x.mT
    squared_norm = (gram * identity).sum((1, 2), keepdim=True).clamp_min(max(1e-24, torch.finfo(dtype).tiny))
    x = (evaluate_polynomial(gram / squared_norm) * squared_norm.rsqrt()) @ x
    for _ in range(4):
        x = evaluate_polynomial(x @ x.mT) @ x
    return x.mT if is_tall else x


def _get_matrix_shape(tensor: Tensor) -> Shape:
    return len(tensor), tensor.numel() // len(tensor)


def _view_as_matrices(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return views with a row for each output. The columns are in memory order, to which Muon is invariant."""
    return [t.detach().as_strided(_get_matrix_shape(t), (t.numel() // len(t), 1)) for t in tensors]


def _stack_padded(matrices: list[Tensor]) -> Tensor:
    """Pad to the first matrix's width. Zero columns stay zero under Newton-Schulz, and affect no other element."""
    width = matrices[0].shape[1]
    return torch.stack([m if m.shape[1] == width else F.pad(m, (0, width - m.shape[1])) for m in matrices])


def group_matrices(shapes: dict[str, Shape], max_padding_fraction: float, rank_count: int) -> list[list[str]]:
    """Return the names in each group, widest matrix first. A group above a rank's load is split."""
    names_by_shape: dict[Shape, list[str]] = defaultdict(list)
    for name, shape in shapes.items():
        names_by_shape[shape].append(name)

    def fits_in(padded_shape: Shape, shape: Shape) -> bool:
        names = merged[padded_shape] + names_by_shape[shape]
        fill_fraction = sum(math.prod(shapes[name]) for name in names) / (len(names) * math.prod(padded_shape))
        return shape[0] == padded_shape[0] and fill_fraction >= 1 - max_padding_fraction

    merged: dict[Shape, list[str]] = {}
    for shape in sorted(names_by_shape, reverse=True):
        target = next((padded_shape for padded_shape in reversed(merged) if fits_in(padded_shape, shape)), shape)
        merged[target] = merged.get(target, []) + names_by_shape[shape]
    sizes = [math.prod(shape) for shape in shapes.values()]
    groups, max_elements = [], max(sum(sizes) / rank_count, *sizes)
    for names in merged.values():
        split_count = math.ceil(sum(math.prod(shapes[name]) for name in names) / max_elements)
        groups += [names[index::split_count] for index in range(split_count)]
    return groups


def _assign_owners(costs: list[int]) -> list[int]:
    """Give each group, in order of decreasing cost, to the rank with the least load."""
    loads, owners = [0] * distributed.world_size(), [0] * len(costs)
    for index in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += costs[index]
    return owners


class _Group(NamedTuple):
    owner: int
    parameters: list[nn.Parameter]
    weights: list[Tensor]  # the parameters, viewed as matrices
    momenta: Tensor  # [k, m, n], padded; stale on other ranks than the owner until `synchronize_moments`
    updates: Tensor  # [k, m, n], padded


class Muon(Optimizer):
    """The matrix products are in `dtype`."""

    def __init__(
        self, parameters: Named, lr: float, momentum: float, decay: float, dtype: torch.dtype, compile_mode: str | None
    ) -> None:
        super().__init__(lr, momentum, decay)
        self._dtype, self._groups = dtype, []
        on_cpu = next(iter(parameters.values())).is_cpu
        shapes = {name: _get_matrix_shape(parameter) for name, parameter in parameters.items()}
        groups = group_matrices(shapes, 0 if on_cpu else _MAX_PADDING_FRACTION, distributed.world_size())
        owners = _assign_owners([len(names) * math.prod(shapes[names[0]]) * min(shapes[names[0]]) for names in groups])
        update_dtype = torch.float32 if dtype == torch.float16 else dtype  # float16 underflows at low learning rates
        for owner, names in zip(owners, groups, strict=True):
            shape, members = shapes[names[0]], [parameters[name] for name in names]
            momenta = members[0].new_zeros(len(members), *shape)
            updates = torch.zeros_like(momenta, dtype=update_dtype)
            self._groups.append(_Group(owner, members, _view_as_matrices(members), momenta, updates))
            for name, member, buffer in zip(names, members, momenta, strict=True):
                strides = (shape[1], *member.stride()[1:])
                self.moments[f"{name}.momentum_buffer"] = buffer.as_strided(member.shape, strides)
        self._local_groups = [group for group in self._groups if group.owner == distributed.rank()]
        self._run_compute_updates = compile_function(self._compute_updates, compile_mode)
        self._run_apply_updates = compile_function(self._apply_updates, compile_mode)

    def step(self, rate: Tensor, keep: Tensor, gradient_divisor: Tensor) -> None:
        gradients = [
            _view_as_matrices(torch.zeros_like(p) if p.grad is None else p.grad for p in group.parameters)
            for group in self._local_groups
        ]
        self._run_compute_updates(gradients, rate, keep, gradient_divisor)
        for group in self._groups:
            distributed.broadcast(group.updates, group.owner)
        self._run_apply_updates()

    def synchronize_moments(self) -> None:
        for group in self._groups:
            distributed.broadcast(group.momenta, group.owner)

    def _compute_updates(self, gradients: list[list[Tensor]], rate: Tensor, keep: Tensor, divisor: Tensor) -> None:
        lr, momentum = keep * rate * self._lr, torch.where(keep, self._momentum, 1.0)
        factor = torch.where(keep, 1 / divisor, 0)
        for group, matrices in zip(self._local_groups, gradients, strict=True):
            stacked = _stack_padded(matrices).nan_to_num_().mul_(factor)
            group.momenta.mul_(momentum).add_(stacked)
            directions = orthogonalize(stacked.add_(group.momenta, alpha=self._momentum), self._dtype)
            torch.mul(_stack_padded(group.weights).mul_(self._decay).add_(directions), lr, out=group.updates)

    def _apply_updates(self) -> None:
        for group in self._groups:
            pairs = zip(group.updates.to(group.momenta.dtype), group.weights, strict=True)
            torch._foreach_sub_(group.weights, [update[:, : weight.shape[1]] for update, weight in pairs])
