"""Two ways to remember an identity. What they recall is [n, k, dim], and its sum over k points at the centre."""

import torch
from torch import Tensor, nn

from f2c import distributed
from f2c.heads.base import own_identities
from f2c.heads.pool import Lookup
from f2c.ops.grouping import ABSENT, last_row, previous_row, sum_by_label, write_rows


class IdentityMemory(nn.Module):
    """One decayed sum of unit features for every identity. When an identity is in the batch:

        sum = decay * sum + its partners' features     (`recall`: the probes are scored against this)
        sum = sum + its probes' features               (`remember`)

    The sums are bfloat16, and each rank holds its share of the identities.
    """

    sums: Tensor  # [this rank's identities, dim]

    def __init__(self, identities: int, dim: int, decay: float) -> None:
        super().__init__()
        self.identities, self.own, self.decay = identities, own_identities(identities), decay
        self.register_buffer("sums", torch.zeros(self.own.stop - self.own.start, dim, dtype=torch.bfloat16))

    def read(self, labels: Tensor) -> Tensor:
        """The sums [n, dim]."""
        torch._assert_async(labels.max() < self.identities, "F2C's labels must be below its `identities`")
        nearest = self._nearest_own(labels)
        held = self.sums[nearest - self.own.start] * (nearest == labels)[:, None]
        return distributed.sum_(held)  # the ranks that do not hold a sum add zeros to it

    def recall(self, lookup: Lookup, partners: Tensor, sums: Tensor | None = None) -> Tensor:
        """The `sums` are what `read` gives, if that has been called."""
        sums = self.read(lookup.labels) if sums is None else sums
        return (self.decay * sums.to(partners.dtype) + sum_by_label(partners, lookup.labels))[:, None]

    def remember(self, lookup: Lookup, recalled: Tensor, probes: Tensor, keep: Tensor) -> Tensor:
        """Returns the new sums [n, dim]."""
        sums = recalled[:, 0] + sum_by_label(probes, lookup.labels)
        nearest = self._nearest_own(lookup.labels)
        rows = last_row(lookup.labels, nearest)  # a stand-in changes only if it is in the batch itself
        write_rows(self.sums, nearest - self.own.start, sums[rows], keep & (rows != ABSENT)[:, None])
        return sums

    def _nearest_own(self, labels: Tensor) -> Tensor:
        """Another rank's identity gets a stand-in from this rank, so that no shape depends on the labels."""
        return labels.clamp(self.own.start, self.own.stop - 1)


class RecentFeatures(nn.Module):
    """The last `depth` gallery features of each pooled identity. It forgets the rest, so nothing grows with them."""

    history: Tensor  # [slots, depth - 1, dim], newest first: the features that will outlast the next write

    def __init__(self, slots: int, dim: int, depth: int) -> None:
        super().__init__()
        self.register_buffer("history", torch.zeros(slots, depth - 1, dim))

    def recall(self, lookup: Lookup, partners: Tensor) -> Tensor:
        """For each row: its own partner, then those of its identity's earlier rows, then the pooled ones."""
        previous = previous_row(lookup.labels)
        pooled = self.history[lookup.slots] * (lookup.slots != ABSENT)[:, None, None]
        by_age = [partners]
        for pooled_feature in pooled.unbind(1):
            by_age.append(torch.where((previous != ABSENT)[:, None], by_age[-1][previous], pooled_feature))
        return torch.stack(by_age, 1)

    def remember(self, lookup: Lookup, recalled: Tensor, probes: Tensor, keep: Tensor) -> Tensor:
        write_rows(self.history, lookup.new_slots, recalled[lookup.last, :-1], keep)
        return recalled.sum(1)
