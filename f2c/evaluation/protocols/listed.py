"""Protocols that list their pairs, matched up with the images that they name."""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np

from f2c import disk
from f2c.data import alignment, folders, tables
from f2c.data.identities.naming import file_name, folder_of
from f2c.data.prepared import Prepared
from f2c.data.store.dataset import ImageSet, group
from f2c.data.store.views import Loose, Subset
from f2c.errors import UserError
from f2c.evaluation.protocols.cfp import read_cfp
from f2c.evaluation.protocols.insightface_bin import read_bin
from f2c.evaluation.protocols.pair_lists import PairList, balanced_folds, read_pairs
from f2c.evaluation.protocols.pairs import Templates, score_pairs
from f2c.evaluation.result import Protocol
from f2c.images.preprocess import Preprocess


def _rows_by(labels: np.ndarray, names: Iterable[str]) -> dict[str, np.ndarray]:
    members, starts = group(labels)
    return dict(zip(names, np.split(members, starts[1:-1]), strict=False))


def _rows_by_folder(paths: list[str]) -> dict[str, np.ndarray]:
    return _rows_by(*folders.number_identities(list(map(folder_of, paths))))


class Finder:
    """Finds an image by its path, under any extension, or by its bare name; or a folder's images by its path."""

    def __init__(self, images: ImageSet, listing: Path) -> None:
        paths, self._listing = list(images.paths), listing
        self._exact = {path: row for row, path in enumerate(paths)}
        self._loose: dict[str, int] = {}
        self._ambiguous: set[str] = set()
        for keys in (list(map(file_name, paths)), list(map(tables.without_extension, paths))):
            counts = Counter(keys)
            self._loose |= {key: row for row, key in enumerate(keys) if counts[key] == 1}
            self._ambiguous |= {key for key, count in counts.items() if count > 1}
        self._identities, self._folders = _rows_by(images.labels, images.names), _rows_by_folder(paths)

    def rows(self, entry: str) -> np.ndarray:
        name = tables.tidy_name(entry)
        stem = tables.without_extension(name)
        if (rows := self._folders.get(name, self._identities.get(name))) is not None:
            return rows
        if (row := self._exact.get(name, self._loose.get(stem))) is not None:
            return np.array([row])
        if stem in self._ambiguous:
            raise UserError(f"{self._listing} lists '{entry}', which names several images. List its whole path.")
        raise UserError(
            f"{self._listing} lists '{entry}', which the data lacks. Give the data that the list was made for, "
            "from the folder where its paths start."
        )


def _protocol(images: ImageSet, pairs: PairList, templates: Templates, labels: np.ndarray) -> Protocol:
    """Embeds each image that is needed once, and no other."""
    used, rows = np.unique(templates.rows, return_inverse=True)
    score = partial(score_pairs, pairs=pairs, templates=templates._replace(rows=rows), labels=labels)
    return Protocol(Subset(images, used), score, used=used)


def pairs_protocol(images: ImageSet, listing: Path) -> Protocol:
    """An entry that is a folder, such as a video's frames, stands for the mean of its images."""
    pairs = read_cfp(listing, images.paths) if disk.is_folder(listing) else read_pairs(listing)
    finder = Finder(images, listing)
    found = [finder.rows(entry) for entry in pairs.entries]
    rows, owners = np.concatenate(found), np.repeat(np.arange(len(found)), [len(rows) for rows in found])
    templates = Templates(rows, owners, np.ones(len(rows)), unit_images=len(rows) > len(found))
    labels = images.labels[templates.first_rows()] if len(images.names) > 1 else np.arange(len(found))
    return _protocol(images, pairs, templates, labels)


def bin_protocol(path: Path, preprocess: Preprocess) -> Protocol:
    encoded, same = read_bin(path)
    numbers: dict[bytes, int] = {}  # these files repeat an image for each pair that it is in
    sides = np.array([numbers.setdefault(image, len(numbers)) for image in encoded]).reshape(-1, 2)
    images, rows = Loose(list(numbers)), np.arange(len(numbers))
    images.paths = [f"{path}, image {place}" for place in np.unique(sides, return_index=True)[1]]
    pairs = PairList(images.paths, sides, same, balanced_folds(same))
    templates = Templates(rows, rows, np.ones(len(rows)), unit_images=False)
    return _protocol(Prepared(images, preprocess, cropped=True), pairs, templates, rows)


