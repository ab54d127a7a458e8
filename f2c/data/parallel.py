"""An ordered map over all cores that holds only a few chunks in memory."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import cv2

from f2c.cores import usable_cores
from f2c.errors import UserError


def _start_worker() -> None:
    """Leave Ctrl-C to the parent, and end when it does."""

    def follow_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    cv2.setNumThreads(0)  # the workers fill the cores already
    threading.Thread(target=follow_parent, daemon=True).start()


def parallel_map[T, R](function: Callable[[T], R], chunks: Iterable[T], workers: int | None = None) -> Iterator[R]:
    if workers is None:
        workers = usable_cores()
    if workers <= 1:
        yield from map(function, chunks)
        return
    # Workers are forked, since other ways of starting them would run a user's script again.
    pending: deque[Future[R]] = deque()
    try:
        with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker) as pool:
            for chunk in chunks:
                pending.append(pool.submit(function, chunk))
                if len(pending) > 2 * workers:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
    except BrokenProcessPool:
        raise UserError("A worker was killed, most often for lack of memory. Try fewer --workers.") from None
