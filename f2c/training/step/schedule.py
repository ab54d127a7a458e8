"""Where a run is in its budget, and the learning rate there."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import BeforeValidator, Field

from f2c.config.section import Count, Settings, as_list
from f2c.errors import UserError
from f2c.precision import Precision
from f2c.training.step.optim_config import OptimConfig

_RAMP = 0.1  # of what is left of a run whose budget has changed


class TrainConfig(Settings):
    images: Count | None = None  # probe images to train on; else `epochs` times the dataset's images
    epochs: float = Field(default=20, gt=0)
    seconds: float | None = Field(default=None, gt=0)  # of training; if set, this is the budget instead
    batch_size: Count = 512  # probes in a step, over all ranks
    accumulate: Count = 1  # parts in which a rank works through its share of them
    precision: Precision = "auto"
    compile: bool | Literal["auto", "reduce-overhead", "max-autotune"] = "auto"  # auto: on a GPU
    capture: bool = False  # the whole step as one CUDA graph
    checkpoint_activations: bool = False
    sync_bn: bool = False
    freeze: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()  # parts of the backbone that stay as they are
    log_every: Count = 50  # steps
    validations: int = Field(default=10, ge=1)  # spread evenly over the run
    metric: str | None = None  # the figure of validation that chooses the best model
    timeout: float = Field(default=600, gt=0)  # seconds that a rank waits for the others

    def steps(self, dataset_images: int) -> int:
        return math.ceil((self.images or self.epochs * dataset_images) / self.batch_size)

    def compile_mode(self, device: torch.device) -> str | None:
        wanted = device.type == "cuda" if self.compile == "auto" else self.compile
        if isinstance(wanted, str) and device.type == "cuda" and self.accumulate > 1:
            raise UserError(
                f"train.compile={wanted} uses CUDA graphs, which overwrite the gradients that train.accumulate adds "
                "up. Set train.compile=true."
            )
        if self.capture and (isinstance(wanted, str) or self.checkpoint_activations or device.type != "cuda"):
            raise UserError(
                "train.capture needs a GPU, and goes with neither train.checkpoint_activations nor the CUDA graphs of "
                "train.compile=reduce-overhead or max-autotune. Leave it out, or them."
            )
        return wanted if isinstance(wanted, str) else "default" if wanted else None


@dataclass
class Position:
    """How far a run has come in its budget."""

    step: int = 0
    images: int = 0
    seconds: float = 0.0  # in steps: without start-up, compiling, validation and saving
    budget: list[float | None] | None = None  # the steps and seconds that the last step was taken under,
    rate: float = 0.0  # and its learning rate, as a share of the peak
    ramp: list[float] | None = None  # the progress and the rate at which the budget last changed


class Schedule:
    """If a run is given another budget, its rate moves from where it was to the new schedule's, and does not jump."""

    def __init__(self, train: TrainConfig, optim: OptimConfig, dataset_images: int) -> None:
        self.steps, self.seconds, self._optim = train.steps(dataset_images), train.seconds, optim

    @property
    def budget(self) -> list[float | None]:
        return [None if self.seconds else self.steps, self.seconds]

    def progress(self, at: Position) -> float:
        return at.seconds / self.seconds if self.seconds else at.step / self.steps

    def seconds_left(self, at: Position) -> float:
        """Of training, at the run's mean speed so far."""
        return max(0.0, self.seconds - at.seconds if self.seconds else at.seconds * (self.steps / at.step - 1))

    def take_over(self, at: Position) -> None:
        if at.budget not in (None, self.budget) and self.progress(at) < 1:
            at.ramp = [self.progress(at), at.rate]
        at.budget = self.budget

    def rate(self, at: Position) -> float:
        """For the next step, as a share of `optim.lr`."""
        progress = self.progress(at) + (0 if self.seconds else 0.5 / self.steps)
        steps = at.step / progress if self.seconds and progress else self.steps  # at the mean speed so far
        rate = self._optim.schedule(progress) * self._optim.slowing(steps)
        if at.ramp is None:
            return rate
        start, old_rate = at.ramp
        return old_rate + (rate - old_rate) * min(1.0, (progress - start) / (_RAMP * (1 - start)))