def _template_row(fields: list[str]) -> tuple[str, str, str]:
    image, template, *media = fields
    if len(media) > 1 or not template or not tables.is_image_path(image):
        raise ValueError
    return image, template, (media[0] if media else "") or image


def _read_templates(path: Path) -> list[tuple[str, str, str]]:
    """A header that names the template's column, and any media's, may have them in any order, among others."""
    headings: list[tables.Row] = []

    def parse(fields: list[str]) -> tuple[str, str, str]:
        header = [name.lower().removesuffix("_id") for name in headings[-1].fields] if headings else []
        if "template" in header:
            named, image = dict(zip(header, fields, strict=False)), next(filter(tables.is_image_path, fields), "")
            fields = [image, named.get("template", ""), named.get("media", "")]
        return _template_row(fields)

    return list(tables.parse_rows(path, parse, "an image, its template and, if it has one, its media", headings))


def media_protocol(
    images: ImageSet, rows: np.ndarray, members: list[tuple[str, str, str]], quality: np.ndarray, listing: Path
) -> Protocol:
    """Images are averaged within a media, such as one video, and a template is the sum of its media."""
    pairs, sizes = read_pairs(listing), Counter(member[1:] for member in members)
    if missing := set(pairs.entries) - {template for _, template, _ in members}:
        raise UserError(
            f"{listing} lists the template '{min(missing)}', which has no images. Add them to the templates."
        )
    numbers = {template: number for number, template in enumerate(pairs.entries)}
    owners = np.array([numbers.get(template, -1) for _, template, _ in members])
    weights, used = quality / [sizes[member[1:]] for member in members], owners >= 0
    templates = Templates(rows[used], owners[used], weights[used], unit_images=False)
    return _protocol(
        images, pairs._replace(folds=np.zeros(len(pairs.same), np.int8)), templates, np.arange(len(numbers))
    )


def templates_protocol(images: ImageSet, templates: Path, listing: Path) -> Protocol:
    members, finder = _read_templates(templates), Finder(images, templates)
    rows = np.array([finder.rows(image)[0] for image, _, _ in members])
    return media_protocol(images, rows, members, np.ones(len(rows)), listing)


def is_ijb(path: Path) -> bool:
    return disk.is_folder(path / "loose_crop") and disk.is_folder(path / "meta")


def _scored_landmarks(fields: list[str]) -> tuple[str, np.ndarray, float]:
    if len(fields) != 12 or not np.isfinite(float(fields[11])):
        raise ValueError
    return tables.clean_path(fields[0]), alignment.parse_points(fields[1:11]), float(fields[11])


def ijb_protocol(path: Path, preprocess: Preprocess) -> Protocol:
    """IJB-B or IJB-C 1:1, in InsightFace's layout. Images are aligned, and weighted by the detector's score."""
    files = []
    for ending in ("face_tid_mid.txt", "name_5pts_score.txt", "template_pair_label.txt"):
        files += disk.matching(path / "meta", f"*{ending}")[:1] or [path / "meta" / f"ijbc_{ending}"]
    members = _read_templates(files[0])
    names, points, scores = zip(
        *tables.parse_rows(files[1], _scored_landmarks, "an image, five points and a score"), strict=True
    )
    if len(names) != len(members):
        raise UserError(f"{files[0]} has {len(members):,} rows, and {files[1]} has {len(names):,}. Get whole copies.")
    crops = folders.Files(path / "loose_crop", names, names)
    if missing := next((name for name in names if not disk.is_file(crops.root / name)), None):
        raise UserError(f"{files[1]} lists '{missing}', which {crops.root} lacks. Restore it.")
    images = Prepared(crops, preprocess, lambda row: points[row][None])
    return media_protocol(images, np.arange(len(names)), members, np.array(scores), files[2])
