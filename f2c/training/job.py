"""From a config to a trained run folder."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from f2c import distributed
from f2c.data.store.corpus import Corpus
from f2c.data.store.trust import write_trust
from f2c.errors import NotLearning, Stopped
from f2c.heads import F2C, Head
from f2c.heads.memory import IdentityMemory
from f2c.progress import say
from f2c.training.assembly import build, model_spec, open_corpus, tuned_for_training, with_module
from f2c.training.config import Config
from f2c.training.loop import Trainer
from f2c.training.run import folder, lineage
from f2c.training.run.checkpoint import Checkpoints
from f2c.training.run.inheritance import inherit_memory, write_identities
from f2c.training.run.resuming import Start
from f2c.training.run.saving import Saver
from f2c.training.step.learner import Learner
from f2c.training.step.schedule import Position, Schedule
from f2c.training.teacher import TeacherFeatures, lesson
from f2c.training.watch.monitor import Callback, Monitor
from f2c.training.watch.sample_check import SampleCheck
from f2c.training.watch.validation import Validator


def _announce(config: Config, corpus: Corpus, at: Position, learner: Learner) -> None:
    say(
        f"Training {config.backbone.name} with {config.head.name} on {corpus.images:,} images of "
        f"{corpus.identities:,} identities, on {distributed.world_size()} x {learner.device.type}."
    )
    if learner.head.choice:
        say(learner.head.choice)
    if at.step:
        say(f"Resuming {config.out} at step {at.step:,}.")


def _prepare_memory(config: Config, corpus: Corpus, head: Head) -> None:
    """With a teacher, the memory is of the teacher's features, and takes none from `init`."""
    if isinstance(head, F2C) and isinstance(head.memory, IdentityMemory):
        if config.init and not config.teacher:
            inherit_memory(head.memory, config.init, corpus.datasets)
        if distributed.rank() == 0:
            write_identities(config.out, corpus.datasets)


def train(
    config: Config,
    device: torch.device,
    callbacks: Sequence[Callback] = (),
    module: nn.Module | None = None,
    augmentation: Callable[[Tensor], Tensor] | None = None,
) -> dict[str, Any]:
    """Train or resume, and return the summary. The user's `module`, if any, ends up with the trained weights."""
    corpus, out, first_rank = open_corpus(config), config.out, distributed.rank() == 0
    config = config if module is None else with_module(config, corpus, module)
    teacher, labelled = config.load_teacher(device), Corpus(corpus.datasets[: len(config.data.train)])
    spec = model_spec(config, corpus, teacher)
    start = Start(config, corpus, spec, teacher)
    if not start.resumes:
        lineage.check_distinct(labelled.datasets)
    learner, loader = build(start.config_to_build(), corpus, spec, device, module=module)
    loader.own_augmentation = augmentation
    trained_on = lineage.trained_on(config, corpus.datasets, start.resumes, teacher) if first_rank else None
    validator = (
        Validator(config.data.val, config.train.metric, trained_on, spec, learner, module) if config.data.val else None
    )
    digest = folder.data_digest(config) if first_rank else ""

    with tuned_for_training(device), start.claim_folder():
        checkpoints = Checkpoints(out / folder.CHECKPOINTS, config.checkpoint.keep)
        sample = SampleCheck(labelled, spec.preprocess, config.seed)
        schedule = Schedule(config.train, config.optim, corpus.images)
        at, record = start.restore(learner, checkpoints, sample)
        if start.begin(at, schedule):
            _announce(config, corpus, at, learner)
            if not at.step:
                _prepare_memory(config, corpus, learner.head)
            if teacher:
                dim, landmarks = config.backbone.outputs, config.teaching.landmarks
                features = TeacherFeatures(out, teacher, corpus.datasets, dim, landmarks)
                loader.annotate = partial(lesson, features, labelled.images if config.data.unlabelled else None)
        else:
            say(f"{out} has already finished.")
        del teacher  # which may be on the GPU
        saver, monitor = Saver(learner, spec, trained_on, checkpoints, at.step), Monitor(out, at.images, callbacks)
        monitor.describe(folder.flatten(config), at.images)
        save_every = config.checkpoint.every_steps
        signal = Trainer(
            learner, loader, config.train, schedule, at, record, saver, save_every, monitor, sample, validator
        ).run()
        learner.close()  # not after an error, when the device may never finish
        if signal:
            raise Stopped(f"Stopped and saved at step {at.step:,}. Run the same command to resume.", signal)
        if first_rank and (doubts := learner.head.doubts()):
            write_trust(out, corpus.datasets, doubts.trust)
        summary = folder.write_summary(out, at, record, learner, digest)
    if module is not None:
        module.load_state_dict(learner.backbone.state_dict())
    if record.failure:
        raise NotLearning(f"{out} has not learnt. {record.failure}")
    return summary
