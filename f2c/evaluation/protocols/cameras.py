"""Which camera took each image of a re-identification set."""

import re
from collections.abc import Sequence

from f2c.errors import UserError
from f2c.progress import say

_PUBLISHED = re.compile(
    r"(?:^|/)-?\d+_(?:"
    r"c(\d+)(?:s\d+)?_"  # Market-1501, DukeMTMC-reID, CUHK03-NP and VeRi: 0002_c1s1_000451_03.jpg
    r"|\d+_(\d+)_\d{4}(?:morning|noon|afternoon)_"  # MSMT17: 0000_000_01_0303morning_0015_0.jpg
    r")[^/]*$",
    re.IGNORECASE,
)


def cameras_of(paths: Sequence[str], pattern: str | None) -> list[str]:
    """What `pattern` finds in each path, or else what the published sets' file names say. Blank where unknown."""
    if pattern == "none":
        return []
    try:
        matches = list(map((re.compile(pattern) if pattern else _PUBLISHED).search, paths))
    except re.error as error:
        raise UserError(f"--camera-pattern {pattern} is not a regular expression: {error}.") from None
    cameras = [match[match.lastindex or 0] if match else "" for match in matches]
    if pattern and not all(cameras):
        raise UserError(f"--camera-pattern {pattern} finds no camera in {paths[cameras.index('')]}. Correct it.")
    if count := len(set(cameras) - {""}):
        say(f"The names give {count:,} cameras. A probe is not matched with its own person from its own camera.")
    return cameras
