"""Under-represented classes promotion: naming people from one image each."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch.nn.functional as F

import f2c
from f2c.data.store.dataset import Dataset
from f2c.heads.classifier import read_classifier
from tools.reproduce.bench import Bench

_RANDOM_START = ["head.imprint=false", "optim.head_rate=10000"]  # as in the paper, with the rate that such rows need
SECOND_STAGES = {term: [f"head.term={term}"] for term in ("up", "none", "shrink", "equal")} | {
    "random start, none": [*_RANDOM_START, "head.term=none"],
    "random start, up": _RANDOM_START,
    "random start, up x 1000": [*_RANDOM_START, "head.strength=1000"],
}


def _images(chosen: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]) -> Callable[[Dataset], np.ndarray]:
    """`chosen` takes each image's label, its identity's number of images, and its place among those."""

    def keep(data: Dataset) -> np.ndarray:
        place = np.argsort(data.members) - data.starts[data.labels]
        return np.flatnonzero(chosen(data.labels, np.diff(data.starts)[data.labels], place))

    return keep


def _nearest_neighbour(run: Path, base: Path, novel: Path, test: Path) -> dict:
    """Each test image takes the name of the most similar training image, by the features that the classifier has."""
    model, sets = f2c.load(run, mirror=False), [Dataset(path) for path in (base, novel, test)]
    *known, queries = (F.normalize(model.table(model.prepare(data))).cpu().numpy() for data in sets)
    *names, truth = (np.array(list(data.names))[data.labels] for data in sets)
    known = np.concatenate(known)
    nearest = np.concatenate([(part @ known.T).argmax(1) for part in np.array_split(queries, 10)])
    right, is_novel = np.concatenate(names)[nearest] == truth, np.isin(truth, names[1])
    return {"novel_top1": right[is_novel].mean(), "base_top1": right[~is_novel].mean()}


def _two_stages(bench: Bench, name: str, base: Path, novel: Path, tests: list[Path], *changes: str) -> dict:
    """`tests` are other images of the base and of the novel identities."""
    test = bench.once(f"{name}-test", lambda out: f2c.pack(tests, out))
    first = bench.train(f"{name}-stage1", "up", base, "train.images=200000", *changes)
    results = {"first stage": {"base_top1": f2c.evaluate(first, tests[0], low_shot=True)["base_top1"]}}
    for row, own in SECOND_STAGES.items():
        run = bench.train(f"{name}-{row}".replace(" ", ""), "up_stage2", [base, novel], f"init={first}", *changes, *own)
        classifier = read_classifier(run)
        norms = classifier.weight.norm(dim=1)
        novel_norm = float(norms[classifier.novel].mean() / norms[~classifier.novel].mean())
        results[row] = f2c.evaluate(run, test, low_shot=True) | {"novel_over_base_norm": novel_norm}
    return results | {"nearest neighbour": _nearest_neighbour(bench.work / f"{name}-up", base, novel, test)}


def up(bench: Bench) -> dict:
    """CelebA: the training people with 12 images or more are the base, and the test people with 10 or more novel."""
    train, test = bench.celeba("train"), bench.celeba("test")
    base = bench.subset("up-base", train, _images(lambda _, count, place: (count >= 12) & (place >= 2)))
    novel = bench.subset("up-novel", test, _images(lambda _, count, place: (count >= 10) & (place == 0)))
    tests = [
        bench.subset("up-more-base", train, _images(lambda _, count, place: (count >= 12) & (place == 1))),
        bench.subset("up-more-novel", test, _images(lambda _, count, place: (count >= 10) & (place > 0))),
    ]
    return _two_stages(bench, "up", base, novel, tests)


def up_glyphs(bench: Bench) -> dict:
    """Glyphs: 1,000 base characters with about 20 images each, and 200 novel ones."""

    def part(name: str, labels: range, chosen: Callable[[np.ndarray], np.ndarray]) -> Path:
        keep = _images(lambda label, _, place: np.isin(label, labels) & chosen(place))
        return bench.subset(f"up-glyphs-{name}", bench.glyphs("train"), keep)

    old, new = range(1000), range(1000, 1200)
    base, novel = part("base", old, lambda place: place >= 2), part("novel", new, lambda place: place == 0)
    tests = [part("more-base", old, lambda place: place < 2), part("more-novel", new, lambda place: place > 0)]
    return _two_stages(bench, "up-glyphs", base, novel, tests, "augment.mirror=false")


CLAIMS = [up, up_glyphs]
