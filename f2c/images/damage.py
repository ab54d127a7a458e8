"""Ways to ruin an image [height, width, 3], each so badly that hardly anyone could be recognised in it."""

from collections.abc import Callable

import cv2
import numpy as np

type Damage = Callable[[np.ndarray, np.random.Generator], np.ndarray]


def _blurred(share: float) -> Damage:
    return lambda image, _: cv2.GaussianBlur(image, (0, 0), share * len(image))


def _covered(top: float, bottom: float) -> Damage:
    def damage(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        covered = image.copy()
        covered[round(top * len(image)) : round(bottom * len(image))] = rng.integers(256)
        return covered

    return damage


def _sideways(image: np.ndarray, _: np.random.Generator) -> np.ndarray:
    return cv2.resize(np.rot90(image), image.shape[1::-1])


def _blocky(image: np.ndarray, _: np.random.Generator) -> np.ndarray:
    small = cv2.resize(image, (10, 10), interpolation=cv2.INTER_AREA)
    return cv2.resize(small, image.shape[1::-1], interpolation=cv2.INTER_NEAREST)


DAMAGES: dict[str, Damage] = {
    "blurred": _blurred(0.04),
    "badly blurred": _blurred(0.08),
    "shaken": lambda image, _: cv2.blur(image, (len(image) // 3 + 1, 1)),
    "blocky": _blocky,
    "dark": lambda image, _: image * 0.02,
    "overexposed": lambda image, _: image * 4.0 + 128,
    "washed out": lambda image, rng: image * 0.05 + rng.uniform(80, 180),
    "grainy": lambda image, rng: image + rng.normal(0, 100, image.shape),
    "mostly noise": lambda image, rng: image * 0.2 + rng.uniform(0, 204, image.shape),
    "inverted": lambda image, _: 255 - image,
    "upside down": lambda image, _: image[::-1],
    "sideways": _sideways,
    "covered above": _covered(0, 0.65),
    "covered below": _covered(0.4, 1),
}


def damaged(image: np.ndarray, damage: Damage, rng: np.random.Generator) -> np.ndarray:
    return np.ascontiguousarray(damage(image, rng).clip(0, 255), np.uint8)
