"""Bringing what an earlier release stored of a run up to date."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from f2c.config.layers import Tree
from f2c.models.file import State
from f2c.training.run.checkpoint import Saved
from f2c.training.step.schedule import Position, Schedule


def config_keys(keys: Tree) -> Tree:
    """A run's `config.yaml`, with each key that it lacks at the value that does what its release did."""
    optim, train, head = (keys.get(section, {}) for section in ("optim", "train", "head"))
    if "decay_all" not in optim:
        optim |= {"decay_all": True, "head_rate": 1}
        if train.get("precision") == "auto" and not torch.cuda.is_available():
            train["precision"] = "fp32"
    if head.get("name") == "f2c":
        head.setdefault("pool_limit", 1_000_000)
        head.setdefault("robust", False)
    return keys


def fixed_facts(facts: dict[str, Any]) -> dict[str, Any]:
    """Those of a run's manifest. One that is absent is not compared."""
    return {"teacher's fingerprint": None} | facts


def state(saved: Saved, parameters: Mapping[str, Tensor], moments: State, muon: bool) -> State:
    """Return a checkpoint's tensors under today's keys, given the trained `parameters` and their initial `moments`."""
    if saved.version > 1:
        return saved.state
    optimized = list(parameters)
    if muon:  # it listed the backbone's matrices first
        optimized.sort(key=lambda name: name.startswith("head.") or parameters[name].ndim < 2)
    renamed = dict(moments)  # version 1 stored none for a parameter that never had a gradient
    for key, tensor in saved.state.items():
        if key.startswith("optimizer."):  # version 1 numbered the parameters
            _, place, kind = key.split(".")
            key = f"optimizer.{optimized[int(place)]}.{kind}"
        renamed[key.replace("head.pool.history", "head.memory.history")] = tensor
    return renamed


def position(at: Position, schedule: Schedule) -> None:
    """Version 1 noted neither the budget nor the rate. They follow from the `schedule` that the run had."""
    if at.step and at.budget is None:
        at.budget, at.rate = schedule.budget, schedule.rate(at)
