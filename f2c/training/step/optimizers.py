"""Optimizers whose rate, and whether to step at all, are tensors: the host never waits to learn either.

All moments exist from the start and never move, so a step can be replayed as a CUDA graph. SGD and AdamW call
torch's fused multi-tensor kernels, which need no compilation.
"""

import zlib

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from f2c import distributed

type Named = dict[str, nn.Parameter]


class Optimizer:
    def __init__(self, lr: float, momentum: float, decay: float) -> None:
        self._lr, self._momentum, self._decay = lr, momentum, decay
        self.moments: dict[str, Tensor] = {}  # by "<the parameter's name>.<kind>"

    def step(self, rate: Tensor, keep: Tensor, gradient_divisor: Tensor) -> None:
        """Step at `rate` times the peak learning rate, along the gradients divided by `gradient_divisor`.

        If `keep` is false, nothing changes, even if the gradients are not finite.
        """
        raise NotImplementedError

    def synchronize_moments(self) -> None:
        """Make `moments` current on every rank. This is a collective."""


def _has_mixed_kernels(device: torch.device) -> bool:
    """Return whether the ranks differ in torch's version or in their instruction set. This is a collective."""
    is_gpu = device.type == "cuda"
    architecture = torch.cuda.get_device_capability(device) if is_gpu else torch.backends.cpu.get_cpu_capability()
    checksum = zlib.crc32(f"{torch.__version__} {architecture}".encode())
    highest, negated_lowest = distributed.host_max([checksum, -checksum])
    return highest != -negated_lowest


class _Elementwise(Optimizer):
    """Identical kernels keep the replicas bit-identical. Otherwise the first rank broadcasts its weights each step."""

    def __init__(self, parameters: Named, lr: float, momentum: float, decay: float, *kinds: str) -> None:
        super().__init__(lr, momentum, decay)
        self._parameters = parameters
        self.moments = {f"{name}.{kind}": torch.zeros_like(p) for name, p in parameters.items() for kind in kinds}
        self._broadcasts_weights = _has_mixed_kernels(next(iter(parameters.values())).device)

    def step(self, rate: Tensor, keep: Tensor, gradient_divisor: Tensor) -> None:
        self._update_weights(rate, keep, gradient_divisor)
        for parameter in self._parameters.values() if self._broadcasts_weights else ():
            distributed.broadcast(parameter.detach())

    def _update_weights(self, rate: Tensor, keep: Tensor, gradient_divisor: Tensor) -> None:
        raise NotImplementedError

    def _lists(self, *kinds: str) -> list[list[Tensor]]:
        """The parameters that have a gradient, those gradients, and then each kind of their moments."""
        used = {name: p for name, p in self._parameters.items() if p.grad is not None}
        moments = ([self.moments[f"{name}.{kind}"] for name in used] for kind in kinds)
        return [[p.detach() for p in used.values()], [p.grad for p in used.values()], *moments]  # type: ignore[misc]


class SGD(_Elementwise):
    """A `decoupled` decay shrinks the weights directly. Otherwise it is added to the gradient."""

    def __init__(
        self, parameters: Named, lr: float, momentum: float, decay: float, nesterov: bool, decoupled: bool
    ) -> None:
        super().__init__(parameters, lr, momentum, decay, "momentum_buffer")
        self._nesterov, self._decoupled = nesterov, decoupled

    def _update_weights(self, rate: Tensor, keep: Tensor, gradient_divisor: Tensor) -> None:
        weights, gradients, momenta = self._lists("momentum_buffer")
        if weights and self._decoupled:
            torch._foreach_mul_(weights, 1 - keep * rate * (self._lr * self._decay))
        sgd(
            weights,
            gradients,
            momenta,  # type: ignore[arg-type]
            fused=True,
            grad_scale=gradient_divisor,
            found_inf=(~keep).float(),
            lr=self._lr * rate,  # type: ignore[arg-type]
            momentum=self._momentum,
            weight_decay=0 if self._decoupled else self._decay,
            nesterov=self._nesterov,
            dampening=0,
            maximize=False,
        )


class AdamW(_Elementwise):
    def __init__(self, parameters: Named, lr: float, momentum: float, decay: float) -> None:
        super().__init__(parameters, lr, momentum, decay, "exp_avg", "exp_avg_sq")
        self.moments |= {f"{name}.step": p.new_zeros((), dtype=torch.float32) for name, p in parameters.items()}

    def _update_weights(self, rate: Tensor, keep: Tensor, gradient_divisor: Tensor) -> None:
        weights, gradients, means, squares, steps = self._lists("exp_avg", "exp_avg_sq", "step")
        adamw(
            weights,
            gradients,
            means,
            squares,
            [],
            steps,
            fused=True,
            grad_scale=gradient_divisor,
            found_inf=(~keep).float(),
            lr=self._lr * rate,
            beta1=self._momentum,
            beta2=0.999,
            weight_decay=self._decay,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )
