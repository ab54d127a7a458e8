"""What has been measured of a run so far. A checkpoint keeps it."""

from dataclasses import dataclass

from f2c.training.watch.validation import Validation


@dataclass
class Record:
    flop_of_a_step: int | None = None  # unknown only in a run that was finished before this was counted
    peak_memory: int = 0

    validated: int = -1  # the step of the last validation,
    validation_seconds: float = 0.0  # and how long it took
    judge: str | None = None  # the set that gave the scores
    metric: str | None = None
    first_score: float | None = None
    best_score: float | None = None
    last_score: float | None = None
    last_error: float | None = None  # that score's standard error
    # The share of the pairs of one person that are missed at the loosest FAR: before training, and last.
    first_misses: float | None = None
    last_misses: float | None = None
    at_chance: bool = False  # in the last validation

    first_sample: float | None = None  # TAR on the sample of training images, before training
    pretrained: bool = False
    failure: str | None = None  # why a finished run has not learnt

    def add_score(self, judge: str, result: Validation) -> None:
        if self.judge != judge:  # resumed with another set, whose scores cannot be compared with the old
            self.first_score = self.best_score = None
        if self.first_score is None:
            self.first_score, self.first_misses = result.score, result.misses if self.validated == 0 else None
        self.judge, self.metric, self.at_chance = judge, result.title, result.at_chance
        self.last_score, self.last_error, self.last_misses = result.score, result.standard_error, result.misses
