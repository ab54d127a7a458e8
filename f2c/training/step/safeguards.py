"""What lets a step be undone or skipped on the device, without the host having to know."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

_FIRST_SCALE, _GROWTH_STEPS = 2.0**16, 2000


class Statistics:
    """BatchNorm's buffers, which a forward pass changes at once, and a copy to go back to."""

    def __init__(self, net: nn.Module) -> None:
        by_type: dict[torch.dtype, list[Tensor]] = {}  # a GPU copies a list in one go only if it is of one type
        for module in net.modules():
            if getattr(module, "track_running_stats", False):
                for buffer in module.buffers(recurse=False):
                    by_type.setdefault(buffer.dtype, []).append(buffer.view(-1))
        self._lists = list(by_type.values())

    def copy(self) -> list[Tensor]:
        return [torch.cat(live) for live in self._lists]

    def restore(self, copies: list[Tensor], unless: Tensor | None = None) -> None:
        for live, values in zip(self._lists, copies, strict=True):
            values = values if unless is None else torch.where(unless, torch.cat(live), values)
            torch._foreach_copy_(live, values.split([len(buffer) for buffer in live]))

    @contextmanager
    def preserved(self) -> Iterator[None]:
        copies = self.copy()
        yield
        self.restore(copies)

    def largest(self) -> Tensor | int:
        """Finite only if they all are."""
        return sum(torch.cat(live).abs().max() for live in self._lists if live[0].is_floating_point())


class LossScale:
    """float16 gradients underflow unless the loss is scaled up. The scale halves at an overflow, and slowly grows."""

    def __init__(self, device: torch.device) -> None:
        self.scale = torch.full((), _FIRST_SCALE, device=device)
        self._streak = torch.zeros((), device=device)

    def update(self, finite: Tensor, learning: Tensor) -> None:
        streak = (self._streak + 1) * finite
        grow = streak >= _GROWTH_STEPS
        scale = self.scale * torch.where(finite, 1.0 + grow, 0.5)
        torch.where(learning, scale, self.scale, out=self.scale)
        torch.where(learning, streak * ~grow, self._streak, out=self._streak)

    def state(self) -> dict[str, Tensor]:
        return {"scaler.scale": self.scale, "scaler._growth_tracker": self._streak}
