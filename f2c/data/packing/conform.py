"""A packing worker's job: checking images, and bringing them to the dataset's size and alignment."""

from dataclasses import dataclass, field

import numpy as np

from f2c.data import folders
from f2c.data.alignment import Unlisted
from f2c.data.packing.sources.base import Box
from f2c.data.store.dataset import mark
from f2c.data.store.writer import Marked
from f2c.images.align import CROP_SIZES, SIDE, TEMPLATE
from f2c.images.decode import BadImage, Photo, Size, decode, encode, is_jpeg, stored_size
from f2c.images.detect import find_faces
from f2c.images.preprocess import Preprocess

# Path, identity, content, box, the `mark` of its original, and landmarks.
# Plain tuples travel between processes several times faster than named ones.
type Job = tuple[str, str, bytes | str, Box | None, int | None, np.ndarray | None]
_MOST_MISFIT = 5  # pixels, on average, between an aligned face's landmarks and the template


@dataclass
class Conformed:
    records: list[Marked] = field(default_factory=list)
    rejected: list[tuple[str, str]] = field(default_factory=list)  # path, reason
    unaligned: bool = False  # whether any of the records is not an aligned face,
    resized: bool = False  # and whether any of those has another size now


def _cut(data: bytes, box: Box) -> bytes:
    left, top, right, bottom = box
    part = decode(data)[max(top, 0) : max(bottom, 0), max(left, 0) : max(right, 0)]
    if min(part.shape[:2]) < 2 or 2 * part.shape[0] * part.shape[1] < (right - left) * (bottom - top):
        raise BadImage(f"its box, from {box[:2]} to {box[2:]} in pixels, is empty or mostly outside the image")
    return encode(part, is_jpeg(data))


def _fits_template(data: bytes, size: Size) -> bool:
    """Whether the face in an image of a crop's size is where aligning would put it."""
    template = TEMPLATE - [(SIDE - size[1]) / 2, 0]
    return bool(np.linalg.norm(find_faces(Photo(data))[0].points - template, axis=1).mean() < _MOST_MISFIT)


@dataclass(frozen=True)
class Conformer:
    size: Size | None
    aligned: bool | None  # whether the source's images are aligned faces; None if only their size can tell
    listed: bool = False  # whether to align by each job's landmarks
    detect: bool = False

    def __call__(self, jobs: list[Job]) -> Conformed:
        done = Conformed()
        for path, identity, content, box, original, landmarks in jobs:
            try:
                if not identity:
                    raise BadImage("no identity: it is labelled as unknown, or no folder or pattern gives it one")
                data = content if isinstance(content, bytes) else folders.read_file(content)
                cut = box is not None and not self.listed  # landmarks are in the whole image, and need no box
                if box and cut:
                    data = _cut(data, box)
                stored, size = self._conform(data, landmarks, cut, done)
                own = mark(stored)
                done.records.append(
                    (path, identity, stored, size, own, original or (own if stored is data else mark(data)))
                )
            except BadImage as error:
                done.rejected.append((path, str(error)))
        return done

    def _is_aligned(self, data: bytes, size: Size, cut: bool) -> bool:
        if self.aligned is not None:
            return self.aligned
        return size in CROP_SIZES and not cut and (not self.detect or _fits_template(data, size))

    def _conform(self, data: bytes, landmarks: np.ndarray | None, cut: bool, done: Conformed) -> tuple[bytes, Size]:
        found = stored_size(data)
        aligned = self._is_aligned(data, found, cut)
        if self.listed and landmarks is None:
            raise Unlisted
        if self.size and (self.listed or (self.detect and not aligned)):
            face = Preprocess(self.size, aligned=True).faces(data, landmarks)[0]
            return encode(face.pixels, is_jpeg(data)), self.size

        if self.size in (None, found) or self.size == found[::-1]:
            height, width = decode(data, least_side=128).shape[:2]  # checks it, and shows whether it turns upright
            upright = found if (height > width) == (found[0] > found[1]) else found[::-1]
            if self.size in (None, upright):
                done.unaligned |= not aligned
                done.resized |= cut
                return data, upright
        assert self.size is not None
        pixels = Preprocess(self.size, aligned).frame(data)
        if not aligned:
            done.unaligned = done.resized = True
        return encode(pixels, is_jpeg(data)), self.size
