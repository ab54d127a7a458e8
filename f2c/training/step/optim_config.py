"""The keys of the optimizer, the learning-rate schedule, and which parameters get which treatment."""

import math
import re
from collections.abc import Iterator
from typing import Any, Literal

import torch
from pydantic import Field, model_validator
from torch import nn

from f2c.config.section import Count, Settings, Share
from f2c.heads.base import SGD
from f2c.training.step import optimizers
from f2c.training.step.muon import Muon
from f2c.training.step.optimizers import Named, Optimizer

_PEAK_RATES = {"sgd": 0.1, "adamw": 1e-3, "muon": 0.06}
_DECAYS = {"sgd": 5e-4, "adamw": 5e-4, "muon": 0.08}
_CLASS_RATES = {"sgd": 1, "adamw": 100, "muon": 10}  # the class weights' SGD rate, as a multiple of the optimizer's


def is_matrix(name: str, parameter: nn.Parameter) -> bool:
    """A linear layer's weight or a convolution's kernel: not a norm, a bias, a position embedding or a token."""
    words = re.split(r"[._]", name.rpartition(".")[2])
    is_table = bool({"pos", "position", "positional", "token", "tokens", "bias"} & set(words))
    return parameter.ndim > 1 and len(parameter) > 1 and parameter.numel() > len(parameter) and not is_table


class OptimConfig(Settings):
    name: Literal["sgd", "adamw", "muon"] = "sgd"
    lr: float = Field(default=_PEAK_RATES["sgd"], gt=0)  # the peak
    lr_steps: Count | None = None  # the longest run that `lr` is for; a longer one has a lower peak
    momentum: float = Field(default=0.9, gt=0, lt=1)
    nesterov: bool = True  # for sgd
    weight_decay: float = Field(default=_DECAYS["sgd"], ge=0)
    head_rate: float | None = Field(default=None, gt=0)  # of a head's parameters, as a multiple of `lr`
    decay_all: bool = True  # if false, only matrices decay, which is AdamW's default
    clip: float | None = Field(default=5.0, gt=0)  # the largest gradient norm
    warmup: float = Field(default=0.05, ge=0, lt=1)  # a share of the run, like each of the milestones
    decay: Literal["linear", "cosine", "steps"] = "linear"
    milestones: tuple[Share, ...] = (8 / 19, 14 / 19, 17 / 19)  # where "steps" divides the rate by ten

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_optimizer(cls, keys: Any) -> Any:
        if not isinstance(keys, dict) or (name := str(keys.get("name", "sgd"))) not in _PEAK_RATES:
            return keys
        defaults = {"lr": _PEAK_RATES[name], "weight_decay": _DECAYS[name], "decay_all": name != "adamw"}
        return keys | {key: value for key, value in defaults.items() if keys.get(key) is None}

    def for_class_weights(self) -> SGD:
        """Under SGD, the same settings. Otherwise a rate that suits SGD, and the decay that shrinks weights as fast."""
        if self.name == "sgd":
            return SGD(self.lr, self.momentum, self.weight_decay)
        multiple = _CLASS_RATES[self.name]
        return SGD(multiple * self.lr, self.momentum, self.weight_decay * (1 - self.momentum) / multiple)

    def schedule(self, progress: float) -> float:
        """The learning rate as a share of its peak, at `progress` from 0 to 1."""
        if progress < self.warmup:
            return progress / self.warmup
        if self.decay == "steps":
            return 0.1 ** sum(progress >= milestone for milestone in self.milestones)
        decayed = min(1.0, (progress - self.warmup) / (1 - self.warmup))
        return 1 - decayed if self.decay == "linear" else (1 + math.cos(math.pi * decayed)) / 2

    def slowing(self, steps: float) -> float:
        """The share of `lr` that a run of so many steps peaks at. Four times the steps have half the rate."""
        return math.sqrt(self.lr_steps / max(steps, self.lr_steps)) if self.lr_steps else 1.0

    def build(
        self, backbone: Named, head: Named, dtype: torch.dtype = torch.float32, compile_mode: str | None = None
    ) -> list[Optimizer]:
        """Each of the parameters is in one of the optimizers. Muon's matrix products are in `dtype`."""
        orthogonal = {name: p for name, p in backbone.items() if self.name == "muon" and is_matrix(name, p)}
        others = {name: p for name, p in backbone.items() if name not in orthogonal}
        built = [*self._plain(others, self.lr, self.weight_decay), *self._plain(head, *self._for_head())]
        if orthogonal:
            built.append(Muon(orthogonal, self.lr, self.momentum, self.weight_decay, dtype, compile_mode))
        return built

    def _for_head(self) -> tuple[float, float]:
        """The rate and the decay. Beside Muon a head has SGD, which at Muon's own rate would hardly move it."""
        multiple = self.head_rate or (_CLASS_RATES["muon"] if self.name == "muon" else 1)
        return multiple * self.lr, self.weight_decay / multiple

    def _plain(self, parameters: Named, lr: float, decay: float) -> Iterator[Optimizer]:
        spared = {name: p for name, p in parameters.items() if not (self.decay_all or is_matrix(name, p))}
        decayed = {name: p for name, p in parameters.items() if name not in spared}
        beside_muon = self.name == "muon"
        for part, own_decay in ((decayed, decay), (spared, 0)):
            if part and self.name == "adamw":
                yield optimizers.AdamW(part, lr, self.momentum, own_decay)
            elif part:
                yield optimizers.SGD(part, lr, self.momentum, own_decay, self.nesterov or beside_muon, beside_muon)
