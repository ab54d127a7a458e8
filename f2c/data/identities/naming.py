"""Whose image is this? It belongs to the folder that holds it, unless an option says otherwise.

Nothing is guessed. The expressions below only notice that a tree has a second reading, and then it is refused.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from f2c.data.identities import metadata
from f2c.data.tables import without_extension
from f2c.errors import UserError

NOBODY = ""
_PART = re.compile(
    r"(^|[\W_])(train(ing)?|test(ing)?|val(id(ation)?)?|dev|query|gallery|probes?|cam(era)?|images?|imgs?|photos|faces"
    r"|trainval|eval|set|part|batch|shard|split|fold|people|staff|team|badges|strangers|visitors|employees|members"
    r"|students|guests|users|frontal|profile|dcim|pictures)\d*($|[\W_])",
    re.IGNORECASE,
)
_FULL_NAME = re.compile(r"(Val|Dev|Cam)[ _][A-Z][a-z]")
_DATE = re.compile(r"(19|20)\d\d([-_.]\d\d){0,2}")
_CAMERA_NAME = re.compile(r"(img|dsc[nf]?|pxl|image|photo|frame)[\W_]*\d[\d\W_]*", re.IGNORECASE)
# Labels that say that nobody knows who it is. Na and Nan are names.
_UNKNOWN = re.compile(
    r"(.*/)?((?i:unknown|unidentified|unlabell?ed|none|null|#?n/a|<na>|new_whale|new_individual)|NA|NaN|nan|-1|\?)"
)
# What a refusal offers: for `0002_c1.jpg`, `Ann_Lee_0001.jpg` and `ann_left.jpg`; for `Ann.jpg`; for `train/Ann/1.jpg`.
_IN_FILE_NAMES = (r"^(-?\d+)[_-]", r"^(.+)[_ -]\d+\.", r"^([^_]+)_")
_EACH_FILE, _LAST_FOLDER = r"(.*)\.", r"([^/]+)/[^/]+$"


@dataclass(frozen=True)
class Naming:
    depth: int | None = None  # an identity is this many folders of the path; 0 is the source itself
    pattern: str | None = None  # or this expression's first group, in the files' names or else in their whole paths
    column: str | None = None  # or this column of a table

    def __post_init__(self) -> None:
        if self.depth is not None and (self.pattern is not None or self.depth < 0):
            raise UserError("Give --identity-depth, of 0 or more, or --identity-pattern, and not both.")
        if self.column is not None and self.given:
            raise UserError("Give --label-column, or an identity option, and not both.")
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            raise UserError(f"--identity-pattern {self.pattern} is not a regular expression: {error}.") from None

    def __str__(self) -> str:
        return f"--identity-depth {self.depth}" if self.pattern is None else f"--identity-pattern '{self.pattern}'"

    @property
    def given(self) -> bool:
        """Whether the user has said how to read the paths."""
        return self.depth is not None or self.pattern is not None

    def identities(self, paths: Sequence[str], source: Path, loose: bool = False) -> list[str]:
        """For each of the `paths` in `source`: its identity, or NOBODY. With `loose`, they may all be nobody's."""
        if not self.given:
            _check_one_reading(paths, source, loose)
            return list(map(folder_of, paths))
        names = self.read(paths, source)
        if paths and not any(names):
            raise UserError(f"The identity option matches no image in {source}, such as {paths[0]}. Correct it.")
        return names

    def read(self, paths: Sequence[str], source: Path) -> list[str]:
        """What the option makes of `paths`, unchecked."""
        if self.pattern is not None:
            pattern = re.compile(self.pattern)
            matches = [pattern.search(path.rpartition("/")[2]) for path in paths]
            matches = matches if any(matches) else list(map(pattern.search, paths))
            return [(match and match[1 if pattern.groups else 0]) or NOBODY for match in matches]
        if not (depth := self.depth):
            return [title_of(source)] * len(paths)
        return ["/".join(parts[:depth]) if len(parts := path.split("/")) > depth else NOBODY for path in paths]


def folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def file_name(path: str) -> str:
    """Without its folder or extension."""
    return without_extension(path.rpartition("/")[2])


def title_of(source: Path) -> str:
    """A source's own name, without the extension of an archive or a list."""
    return re.sub(r"(?i)\.(zip|tar(\.\w+)?|tgz|tzst|txt|csv|tsv|lst|rec|jsonl|parquet)$", "", source.resolve().name)


def spelling(name: str) -> str:
    """One for `Ann Lee`, `ann_lee` and their like, and for `7` and `007`."""
    if name.isdecimal():
        return name.lstrip("0") or "0"
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").split()).casefold()


