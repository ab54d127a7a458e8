"""The one decoder behind every command. Pixels are uint8 RGB, [height, width, 3].

Pillow reads every format. A sound JPEG with no EXIF data, as nearly every face crop is, goes straight to libjpeg-turbo,
which gives the same pixels sooner.
"""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import simplejpeg
from PIL import Image, UnidentifiedImageError

MAX_PIXELS, MAX_BYTES = 2**27, 2**28
type Size = tuple[int, int]  # height, width
type Picture = bytes | np.ndarray | Image.Image  # an encoded image, or its pixels

# Formats that cannot be decoded are here too, so that they are reported and not passed over.
EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".pgm", ".ppm", ".pbm", ".pnm"),
    *(".gif", ".jp2", ".avif", ".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw"),
)
_FORMATS: tuple[str, ...] = ("JPEG", "PNG", "WEBP", "BMP", "PPM", "GIF", "TIFF", "JPEG2000", "AVIF")
_TOO_LARGE = f"more than {MAX_PIXELS:,} pixels"
_METADATA, _SCAN, _END = b"\xff\xe1", b"\xff\xda", b"\xff\xd9"
_WHOLE_SCAN = re.compile(rb"\xff\xda(\x00\x0c\x03.{6}|\x00\x08\x01.{2})\x00\x3f\x00", re.DOTALL)  # not progressive
_READ_AHEAD, _LOST_SECTOR = bytes(16), bytes(256)
_ORIENTATION = 0x0112
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")  # from its fifth byte on

try:
    import pillow_heif
except ModuleNotFoundError:  # it is an extra, because its wheels bundle GPL code
    pass
else:
    pillow_heif.register_heif_opener()
    _FORMATS += ("HEIF",)


class BadImage(Exception):
    """The image cannot be used. The message is the reason."""

    remedy = "Check its path, or replace it with a readable image."


@contextmanager
def _opened(data: bytes | Image.Image) -> Iterator[Image.Image]:
    if isinstance(data, bytes) and not data:
        raise BadImage("empty file")
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS) if isinstance(data, bytes) else data
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield image
    except Image.DecompressionBombError:
        raise BadImage(_TOO_LARGE) from None
    except UnidentifiedImageError:
        if "HEIF" not in _FORMATS and isinstance(data, bytes) and data[4:12] in _HEIC_BRANDS:
            raise BadImage("a HEIC image, which needs f2c's extra `heic`: pip install pillow-heif") from None
        raise BadImage(f"damaged, or not in a supported format ({', '.join(_FORMATS)})") from None
    except MemoryError:
        raise
    except Exception as error:  # each of Pillow's formats has its own kinds
        raise BadImage(f"damaged image: {error}") from None


def is_image_file(path: str) -> bool:
    """By its content. A file that cannot be read may be an image, so it counts as one, and its fault is reported."""
    try:
        Image.open(path, formats=_FORMATS).close()
    except Exception as error:  # each of Pillow's formats has its own kinds, and only the system's have a number
        return getattr(error, "errno", None) is not None
    return True


def plain_jpeg_size(data: Picture) -> Size | None:
    """None unless it is a grey or YCbCr JPEG, with no EXIF or XMP data that could ask for a turn."""
    if isinstance(data, bytes) and is_jpeg(data) and data.find(_METADATA, 0, data.find(_SCAN)) < 0:
        with suppress(ValueError, KeyError):  # the second is for an unusual subsampling
            height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
            if colours in ("YCbCr", "Gray") and 0 < height * width <= MAX_PIXELS:
                return height, width
    return None


def stored_size(data: Picture) -> Size:
    """From the header, so before any rotation that the image asks for."""
    if isinstance(data, np.ndarray):
        return decode(data).shape[:2]
    if size := plain_jpeg_size(data):
        return size
    with _opened(data) as image:
        return image.height, image.width


