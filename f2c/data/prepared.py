"""The images that a model is given: opened, named, and each brought to the model's `Preprocess`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from f2c import disk
from f2c.data import folders
from f2c.data.alignment import Unlisted, folders_above, read_landmarks
from f2c.data.identities.naming import NOBODY, Naming, file_name, folder_of, is_unknown
from f2c.data.store.dataset import Dataset, ImageSet, is_dataset
from f2c.errors import UserError
from f2c.images.decode import Picture, stored_size
from f2c.images.preprocess import Crop, Faces, Preprocess
from f2c.progress import say

ALREADY_ALIGNED = Path("none")  # in place of a landmarks file
# What identities are needed for, which decides the fate of an image that is in no identity's folder:
# "scoring" leaves it out, "enrolling" names it after its file, and "listing" needs none, since a list says who is who.
# "probing" is scoring against a gallery, for which an image that is labelled `unknown` serves as a stranger.
# "searched" is that gallery, which is read as for enrolling, but without the images that are labelled as junk.
type Purpose = Literal["scoring", "probing", "searched", "enrolling", "listing"]


def open_images(path: Path, naming: Naming, purpose: Purpose) -> ImageSet:
    """A dataset or a folder."""
    if is_dataset(path) or not disk.exists(path):
        return Dataset(path, in_order=True)
    paths = list(folders.walk(path))
    if not paths:
        raise UserError(f"{path} holds no image. Give a dataset, or a folder of images.")
    if purpose == "listing" and not naming.given:
        return folders.Files(path, paths, [folder_of(image) or image for image in paths])
    identities = naming.identities(paths, path, loose=True)
    if purpose == "searched":
        paths, identities = _without_junk(paths, identities, path)
    unknown = set(filter(is_unknown, set(identities)))  # such images are not one person
    for row in (row for row, name in enumerate(identities) if name in unknown):
        identities[row] = NOBODY if purpose == "scoring" else paths[row]
    strays = [image for image, identity in zip(paths, identities, strict=True) if not identity]
    if strays and purpose in ("scoring", "probing") and any(identities):
        say(f"Warning: {len(strays):,} images in {path} belong to no identity, and are left out: {strays[0]} is one.")
        named = [image for image, identity in zip(paths, identities, strict=True) if identity]
        return folders.Files(path, named, [*filter(None, identities)])
    if strays and purpose in ("searched", "enrolling"):
        say(
            f"{len(strays):,} images in {path} are in no identity's folder, so each is named after its file, such as "
            f"'{file_name(strays[0])}'. If a folder holds one person, add --identity-depth 0."
        )
    return folders.Files(path, paths, [name or file_name(image) for image, name in zip(paths, identities, strict=True)])


def _without_junk(paths: list[str], identities: list[str], source: Path) -> tuple[list[str], list[str]]:
    """Re-identification's sets give the label -1 to a crop that counts as neither right nor wrong."""
    labels = (name or file_name(image).partition("_")[0] for image, name in zip(paths, identities, strict=True))
    kept = [row for row, label in enumerate(labels) if label != "-1"]
    if junk := len(paths) - len(kept):
        say(f"{junk:,} images in {source} are labelled -1, so they are left out as junk.")
    return [paths[row] for row in kept], [identities[row] for row in kept]


@dataclass
class Prepared:
    """An `ImageSet` as a net sees it. Each image is treated on its own."""

    source: ImageSet
    preprocess: Preprocess
    landmarks: Callable[[int], np.ndarray | None] | None = None  # by row, [faces, 5, 2]; else the detector's
    cropped: bool = False  # whether every image is known to be an aligned face already
    which: Callable[[int], Faces] | None = None  # by row; else the main face

    def __post_init__(self) -> None:
        self.labels, self.names, self.paths = self.source.labels, self.source.names, self.source.paths

    @property
    def finds_faces(self) -> bool:
        return not self.cropped and (self.preprocess.aligned or self.landmarks is not None)

    def crops(self, index: int) -> list[Crop]:
        """What the net should see of an image: all of it, or else its faces, the most prominent first."""
        data, listed = self.source.read(index), self.landmarks and self.landmarks(index)
        if listed is None and not self._needs_aligning(data):
            return [Crop(self.preprocess.frame(data))]
        if listed is None and self.landmarks:
            raise Unlisted
        return self.preprocess.faces(data, listed, self.which(index) if self.which else "main")

    def _needs_aligning(self, data: Picture) -> bool:
        """The one rule, for every command and model. An image that has landmarks is always aligned by them."""
        return self.finds_faces and not self.preprocess.is_crop(stored_size(data))

    def read(self, index: int) -> np.ndarray:
        return self.crops(index)[0].pixels


def prepare(source: ImageSet, preprocess: Preprocess, landmarks: Path | None = None) -> Prepared:
    if landmarks == ALREADY_ALIGNED:
        return Prepared(source, preprocess, cropped=True)
    if isinstance(source, Dataset):
        _check_dataset(source, preprocess, landmarks)
        if source.manifest["aligned"]:
            return Prepared(source, preprocess, cropped=True)
    return Prepared(source, preprocess, _look_up(source, landmarks) if landmarks else None)


def _check_dataset(data: Dataset, preprocess: Preprocess, landmarks: Path | None) -> None:
    if landmarks:
        data.check_takes_landmarks()
    if preprocess.aligned and data.resized and data.size and preprocess.is_crop(data.size):
        raise UserError(
            f"The model takes aligned faces, and {data.path} holds whole images that were only resized. Pack them "
            "again with --detect or --landmarks. If they were aligned already, give --landmarks none."
        )


def _look_up(source: ImageSet, listing: Path) -> Callable[[int], np.ndarray | None]:
    landmarks, paths = read_landmarks(listing), source.paths
    if isinstance(source, folders.Files | Dataset):
        above = folders_above(source.root if isinstance(source, folders.Files) else source.path)
        return lambda row: landmarks.of(paths[row], above)
    return lambda row: landmarks.of_file(paths[row])
