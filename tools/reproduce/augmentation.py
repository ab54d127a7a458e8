"""Each degradation as an augmentation of `faces`, scored on clean and on spoilt faces."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

import f2c
from f2c.data.store.dataset import Dataset
from tools.reproduce.bench import Bench, tar

SHARE = 0.2  # of the training images, as in AdaFace
KINDS = ("crop", "erase", "low_resolution", "blur", "colour", "grey")


def spoil(image: Image.Image, kind: str, rng: np.random.Generator) -> Image.Image:
    """Done by Pillow and with other amounts, so that a net cannot gain by knowing f2c's own augmentation."""
    side = image.width
    if kind == "crop":  # a quarter of the face is outside the photograph
        shift = side // 4 * rng.choice([-1, 1])
        moved = image.transform(image.size, Image.Transform.AFFINE, (1, 0, shift, 0, 1, 0))
        return moved.transform(image.size, Image.Transform.AFFINE, (1, 0, -shift, 0, 1, 0))
    if kind == "erase":  # something of any colour is in front of it
        left, top = rng.integers(side * 5 // 8, size=2).tolist()
        image.paste(tuple(rng.integers(256, size=3).tolist()), (left, top, left + side * 3 // 8, top + side * 3 // 8))
        return image
    if kind == "low_resolution":
        return image.resize((12, 12), Image.Resampling.LANCZOS).resize(image.size, Image.Resampling.BICUBIC)
    if kind == "blur":
        return image.filter(ImageFilter.BoxBlur(side / 20))
    if kind == "colour":
        return ImageEnhance.Brightness(image).enhance(rng.choice([0.4, 1.6]))
    return image.convert("L").convert("RGB")


def spoilt_set(bench: Bench, part: str, kind: str) -> Path:
    """Every other image of the people in `part` is spoilt."""

    def make(out: Path) -> None:
        data, rng, people = Dataset(bench.celeba(part, None)), np.random.default_rng(0), {}
        for row, (pixels, label) in enumerate(data):
            image = Image.fromarray(pixels)
            people.setdefault(data.names[label], []).append(spoil(image, kind, rng) if row % 2 else image)
        f2c.pack(people, out)

    return bench.once(f"celeba-{part}-{kind}", make)


def _scores(bench: Bench, runs: dict[str, Path], tests: dict[str, Path]) -> dict:
    return {
        name: {kind: tar(bench.test(run, test), "1e-3")[0] for kind, test in tests.items()}
        for name, run in runs.items()
    }


def augmentation(bench: Bench) -> dict:
    """`faces` with each degradation on a fifth of its images, tested on clean faces and on each kind of spoilt ones."""
    train = bench.celeba("train", None)
    tests = {"clean": bench.celeba("test", None)} | {kind: spoilt_set(bench, "test", kind) for kind in KINDS}
    recipes = {"none": []} | {kind: [f"augment.{kind}={SHARE}"] for kind in KINDS}
    runs = {
        name: bench.train(f"augment-{name}", "f2c", train, "train.images=400000", *changes)
        for name, changes in recipes.items()
    }
    return _scores(bench, runs, tests)


def mixes(bench: Bench) -> dict:
    """The recipes' mix of degradations beside two smaller ones, on the validation people."""
    train = bench.celeba("train", 32)
    tests = {"clean": bench.celeba("val", 32)} | {kind: spoilt_set(bench, "val", kind) for kind in KINDS}
    cheap = ["augment.colour=0.2", "augment.grey=0.1"]
    recipes = {"none": [], "two": cheap, "four": [*cheap, "augment.blur=0.1", "augment.erase=0.1"]}
    runs = {
        name: bench.train(f"mix-{name}", "f2c", train, "train.images=200000", *mix) for name, mix in recipes.items()
    }
    return _scores(bench, runs, tests)


CLAIMS = [augmentation, mixes]
