"""Timing contenders in turn, each in a process of its own, so that none sees another's memory or settings."""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from f2c.allocator import reuse_freed_memory

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
Step = Callable[[], dict | None]  # may return figures of its own
Contender = Callable[[], Step]  # sets up; must pickle


def tune_process() -> None:
    """As `f2c train` has it."""
    reuse_freed_memory()
    if DEVICE.type == "cuda":
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision("high")


def resident(field: str = "VmHWM", process: int | str = "self") -> int:
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])


def _peak() -> int:
    return torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else resident()


def _serve(contender: Contender, pipe: Connection) -> None:
    multiprocessing.set_start_method("fork", force=True)  # as in a process started from the shell
    torch.manual_seed(0)
    warm = torch.ones(64, 64, device=DEVICE, requires_grad=True)
    (warm @ warm).sum().backward()
    torch.optim.SGD([warm]).step()  # which loads more of torch than an import does
    idle = _peak()
    try:
        step = contender()
        torch.cuda.empty_cache()
        pipe.send({})
        while count := pipe.recv():
            if DEVICE.type == "cuda":  # an untimed step allocates the memory that was left to the other contenders
                step()
                torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(count):
                figures = step()
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()
            seconds = (time.perf_counter() - began) / count
            torch.cuda.empty_cache()
            pipe.send({"seconds": seconds, "memory_mb": round((_peak() - idle) / 1e6)} | (figures or {}))
    except torch.OutOfMemoryError:
        pipe.send(None)


def race(contenders: dict[str, Contender], rounds: int = 5, steps: int = 1, warm_up: int = 2) -> dict[str, dict]:
    """The median seconds a step over interleaved rounds, their range, and peak memory above an idle process's."""
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, []
    results: dict[str, list] = {name: [] for name in contenders}

    def run(name: str, count: int) -> None:
        """A `count` of 0 waits for the contender's set-up."""
        if None not in results[name]:
            if count:
                pipes[name].send(count)
            try:
                results[name].append(pipes[name].recv())
            except EOFError:  # it failed, or was killed for its memory
                for process in processes:
                    process.kill()
                raise SystemExit(f"The contender {name} died.") from None

    for name, contender in contenders.items():
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=_serve, args=(contender, theirs)))
        processes[-1].start()
        theirs.close()
    for count in (0, warm_up or 1, *[steps] * rounds):  # the contenders set up, and so compile, at the same time
        for name in contenders:
            run(name, count)
    for name, process in zip(contenders, processes, strict=True):
        if None not in results[name]:
            pipes[name].send(0)
        process.join()
    return {name: _summary(each[2:] if warm_up else each[1:]) for name, each in results.items()}


def _summary(results: list) -> dict:
    if not results or None in results:
        return {"out_of_memory": True}
    times = [result["seconds"] for result in results]
    return results[-1] | {
        "seconds": round(statistics.median(times), 5),
        "range": [round(f(times), 5) for f in (min, max)],
    }


def ratio(results: dict[str, dict], slower: str, faster: str) -> float | None:
    times = [results[name].get("seconds") for name in (slower, faster)]
    return round(times[0] / times[1], 2) if all(times) else None
