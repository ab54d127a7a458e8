"""Geometry: fitting an image to a size, and aligning a face to the standard five-point template."""

import cv2
import numpy as np

from f2c.images.decode import BadImage, Size

# x and y in a 112x112 image: the eyes, the nose, the corners of the mouth; the image's left comes first.
TEMPLATE = np.array(
    [[38.2946, 51.6963], [73.5318, 51.5014], [56.0252, 71.7366], [41.5493, 92.3655], [70.7299, 92.2041]]
)
SIDE = 112
_TEMPLATE_SPREAD = float(np.linalg.norm(TEMPLATE - TEMPLATE.mean(0)))
CROP_SIZES = ((112, 112), (112, 96))  # in which aligned faces are passed around


def resize(image: np.ndarray, size: Size) -> np.ndarray:
    if image.shape[:2] == size:
        return image
    return cv2.resize(image, size[::-1], interpolation=cv2.INTER_AREA if size[0] < len(image) else cv2.INTER_LINEAR)


def zoomed(image: np.ndarray, zoom: float) -> np.ndarray:
    return resize(image, (max(1, round(image.shape[0] * zoom)), max(1, round(image.shape[1] * zoom))))


def zoom_points(points: np.ndarray, zoom: float) -> np.ndarray:
    """Coordinates count from the centre of the first pixel, and an image grows from that pixel's corner."""
    return (points + 0.5) * zoom - 0.5


def _centred(image: np.ndarray, size: Size) -> np.ndarray:
    """Cut to `size` where it is larger, and padded with black where it is smaller."""
    if image.shape[:2] == size:
        return image
    top, left = (max(0, (image.shape[axis] - size[axis]) // 2) for axis in (0, 1))
    middle, canvas = image[top : top + size[0], left : left + size[1]], np.zeros((*size, 3), np.uint8)
    top, left = ((size[axis] - middle.shape[axis]) // 2 for axis in (0, 1))
    canvas[top : top + middle.shape[0], left : left + middle.shape[1]] = middle
    return canvas


def fit(image: np.ndarray, size: Size) -> np.ndarray:
    """Scale the whole image into `size` without distortion, centred on black."""
    return _centred(zoomed(image, min(size[0] / image.shape[0], size[1] / image.shape[1])), size)


def reframe(face: np.ndarray, size: Size) -> np.ndarray:
    """Bring an aligned face to `size`, with its landmarks where `align` would put them."""
    return _centred(zoomed(face, size[0] / face.shape[0]), size)


def similarity(points: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The least-squares rotation, scale and shift [2, 3] from `points` to `targets`, solved as complex numbers."""
    source, target = points @ [1, 1j], targets @ [1, 1j]
    source_centre, target_centre = source.sum() / len(source), target.sum() / len(target)  # faster than `mean`
    centred = source - source_centre
    if np.abs(centred).max() < 1:
        raise BadImage("its five landmarks are all in one place")
    factor = np.vdot(centred, target - target_centre) / np.vdot(centred, centred)
    shift = target_centre - factor * source_centre
    return np.array([[factor.real, -factor.imag, shift.real], [factor.imag, factor.real, shift.imag]])


def crop_side(points: np.ndarray) -> float:
    """About how many of the image's pixels the side of the aligned crop spans."""
    return SIDE * float(np.linalg.norm(points - points.mean(0))) / _TEMPLATE_SPREAD


def align(image: np.ndarray, points: np.ndarray, size: Size) -> np.ndarray:
    """The template is scaled to the height of `size` and centred in its width, which gives the usual 112x96 too."""
    height = max(size[0], SIDE)  # warping straight to a smaller size would alias
    width = round(size[1] * height / size[0])
    targets = TEMPLATE * height / SIDE - [(height - width) / 2, 0]
    matrix = similarity(points, targets)
    zoom = np.hypot(*matrix[0, :2])
    if zoom < 0.5:  # so would warping from a much larger face
        reach = np.hypot(height, width) / zoom  # no pixel that is used lies further from the points' centre
        corner = np.clip(points.mean(0) - reach, 0, np.array(image.shape[1::-1]) - 1).astype(int)
        image = image[corner[1] :, corner[0] :][: int(2 * reach) + 2, : int(2 * reach) + 2]
        shrink = min(1.0, max(2 * zoom, 1 / min(image.shape[:2])))
        image = cv2.resize(image, None, fx=shrink, fy=shrink, interpolation=cv2.INTER_AREA)
        matrix = similarity(zoom_points(points - corner, shrink), targets)
    return resize(cv2.warpAffine(image, matrix, (width, height)), size)
