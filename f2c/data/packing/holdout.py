"""Which identities are set aside for validation. A person stays on their side when the data changes."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path

from f2c.data.identities.naming import spelling
from f2c.data.identities.people import stable_hash
from f2c.data.store.dataset import Dataset, is_dataset
from f2c.errors import UserError


def validation_path(out: Path) -> Path:
    out = out if out.name not in ("", "..") else out.resolve()
    return out.with_name(f"{out.name}-val")


def split_of(data: Dataset) -> Path | None:
    """The training side's path, if `data` is either side of a holdout. The first release did not record that."""
    return Path(os.path.abspath(data.path).removesuffix("-val")) if data.manifest.get("holdout", [True])[0] else None


def _other_side(data: Dataset) -> Path:
    path = data.path.resolve()
    return path.with_name(path.name.removesuffix("-val")) if path.name.endswith("-val") else validation_path(path)


def check_other_sides(names: Collection[str], sources: Sequence[Dataset], outs: Sequence[Path]) -> None:
    """The people who are packed must not be on a side of a holdout that stays as it is."""
    out, read = outs[0].resolve(), {data.path.resolve() for data in sources}
    staying = {_other_side(data) for data in sources if split_of(data)} - read
    if is_dataset(out) and split_of(replaced := Dataset(out)):
        staying.add(_other_side(replaced))
    for side in filter(is_dataset, sorted(staying - {path.resolve() for path in outs})):
        theirs = set(map(spelling, Dataset(side).names))
        if shared := next((name for name in names if spelling(name) in theirs), None):
            raise UserError(
                f"'{shared}' would be in {outs[0]} and in {side}, on both sides of a holdout. Give both sides as "
                "sources, and the same --holdout and --seed as before."
            )


def check_sources(sources: Sequence[Path], out: Path) -> None:
    paths, held = {path.resolve() for path in sources}, validation_path(out)
    if out.resolve() in paths and is_dataset(held) and held.resolve() not in paths:
        raise UserError(
            f"{held} holds the people who were taken out of {out}, and would be replaced. Give {held} as a source "
            "too, or choose another OUT."
        )


def _lot(name: str, seed: int) -> float:
    """Uniform from 0 to 1."""
    return stable_hash(f"{seed} {name}") / 2**64 + 0.5


def _earlier_sides(splits: Sequence[Path], holdout: float, seed: int) -> tuple[set[str], set[str]]:
    """The training and the validation people of the first of these splits that was made the same way."""
    for split in splits:
        if is_dataset(split) and is_dataset(validation_path(split)):
            training, held = Dataset(split), Dataset(validation_path(split))
            if held.manifest.get("holdout", [holdout, seed]) == [holdout, seed]:  # the first release did not record it
                return set(training.names), set(held.names)
    return set(), set()


def held_out(names: Collection[str], holdout: float, seed: int, splits: Sequence[Path]) -> set[str]:
    """Below 1, `holdout` is each identity's chance. Otherwise it is their number, and the lowest lots are taken.

    People keep the side that they have in the `splits` that are replaced or read.
    """
    training, held = _earlier_sides(splits, holdout, seed)
    chosen = held.intersection(names)
    lots = {name: _lot(name, seed) for name in names if name not in training and name not in held}
    if holdout < 1:
        chosen |= {name for name, lot in lots.items() if lot < holdout}
    else:
        chosen |= set(sorted(lots, key=lots.__getitem__)[: max(0, round(holdout) - len(chosen))])
    if not 0 < len(chosen) < len(names):
        raise UserError(f"--holdout {holdout:g} is {len(chosen)} of {len(names)} identities. Leave some on each side.")
    return chosen
