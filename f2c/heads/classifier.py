"""A run's class weights by identity name, kept for UP's second stage and for low-shot evaluation."""

import json
from pathlib import Path
from typing import NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from f2c import disk
from f2c.errors import UserError, check_version
from f2c.storage import atomic_file

VERSION = 1
FILE_NAME = "classifier.safetensors"


class Classifier(NamedTuple):
    names: list[str]
    weight: Tensor  # [identities, dim]
    bias: Tensor | None
    novel: Tensor | None  # [identities], bool

    def save(self, run: Path) -> None:
        names = torch.frombuffer(bytearray(json.dumps(self.names).encode()), dtype=torch.uint8)
        tensors = {key: t.detach().cpu() for key, t in (self._asdict() | {"names": names}).items() if t is not None}
        with atomic_file(run / FILE_NAME) as partial:
            partial.write_bytes(safetensors.torch.save(tensors, {"version": str(VERSION)}))

    def labels(self) -> dict[str, int]:
        """By name."""
        labels: dict[str, int] = {}
        for label, name in enumerate(self.names):
            if labels.setdefault(name, label) != label:
                raise UserError(f"Two training datasets have an identity named '{name}'. Rename one, and train again.")
        return labels


def read_classifier(run: Path) -> Classifier:
    path = run / FILE_NAME
    if not disk.is_file(path):
        raise UserError(f"{run} has no {FILE_NAME}. Give the folder of a run with the head softmax or up.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            check_version(path, int(file.metadata()["version"]), VERSION)
        tensors = safetensors.torch.load_file(path)
        names = json.loads(tensors["names"].numpy().tobytes())
        return Classifier(names, tensors["weight"], tensors.get("bias"), tensors.get("novel"))
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error}). Run its `f2c train` command again to rewrite it.") from None
