"""The YuNet face detector (Wu, Peng and Yu, 2023), through OpenCV: its weights, and one pass of it."""

import os
from collections import defaultdict
from functools import cache
from typing import Any

import cv2
import numpy as np

from f2c.errors import UserError

FILE_NAME = "face_detection_yunet_2023mar.onnx"
SHA256 = "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4"
_ON_HUB = f"opencv/face_detection_yunet/resolve/main/{FILE_NAME}"
_LEAST_SCORE, _OVERLAP = 0.7, 0.3
_ROTATIONS = {1: cv2.ROTATE_90_COUNTERCLOCKWISE, 2: cv2.ROTATE_180, 3: cv2.ROTATE_90_CLOCKWISE}

_idle: dict[str, list[Any]] = defaultdict(list)  # detectors by their weights; each serves one thread at a time


@cache
def _download(hub: str, folder: str) -> str:
    import pooch

    store = pooch.Pooch(folder, "", {FILE_NAME: SHA256}, {FILE_NAME: f"{hub}/{_ON_HUB}"})
    try:
        return store.fetch(FILE_NAME, downloader=pooch.HTTPDownloader(stream=False))  # a refused stream stays open
    except (OSError, ValueError) as error:  # the second is for a wrong hash
        raise UserError(
            f"Finding faces needs YuNet's weights, which could not be fetched ({str(error)[:200]}). Download "
            f"https://huggingface.co/{_ON_HUB} elsewhere, and set F2C_DETECTOR to its path. Or give --landmarks FILE, "
            "or --landmarks none if the faces are aligned already."
        ) from None


def weights() -> str:
    """The file that F2C_DETECTOR names, or else the hub's, which is fetched once."""
    if own := os.environ.get("F2C_DETECTOR"):
        return own
    folder = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "f2c")
    return _download(os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/"), folder)


def _create(path: str) -> Any:
    level = cv2.utils.logging.setLogLevel(
        cv2.utils.logging.LOG_LEVEL_ERROR
    )  # it warns of an option that it sets itself
    try:
        detector = cv2.FaceDetectorYN.create(path, "", (32, 32), _LEAST_SCORE, _OVERLAP)
        detector.detect(np.zeros((32, 32, 3), np.uint8))
    except cv2.error:
        raise UserError(f"{path} is missing, or is not YuNet's weights. Set F2C_DETECTOR to {FILE_NAME}.") from None
    finally:
        cv2.utils.logging.setLogLevel(level)
    return detector


def run(pixels: np.ndarray, turns: int = 0) -> list[tuple[np.ndarray, float]]:
    """The faces that are upright after so many quarter turns to the left, each with its score.

    A face is [7, 2]: x and y in `pixels` of its box's top left and bottom right corners, and of its five landmarks.
    """
    path = weights()
    try:
        detector = _idle[path].pop()
    except IndexError:
        detector = _create(path)
    view = cv2.cvtColor(cv2.rotate(pixels, _ROTATIONS[turns]) if turns else pixels, cv2.COLOR_RGB2BGR)
    detector.setInputSize(view.shape[1::-1])
    found = detector.detect(view)[1]
    _idle[path].append(detector)
    if found is None:
        return []
    faces = found[:, :14].reshape(-1, 7, 2).astype(float)
    faces[:, 1] += faces[:, 0]  # it gives a width and a height
    for turn in range(turns):
        faces = np.stack([view.shape[turn % 2] - 1 - faces[..., 1], faces[..., 0]], -1)
    faces[:, :2].sort(axis=1)
    return list(zip(faces, found[:, 14].tolist(), strict=True))
