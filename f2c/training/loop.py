"""The loop around the step: its budget, records, validation, checkpoints and orderly stop."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from f2c import distributed
from f2c.data.batching.loader import Loader
from f2c.errors import UserError
from f2c.progress import Progress, say
from f2c.training.run.saving import Saver
from f2c.training.run.stopping import stop_requests
from f2c.training.step.delayed import STEPS_AHEAD, Reports
from f2c.training.step.learner import Learner
from f2c.training.step.schedule import Position, Schedule, TrainConfig
from f2c.training.watch.alarms import FEWEST_STEPS, Alarms, failure
from f2c.training.watch.least_trusted import least_trusted
from f2c.training.watch.monitor import Monitor, Window
from f2c.training.watch.record import Record
from f2c.training.watch.sample_check import SampleCheck
from f2c.training.watch.validation import Validator

_SLOW_VALIDATION = 10  # seconds; a longer one could outlast the grace period after a SIGTERM, so a save comes first
_SAMPLE_CHECKS, _SAMPLE_GAP = 50, 100  # at most so many in a run, and at least so many steps apart
_MAX_SKIPS = 25  # in a row; a float16 scaler may need 16 to find its scale


class _Due(NamedTuple):
    """What is to be done after a step. Only for these does the host let the device catch up."""

    log: bool
    sample: bool
    validation: bool
    save: bool


@dataclass
class Trainer:
    learner: Learner
    loader: Loader
    config: TrainConfig
    schedule: Schedule
    at: Position
    record: Record
    saver: Saver
    save_every: int  # steps
    monitor: Monitor
    sample: SampleCheck
    validator: Validator | None

    def __post_init__(self) -> None:
        self._alarms = Alarms(self._sound, on_gpu=self.learner.device.type == "cuda")
        self._reports, self._window = Reports(self.config.timeout), Window()
        self._stop, self._skips = 0, 0  # a signal's number; skipped steps in a row

    @property
    def progress(self) -> float:
        return self.schedule.progress(self.at)

    def run(self) -> int:
        """Train to the end of the budget and return 0, or to a signal and return its number."""
        with stop_requests() as requested:
            if self.at.step == 0:
                self._validate()
            stop = self._loop(requested) if self.progress < 1 else 0
            if self.progress >= 1:
                stop = 0
                self._validate()
                self._judge()
            self.saver.save_last(self.at, self.record)
        return stop

    def _loop(self, requested: Callable[[], int]) -> int:
        config, learner, at = self.config, self.learner, self.at
        batches, clock = self.loader.batches(learner.device, at.step), at.seconds
        total = None if config.seconds else self.schedule.steps * config.batch_size
        with closing(batches), Progress("train", total, at.images) as bar:
            batch = next(batches)
            self.monitor.show(batch, at.images)
            self.record.flop_of_a_step = learner.flop_of_a_step(batch)
            learner.warm_up(batch)
            while self.progress < 1 and not self._stop:
                began, before, at.rate = time.perf_counter(), self.progress, self.schedule.rate(at)
                outcome = learner.step(batch, at.rate, host_values=(requested(), clock))
                at.step, at.images = at.step + 1, at.images + config.batch_size
                self._reports.send(at.step, outcome)
                stepped = time.perf_counter()
                batch = next(batches)
                waited = time.perf_counter() - stepped
                self._read_reports(leave=STEPS_AHEAD[learner.device.type])
                if pausing := self._stop or any(self._due(before)):
                    self._read_reports(leave=0)
                seconds = time.perf_counter() - began
                clock += seconds
                self._window.add(outcome, seconds, waited)
                bar.advance(config.batch_size)
                if pausing:
                    at.seconds = clock = distributed.host_max([clock])[0]
                    self._pause(self._due(before), bar)
        return self._stop

    def _read_reports(self, leave: int) -> None:
        for report in self._reports.receive(leave):
            self._stop, self.at.seconds = self._stop or report.stop, report.seconds
            self._skips = 0 if report.kept else self._skips + 1
            if self._skips:
                self._skipped(report.step)

    def _due(self, progress_before: float) -> _Due:
        config, step, progress = self.config, self.at.step, self.progress
        sample_every = _SAMPLE_GAP if config.seconds else max(_SAMPLE_GAP, self.schedule.steps // _SAMPLE_CHECKS)
        return _Due(
            log=step % config.log_every == 0 or progress >= 1,
            sample=step % sample_every == 0 and self.learner.optim.warmup <= progress < 1,
            validation=int(progress * config.validations) > int(progress_before * config.validations),
            save=step % self.save_every == 0,
        )

    def _pause(self, due: _Due, bar: Progress) -> None:
        if due.log:
            bar.note = self._log()
        if due.sample and not self._stop:
            self._check_sample()
        if due.validation and not (self._stop or self._skips):
            self._validate()
        if due.validation and (doubts := self.learner.head.doubts()):
            corpus, preprocess = self.loader.sampler.corpus, self.loader.preprocess
            self.monitor.show_least_trusted(partial(least_trusted, doubts.trust, corpus, preprocess), self.at.images)
        if due.save and not self._skips:
            self.saver.save(self.at, self.record)

    def _sound(self, alarm: str, message: str) -> None:
        self.monitor.alarm(alarm, message, self.at.images)

    def _skipped(self, step: int) -> None:
        in_a_row, scaled = self._skips, self.learner.loss_scale is not None  # which overflows now and then by design
        if in_a_row >= _MAX_SKIPS or (self.progress >= 1 and in_a_row > 2 and not scaled):
            self.saver.wait()
            saved = self.saver.newest_step()
            sequel = f"resume from the checkpoint of step {saved:,}" if saved else "start afresh: nothing was saved"
            raise UserError(
                f"{in_a_row} steps in a row had non-finite values, up to step {step:,}. "
                f"Lower optim.lr or set train.precision=fp32, then run the command again to {sequel}."
            )
        if not scaled or in_a_row > 16:
            say(f"Warning: step {step:,} had a non-finite value, and was skipped on every rank.")

    def _log(self) -> str:
        values, self._window = self._window.means(self.config.batch_size, self.learner.device), Window()
        values["train/epoch"] = self.at.images / self.loader.sampler.corpus.images
        values["train/hours_left"] = self.schedule.seconds_left(self.at) / 3600
        values["train/learning_rate"] = self.at.rate * self.learner.optim.lr
        self.record.peak_memory = max(self.record.peak_memory, round(values["memory/peak_gb"] * 1e9))
        self.monitor.record(values, self.at.images, self.at.seconds)
        self._alarms.logged(values, self.progress)
        return f"loss {values.get('loss/total', math.nan):.3f}, {values['speed/probe_images_per_second']:,.0f} images/s"

    def _validate(self) -> None:
        at, record, began = self.at, self.record, time.perf_counter()
        if not self.validator or record.validated == at.step:
            return
        if record.validation_seconds > _SLOW_VALIDATION and self.progress < 1:
            self.saver.save(at, record)
        self.learner.share_statistics()
        result = self.validator(last=self.progress >= 1)
        record.validated, record.validation_seconds = at.step, distributed.host_max([time.perf_counter() - began])[0]
        record.add_score(self.validator.judge, result)
        self.monitor.record(result.values, at.images, at.seconds)
        if result.projection:
            self.monitor.project(result.projection, at.images)
        say(f"validation at {at.images:,} images: {record.metric} {result.score:.2%}")
        self._alarms.validated(result.at_chance, record.first_score or 0, result.score)
        if self.validator.fair:
            self.saver.offer_best(record, result.score)

    def _check_sample(self) -> float | None:
        """TAR on the sample; None if too few identities have two images."""
        at, tar = self.at, self.sample.tar(self.learner)
        if tar is not None and self.record.first_sample is not None:
            self.monitor.record({"train/sample_tar": tar}, at.images, at.seconds)
            self._alarms.sampled(self.record.first_sample, tar, self.record.pretrained)
        return tar

    def _judge(self) -> None:
        if self.at.step >= FEWEST_STEPS:  # every rank takes the first one's word
            self.record.failure = distributed.gather_objects(failure(self.record, self._check_sample()))[0]
