"""Backbones and heads that installed packages add, through entry points. Only the one that is named is imported."""

from importlib.metadata import EntryPoint, entry_points
from typing import Any

from f2c.errors import UserError

BACKBONES, HEADS = "f2c.backbones", "f2c.heads"


def installed(group: str) -> dict[str, EntryPoint]:
    return {entry.name.lower(): entry for entry in entry_points(group=group)}


def package(group: str, name: str) -> str | None:
    """The name that pip knows a plug-in by."""
    entry = installed(group).get(name)
    return entry.dist.name if entry and entry.dist else None


def load(group: str, name: str) -> Any:
    entries = [entry for entry in entry_points(group=group) if entry.name.lower() == name]
    if len({entry.value for entry in entries}) > 1:
        packages = " and ".join(sorted(entry.dist.name for entry in entries if entry.dist))
        raise UserError(f"The packages {packages} both add '{name}' to {group}. Uninstall one.")
    try:
        return entries[0].load()
    except Exception as error:  # another package's code may raise anything
        raise UserError(
            f"'{name}' could not be loaded from the package {package(group, name)} ({error!r}). Install it again."
        ) from error