def shared_folders(names: Sequence[str]) -> str:
    """The folders that all of `names` are in, as `lfw/` for `lfw/Ann` and `lfw/Bo`."""
    first, last = (folder_of(end(names, default="")).split("/") for end in (min, max))
    shared = takewhile(lambda pair: pair[0] and pair[0] == pair[1], zip(first, last, strict=False))
    return "".join(f"{folder}/" for folder, _ in shared)


def is_unknown(label: str) -> bool:
    return _UNKNOWN.fullmatch(label) is not None


def is_part(name: str) -> bool:
    """Whether a folder or an archive is named like a part of a dataset."""
    return bool(_PART.search(name)) and not _FULL_NAME.match(name)


def _check_one_reading(paths: Sequence[str], source: Path, loose: bool) -> None:
    folders = sorted(set(map(folder_of, paths)) - {NOBODY})
    if folders:
        metadata.check_folder(source)
    above = shared_folders(folders)
    tops, depth = {folder.removeprefix(above).partition("/")[0] for folder in folders}, above.count("/")
    if not folders:
        if paths and (not loose or _look_like_one_album(paths, title_of(source))):
            readings = [*_by_file_names(paths, source), Naming(0), Naming(pattern=_EACH_FILE)]
            raise _two_readings(source, "its images are in no identity's folder", paths, readings)
    elif len(tops) < len(folders):
        depths = {folder.count("/") + 1 for folder in folders}
        readings = [Naming(n) for n in sorted({depth + 1, *depths})]
        if all(map(is_part, tops)):
            readings.append(Naming(pattern=_LAST_FOLDER))
        elif len(depths) > 1:
            readings.append(Naming(pattern="(.*)/"))
        raise _two_readings(source, "it has folders inside folders", paths, readings)
    elif 2 * sum(is_part(top) or bool(_DATE.fullmatch(top)) for top in tops) > len(tops):
        readings = [*_by_file_names(paths, source), Naming(depth), Naming(depth + 1)]
        raise _two_readings(source, "its folders are named like parts of a dataset, not like people", paths, readings)


def _look_like_one_album(paths: Sequence[str], title: str) -> bool:
    """As `Ann/Ann_1.jpg`, `Ann/IMG_2291.jpg` and `Sales/1.jpg` do, and `Sales/Ann.jpg` and `Sales/40213.jpg` do not."""
    files = [file_name(path).lower() for path in paths]
    numbers = [file.removeprefix(title.lower()).strip(" _-()") or "0" for file in files]
    counted = all(number.isdecimal() and int(number) <= 2 * len(files) for number in numbers)
    named = title[:1].isupper() or title[-1:].isdigit() or files[0].startswith(title.lower())
    return named and not is_part(title) and (counted or all(map(_CAMERA_NAME.fullmatch, files)))


def _by_file_names(paths: Sequence[str], source: Path) -> list[Naming]:
    """The patterns that name most of the files, and find fewer people than that. No two give the same people."""
    files, found = [path.rpartition("/")[2] for path in paths], dict[tuple[str, ...], Naming]()
    for naming in (Naming(pattern=pattern) for pattern in _IN_FILE_NAMES):
        names = tuple(filter(None, naming.read(files, source)))
        if 2 * len(names) > len(files) and len(set(names)) < len(names):
            found.setdefault(names, naming)
    return list(found.values())


def examples(counts: Counter[str]) -> str:
    """A few identities, with their numbers of images."""
    shown = [f"{name!r} ({count:,})" for name, count in list(counts.items())[:3]]
    return ", ".join(shown) + (", ..." if len(counts) > len(shown) else "")


def _two_readings(source: Path, cause: str, paths: Sequence[str], readings: Sequence[Naming]) -> UserError:
    return ambiguous(source, cause, {str(naming): Counter(naming.read(paths, source)) for naming in readings})


def ambiguous(source: object, cause: str, readings: Mapping[str, Counter[str]]) -> UserError:
    """`readings` has, for each option, the number of images that it gives to each identity."""
    lines = [f"Who is who in {source} is ambiguous, since {cause}. Choose a reading:"]
    for option, counts in readings.items():
        nobodys = sum(counts.pop(name) for name in list(counts) if name == NOBODY or is_unknown(name))
        left_out = f"; {nobodys:,} images belong to nobody" if nobodys else ""
        lines.append(f"{option} gives {len(counts):,} identities: {examples(counts) or 'none'}{left_out}")
    return UserError("\n  ".join(lines))
