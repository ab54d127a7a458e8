"""The memory of `embed` and `audit` as the images grow. Decoding and the net are left out, since they keep nothing."""

import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from f2c.data.prepared import Prepared
from f2c.data.store.dataset import Dataset
from f2c.images.preprocess import Preprocess
from f2c.models.embedder import Embedded, Embedder, Rows
from f2c.search.enrol import export_embeddings
from tools.benchmark.harness import Step, race, resident
from tools.benchmark.inputs import crowd

DIM = 64


class MadeUp(Embedder):
    """An image's embedding is its identity's direction, plus noise."""

    def stream(self, source: Prepared, rows: Rows, workers: int | None = None) -> Iterator[Embedded]:
        frequencies = 1000 * torch.rand(DIM, dtype=torch.float64)
        for start in range(0, len(rows), 1024):
            part = np.asarray(rows[start : start + 1024])
            centres = (torch.tensor(source.labels[part])[:, None] * frequencies).sin().float()
            yield Embedded(centres + 0.4 * torch.randn_like(centres), part.tolist(), [], {})


def _watched(command: str, data: Path, out: Path) -> Step:
    """Private memory leaves out mapped files, which the system can drop at any time."""
    model = MadeUp(lambda images: images.new_zeros(len(images), DIM), Preprocess((32, 32)), "made up")
    source, samples = model.prepare(Dataset(data)), [resident("RssAnon")]

    def watch() -> None:
        while True:
            samples.append(resident("RssAnon"))
            time.sleep(0.02)

    def step() -> dict:
        threading.Thread(target=watch, daemon=True).start()
        if command == "audit":
            from f2c.audit.job import run_audit  # which needs faiss, as no other row here does

            run_audit(model, source, out, None, None, overwrite=True)
        else:
            export_embeddings(model, source, out, templates=command == "templates", overwrite=True)
        return {"private_mb": round((max(samples) - samples[0]) / 1e6)}

    return step


def streaming(work: Path) -> dict:
    """Peak private memory of `embed`, `embed --templates` and `audit`, at 100,000 to 10M images of 64 dimensions."""
    results = {}
    for command in ("embed", "templates", "audit"):
        for images in (10**5, 10**6, 10**7):
            contender = partial(_watched, command, crowd(work, images // 5), work / f"streamed-{command}")
            results |= race({f"{command} {images}": contender}, rounds=0, warm_up=0)
    return {name: {key: result[key] for key in ("private_mb", "seconds")} for name, result in results.items()}


ROWS = [streaming]
