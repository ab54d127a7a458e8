"""Messages and progress, on stderr and from the first rank only: a bar on a terminal, plain lines in a log."""

import os
import sys
import time
from contextlib import suppress
from typing import Self

from rich import progress
from rich.console import Console

_LINE_SECONDS = 15


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    if is_first_rank():
        with suppress(OSError):  # a log on a full disk, or a closed pipe, must not end the job
            print(message, file=sys.stderr, flush=True)


class Progress:
    """Counts work towards `total`, which may be unknown."""

    def __init__(self, title: str, total: int | None, done: int = 0) -> None:
        self.title, self.total, self.done, self.note = title, total, done, ""
        self._printed = time.monotonic()
        self._bar = progress.Progress(
            progress.TextColumn(title),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            disable=not (sys.stderr.isatty() and is_first_rank()),
        )
        self._task = self._bar.add_task("", total=total, completed=done)

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def advance(self, amount: int) -> None:
        self.done += amount
        if not self._bar.disable:
            self._bar.update(self._task, completed=self.done, description=self.note)
        elif time.monotonic() - self._printed > _LINE_SECONDS:
            self._printed = time.monotonic()
            of_total = f" of {self.total:,}" if self.total else ""
            say(f"{self.title}: {self.done:,}{of_total}  {self.note}".rstrip())
