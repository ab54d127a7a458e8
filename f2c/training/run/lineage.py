"""Whom a model has been trained on: in this run, and in those that it started from."""

from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

from f2c import disk
from f2c.data.identities.people import People
from f2c.data.store.dataset import Dataset
from f2c.errors import UserError
from f2c.models.embedder import Embedder
from f2c.models.loading import read_weights
from f2c.training.config import Config, load_config
from f2c.training.run import folder


def check_distinct(datasets: Sequence[Dataset]) -> None:
    for first, second in combinations(datasets, 2):
        if shared := People.of(first).overlap(second).names:
            raise UserError(
                f"data.train: {len(shared):,} people are in both {first.path} and {second.path}, such as "
                f"'{min(shared)}', and would each have two labels. Merge the sets with "
                f"`f2c pack {first.path} {second.path} OUT`. If they are only namesakes, rename them."
            )


def recover_from_run(model: Path, generations: int = 16) -> People | None:
    """For a model of the first release, which did not record them: from its run's config, if the files are there."""
    try:
        config = load_config(str((model if disk.is_folder(model) else model.parent) / folder.CONFIG))
        own = [People.of(Dataset(path)) for path in config.data.train]
    except (UserError, FileNotFoundError, PermissionError):
        return None
    inherited = config.init and generations and _of_model(config.init, generations - 1)
    return People.union([*own, inherited] if inherited else own)


def _of_model(path: Path, generations: int = 16) -> People | None:
    try:
        return read_weights(path).trained_on or recover_from_run(path, generations)
    except UserError:  # it is gone or damaged, and a run that resumes has no other need of it
        return None


def trained_on(config: Config, datasets: Sequence[Dataset], resuming: bool, teacher: Embedder | None) -> People:
    """A run that resumes has recorded its `init`'s people already, which matters once that file is gone."""
    models = [path for path in (config.init, config.out if resuming else None) if path]
    inherited = [*map(_of_model, models), teacher.trained_on if teacher else None]
    return People.union([*map(People.of, datasets), *filter(None, inherited)])
