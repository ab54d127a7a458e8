"""What a run keeps on disk as it goes: checkpoints, the latest model and the best one."""

import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from f2c import distributed
from f2c.data.identities.people import People
from f2c.errors import UserError
from f2c.models.file import FILE_NAME, Spec, save_model, snapshot
from f2c.progress import say
from f2c.training.run.checkpoint import Checkpoints
from f2c.training.step.learner import Learner
from f2c.training.step.schedule import Position
from f2c.training.watch.record import Record

BEST_MODEL = "best.safetensors"
_LAST_TRIES, _PAUSE = 4, 3  # a disk that is full for a few seconds must not cost the end of a run


class Saver:
    """Every rank calls each method. Only the first needs `trained_on`."""

    def __init__(
        self, learner: Learner, spec: Spec, trained_on: People | None, checkpoints: Checkpoints, saved_step: int
    ) -> None:
        self._learner, self._spec, self._trained_on = learner, spec, trained_on
        self._checkpoints, self._out, self._saved_step = checkpoints, checkpoints.folder.parent, saved_step

    def save(self, at: Position, record: Record) -> None:
        """In the background."""
        if at.step > self._saved_step:
            self._saved_step, notes = at.step, asdict(at) | asdict(record)
            self._checkpoints.save(at.step, *self._learner.state(), notes, self._model_writer(FILE_NAME))

    def wait(self) -> bool:
        """For the last save. False if it failed."""
        return self._checkpoints.finish()

    def newest_step(self) -> int:
        """Of the checkpoints that are complete, or 0 if there is none."""
        return self._checkpoints.newest_step()

    def save_last(self, at: Position, record: Record) -> None:
        for pause in (0, *[_PAUSE] * (_LAST_TRIES - 1)):
            time.sleep(pause)
            self.save(at, record)
            if self.wait():
                self._model_writer(FILE_NAME)()  # also when resuming found nothing left to train
                self._learner.head.export(self._out)
                return
            self._saved_step = 0
        raise UserError(f"The last checkpoint could not be saved in {self._out}. Free some space and run again.")

    def offer_best(self, record: Record, score: float) -> None:
        if record.best_score is not None and score <= record.best_score:
            return
        try:
            self._model_writer(BEST_MODEL, score=score, judge=record.judge)()
        except OSError as error:
            say(f"Warning: {self._out / BEST_MODEL} could not be saved ({error.strerror}). The earlier one is kept.")
        else:
            record.best_score = score

    def _model_writer(self, name: str, **notes: Any) -> Callable[[], None]:
        """Writes the nets as they are now, whenever it is called."""
        if distributed.rank():
            return lambda: None
        return partial(
            save_model, self._out / name, self._spec, snapshot(self._learner.nets, self._trained_on), **notes
        )
