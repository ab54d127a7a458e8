"""Zip and tar files of identities' folders, and WebDataset's shards, in which `x.cls` or `x.json` labels `x.jpg`."""

import json
import posixpath
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, repeat
from pathlib import Path

from f2c.data import folders, tables
from f2c.data.identities import metadata
from f2c.data.identities.naming import NOBODY, Naming, ambiguous, folder_of, is_part, shared_folders, title_of
from f2c.data.identities.people import counts_from_zero
from f2c.data.packing.sources import members
from f2c.data.packing.sources.base import Box, Source, distinct
from f2c.data.packing.sources.columns import Columns, find_columns, no_label, with_one_form
from f2c.errors import UserError
from f2c.images.decode import MAX_BYTES

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".tar.zst", ".tzst")
INNER = "an archive inside the source: unpack it, or give it as a source of its own"
_BROKEN_LINK = "a link to something other than a file in the archive, or a sparse file: unpack the archive"
_MOST_LINKS = 40  # in a row, as on Linux
_LONGEST_LABELS = 2**20


def is_archive_name(path: str) -> bool:
    return path.lower().endswith(SUFFIXES)


def _key(path: str) -> str:
    """WebDataset's name for a sample ends at the first dot in a file's name."""
    folder, slash, name = path.rpartition("/")
    return folder + slash + name.partition(".")[0]


@dataclass
class _Listing:
    """The images of some archives, in the order of their bytes. Links make several share those."""

    naming: Naming
    paths: list[str] = field(default_factory=list)
    titles: list[str] = field(default_factory=list)  # of each one's archive
    labels: list[str] = field(default_factory=list)  # from the `.cls` or `.json` file of the same name
    boxes: dict[int, Box] = field(default_factory=dict)
    places: dict[Path, tuple[array, array]] = field(default_factory=dict)  # and sizes, in each archive
    unread: list[tuple[str, str]] = field(default_factory=list)
    columns: Columns | None = None  # of a `.json` file that has a label
    headings: tuple[str, ...] = ()  # of a `.json` file that has no label

    def add(self, archive: Path) -> None:
        found, notes = [], {}
        with members.opened(archive) as reader:
            for member in reader.members():
                if member.size > MAX_BYTES and tables.is_image_path(member.path):
                    raise UserError(f"{archive}: {member.path} is over {MAX_BYTES // 2**20} MiB. Remove it from there.")
                found.append(member)
                if member.link is not None or folders.is_in_clutter(member.path):
                    continue
                if member.path.endswith((".cls", ".json")) and member.size <= _LONGEST_LABELS:
                    notes[member.place] = self._note(archive, member.path, reader.read(member.place, member.size))
                elif metadata.is_named(member.path) and not self.naming.given:
                    metadata.check_member(archive, member.path, reader.read(member.place, metadata.START))
        images, note_of = [], dict[str, tuple[str, Box | None]]()
        for path, holder in self._followed(archive, found):
            if tables.is_image_path(path):
                images.append((holder.place, holder.size, path))
            elif (note := notes.get(holder.place)) and (stem := path.rpartition(".")[0]):
                note_of[stem] = note if path.endswith(".cls") else note_of.get(stem, note)
        images.sort(key=lambda image: image[0])
        self.places[archive] = array("q", [image[0] for image in images]), array("q", [image[1] for image in images])
        self.titles += [title_of(archive)] * len(images)
        for _, _, path in images:
            label, box = note_of.get(tables.without_extension(path)) or note_of.get(_key(path), (NOBODY, None))
            if box:
                self.boxes[len(self.paths)] = box
            self.paths.append(path)
            self.labels.append(label)

    def _note(self, archive: Path, path: str, content: bytes) -> tuple[str, Box | None] | None:
        """The label and the box in a file beside an image."""
        if path.endswith(".cls"):
            return None if self.naming.column else (content.decode(errors="replace").strip(), None)
        try:
            row = json.loads(content)
        except (ValueError, RecursionError):
            return None
        columns = find_columns(tuple(row) if isinstance(row, dict) else (), self.naming.column)
        if not columns.label:
            self.headings = tuple(row) if isinstance(row, dict) else self.headings
            return None
        self.columns = columns
        try:
            return columns.identity_in(row), columns.box_in(row)
        except ValueError as error:
            raise UserError(f"{archive}: {path} cannot be read: {error}. Correct it, or unpack the archive.") from None

    def _followed(self, archive: Path, found: list[members.Member]) -> Iterator[tuple[str, members.Member]]:
        """Each path, with the member that holds its bytes."""
        has_links = any(member.link for member in found)
        by_path = {posixpath.normpath(member.path): member for member in found} if has_links else {}
        for member in (member for member in found if not folders.is_in_clutter(member.path)):
            holder: members.Member | None = member
            for _ in range(_MOST_LINKS):
                if holder is None or holder.link is None:
                    break
                holder = by_path.get(holder.link)
            if holder is None or holder.link is not None or (holder is not member and holder.size > MAX_BYTES):
                self.unread.append((f"{archive.name}/{member.path}", _BROKEN_LINK))
            elif is_archive_name(member.path):
                self.unread.append((f"{archive.name}/{member.path}", INNER))
            else:
                yield member.path, holder

    def contents(self) -> Iterator[bytes]:
        for archive, (places, sizes) in self.places.items():
            with members.opened(archive) as reader:
                for (place, size), uses in groupby(zip(places, sizes, strict=True)):
                    yield from repeat(reader.read(place, size), len(list(uses)))


