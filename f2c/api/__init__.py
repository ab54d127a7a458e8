"""The Python interface, which the commands call too. Bad input raises `UserError`.

Each function imports what it needs as it runs, so that packing and opening an index start without torch.
"""

from f2c.api.audit import audit_dataset
from f2c.api.data import open_dataset, pack
from f2c.api.evaluation import evaluate
from f2c.api.models import export, load
from f2c.api.search import build_index, embed, open_index
from f2c.api.training import train

__all__ = [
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
