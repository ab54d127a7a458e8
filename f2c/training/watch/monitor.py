"""What a run records: TensorBoard, `metrics.jsonl`, and alarms."""

import json
import os
import resource
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import yaml
from torch import Tensor
from torch.utils.tensorboard import summary

from f2c import disk, distributed
from f2c.data.batching.loader import Batch
from f2c.progress import say
from f2c.training.step.learner import Outcome
from f2c.training.watch.board import Board, append_whole

HISTORY = "metrics.jsonl"
type Callback = Callable[[dict[str, float]], object]  # takes each record


def read_history(run: Path) -> list[dict[str, Any]]:
    """A run's records, in order. Those of steps that were lost and trained again are left out."""
    records: list[dict[str, Any]] = []
    for line in (run / HISTORY).read_text().splitlines():
        try:
            record = json.loads(line)
        except ValueError:  # cut short by a kill
            continue
        if "resumed" in record:
            records = [kept for kept in records if record["resumed"] and kept["images"] <= record["resumed"]]
        else:
            records.append(record)
    return records


def peak_memory(device: torch.device) -> int:
    """In bytes: allocated on a GPU, or resident in this process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Projection(NamedTuple):
    """Some validation images, for TensorBoard's projector."""

    embeddings: Tensor
    names: list[str]
    thumbnails: Tensor


class Window:
    """Averages the steps since the last record, without waiting for the device."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.steps, self.seconds, self.waited = 0, 0.0, 0.0
        self._rows: list[Tensor] = []

    def add(self, outcome: Outcome, seconds: float, waited: float) -> None:
        self.steps, self.seconds, self.waited = self.steps + 1, self.seconds + seconds, self.waited + waited
        self.names = list(outcome.metrics)
        self._rows.append(torch.stack([outcome.kept.float(), *outcome.metrics.values()]))

    def means(self, batch_size: int, device: torch.device) -> dict[str, float]:
        """Over the steps and the ranks; for waiting and memory, the worst rank's."""
        waited, memory = distributed.host_max([self.waited, peak_memory(device)])
        means = {
            "speed/probe_images_per_second": self.steps * batch_size / self.seconds,
            "speed/data_wait": min(1.0, waited / self.seconds),
            "memory/peak_gb": memory / 1e9,
        }
        rows = torch.stack(self._rows)
        if len(kept := rows[rows[:, 0] > 0, 1:]):
            values = distributed.sum_(kept.mean(0)) / distributed.world_size()
            means |= dict(zip(self.names, values.tolist(), strict=True))
        return means


class Monitor:
    """Writes on the first rank only. Curves run over probe images, so that any two runs overlay."""

    def __init__(self, out: Path, images: int, callbacks: Sequence[Callback] = ()) -> None:
        self._history, self._callbacks = out / HISTORY, callbacks
        self._board = Board(out / "tensorboard", images) if distributed.rank() == 0 else None
        self._unwritten = json.dumps({"resumed": images}) + "\n"
        self._failing: set[str] = set()
        with self._never_fatal(str(self._history)):
            if self._board and disk.is_file(self._history):  # a kill may have cut its last line short
                os.truncate(self._history, self._history.read_bytes().rfind(b"\n") + 1)

    def record(self, values: dict[str, float], images: int, seconds: float) -> None:
        if not self._board:
            return
        record = {"images": images, "seconds": seconds} | values
        self._unwritten += json.dumps(record) + "\n"
        with self._never_fatal(str(self._history)):
            append_whole(self._history, self._unwritten.encode())
            self._unwritten = ""
        self._add(lambda: [summary.scalar(name, value) for name, value in values.items()], images)
        for callback in self._callbacks:
            with self._never_fatal(f"The callback {getattr(callback, '__name__', callback)}"):
                callback(dict(record))

    def alarm(self, name: str, message: str, images: int) -> None:
        say(f"ALARM {name}: {message}")
        self._add(lambda: [summary.text(f"alarm/{name}", message)], images)

    def describe(self, settings: dict[str, Any], images: int) -> None:
        """The config as text, and as a row of TensorBoard's table of hyperparameters, beside the latest results."""
        text = textwrap.indent(yaml.safe_dump(settings, sort_keys=False), "    ")  # Markdown leaves that as it is
        plain = {key: value if isinstance(value, int | float) else str(value) for key, value in settings.items()}
        results = dict.fromkeys(("val/score", "loss/total", "speed/probe_images_per_second"))
        self._add(lambda: [summary.text("config", text), *summary.hparams(plain, results)[:2]], images)

    def show(self, batch: Batch, images: int) -> None:
        """The first probes as the net sees them, above their partners."""
        strips = [torch.cat(list(view[:16]), 2) for view in (batch.images, batch.partners) if view is not None]
        self._add(lambda: [summary.image("batch", (torch.cat(strips, 1) + 1) / 2, dataformats="CHW")], images)

    def show_least_trusted(self, picture: Callable[[], np.ndarray], images: int) -> None:
        self._add(lambda: [summary.image("least_trusted", picture(), dataformats="HWC")], images)

    def project(self, projection: Projection, images: int) -> None:
        if self._board:
            names = [" ".join(name.encode(errors="replace").decode().split()) or "?" for name in projection.names]
            with self._never_fatal("TensorBoard's projector"):
                self._board.project(projection.embeddings, names, projection.thumbnails, images)

    def _add(self, summaries: Callable[[], list[Any]], images: int) -> None:
        if self._board:
            with self._never_fatal("TensorBoard's log"):
                self._board.add(summaries(), images)

    @contextmanager
    def _never_fatal(self, log: str) -> Iterator[None]:
        """No log is worth a run. Each warns as it starts to fail."""
        try:
            yield
        except Exception as error:
            if log not in self._failing:
                say(f"Warning: {log} failed ({error!r}). Training goes on.")
            self._failing.add(log)
        else:
            self._failing.discard(log)
