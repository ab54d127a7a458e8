"""The one route from an image to a net's input."""

from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from f2c.errors import UserError
from f2c.images.align import CROP_SIZES, SIDE, align, crop_side, fit, reframe, resize, zoom_points
from f2c.images.decode import Photo, Picture, Size, decode
from f2c.images.detect import Face, NoFace, find_faces, main_face, ranked, refined

if TYPE_CHECKING:  # packing does without torch
    from torch import Tensor

type Channels = Literal["rgb", "bgr"]
# The main face, or an error if that is in doubt; it and any others that are found along with it; or even the smallest.
type Faces = Literal["main", "several", "every"]
type PerChannel = float | tuple[float, ...]  # one number for all three, or one each, in the net's order
type Scaling = tuple[PerChannel, PerChannel]  # the net takes (v - mean) / std, for a pixel's v from 0 to 255


def as_scaling(numbers: Any) -> Scaling:
    """From a mean and a deviation, or three means and then three deviations."""
    try:
        table = np.array(numbers, float).reshape(2, -1)
    except (ValueError, TypeError):
        table = np.empty((2, 0))
    if table.shape[1] not in (1, 3) or not np.isfinite(table).all() or (table[1] < 1).any():
        raise UserError(
            f"The scaling {numbers} does not fit pixels from 0 to 255. Give a mean and a deviation of 1 or more, as in "
            "127.5,128, or three of each, as in ImageNet's 123.675,116.28,103.53,58.395,57.12,57.375."
        )
    mean, std = table.tolist()
    return (mean[0], std[0]) if (table == table[:, :1]).all() else (tuple(mean), tuple(std))


def to_grey(images: "Tensor") -> "Tensor":
    """From RGB [n, 3, height, width] to [n, 1, height, width]."""
    return 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]


class Crop(NamedTuple):
    pixels: np.ndarray  # of the net's size
    box: list[int] | None = None  # left, top, right and bottom of a detected face in its photograph


@dataclass(frozen=True)
class Preprocess:
    size: Size
    aligned: bool = False  # whether the net takes faces on the five-point template, and not whole images
    channels: Channels = "rgb"
    mean: PerChannel = 127.5
    std: PerChannel = 127.5
    stretch: bool = False  # whether a whole image of another shape is distorted to fill the size, and not padded

    def is_crop(self, size: Size) -> bool:
        """Whether an image of this size is taken to be an aligned face already."""
        return size == self.size or size in CROP_SIZES

    def frame(self, data: Picture) -> np.ndarray:
        """Bring an image that needs no aligning to the net's size."""
        pixels = decode(data, least_side=2 * max(self.size))
        if pixels.shape[:2] == self.size:
            return pixels
        return (reframe if self.aligned else resize if self.stretch else fit)(pixels, self.size)

    def faces(self, data: Picture, landmarks: np.ndarray | None = None, which: Faces = "main") -> list[Crop]:
        """Align a whole photograph by its `landmarks` [faces, 5, 2], or else by the detector's."""
        photo = Photo(data)
        faces = find_faces(photo, which == "every") if landmarks is None else [Face(points) for points in landmarks]
        first, *others = [main_face(faces, photo)] if which == "main" else ranked(faces, photo)
        crops = [self._aligned(photo, refined(first, photo))]
        for face in others:
            with suppress(NoFace):  # one that the picture's edge cuts off
                crops.append(self._aligned(photo, refined(face, photo)))
        return crops

    def _aligned(self, photo: Photo, face: Face) -> Crop:
        pixels, zoom = photo.at_least(1.5 * max(self.size[0], SIDE) / max(crop_side(face.points), 1))
        points, extent = zoom_points(face.points, zoom), np.array(pixels.shape[1::-1])
        if ((points >= 0) & (points < extent)).all(1).sum() < 3:
            raise NoFace("most of its landmarks lie outside the image")
        box = None if face.box is None else face.box.clip(0, extent / zoom).round().astype(int).ravel().tolist()
        return Crop(align(pixels, points, self.size), box)

    def to_input(self, pixels: "Tensor") -> "Tensor":
        """uint8 RGB [n, height, width, 3] to float [n, 3, height, width], laid out channels last."""
        ordered = pixels.flip(3) if self.channels == "bgr" else pixels
        inputs = ordered.permute(0, 3, 1, 2).float()
        if isinstance(self.mean, tuple) or isinstance(self.std, tuple):
            mean, std = (inputs.new_tensor(each).view(-1, 1, 1) for each in (self.mean, self.std))
            return inputs.sub_(mean).div_(std)
        return inputs.div_(self.std).sub_(self.mean / self.std)  # plain numbers need no copy to the device
