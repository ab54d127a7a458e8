"""Checkpoints: written in the background, checked when read, and readable on any number of ranks.

A checkpoint is a folder of safetensors files, so reading one runs no code. Each rank writes its part, then a receipt
with that part's checksum; the checkpoint is complete once every rank's receipt is there.
"""

import json
import shutil
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from f2c import disk, distributed
from f2c.errors import UserError, check_version
from f2c.files import read_json, write_json
from f2c.models.file import State, to_host
from f2c.progress import say
from f2c.storage import atomic_file

VERSION = 3


class Saved(NamedTuple):
    notes: dict[str, Any]
    state: State
    version: int


def _checksum(path: Path) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while block := file.read(2**24):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _receipts(folder: Path) -> list[Path]:
    """In order of rank; none unless all are there."""
    found = disk.matching(folder, "rank*-of-*.json")
    return found if found and found[0].stem.endswith(f"-of-{len(found)}") else []


def _write(stem: Path, tensors: State, description: dict[str, Any], then: Callable[[], None] | None) -> None:
    with atomic_file(stem.with_suffix(".safetensors")) as partial:
        safetensors.torch.save_file(tensors, partial, {"f2c": json.dumps(description)})
        checksum = _checksum(partial)
    write_json(stem.with_suffix(".json"), {"version": VERSION, "checksum": checksum})
    if then:
        then()


def _damage(receipt: Path) -> str | None:
    part = receipt.with_suffix(".safetensors")
    try:
        content = read_json(receipt, None, ("checksum",))
        intact = content["checksum"] == _checksum(part)
    except (UserError, FileNotFoundError) as error:  # any other failure to read may pass, and is no reason to delete
        return str(error)
    check_version(receipt, content["version"], VERSION)
    return None if intact else f"{part} does not match its checksum"


def _own_rows(shards: list[Any]) -> Tensor:
    """This rank's share of the rows of all `shards`, reading no others."""
    ends = list(accumulate(shard.get_shape()[0] for shard in shards))
    wanted, pieces = distributed.share(ends[-1]), []
    for shard, start, end in zip(shards, [0, *ends], ends, strict=False):
        if start < wanted.stop and wanted.start < end:
            pieces.append(shard[max(wanted.start, start) - start : min(wanted.stop, end) - start])
    return torch.cat(pieces)


def _read(receipts: list[Path]) -> Saved:
    files = [safetensors.safe_open(receipt.with_suffix(".safetensors"), "pt") for receipt in receipts]
    keys, description = files[0].keys(), json.loads(files[0].metadata()["f2c"])
    shards = {key: _own_rows([file.get_slice(key) for file in files]) for key in description["shards"]}
    common = {key: files[0].get_tensor(key) for key in keys if key not in shards}
    return Saved(description["notes"], common | shards, read_json(receipts[0], VERSION)["version"])


class Checkpoints:
    """Every rank calls each method, and all see the same `folder`."""

    def __init__(self, folder: Path, keep: int = 2) -> None:
        self.folder, self._keep = folder, keep
        self._thread = ThreadPoolExecutor(1)
        self._pending: tuple[Path, Future[None]] | None = None

    def save(
        self, step: int, common: State, shards: State, notes: dict[str, Any], then: Callable[[], None] | None = None
    ) -> None:
        """Copy the state to host memory and return. A thread writes it, and `then` whatever goes with it."""
        self.finish()
        rank, folder = distributed.rank(), self.folder / f"step-{step:010d}"
        copies = to_host(common | shards if rank == 0 else shards)
        stem = folder / f"rank{rank:05d}-of-{distributed.world_size()}"
        description = {"notes": notes, "shards": list(shards)}
        self._pending = folder, self._thread.submit(_write, stem, copies, description, then)

    def finish(self) -> bool:
        """Wait for the last save, and only then prune older ones. False if it failed."""
        if self._pending is None:
            return True
        (folder, future), self._pending = self._pending, None
        error = future.exception()
        errors = [text for text in distributed.gather_objects(str(error) if error else None) if text]
        if errors:
            say(f"Warning: {folder} could not be saved ({errors[0]}). Earlier ones are kept. Free some disk space.")
        self._remove([folder] if errors else self._folders()[self._keep :])
        return not errors

    def latest(self) -> Saved | None:
        """The newest checkpoint that is complete and intact. Newer ones are removed, to be written again."""
        folders, faults = distributed.gather_objects(self._folders())[0], []
        for index, folder in enumerate(folders):
            if not (receipts := _receipts(folder)):
                continue
            mine = [_damage(receipt) for receipt in receipts[distributed.share(len(receipts))]]
            damage = [fault for part in distributed.gather_objects(mine) for fault in part if fault]
            if not damage:
                self._remove(folders[:index])
                return _read(receipts)
            faults.append(damage[0])
            say(f"Warning: {folder} is damaged ({damage[0]}). Trying the previous checkpoint.")
        if faults:
            raise UserError(
                f"No checkpoint in {self.folder} is intact. Restore one, or remove the folder to start over."
            )
        self._remove(folders)
        return None

    def shards(self, key: str) -> Iterator[Tensor]:
        """The parts of one sharded tensor in the newest complete checkpoint, if it is intact. Nothing is removed."""
        receipts = next(filter(None, map(_receipts, self._folders())), [])
        if not any(distributed.gather_objects(any(map(_damage, receipts[distributed.share(len(receipts))])))):
            for receipt in receipts:
                with safetensors.safe_open(receipt.with_suffix(".safetensors"), "pt") as file:
                    keys = file.keys()
                    if key in keys:
                        yield file.get_tensor(key)

    def newest_step(self) -> int:
        return next((int(folder.name.removeprefix("step-")) for folder in self._folders() if _receipts(folder)), 0)

    def _folders(self) -> list[Path]:
        return disk.matching(self.folder, "step-" + "[0-9]" * 10)[::-1]

    def _remove(self, folders: list[Path]) -> None:
        distributed.barrier()
        for folder in folders if distributed.rank() == 0 else ():
            shutil.rmtree(folder, ignore_errors=True)
        distributed.barrier()
