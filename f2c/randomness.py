"""torch's global random numbers, made a function of whatever names a piece of work."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_from(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


@contextmanager
def seeded(device: torch.device, *numbers: int) -> Iterator[None]:
    """Draws on `device` depend on `numbers` alone, so there is no random state to save. The caller's is put back."""
    generator = torch.default_generator
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        generator = torch.cuda.default_generators[index]
    before = generator.get_state()
    generator.manual_seed(seed_from(*numbers))
    try:
        yield
    finally:
        generator.set_state(before)
