import io
import subprocess
import sys

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from support import picture

from f2c.images.align import fit
from f2c.images.decode import BadImage, decode, stored_size
from f2c.images.preprocess import Preprocess


def saved(image, kind="JPEG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype="u1"))


@pytest.mark.parametrize("kind", ["grey", "16-bit", "16-bit PGM", "alpha", "palette", "cmyk"])
def test_every_colour_space_becomes_rgb(kind):
    original = picture(40, 24)
    deep = Image.fromarray(np.asarray(original.convert("L"), np.uint16) * 257)
    data, expected = {
        "grey": (saved(original.convert("L"), quality=100), original.convert("L")),
        "16-bit": (saved(deep, "PNG"), original.convert("L")),
        "16-bit PGM": (saved(deep, "PPM"), original.convert("L")),
        "alpha": (saved(original.convert("RGBA"), "PNG"), original),
        "palette": (saved(original.quantize(), "PNG"), original.quantize()),
        "cmyk": (saved(original.convert("CMYK"), quality=100), original),
    }[kind]
    assert np.abs(decode(data).astype(int) - np.asarray(expected.convert("RGB"))).max() <= 4


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_every_format_comes_out_upright(kind):
    original = picture(96, 64)
    pixels = decode(saved(original, kind, exif=turned().tobytes(), **({} if kind == "TIFF" else {"quality": 95})))
    assert np.abs(pixels.astype(int) - np.asarray(original.rotate(-90, expand=True))).mean() < 3


@given(
    width=st.integers(1, 70),
    height=st.integers(1, 70),
    sampling=st.sampled_from([0x111111, 0x211111, 0x221111, 0x121111, 0x411111]),
    options=st.sampled_from([(), (cv2.IMWRITE_JPEG_PROGRESSIVE, 1), (cv2.IMWRITE_JPEG_RST_INTERVAL, 2)]),
)
def test_jpegs_of_any_size_and_subsampling_match_opencv(width, height, sampling, options):
    data = cv2.imencode(
        ".jpg", np.asarray(noise(width, height)), [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, sampling, *options]
    )[1]
    assert stored_size(data.tobytes()) == (height, width)
    assert np.abs(decode(data.tobytes()).astype(int) - cv2.imdecode(data, cv2.IMREAD_COLOR_RGB)).max() <= 1


@pytest.mark.parametrize("quirk", ["samsung scan header", "webcam padding", "trailer"])
def test_what_cameras_really_write_is_accepted(quirk):
    plain = saved(noise(40, 24))
    data = {
        "samsung scan header": plain.replace(b"\x03\x11\x00\x3f\x00", b"\x03\x11\x00\x00\x00"),
        "webcam padding": plain[:-2] + bytes(7) + plain[-2:],
        "trailer": plain + b"a motion photo's video",
    }[quirk]
    assert data != plain
    np.testing.assert_array_equal(decode(data), np.asarray(Image.open(io.BytesIO(plain))))


@pytest.mark.parametrize("options", [{}, {"exif": turned()}], ids=["plain", "exif"])
@pytest.mark.parametrize("least_side", [None, 20])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_jpeg_with_a_part_missing_is_rejected(options, least_side, mode):
    data = saved(noise(200, 200).convert(mode), **options)
    for damaged in (data[:-500], data[:-500] + data[-2:], data[:3000] + data[4000:]):
        with pytest.raises(BadImage, match="damaged"):
            decode(damaged, least_side)


@pytest.mark.parametrize("options", [{}, {"optimize": True}, {"progressive": True}, {"exif": turned()}])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_zeros_in_place_of_data_are_damage_and_other_zeros_are_not(options, mode):
    data = saved(noise(112, 112).convert(mode), quality=95, **options)
    kept = len(data) // 4
    damaged = [data[:kept].ljust(len(data), b"\0")]
    if "progressive" not in options:
        damaged += [damaged[0][:-2] + data[-2:], data[:kept] + bytes(2048) + data[kept + 2048 :]]
    for each in damaged:
        with pytest.raises(BadImage, match="damaged"):
            decode(each)
    mostly_black = saved(noise(40, 24).convert(mode).crop((0, 0, 600, 600)), **options)
    for sound in (mostly_black, data + bytes(4096), data[:-2] + bytes(4096) + data[-2:]):
        np.testing.assert_array_equal(
            decode(sound), Image.open(io.BytesIO(sound)).convert("RGB").rotate(-90 * ("exif" in options))
        )


@pytest.mark.parametrize("options", [{}, {"exif": turned()}], ids=["plain", "exif"])
@pytest.mark.parametrize("side", [40, 131, 300, 1001])
def test_a_large_jpeg_decoded_small_matches_one_decoded_whole(side, options):
    data = saved(noise(4, 4).resize((side, side * 3 // 4)), subsampling=0, **options)
    whole = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert min(side, 64) <= max(decode(data, 64).shape) < 130
    assert np.abs(Preprocess((32, 32)).frame(data).astype(int) - fit(whole, (32, 32))).mean() < 1.5


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_matches_pillows_even_beside_a_mistyped_tag(orientation):
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = orientation, "abc"
    data = saved(noise(40, 24), exif=exif)
    mistyped = data.replace(b"\x01\x0f\x00\x02", b"\x01\x1a\x00\x02")  # text where a resolution should be
    assert mistyped != data
    np.testing.assert_array_equal(decode(mistyped), ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


def test_a_callers_own_image_is_left_as_it_is():
    image = Image.open(io.BytesIO(saved(noise(400, 200), exif=turned())))
    assert decode(image, 20).shape == (400, 200, 3) and image.size == (400, 200)


def test_heic_without_its_extra_names_the_extra():
    script = """import sys
sys.modules["pillow_heif"] = None
from f2c.images.decode import decode
decode(sys.stdin.buffer.read())"""
    done = subprocess.run([sys.executable, "-c", script], input=saved(picture(), "HEIF"), capture_output=True)
    assert b"extra `heic`" in done.stderr
