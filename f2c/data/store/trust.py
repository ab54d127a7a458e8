"""What a run has learnt about its own labels: for each training image, the chance that its label is right."""

from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from f2c import disk
from f2c.data.store.dataset import Dataset
from f2c.errors import UserError, check_version
from f2c.storage import atomic_file

VERSION = 1
FILE_NAME = "trust.safetensors"


def write_trust(run: Path, datasets: Sequence[Dataset], trust: np.ndarray) -> None:
    """`trust` runs through the images of all the `datasets`. Each one's part is stored under its fingerprint."""
    parts = np.split(trust.astype(np.float16), list(accumulate(len(dataset.labels) for dataset in datasets))[:-1])
    tensors = {dataset.manifest["fingerprint"]: part for dataset, part in zip(datasets, parts, strict=True)}
    with atomic_file(run / FILE_NAME) as partial:
        safetensors.numpy.save_file(tensors, partial, {"version": str(VERSION)})


def read_trust(run: Path, dataset: Dataset) -> np.ndarray | None:
    """From 0 to 1 for each image, in the dataset's order. None unless that run has weighed this very dataset."""
    path, fingerprint = run / FILE_NAME, dataset.manifest["fingerprint"]
    if not (disk.is_folder(run) and disk.exists(path)):
        return None
    try:
        with safetensors.safe_open(path, "numpy") as file:
            check_version(path, int(file.metadata()["version"]), VERSION)
            fingerprints = file.keys()
            return file.get_tensor(fingerprint) if fingerprint in fingerprints else None
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy, or delete it.") from None
