"""Draw the glyph benchmark: each Chinese character is an identity, and each typeface that has it gives one image.

    python -m tools.glyphs OUT [--fonts FOLDER]

writes the datasets OUT/train and OUT/test. The typefaces are Debian's, and the error for a missing one lists them.
"""

import argparse
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
from fontTools.ttLib import TTFont
from PIL import Image, ImageDraw, ImageFont

from f2c.data.store import writer
from f2c.images.decode import encode

CHARACTERS = range(0x4E00, 0x9FA6)  # Unicode's first 20,902 unified ideographs
TEST_CHARACTERS, TEST_IMAGES, SIDE = 2000, 6, 32
TYPEFACES = {  # by Debian's package, after "fonts-"
    "aoyagi-kouzan-t": ["AoyagiKouzanT.ttf"],
    "arphic-gbsn00lp": ["gbsn00lp.ttf"],
    "arphic-gkai00mp": ["gkai00mp.ttf"],
    "arphic-ukai": ["ukai.ttc"],
    "arphic-uming": ["uming.ttc"],
    "babelstone-han": ["BabelStoneHan.ttf"],
    "cns11643-kai": ["TW-Kai-98_1.ttf"],
    "cns11643-sung": ["TW-Sung-98_1.ttf"],
    **{f"cwtex-{style}": [f"cw{style}.ttf"] for style in ("fs", "heib", "kai", "ming", "yen")},
    "droid-fallback": ["DroidSansFallbackFull.ttf"],
    "hanazono": ["HanaMinA.ttf"],
    "ipaexfont-gothic": ["ipaexg.ttf"],
    "ipaexfont-mincho": ["ipaexm.ttf"],
    "kiloji": ["kiloji.ttf"],
    "kouzan-mouhitsu": ["kouzan-mouhitsu.ttf"],
    "lxgw-wenkai": ["LXGWWenKai-Bold.ttf", "LXGWWenKai-Light.ttf"],
    "motoya-l-maruberi": ["MTLmr3m.ttf"],
    "noto-cjk": [f"Noto{family}CJK-{weight}.ttc" for family in ("Sans", "Serif") for weight in ("Bold", "Regular")],
    "reggae": ["ReggaeOne-Regular.ttf"],
    "seto": ["setofont.ttf"],
    "smiley-sans": ["SmileySans-Oblique.ttf"],
    "unifont": ["unifont.otf"],
    "wqy-microhei": ["wqy-microhei.ttc"],
    "wqy-zenhei": ["wqy-zenhei.ttc"],
}


class Typeface:
    def __init__(self, path: Path) -> None:
        self.name, self._font = path.stem, ImageFont.truetype(path, 44, layout_engine=ImageFont.Layout.BASIC)
        self._characters = set(TTFont(path, fontNumber=0, lazy=True).getBestCmap())

    def ink(self, character: int) -> np.ndarray | None:
        """Cropped to the strokes. Some typefaces list a character and leave it blank."""
        if character not in self._characters:
            return None
        page = Image.new("L", (80, 80))
        ImageDraw.Draw(page).text((40, 40), chr(character), 255, self._font, anchor="mm")
        box = page.getbbox()
        return None if box is None else np.array(page.crop(box))


def find_typefaces(folder: Path) -> list[Typeface]:
    files, wanted = {path.name: path for path in folder.rglob("*.*")}, [n for each in TYPEFACES.values() for n in each]
    if missing := [name for name in wanted if name not in files]:
        sys.exit(f"{folder} lacks {missing[0]}. Run: apt-get install {' '.join(f'fonts-{name}' for name in TYPEFACES)}")
    return [Typeface(files[name]) for name in wanted]


def posed(ink: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """About four fifths of the image's side, and a little turned, slanted and moved, as a loosely aligned face is."""
    canvas, angle = 2 * SIDE, np.radians(rng.normal(0, 5))
    zoom = 0.81 * canvas / max(ink.shape) * rng.uniform(0.88, 1.08)
    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    linear = zoom * turn @ [[1, rng.normal(0, 0.05)], [0, 1]]
    offset = canvas / 2 + rng.normal(0, 1.5, 2) - linear @ (np.array(ink.shape[::-1]) / 2)
    large = cv2.warpAffine(ink, np.c_[linear, offset], (canvas, canvas))
    return cv2.resize(large, (SIDE, SIDE), interpolation=cv2.INTER_AREA)[:, :, None].repeat(3, 2)


def images(characters: np.ndarray, typefaces: list[Typeface], most: int | None) -> Iterator[tuple]:
    for character in characters.tolist():
        rng, name = np.random.default_rng(character), f"U{character:04X}"
        inks = ((typefaces[i].name, typefaces[i].ink(character)) for i in rng.permutation(len(typefaces)))
        for typeface, ink in islice((each for each in inks if each[1] is not None), most):
            yield f"{name}/{typeface}.png", name, encode(posed(ink, rng), lossy=False), (SIDE, SIDE)


def draw(part: str, out: Path, fonts: Path) -> None:
    test, train = np.split(np.random.default_rng(0).permutation(CHARACTERS), [TEST_CHARACTERS])
    characters, most = (test, TEST_IMAGES) if part == "test" else (train, None)
    typefaces = find_typefaces(fonts)
    with writer.create(out) as dataset:
        dataset.add(images(characters, typefaces, most))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--fonts", type=Path, default=Path("/usr/share/fonts"))
    options = parser.parse_args()
    for part in ("test", "train"):
        draw(part, options.out / part, options.fonts)
