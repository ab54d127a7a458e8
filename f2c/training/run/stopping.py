"""Requests to stop, which the loop acts on between steps."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def stop_requests() -> Iterator[Callable[[], int]]:
    """Yield a function that gives the number of the signal received, or 0.

    A rank whose torchrun has been killed counts that as a SIGTERM, or it would hold the run folder for days.
    Signals reach only the main thread, so on another there are none.
    """
    received = [0]
    launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
    kinds = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    previous = [signal.signal(kind, lambda number, _: received.append(number)) for kind in kinds]
    try:
        yield lambda: received[-1] if launcher in (None, os.getppid()) else int(signal.SIGTERM)
    finally:
        for kind, handler in zip(kinds, previous, strict=True):
            signal.signal(kind, handler)
