"""Whether a command resumes a run, with which settings, and from where."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import fields
from typing import Any

from f2c import disk, distributed
from f2c.config.layers import BUDGETS, Overrides, read_keys_over
from f2c.data.store.corpus import Corpus
from f2c.errors import UserError
from f2c.models.embedder import Embedder
from f2c.models.file import FILE_NAME, Spec, read_description
from f2c.storage import locked
from f2c.training.config import Config, defaults_digest, load_config
from f2c.training.run import folder, migrations
from f2c.training.run.checkpoint import Checkpoints, Saved
from f2c.training.run.saving import BEST_MODEL
from f2c.training.step.learner import Learner
from f2c.training.step.schedule import Position, Schedule
from f2c.training.watch.record import Record
from f2c.training.watch.sample_check import SampleCheck

# What a run's saved state depends on. Every other key may change when it resumes.
_FIXED = ("seed", "backbone", "head", "optim.name", "train.batch_size", "train.freeze", "init_channels")
_INIT_CHECKSUM = "init's checksum"
_BUDGETS = {f"train.{name}" for name in BUDGETS}


def _described(changes: dict[str, list[Any]]) -> str:
    return "; ".join(f"{key} was {old} and is now {new}" for key, (old, new) in changes.items())


def _method(config: Config) -> tuple[str, str, bool]:
    """What no release changes in a shipped config."""
    return config.backbone.prenorm_name, config.head.name, folder.flatten(config).get("head.scheme") == "published"


def config_to_run(source: str, overrides: Overrides = ()) -> Config:
    """What the command asks for. A run that began under other defaults, or has lost its `init`, keeps those it had."""
    config = load_config(source, overrides)
    same_defaults = folder.read_manifest(config.out).get("defaults") == defaults_digest()
    init_is_missing = config.init and not disk.exists(config.init)  # and it may have chosen the backbone
    if (same_defaults and not init_is_missing) or not disk.exists(config.out / folder.CONFIG):
        return config
    keys = read_keys_over(folder.recorded_keys(config.out), source, overrides)
    as_begun = Config.checked(keys, f"{source} is not a valid config:")
    return as_begun if _method(as_begun) == _method(config) else config  # which `check` will refuse


def fixed_facts(config: Config, corpus: Corpus, spec: Spec, teacher: Embedder | None) -> dict[str, Any]:
    """What makes a run the one that it is."""
    fixed = {key: value for key, value in folder.flatten(config).items() if folder.is_among(key, _FIXED)}
    fixed |= {"data.train": [data.manifest["fingerprint"] for data in corpus.datasets], "data.size": list(spec.size)}
    fixed |= {"augment.mirror": spec.mirror, "init": config.init and config.init.name}
    fixed |= {
        "teacher's fingerprint": teacher and teacher.fingerprint,
        "unlabelled datasets": len(config.data.unlabelled),
    }
    if config.init and disk.is_file(file := config.init / FILE_NAME if disk.is_folder(config.init) else config.init):
        with open(file, "rb") as opened:
            fixed[_INIT_CHECKSUM] = hashlib.file_digest(opened, "sha256").hexdigest()[:16]
    return fixed


def check(config: Config, fixed: dict[str, Any]) -> None:
    """Refuse to carry on a different run, or to replace what is not a run."""
    out = config.out
    if not disk.exists(out / folder.MANIFEST):
        if disk.matching(out, "*.safetensors") or disk.exists(out / folder.CONFIG) or disk.exists(out / folder.SUMMARY):
            raise UserError(
                f"{out} is not a run folder, and holds files that a run would replace. Choose another `out`."
            )
        return
    before, earlier = folder.read_manifest(out)["fixed"], folder.recorded_config(out)
    before = before and migrations.fixed_facts(before)
    if earlier and earlier.init == config.init and not disk.exists(out / folder.SUMMARY):
        before.pop(_INIT_CHECKSUM, None)  # the same command must resume, though that file has trained on since
    if changes := {key: [before[key], now] for key, now in fixed.items() if before.get(key, now) != now}:
        raise UserError(
            f"{out} holds another run: {_described(changes)}. Restore that to resume it, or choose another `out` "
            f"(with init={out} to start from its weights)."
        )
    if disk.exists(out / folder.SUMMARY) and not disk.matching(out / folder.CHECKPOINTS):
        raise UserError(f"{out} holds a finished model without its checkpoints. Choose another `out`, with init={out}.")


def _parse_notes(saved: Saved) -> tuple[Position, Record]:
    """Raise `ValueError` for an unknown field, or a missing one. Versions 1 and 2 have only some of the fields."""
    position_keys, record_keys = ({field.name for field in fields(kind)} for kind in (Position, Record))
    notes, keys = saved.notes, position_keys | record_keys
    if unknown := notes.keys() - keys:
        raise ValueError(f"it has the unknown field {min(unknown)}")
    if saved.version >= 3 and (missing := keys - notes.keys()):
        raise ValueError(f"it lacks the field {min(missing)}")
    position, record = (
        {key: notes[key] for key in notes.keys() & kind_keys} for kind_keys in (position_keys, record_keys)
    )
    return Position(**position), Record(**record)


def _load_checkpoint(saved: Saved, learner: Learner, config: Config) -> tuple[Position, Record]:
    try:
        progress = _parse_notes(saved)
        learner.restore(migrations.state(saved, learner.parameters, learner.get_moments(), config.optim.name == "muon"))
    except ValueError as error:
        raise UserError(
            f"The newest checkpoint in {config.out / folder.CHECKPOINTS} does not match this run: {error}. "
            f"Resume with the version of f2c that wrote it, or choose another `out` with init={config.out}."
        ) from None
    return progress


class Start:
    """A run that is about to begin or to go on. Every rank makes one, and calls each method."""

    def __init__(self, config: Config, corpus: Corpus, spec: Spec, teacher: Embedder | None) -> None:
        self._config, self._images = config, corpus.images
        self._fixed = fixed_facts(config, corpus, spec, teacher) if distributed.rank() == 0 else {}
        self._earlier: Config | None = None  # the settings that the run last had
        self.resumes = distributed.gather_objects(folder.has_checkpoints(config.out))[0]

    def config_to_build(self) -> Config:
        return self._config.without_starting_weights() if self.resumes else self._config

    @contextmanager
    def claim_folder(self) -> Iterator[None]:
        """Keep other jobs out of the run's folder, and refuse one that holds another run."""
        out, first_rank = self._config.out, distributed.rank() == 0
        with locked(out, lock_file=out / folder.LOCK) if first_rank else nullcontext():
            if first_rank:
                check(self._config, self._fixed)
            self._earlier = folder.recorded_config(out)
            distributed.barrier()
            yield

    def restore(self, learner: Learner, checkpoints: Checkpoints, sample: SampleCheck) -> tuple[Position, Record]:
        """Load the newest checkpoint into the `learner`, if there is one."""
        config, saved = self._config, checkpoints.latest()
        if saved is None and self.config_to_build() != config:
            raise UserError(
                f"{config.out} has no whole checkpoint. Restore any `init` file, and run the command again."
            )
        first_sample = None if saved and saved.notes.get("first_sample") is not None else sample.tar(learner)
        at, record = _load_checkpoint(saved, learner, config) if saved else (Position(), Record())
        record.pretrained = config.init is not None or config.backbone.pretrained
        if record.first_sample is None:  # it was measured before loading, on the net as the run began
            record.first_sample = first_sample
        if saved:
            earlier = self._earlier or config
            migrations.position(at, Schedule(earlier.train, earlier.optim, self._images))
            with suppress(UserError, FileNotFoundError):  # there is none, or it is damaged and will be replaced
                best = read_description(config.out / BEST_MODEL) or {}
                if "score" in best and best["judge"] == record.judge:  # it may be newer than the checkpoint
                    record.best_score = best["score"]
        return at, record

    def begin(self, at: Position, schedule: Schedule) -> bool:
        """Put the run under this command's settings. False if it has finished already."""
        config, spent = self._config, schedule.progress(at) >= 1
        finished = spent and disk.exists(config.out / folder.SUMMARY)
        changes = folder.differences(self._earlier, config) if self._earlier else {}
        # Its record must not show settings that it never used. A smaller budget may end it early, though.
        if spent and changes and (finished or not changes.keys() <= _BUDGETS):
            raise UserError(
                f"{config.out} has trained on {at.images:,} images, which leaves nothing to do with the new settings: "
                f"{_described(changes)}. Raise the budget to extend the run, or choose another `out`."
            )
        distributed.barrier()  # every rank has read the old record
        if distributed.rank() == 0 and not finished:
            folder.write_settings(config, self._fixed, changes, at)
        schedule.take_over(at)
        return not finished
