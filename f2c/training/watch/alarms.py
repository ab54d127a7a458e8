"""Naming what is wrong with a run, from the figures that it logs."""

from collections import Counter
from collections.abc import Callable

from f2c.training.watch.record import Record

FEWEST_STEPS = 200  # a shorter run is a trial of the set-up, and is not judged
_IN_A_ROW = 3  # records; one bad one can be chance
_SETTLED = 0.1  # of the run; an untrained net without BatchNorm maps everything to much the same point
_MESSAGES = {
    "collapse": "different people's embeddings all lie along one line, so they cannot be told apart. "
    "Lower optim.lr, lengthen optim.warmup, and check that the training images differ.",
    "chance": "the loss is falling while validation stays at chance, so the net is learning something other than "
    "identity. Check the labels of both sets, and that they share one alignment and channel order.",
    "memorised": "the net has learnt its training images by heart, and little that holds for other people. Check the "
    "training labels. If they are right, add people, or start from a trained model with init= or teacher=.",
    "stalled": "the net tells its own training people apart no better than when it began. Check the labels, lower "
    "head.margin.scale or set it to auto, and try another optim.lr.",
    "worse": "validation has fallen far below where it began. Lower optim.lr, check the training labels, and check "
    "that both sets share one alignment and channel order.",
    "starved": "the devices spend much of their time waiting for data. Raise data.workers, pack with --size so that "
    "images need no resizing, and keep the dataset on a local disk.",
}


def _has_stalled(first_sample: float, tar: float, pretrained: bool) -> bool:
    """A net that starts out good need only stay so. The margins allow for the sample's noise."""
    started_good = first_sample >= (0.3 if pretrained else 0.5)
    return tar < (first_sample - 0.05 if started_good else first_sample + 0.03)


def _is_worse(first_score: float, score: float) -> bool:
    return score < 0.8 * first_score


def _has_only_memorised(record: Record, tar: float | None) -> bool:
    """A new net that has learnt its own images, and on other people misses nearly as many pairs as it did untrained."""
    first, last = record.first_misses, record.last_misses
    return not record.pretrained and (tar or 0) > 0.25 and bool(first and last and last > max(0.8 * first, 0.5))


def failure(record: Record, tar: float | None) -> str | None:
    """Why a finished run has not learnt, given its last `tar` on the training sample."""
    first, last = record.first_score, record.last_score
    before = record.first_sample
    if before is not None and tar is not None and _has_stalled(before, tar, record.pretrained):
        figures, alarm = f"TAR on training images went from {before:.1%} to {tar:.1%}", "stalled"
    elif first is not None and last is not None and (record.at_chance or _is_worse(first, last)):
        figures, alarm = (
            f"Validation went from {first:.2%} to {last:.2%}",
            "chance" if record.at_chance else "worse",
        )
    elif _has_only_memorised(record, tar):
        figures, alarm = f"Validation went from {first:.2%} to {last:.2%}", "memorised"
    else:
        return None
    return f"{figures}: {_MESSAGES[alarm]}"


class Alarms:
    """Each sounds once, and again only if its fault has cleared in between."""

    def __init__(self, sound: Callable[[str, str], None], on_gpu: bool) -> None:
        self._sound, self._streaks = sound, Counter[str]()
        self._max_wait = 0.2 if on_gpu else 0.5  # a CPU does its own decoding
        self._peak_loss, self._loss = 0.0, 0.0

    def logged(self, values: dict[str, float], progress: float) -> None:
        self._loss = values.get("loss/total", self._loss)
        self._peak_loss = max(self._peak_loss, self._loss)
        self._note("collapse", progress > _SETTLED and values.get("cosine/negative_squared", 0) > 0.9, _IN_A_ROW)
        self._note("starved", values["speed/data_wait"] > self._max_wait, _IN_A_ROW)

    def validated(self, at_chance: bool, first_score: float, score: float) -> None:
        self._note("chance", at_chance and self._loss < 0.8 * self._peak_loss, 1)
        self._note("worse", _is_worse(first_score, score), 2)

    def sampled(self, first_sample: float, tar: float, pretrained: bool) -> None:
        self._note("stalled", _has_stalled(first_sample, tar, pretrained), 2)

    def _note(self, name: str, faulty: bool, patience: int) -> None:
        self._streaks[name] = self._streaks[name] + 1 if faulty else 0
        if self._streaks[name] == patience:
            self._sound(name, _MESSAGES[name])
