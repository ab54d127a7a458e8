"""Rows of a batch that share a label. No shape depends on the labels, so nothing here waits for the device."""

import torch
import torch.nn.functional as F
from torch import Tensor

ABSENT = -1


def last_row(labels: Tensor, wanted: Tensor) -> Tensor:
    """For each of `wanted`, the last row of `labels` that equals it, or ABSENT."""
    ordered, order = labels.sort(stable=True)
    places = torch.searchsorted(ordered, wanted.contiguous(), right=True) - 1
    return order[places].masked_fill(ordered[places] != wanted, ABSENT)


def previous_row(labels: Tensor) -> Tensor:
    """For each row, the nearest earlier one with the same label, or ABSENT."""
    ordered, order = labels.sort(stable=True)
    before = torch.where(ordered[1:] == ordered[:-1], order[:-1], ABSENT)
    return F.pad(before, (1, 0), value=ABSENT)[order.argsort()]


def sum_by_label(values: Tensor, labels: Tensor) -> Tensor:
    """For each row of `values` [n, dim], the sum of all the rows with its label.

    The sums are differences of a running total, because atomic adds would round differently on each rank.
    """
    ordered, order = labels.sort(stable=True)
    running = F.pad(values[order].double().cumsum(0), (0, 0, 1, 0))
    first, end = torch.searchsorted(ordered, labels), torch.searchsorted(ordered, labels, right=True)
    return (running[end] - running[first]).to(values.dtype)


def write_rows(table: Tensor, rows: Tensor, values: Tensor, keep: Tensor) -> None:
    """`table[rows] = values`, if `keep`. Where `rows` has repeats, their values must be equal."""
    table[rows] = torch.where(keep, values.to(table.dtype), table[rows])
