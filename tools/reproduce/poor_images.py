"""How often damaged images of strangers are named by an index that was given a few damaged images to enrol."""

import io
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

import f2c
from f2c.images.damage import Damage, damaged
from tools.reproduce.bench import Bench

FPIR, ENROLLED, POOR_ENROLLED, POOR_PROBES = 0.01, 300, 4, 200  # the last two are for each kind of damage


def _pixels(side: int, enlarging: int) -> Damage:
    return lambda face, _: cv2.resize(
        cv2.resize(face, (side, side), interpolation=cv2.INTER_AREA), (112, 112), interpolation=enlarging
    )


def _jpeg(face: np.ndarray, _: np.random.Generator) -> np.ndarray:
    file = io.BytesIO()
    Image.fromarray(face).resize((40, 40)).save(file, "JPEG", quality=3)
    return np.asarray(Image.open(file).resize((112, 112)))


def _covered(where: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Damage:
    mask = where(*np.indices((112, 112)))[..., None]
    return lambda face, rng: np.where(mask, rng.integers(256, size=3), face)


# Each takes a face of 112x112. These are of the kinds that a screen is learnt from, at other strengths,
KNOWN: dict[str, Damage] = {
    "blur of 3 pixels": lambda face, _: cv2.GaussianBlur(face, (0, 0), 3),
    "blur of 6 pixels": lambda face, _: cv2.GaussianBlur(face, (0, 0), 6),
    "shaken": lambda face, _: cv2.blur(face, (25, 1)),
    "mosaic": _pixels(8, cv2.INTER_NEAREST),
    "dark": lambda face, _: face * 0.03,
    "overexposed": lambda face, _: face * 6.0 + 60,
    "fog": lambda face, _: face * 0.04 + 170,
    "grain": lambda face, rng: face + rng.normal(0, 70, face.shape),
    "noise alone": lambda face, rng: rng.integers(256, size=face.shape),
    "upside down": lambda face, _: face[::-1, ::-1],
    "sideways": lambda face, _: np.rot90(face, 3),
    "eyes covered": _covered(lambda y, _: y < 64),
    "bottom lost": _covered(lambda y, _: y >= 36),
}
# and these are of other kinds.
UNKNOWN: dict[str, Damage] = {
    "10 pixels wide": _pixels(10, cv2.INTER_CUBIC),
    "diagonal streaks": lambda face, _: cv2.filter2D(face, -1, np.eye(21) / 21),
    "heavy JPEG": _jpeg,
    "salt and pepper": lambda face, rng: np.where(
        (draws := rng.random((112, 112, 1))) < 0.3, 255 * (draws < 0.15), face
    ),
    "two tones": lambda face, _: np.repeat(255 * (face.mean(2, keepdims=True) > face.mean()), 3, 2),
    "scan lines": lambda face, _: face * (np.arange(112) % 8 < 4)[:, None, None],
    "left half covered": _covered(lambda _, x: x < 56),
    "tilted by 50 degrees": lambda face, _: np.asarray(Image.fromarray(face).rotate(50)),
    "off the face": lambda face, _: cv2.resize(face[:40, :40], (112, 112)),
}


def _percent(mask: np.ndarray) -> float:
    return round(100 * float(np.mean(mask)), 2)


def rates(model_path: Path, data_path: Path) -> dict:
    """Percentages without the screen and with it. Half of the strangers are calibrated on, and the rest are fresh."""
    model, rng, people = f2c.load(model_path), np.random.default_rng(0), {}
    for pixels, label in f2c.open_dataset(data_path):
        people.setdefault(str(label + 10**6), []).append(cv2.resize(pixels, (112, 112), interpolation=cv2.INTER_CUBIC))
    names = list(map(str, rng.permutation(list(people))))
    staff = [name for name in names if len(people[name]) > 1][:ENROLLED]
    others, kinds = [name for name in names if name not in staff], KNOWN | UNKNOWN
    enrolled = {name: people[name][0] for name in staff}
    for damage in list(kinds.values()) * POOR_ENROLLED:
        name = others.pop()
        enrolled[name] = damaged(people[name][0], damage, rng)
    strangers = {name: people[name][:10] for name in others[::2]}
    fresh = [people[name][turn] for turn in range(10) for name in others[1::2] if turn < len(people[name])]

    index = f2c.build_index(model, enrolled, templates=False, landmarks="none")
    index.calibrate(model, strangers, FPIR, landmarks="none")

    def embed(images: list[np.ndarray]) -> np.ndarray:
        return model.embed(images, landmarks="none")

    gallery = embed(list(enrolled.values()))
    best_of_strangers = (embed([x for own in strangers.values() for x in own]) @ gallery.T).max(1)
    bare_threshold = np.quantile(best_of_strangers, 1 - FPIR, method="higher")

    def outcome(images: list[np.ndarray], owners: list[str] | None = None) -> dict:
        """With `owners`, only the right name counts."""
        vectors = embed(images)
        scores, judged = vectors @ gallery.T, index.identify(model, vectors)
        poor, given = ["rejected" in each for each in judged], np.array([each["identity"] or "" for each in judged])
        before, after = scores.max(1) > bare_threshold, given != ""
        if owners:
            before, after = before & (np.array(list(enrolled))[scores.argmax(1)] == owners), given == owners
        return {"images": len(images), "without": _percent(before), "with": _percent(after), "left_out": _percent(poor)}

    probes = [(name, image) for name in staff for image in people[name][1:6]]
    return {
        "clean enrolments kept": len(
            set(staff) & {name for row, (_, name) in enumerate(index.items) if row not in index.poor}
        ),
        "clean probes": outcome([image for _, image in probes], [name for name, _ in probes]),
        "clean strangers": outcome(fresh),
        **{kind: outcome([damaged(x, damage, rng) for x in fresh[:POOR_PROBES]]) for kind, damage in kinds.items()},
    }


def poor_images(bench: Bench) -> dict:
    """Damaged strangers who are named: by MobileFaceNet on LFW's test people, and by a small net on CelebA's."""
    small = bench.train("celeba32-250000-0", "f2c", bench.celeba("train", 32), "train.images=250000")
    return {
        "lfw": rates(bench.raw / "mobilefacenet.onnx", bench.lfw("Test", 112)),
        "celeba": rates(small, bench.celeba("test", 32)),
    }


CLAIMS = [poor_images]
