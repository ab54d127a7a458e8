"""The CPU cores that this process may use. Apart from `distributed`, so that packing does not import torch."""

import os


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
