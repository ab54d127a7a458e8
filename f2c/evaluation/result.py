"""What every protocol is, and what it returns."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from f2c.data.store.dataset import ImageSet
from f2c.errors import UserError, suggestion
from f2c.evaluation.jackknife import standard_error
from f2c.evaluation.scorers import Scorer
from f2c.evaluation.titles import is_error_rate, title_of


class Pairs(NamedTuple):
    """Scored pairs of rows."""

    scores: np.ndarray
    left: np.ndarray
    right: np.ndarray

    def take(self, which: np.ndarray | slice) -> "Pairs":
        return Pairs(*(column[which] for column in self))

    def renumbered(self, rows: np.ndarray) -> "Pairs":
        return Pairs(self.scores, rows[self.left], rows[self.right])

    def highest(self, count: int) -> "Pairs":
        """In no order."""
        return self if len(self.scores) <= count else self.take(np.argpartition(self.scores, -count)[-count:])

    def lowest(self, count: int) -> "Pairs":
        return self if len(self.scores) <= count else self.take(np.argpartition(self.scores, count)[:count])


NO_PAIRS = Pairs(np.empty(0, np.float32), np.empty(0, np.int32), np.empty(0, np.int32))


def join(parts: list[Pairs]) -> Pairs:
    return Pairs(*map(np.concatenate, zip(NO_PAIRS, *parts, strict=True)))


class Trials(NamedTuple):
    """Comparisons of rows, as arrays that broadcast to the shape of `scores`. A score of -inf is no comparison."""

    scores: np.ndarray
    left: np.ndarray
    right: np.ndarray
    same: np.ndarray  # whether they are of one person


class Estimate(NamedTuple):
    value: float
    replicates: np.ndarray  # the same without each group of people, for `jackknife.standard_error`


@dataclass
class Result:
    metrics: dict[str, Any]  # what `f2c eval --json` prints
    roc: tuple[np.ndarray, np.ndarray]  # FAR, TAR
    histograms: dict[str, tuple[np.ndarray, np.ndarray]]  # bin edges and shares, for "genuine" and "impostor"
    false_accepts: Pairs  # the highest impostor pairs, as rows of the protocol's images
    false_rejects: Pairs  # the lowest genuine pairs
    cmc: list[float] = field(default_factory=list)  # from rank 1
    estimates: dict[str, Estimate] = field(default_factory=dict)  # every rate, by its name in TensorBoard
    trials: Callable[[], Iterable[Trials]] | None = None  # every scored pair again, if both sides are people

    def add(self, name: str, value: float, replicates: np.ndarray) -> None:
        """A rate, unless it is NaN, and its standard error."""
        if not np.isnan(value):
            self.estimates[name] = Estimate(float(value), replicates)
            self.metrics[name] = float(value)
            self.metrics.setdefault("standard_error", {})[name] = standard_error(replicates)

    def renumber(self, rows: np.ndarray) -> None:
        self.false_accepts = self.false_accepts.renumbered(rows)
        self.false_rejects = self.false_rejects.renumbered(rows)

    def _rates(self) -> dict[str, float]:
        return {far: tar for far, tar in self.metrics["tar_at_far"].items() if tar is not None}

    def headline(self, name: str | None = None) -> tuple[str, float, float | None]:
        """The title, value and standard error of one figure to follow in training. Higher is always better."""
        name = name.lower() if name else self._usual_headline()
        if name not in self.estimates:
            raise UserError(f"train.metric: the validation set has no '{name}'. {suggestion(name, self.estimates)}")
        value, error = self.estimates[name].value, standard_error(self.estimates[name].replicates)
        return (f"1 - {title_of(name)}", 1 - value, error) if is_error_rate(name) else (title_of(name), value, error)

    def _usual_headline(self) -> str:
        """The protocol's own, else TAR at a FAR of 1e-4 or the nearest one."""
        fars = sorted(self._rates(), key=lambda far: abs(int(far[-1]) - 4))
        choices = ("accuracy", "map", *(f"tar_at_far_{far}" for far in fars), "rank1")
        return next((name for name in choices if name in self.estimates), "auc")

    def figures(self) -> dict[str, float]:
        return {name: estimate.value for name, estimate in self.estimates.items()}

    def at_chance(self) -> bool:
        """Guessing accepts genuine pairs as often as impostors. The loosest FAR shows that most clearly."""
        return next((tar < 1.5 * float(far) for far, tar in self._rates().items()), False)


@dataclass
class Protocol:
    images: ImageSet
    score: Callable[[Tensor, Scorer], Result]  # takes their unnormalised embeddings, which it may overwrite
    complete: bool = True  # whether an unreadable image is an error. One that is left out has a row of NaN.
    used: np.ndarray | None = None  # which of the data's images `images` are, if not all
    probes: int = 0  # how many of the first images are searched for among the rest, if the protocol has two sides
    people: ImageSet | None = None  # the tested images as they are stored, if their identities have names
