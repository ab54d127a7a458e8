"""Train identity embeddings at a million identities and beyond."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from f2c.api import audit_dataset, build_index, embed, evaluate, export, load, open_dataset, open_index, pack, train
    from f2c.errors import NotLearning, Stopped, UserError

__all__ = [
    "NotLearning",
    "Stopped",
    "UserError",
    "audit_dataset",
    "build_index",
    "embed",
    "evaluate",
    "export",
    "load",
    "open_dataset",
    "open_index",
    "pack",
    "train",
]


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line starts without torch."""
    if name in __all__:
        return getattr(importlib.import_module("f2c.api" if name.islower() else "f2c.errors"), name)
    if name in ("backbones", "data", "heads", "ops"):
        return importlib.import_module(f"f2c.{name}")
    raise AttributeError(f"module 'f2c' has no attribute {name!r}")
