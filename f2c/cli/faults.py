"""Messages, in place of tracebacks, for the faults that are not f2c's own."""

import errno
import os
import re

from f2c.errors import UserError

_FREE_SPACE = "Free some disk space and run the command again."
_REMEDIES = {errno.ENOENT: "Check the path.", errno.ENOSPC: _FREE_SPACE, errno.EDQUOT: _FREE_SPACE}
# torch reports most of these as plain RuntimeErrors.
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|bad_alloc", re.IGNORECASE)
_LOST_RANK = re.compile(r"gloo|NCCL.*(time|remote|abort)|Timed out waiting|Connection (closed|reset)|pair closure")
_LOST_WORKER = re.compile(r"DataLoader worker")


def explain(error: Exception) -> str | None:
    text = str(error).partition("\n")[0][:300]
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        remedy = _REMEDIES.get(error.errno or 0, "Check the path, its permissions and its disk.")
        return f"{error.filename or 'A file'}: {error.strerror}. {remedy}"
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(text)):
        return (
            f"Out of memory ({text}). To train in less, raise train.accumulate, lower head.pool_size or "
            "train.batch_size, or use more ranks. `f2c plan` shows what each head needs."
        )
    if isinstance(error, RuntimeError) and _LOST_WORKER.search(text):
        return f"{text} That is most often a lack of memory, or of room in /dev/shm. Lower data.workers."
    if isinstance(error, RuntimeError) and _LOST_RANK.search(text):
        return (
            f"Rank {os.environ.get('RANK', 0)} lost another rank, which died or hung ({text}). See that rank's log. "
            "Run the same command to resume, or give torchrun --max-restarts."
        )
    if isinstance(error, RuntimeError) and "NCCL" in text:  # its later lines have the cause
        return f"{error}\nCheck that each rank has its own GPU and can reach the others. NCCL_DEBUG=WARN says more."
    return None