def decode(data: Picture, least_side: int | None = None) -> np.ndarray:
    """Any common format and colour space, upright. A JPEG may shrink, to a longer side of `least_side` or more."""
    if isinstance(data, np.ndarray):
        if data.dtype != np.uint8 or data.shape[2:] != (3,) or not data.size:
            raise BadImage(f"{data.dtype} {data.shape} is not uint8 RGB of shape (height, width, 3)")
        return data
    if (size := plain_jpeg_size(data)) and (not least_side or max(size) < 2 * least_side):
        with suppress(ValueError):  # anything irregular, which may be damage or only a camera's quirk
            return simplejpeg.decode_jpeg(data, strict=True)
    if isinstance(data, bytes) and is_jpeg(data):
        data = _without_end_mark(data.rstrip(b"\0"))  # a copy that was cut short may have zeros for the rest
    with _opened(data) as image:
        if least_side and image is not data:  # the caller's own image stays as it is
            shrink = max(1, max(image.size) // least_side)
            image.draft(None, (max(1, image.width // shrink), max(1, image.height // shrink)))
        image.load()  # which turns a TIFF itself
        turn = _TURNS.get(image.getexif().get(_ORIENTATION, 1))  # `exif_transpose` fails on any mistyped tag
        return _rgb(image if turn is None else image.transpose(turn))


def _without_end_mark(jpeg: bytes) -> bytes:
    """If part of a JPEG is missing, the mark makes libjpeg paint the rest grey. Without it, that is an error."""
    scan = _WHOLE_SCAN.match(jpeg, jpeg.rfind(_SCAN))
    only_scan = scan and (scan[1][2] == 3 or jpeg.count(_SCAN) == 1)  # a colour image may have a scan for each channel
    if scan and only_scan and (end := jpeg.rfind(_END, scan.end())) > 0:
        if jpeg.find(_LOST_SECTOR, scan.end(), end) > 0:
            _check_zeros(jpeg[:end], scan.end())
        return jpeg[:end] + _READ_AHEAD
    return jpeg


def _check_zeros(jpeg: bytes, scan: int) -> None:
    """Zeros can be padding, or a flat area. In place of lost data they decode too, but leave some bytes over."""
    if _decodes(jpeg.rstrip(b"\0") + _READ_AHEAD):
        jpeg = jpeg.rstrip(b"\0")
    if _LOST_SECTOR in jpeg[scan:] and _decodes(jpeg[: -2 * len(_READ_AHEAD)]):
        raise BadImage("damaged image: part of its data is zeros")


def _decodes(jpeg: bytes) -> bool:
    try:
        with _opened(jpeg) as image:
            image.draft(None, (1, 1))
            image.load()
    except BadImage:
        return False
    return True


def _rgb(image: Image.Image) -> np.ndarray:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip and not scale
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode == "P":
        image = image.convert("RGBA")  # straight to RGB, a transparent colour draws a warning
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def encode(pixels: np.ndarray, lossy: bool) -> bytes:
    file = io.BytesIO()
    if lossy:
        Image.fromarray(pixels).save(file, "JPEG", quality=95, subsampling="4:4:4")
    else:
        Image.fromarray(pixels).save(file, "PNG", compress_level=1)
    return file.getvalue()


def is_jpeg(data: bytes) -> bool:
    return data.startswith(b"\xff\xd8\xff")


class Photo:
    """A picture that is decoded no larger than each use of it needs."""

    def __init__(self, data: Picture) -> None:
        self._data, self.long_side = data, max(stored_size(data))
        self._pixels: np.ndarray | None = None

    def at_least(self, zoom: float) -> tuple[np.ndarray, float]:
        """Its pixels at `zoom` times their full size or more, and the zoom that they are at."""
        side = min(self.long_side, int(np.ceil(zoom * self.long_side)))
        if self._pixels is None or max(self._pixels.shape[:2]) < side:
            self._pixels = decode(self._data, side)
        return self._pixels, max(self._pixels.shape[:2]) / self.long_side

    def size(self) -> np.ndarray:
        """Its full width and height, upright."""
        pixels, zoom = self.at_least(1 / 8)
        return np.array(pixels.shape[1::-1]) / zoom