def _apart(titles: list[str], names: list[str]) -> list[str]:
    """Each archive's people go in a folder of its name. If no archive has several, each is named after its archive."""
    if len(set(zip(titles, names, strict=True))) == len(set(titles)):
        return titles
    return [name and f"{title}/{name}" for title, name in zip(titles, names, strict=True)]


def _check_shared_folders(source: Path, titles: list[str], names: list[str]) -> None:
    """A folder in two archives is one person if they are parts of one set, and its name is more than a count."""
    holders = Counter(name for _, name in set(zip(titles, names, strict=True)))
    if max(holders.values()) > 1 and (counts_from_zero(list(holders)) or not all(map(is_part, set(titles)))):
        readings = {"--different-people": _apart(titles, names), "--same-people": names}
        if readings["--different-people"] != titles:
            readings["--different-people --identity-depth 0"] = titles
        cause = "its archives have images in the same folders, which may show different people"
        raise ambiguous(source, cause, {option: Counter(people) for option, people in readings.items()})


def _check_labels_fit_folders(source: Path, paths: list[str], labels: list[str], columns: Columns) -> None:
    """In folders of people, a `.json` file's label may be about something else."""
    homes = list(map(folder_of, paths))
    if len(set(homes)) > 1 and not len(set(homes)) == len(set(labels)) == len(set(zip(homes, labels, strict=True))):
        readings = {f"--label-column '{columns.label}'": Counter(labels), "--identity-pattern '(.*)/'": Counter(homes)}
        raise ambiguous(source, "its folders and its .json files group the images differently", readings)


def _identities(
    source: Path, titles: list[str], paths: list[str], naming: Naming, same_people: bool | None
) -> list[str]:
    """`titles` has the name of each image's archive."""
    several, names = len(set(titles)) > 1, list(map(folder_of, paths))
    if several and same_people is False:
        one_each = not naming.given and _apart(titles, names) == titles
        return titles if one_each else _apart(titles, naming.identities(paths, source))
    if several and same_people is None and not naming.given:
        _check_shared_folders(source, titles, names)
    return naming.identities(paths, source)


def open_archives(source: Path, archives: Sequence[Path], naming: Naming, same_people: bool | None) -> Source:
    """They are read as if they were all unpacked into one folder."""
    listing = _Listing(naming)
    for archive in archives:
        listing.add(archive)
    paths, identities = listing.paths, with_one_form(listing.labels)
    reading = f"{listing.columns} of the .json files" if listing.columns else "identities from the .cls files"
    if listing.columns and not (naming.given or naming.column):
        _check_labels_fit_folders(source, paths, identities, listing.columns)
    if naming.given or not any(identities):
        above = shared_folders([*map(folder_of, paths)])  # most archives hold one folder, which holds the rest
        paths = [path.removeprefix(above) for path in paths]
        if naming.column or (listing.headings and not naming.given and not any(map(folder_of, paths))):
            raise no_label(f"The JSON in {source}", listing.headings, naming.column)
        identities = _identities(source, listing.titles, paths, naming, same_people)
        reading = "identities from the paths inside"
    stored = distinct(paths, listing.titles) if len(archives) > 1 else paths
    labels, names = folders.number_identities(identities)
    return Source(stored, labels, names, listing.contents, reading, listing.boxes, listing.unread)
