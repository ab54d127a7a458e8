"""Finding the faces in a photograph of any size, and choosing the main one."""

from typing import NamedTuple

import cv2
import numpy as np

from f2c.images import yunet
from f2c.images.align import crop_side, zoom_points, zoomed
from f2c.images.decode import BadImage, Photo

_SIDES = (640, 1920, 3840)  # a photograph is shrunk to each in turn, since YuNet finds faces of 10 to 300 pixels
_CLEAR_WIDTHS = (40, 280)  # of a face whose landmarks it places well
_CLOSE_UP_SIDE, _CLOSE_UP_FACE = 224, 100
# The main face must be so many times as prominent as the next. Off the middle, it may be someone who stepped in front.
_LEAD_IN_THE_MIDDLE, _LEAD_ELSEWHERE, _MIDDLE = 1.2, 3.0, 0.15
# The detector finds many upside-down faces too, with wrong landmarks. It scores nearly all of those below the first
# figure. A photograph is turned if that gives a face the second figure, and a higher score than it had.
_SURELY_UPRIGHT, _LIKELY_UPRIGHT = 0.91, 0.88


class NoFace(BadImage):
    """The image is sound, but has no one face to use."""

    remedy = "Use a photograph with one clear face, or give --landmarks FILE; `--landmarks none` for aligned crops."


class Face(NamedTuple):
    """In pixels of the photograph as it is shown."""

    points: np.ndarray  # [5, 2]
    box: np.ndarray | None = None  # [2, 2]: the top left and bottom right corners, if it was detected
    rough: bool = False  # whether the detector saw it too small or too large to be exact
    score: float = 1.0  # the detector's
    turns: int = 0  # quarter turns to the left that set it upright


def _pass(photo: Photo, side: int, turns: int) -> list[Face]:
    pixels, zoom = photo.at_least(side / photo.long_side)
    shrink = min(1.0, side / max(pixels.shape[:2]))
    faces = []
    for found, score in yunet.run(zoomed(pixels, shrink), turns):
        width, places = (found[1] - found[0])[turns % 2], zoom_points(found, 1 / (zoom * shrink))
        faces.append(Face(places[2:], places[:2], not _CLEAR_WIDTHS[0] <= width <= _CLEAR_WIDTHS[1], score, turns))
    return faces


def _close_up(photo: Photo, centre: np.ndarray, width: float, turns: int) -> Face | None:
    """The face that is about `width` wide at `centre`, looked at in the size that suits the detector best."""
    pixels, zoom = photo.at_least(_CLOSE_UP_FACE / width)
    half = max(1, round(zoom * width * _CLOSE_UP_SIDE / _CLOSE_UP_FACE / 2))
    corner = np.round(zoom_points(centre, zoom)).astype(int) - half
    start = np.clip(corner, 0, np.array(pixels.shape[1::-1]) - 1)
    visible = pixels[
        start[1] : max(start[1] + 1, corner[1] + 2 * half), start[0] : max(start[0] + 1, corner[0] + 2 * half)
    ]
    scale = _CLOSE_UP_SIDE / (2 * half)
    margin = np.round((start - corner) * scale)
    view = cv2.warpAffine(zoomed(visible, scale), np.c_[np.eye(2), margin], (_CLOSE_UP_SIDE, _CLOSE_UP_SIDE))
    for found, score in yunet.run(view, turns):
        places = zoom_points(zoom_points(found - margin, 1 / scale) + start, 1 / zoom)
        if _holds(places[:2], centre):
            return Face(places[2:], places[:2], False, score, turns)
    return None


def _holds(box: np.ndarray | None, point: np.ndarray) -> bool:
    return box is not None and bool((box[0] <= point).all() and (point <= box[1]).all())


def _closer(face: Face, photo: Photo, turns: int) -> Face | None:
    assert face.box is not None
    return _close_up(photo, face.box.mean(0), (face.box[1] - face.box[0])[face.turns % 2], turns)


def _search(photo: Photo, sides: tuple[int, ...], every: bool, turns: int) -> list[Face]:
    faces: list[Face] = []
    for side in sides:
        found = _pass(photo, side, turns)
        faces += [new for new in found if not any(_holds(old.box, new.points[2]) for old in faces)]
        if side >= photo.long_side or (faces and not every):
            break
    if not faces and (tight := _close_up(photo, photo.size() / 2, photo.size().min(), turns)):  # it fills the picture
        return [tight]
    return faces


def _turns_to_upright(photo: Photo, faces: list[Face]) -> int:
    """`faces` are those that were found in the photograph as it is."""
    best = max(faces, key=lambda face: face.score, default=None)
    if best is None:
        views = [face for turns in (1, 2, 3) for face in _search(photo, _SIDES[:1], False, turns)]
    elif best.score < _SURELY_UPRIGHT:
        turned = filter(None, (_closer(best, photo, turns) for turns in (1, 2, 3)))
        rivals = [face for face in turned if face.score > best.score and face.score >= _LIKELY_UPRIGHT]
        views = [_closer(best, photo, 0) or best, *rivals] if rivals else []  # a close-up may raise its own score too
    else:
        return 0
    clearest = max(views, key=lambda face: face.score, default=None)
    return clearest.turns if clearest and clearest.score >= _LIKELY_UPRIGHT else 0


def find_faces(photo: Photo, every: bool = False) -> list[Face]:
    """The most prominent first. Unless `every` face is wanted, small ones are sought only if there is no large one."""
    faces = _search(photo, _SIDES, every, 0)
    if turns := _turns_to_upright(photo, faces):
        faces = _search(photo, _SIDES, every, turns)
    if not faces:
        raise NoFace("no face was found")
    return ranked(faces, photo)


def refined(face: Face, photo: Photo) -> Face:
    return (_closer(face, photo, face.turns) or face) if face.rough else face


def _off_centre(face: Face, photo: Photo) -> np.ndarray:
    """x and y, from -1 to 1."""
    return 2 * face.points.mean(0) / photo.size() - 1


def _prominence(face: Face, photo: Photo) -> float:
    """Its size, which counts for about a fifth at the middle of an edge."""
    return crop_side(face.points) * float(np.exp(-1.5 * np.square(_off_centre(face, photo)).sum()))


def ranked(faces: list[Face], photo: Photo) -> list[Face]:
    """The most prominent first."""
    return sorted(faces, key=lambda face: -_prominence(face, photo)) if len(faces) > 1 else faces


def main_face(faces: list[Face], photo: Photo) -> Face:
    """The one that a label on the photograph means."""
    first, *others = ranked(faces, photo)
    if not others:
        return first
    in_the_middle = abs(_off_centre(first, photo)[first.turns % 2]) < _MIDDLE
    lead = _LEAD_IN_THE_MIDDLE if in_the_middle else _LEAD_ELSEWHERE
    if _prominence(first, photo) < lead * _prominence(others[0], photo):
        raise NoFace("two faces are about equally likely to be the main one")
    return first
