"""The datasets that the reproductions share, packed on first use, and a way to train and test on them."""

import gzip
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import f2c
from f2c.data import tables
from f2c.data.store import writer
from f2c.data.store.dataset import Dataset
from f2c.images.decode import encode
from f2c.reports.pages import plot_bytes
from f2c.training.compare import launch
from f2c.training.config import load_config
from tools.reproduce import UNSPOILT


@dataclass
class Bench:
    raw: Path
    work: Path

    def once(self, name: str, make: Callable[[Path], object]) -> Path:
        if not (path := self.work / "data" / name).exists():
            make(path)
        return path

    def subset(self, name: str, source: Path, keep: Callable[[Dataset], Iterable[int]]) -> Path:
        def make(out: Path) -> None:
            data = Dataset(source)
            size = tuple(data.manifest["size"])
            with writer.create(out) as dataset:
                dataset.facts["aligned"] = data.manifest["aligned"]
                dataset.add(
                    (data.paths[i], data.names[data.labels[i]], data.read(i), size) for i in map(int, keep(data))
                )

        return self.once(name, make)

    def lfw(self, part: str, size: int) -> Path:
        """View 1's "Train" or "Test" people, aligned."""
        landmarks = self.raw / "lfw_landmark.txt"
        whole = self.once(f"lfw{size}", lambda out: f2c.pack(self.raw / "lfw", out, size=size, landmarks=landmarks))
        people = {fields[0] for _, fields in tables.read_rows(self.raw / f"lfw_peopleDev{part}.txt")}
        return self.subset(
            f"lfw{size}-{part}", whole, lambda data: (i for i, y in enumerate(data.labels) if data.names[y] in people)
        )

    def celeba(self, part: str, size: int | None = None) -> Path:
        """The "test" people have numbers that 12 divides, "val" those that leave 1, and "train" the rest."""

        def make(out: Path) -> None:
            numbers = {row[0]: row[1] for _, row in tables.read_rows(self.raw / "identity_CelebA.txt")}
            people: dict[str, list[Path]] = {}
            for path in sorted((self.raw / "celeba").rglob("*.jpg"), key=lambda path: path.name):
                if {0: "test", 1: "val"}.get(int(numbers[path.name]) % 12, "train") == part:
                    people.setdefault(numbers[path.name], []).append(path)
            f2c.pack(people, out, size=size)

        return self.once(f"celeba{size or ''}-{part}", make)

    def glyphs(self, part: str) -> Path:
        """What tools/glyphs.py has drawn."""
        return self.raw / "glyphs" / part

    def mnist(self) -> Path:
        def make(out: Path) -> None:
            pixels, digits = (
                np.frombuffer(gzip.decompress((self.raw / "mnist" / f"t10k-{name}-ubyte.gz").read_bytes()), np.uint8)
                for name in ("images-idx3", "labels-idx1")
            )
            with writer.create(out) as dataset:
                pictures = (encode(grey.repeat(3, 2), lossy=False) for grey in pixels[16:].reshape(-1, 28, 28, 1))
                dataset.add((str(i), str(digits[8 + i]), picture, (28, 28)) for i, picture in enumerate(pictures))

        return self.once("mnist", make)

    def train(self, name: str, config: str, data: object, *changes: str, ranks: int = 1) -> Path:
        out = self.work / name
        data = json.dumps(list(map(str, data))) if isinstance(data, list) else data
        overrides = [f"data.train={data}", f"out={out}", *UNSPOILT, *changes]
        finished = (out / "summary.json").exists()
        if not finished or load_config(str(out / "config.yaml")) != load_config(config, overrides):
            launch(config, overrides, ranks)
        return out

    def test(
        self, run: Path, data: Path, pairs: Path | None = None, scorer: str = "cosine", fit: Path | None = None
    ) -> dict:
        summary = json.loads((run / "summary.json").read_text())
        return f2c.evaluate(run, data, pairs=pairs, scorer=scorer, fit=fit) | {"summary": summary}

    def features(self, run: Path, data: Path) -> torch.Tensor:
        model = f2c.load(run)
        return model.table(model.prepare(Dataset(data))).cpu()

    def save_plot(self, name: str, axes: object) -> None:
        (self.work / f"{name}.png").write_bytes(plot_bytes(axes, "png"))


def tar(metrics: dict, far: str) -> list[float]:
    """In percent, with its standard error."""
    return [round(100 * metrics[key][far], 1) for key in ("tar_at_far", "tar_standard_error")]
