"""TensorBoard's event file, written with no thread of its own, so that a failed write is an error like any other."""

import contextlib
import io
import os
import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from f2c import disk


def append_whole(path: Path, data: bytes) -> None:
    """Add all of `data` to a file, or none of it: a torn record would hide every later one."""
    size = path.stat().st_size if disk.exists(path) else 0
    try:
        with open(path, "ab") as file:
            file.write(data)
    except OSError:
        with contextlib.suppress(OSError):
            os.truncate(path, size)
        raise


class Board:
    """Curves past `images` that an earlier start of the run wrote are discarded."""

    def __init__(self, folder: Path, images: int) -> None:
        self._folder, self._path = folder, folder / f"events.out.tfevents.{time.time():.6f}.f2c"
        restart = Event(step=images + 1 if images else 0, session_log=SessionLog(status=SessionLog.START))
        self._unwritten = [Event(file_version="brain.Event:2"), restart]

    def add(self, summaries: list[Summary], images: int) -> None:
        records = io.BytesIO()
        for event in (*self._unwritten, *(Event(step=images, summary=summary) for summary in summaries)):
            event.wall_time = time.time()
            RecordWriter(records).write(event.SerializeToString())
        self._folder.mkdir(exist_ok=True)
        append_whole(self._path, records.getvalue())
        self._unwritten = []

    def project(self, embeddings: Tensor, names: list[str], thumbnails: Tensor, images: int) -> None:
        # It prints a warning if a resumed run gets here again.
        with contextlib.redirect_stdout(None), SummaryWriter(str(self._folder / "projector")) as writer:
            writer.add_embedding(embeddings, names, thumbnails, images, "validation")
