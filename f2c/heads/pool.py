"""The dynamic class pool: a centre for each of the identities that were seen most recently.

Every rank makes the same writes, so the pool is never communicated. No shape depends on the data, so nothing
here waits for the device, and no table is indexed by identity, so nothing grows with their number.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from f2c.ops.grouping import ABSENT, last_row, write_rows


class Lookup(NamedTuple):
    """Where the identities of a global batch of n rows are."""

    labels: Tensor  # [n]
    last: Tensor  # [n]: the batch's last row of the same identity
    repeated: Tensor  # [n]: whether a later row has the same identity
    slots: Tensor  # [n]: the identity's slot, or ABSENT
    new_slots: Tensor  # [n]: its slot once the batch has been written
    in_batch: Tensor  # [slots]: whether the slot's identity is in the batch


class Pool(nn.Module):
    labels: Tensor  # [slots]: ABSENT until a slot is first written
    written: Tensor  # [slots]: the clock at a slot's last write
    clock: Tensor  # rows written so far
    weights: Tensor  # [slots, dim]: the unit centres

    def __init__(self, slots: int, dim: int) -> None:
        super().__init__()
        self.register_buffer("labels", torch.full((slots,), ABSENT))
        self.register_buffer("written", torch.arange(-slots, 0))  # all distinct, so every rank evicts the same slots
        self.register_buffer("clock", torch.tensor(0))
        self.register_buffer("weights", torch.zeros(slots, dim))

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def compute_dtype(self) -> torch.dtype:
        """The dtype of probes and of the batch's centers: at least float32, even if `weights` is float16."""
        return torch.promote_types(self.weights.dtype, torch.float32)

    def look_up(self, labels: Tensor) -> Lookup:
        """Change nothing. New identities will take the least recently written slots that the batch does not refresh."""
        count, device = len(labels), labels.device
        if count > len(self):
            raise ValueError(f"a pool of {len(self)} slots cannot take a global batch of {count}")
        last, row_of_slot = last_row(labels, labels), last_row(labels, self.labels)
        repeated, in_batch = last != torch.arange(count, device=device), row_of_slot != ABSENT
        slot_of_row = labels.new_full((count + 1,), ABSENT)  # slots that match no row write to a spare last place
        slot_of_row[row_of_slot] = torch.arange(len(self), device=device)
        slots = slot_of_row[last]

        oldest = torch.where(in_batch, self.clock, self.written).topk(count, largest=False).indices
        place_among_newcomers = ((slots == ABSENT) & ~repeated).cumsum(0) - 1
        new_slots = torch.where(slots == ABSENT, oldest[place_among_newcomers[last]], slots)
        return Lookup(labels, last, repeated, slots, new_slots, in_batch)

    def outdated(self, lookup: Lookup) -> Tensor:
        """The slots that are not negatives in this step: empty ones, and those with a newer centre in the batch."""
        return lookup.in_batch | (self.labels == ABSENT)

    def write(self, lookup: Lookup, centres: Tensor, keep: Tensor) -> None:
        """Store each identity's last row of the unit `centres` [n, dim]."""
        write_rows(self.labels, lookup.new_slots, lookup.labels, keep)
        write_rows(self.written, lookup.new_slots, self.clock + lookup.last, keep)
        write_rows(self.weights, lookup.new_slots, centres[lookup.last], keep)
        self.clock += keep * len(centres)

    def metrics(self, lookup: Lookup) -> dict[str, Tensor]:
        used = self.labels != ABSENT
        age = ((self.clock - self.written) * used).sum() / used.sum().clamp_min(1)
        return {
            "pool/fill": used.sum() / len(used),
            "pool/age_steps": age / len(lookup.labels),
            "pool/hit_rate": (lookup.slots != ABSENT).float().mean(),
        }
