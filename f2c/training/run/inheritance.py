"""What a run that starts from another keeps beside the weights: the memory of the people whom both have."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from f2c import disk
from f2c.data.identities.people import Roll
from f2c.data.store.dataset import Dataset
from f2c.files import write_array
from f2c.heads.memory import IdentityMemory
from f2c.models.loading import read_weights
from f2c.progress import say
from f2c.storage import atomic_file
from f2c.training.run import folder
from f2c.training.run.checkpoint import Checkpoints


def write_identities(run: Path, datasets: Sequence[Dataset]) -> None:
    """A hash of each label's name, so that the memory can be read when the datasets are gone."""
    with atomic_file(run / folder.IDENTITIES) as partial:
        write_array(partial, np.concatenate([Roll.of(dataset).hashes for dataset in datasets]))


def _earlier_labels(init: Path, datasets: Sequence[Dataset]) -> np.ndarray:
    """For each of the datasets' people, their label in the run `init`, or -1."""
    hashes, labels, counts = np.unique(np.load(init / folder.IDENTITIES), return_index=True, return_counts=True)
    trained_on, found = read_weights(init).trained_on, []
    for dataset in datasets:
        roll, shared = Roll.of(dataset), set(trained_on.overlap(dataset).names if trained_on else ())
        places = np.searchsorted(hashes, roll.hashes).clip(max=len(hashes) - 1)
        is_one_person = (hashes[places] == roll.hashes) & (counts[places] == 1)
        found.append(np.where(is_one_person & [name in shared for name in roll.names], labels[places], -1))
    return np.concatenate(found)


def inherit_memory(memory: IdentityMemory, init: Path, datasets: Sequence[Dataset]) -> None:
    """Every rank calls this, and fills its own rows. Only a run folder with a checkpoint has a memory to give."""
    if not (disk.is_folder(init) and disk.exists(init / folder.IDENTITIES)):
        return
    earlier, start = torch.from_numpy(_earlier_labels(init, datasets)), 0
    wanted = earlier[memory.own]
    for shard in Checkpoints(init / folder.CHECKPOINTS).shards("head.memory.sums"):
        rows = ((start <= wanted) & (wanted < start + len(shard))).nonzero()[:, 0]
        memory.sums[rows] = shard[wanted[rows] - start].to(memory.sums.device)
        start += len(shard)
    if start:
        say(f"{int((earlier >= 0).sum()):,} of {len(earlier):,} identities start from their memory in {init}.")
