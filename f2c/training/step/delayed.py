"""Reading what a step has to tell the host, late enough that the device never runs out of work."""

import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from f2c.training.step.learner import Outcome

STEPS_AHEAD = {"cpu": 0, "cuda": 2}  # that are queued when an earlier one is read
_POLL_SECONDS = 2e-4


class Report(NamedTuple):
    """The same on every rank."""

    step: int
    kept: bool
    stop: int  # the number of a signal that some rank has received, or 0
    seconds: float  # of training before this step, on the slowest rank


class Reports:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._travelling = deque[tuple[int, Tensor, torch.cuda.Event | None]]()

    def send(self, step: int, outcome: Outcome) -> None:
        values = torch.cat([outcome.kept.double()[None], outcome.host_values])
        copy = values.to("cpu", non_blocking=True)
        self._travelling.append((step, copy, torch.cuda.current_stream().record_event() if values.is_cuda else None))

    def receive(self, leave: int) -> Iterator[Report]:
        """All but the newest `leave`. That is a count, and not whatever has arrived, so that the ranks act together."""
        while len(self._travelling) > leave:
            step, values, arrival = self._travelling.popleft()
            deadline = time.monotonic() + self._timeout  # NCCL's own timeout does not cover a captured step
            while arrival and not arrival.query():
                if time.monotonic() > deadline:
                    raise RuntimeError(f"Timed out waiting for step {step:,}")
                time.sleep(_POLL_SECONDS)
            kept, stop, seconds = values.tolist()
            yield Report(step, bool(kept), int(stop), seconds)
