"""What `f2c pack` can read. Each kind is opened as a `Source`."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from f2c import disk
from f2c.data import folders
from f2c.data.identities import metadata
from f2c.data.identities.naming import NOBODY, Naming, is_unknown
from f2c.data.packing.sources import archives, ffc, lists, parquet, recordio, tfrecord
from f2c.data.packing.sources.base import Source
from f2c.data.store.dataset import Dataset, ImageSet, is_dataset
from f2c.data.store.views import Loose
from f2c.errors import UserError
from f2c.images.decode import BadImage, decode, encode

__all__ = ["Source", "gather_shards", "open_source"]

_NOT_IMAGES = (*archives.SUFFIXES, *tfrecord.SUFFIXES, ".parquet", *metadata.NAMES)
_SHARD_NUMBER = re.compile(r"-\d{4,}(-of-\d+[-\w]*)?(?=\.(parquet|tar[.\w]*)$)")
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|dev)(ing|id|idation)?(?![a-z])")


def _from_images(images: ImageSet) -> Source:
    def contents() -> Iterator[bytes]:
        for row in range(len(images.labels)):
            try:
                content = images.read(row)
                yield content if isinstance(content, bytes) else encode(decode(content), lossy=False)
            except BadImage as error:
                raise UserError(f"{images.paths[row]}: {error}. {error.remedy}") from None

    return Source(
        images.paths, images.labels, list(images.names), contents, "its own identities", loose=isinstance(images, Loose)
    )


def _from_dataset(path: Path) -> Source:
    source = _from_images(data := Dataset(path, in_order=True))
    data.verify_index()  # or a new dataset would pass its damage off as sound
    source.dataset, source.counted = data, data.counted
    return source


def _check_one_split(root: Path, files: Sequence[str]) -> None:
    """A download has its test set beside its training set."""
    splits = {split[1]: file for file in reversed(files) if (split := _SPLIT.search(file.lower()))}
    if len(splits) > 1:
        raise UserError(
            f"{root} holds several splits: {' and '.join(sorted(splits.values()))}. Give the folder or the files of "
            "one, as in `data/train-*.parquet`, or give each split as a source to pack them together."
        )


def _from_shards(source: Path, shards: Sequence[Path], naming: Naming, same_people: bool | None) -> Source:
    if parquet.is_parquet(shards[0].name):
        return parquet.open_parquet(source, shards, naming)
    return archives.open_archives(source, shards, naming, same_people)


def _from_folder(root: Path, naming: Naming, same_people: bool | None) -> Source:
    if records := disk.matching(root, "train.rec") or disk.matching(root, "*.rec"):
        if len(records) > 1:
            raise UserError(f"{root} holds {len(records)} .rec files. Name the ones to pack, such as {records[0]}.")
        return recordio.open_records(records[0])
    found = list(folders.walk(root, also=_NOT_IMAGES))
    images = [path for path in found if not path.lower().endswith(_NOT_IMAGES)]
    others = sorted(set(found).difference(images))
    tables = [path for path in others if images and not naming.given and metadata.is_metadata(root / path)]
    inner = list(filter(archives.is_archive_name, others))
    parquets = [path for path in others if parquet.is_parquet(path) and parquet.holds_images(root / path)]
    shards = parquets or ([] if images else [path for path in inner if "/" not in path])
    if shards:
        _check_one_split(root, parquets or list(filter(_SHARD_NUMBER.search, shards)))
        source = _from_shards(root, [root / path for path in shards], naming, same_people)
        source.unread += [(path, "an image beside Parquet files: give it in a source of its own") for path in images]
    elif tables:
        _check_one_split(root, tables)
        source = lists.open_metadata(root, tables, images, naming.column)
    elif not images and any(path.lower().endswith(tfrecord.SUFFIXES) for path in others):
        source = tfrecord.open_folder(root, naming)
    else:
        source = _from_files(root, images, naming)
    source.unread += [(path, archives.INNER) for path in sorted(set(inner).difference(shards))]
    return source


def _from_files(root: Path, paths: list[str], naming: Naming) -> Source:
    if naming.column:
        raise UserError(f"{root} has no metadata file for --label-column. Give the table itself as the source.")
    (labels, names), prefix = folders.number_identities(naming.identities(paths, root)), os.path.join(root, "")
    reading = "identities by the pattern" if naming.pattern else "identities from the folders' names"
    return Source(paths, labels, names, lambda: (prefix + path for path in paths), reading, root=root)


def _open(paths: Sequence[Path], root: Path | None, naming: Naming, same_people: bool | None) -> Source:
    path, name = paths[0], paths[0].name.lower()
    if is_dataset(path):
        return _from_dataset(path)
    if not disk.exists(path):
        raise UserError(f"{path} does not exist. Give a folder of images, a table, an archive, a .rec file or an LMDB.")
    if name == "data.mdb":
        return ffc.open_ffc(path.parent)
    if disk.is_file(path / "data.mdb"):
        return ffc.open_ffc(path)
    if disk.is_folder(path):
        return _from_folder(path, naming, same_people)
    if len(paths) > 1 or archives.is_archive_name(name) or (parquet.is_parquet(name) and parquet.holds_images(path)):
        return _from_shards(path, paths, naming, same_people)
    if name.endswith("_kv.txt"):
        return ffc.open_ffc(path.parent, path)
    if name.endswith(".rec"):
        return recordio.open_records(path)
    if name.endswith(tfrecord.SUFFIXES):
        raise tfrecord.unlisted(path)
    if tfrecord.is_list(path):
        return tfrecord.open_list(path, root or path.parent)
    return lists.open_list(path, root or path.parent, naming.column)


def gather_shards(inputs: Sequence[Path | ImageSet]) -> list[list[Path] | ImageSet]:
    """Files such as `train-00000.tar` and `train-00001.tar` are one source."""
    gathered: dict[object, list[Path] | ImageSet] = {}
    shards: dict[Path, list[Path]] = {}
    for place, given in enumerate(inputs):
        if isinstance(given, Path) and _SHARD_NUMBER.search(given.name):
            name = given.with_name(_SHARD_NUMBER.sub("-", given.name))
            gathered[name] = shards.setdefault(name, [])
            shards[name].append(given)
        else:
            gathered[place] = [given] if isinstance(given, Path) else given
    return list(gathered.values())


def open_source(
    given: list[Path] | ImageSet,
    root: Path | None = None,
    naming: Naming = Naming(),  # noqa: B008
    same_people: bool | None = None,
) -> Source:
    """One path, or the shards of one set. `root` is where a list's paths start; by default, the list's own folder."""
    if isinstance(given, list):
        source = _open(given, root, naming, same_people)
        source.path = given[0]
    else:
        source = _from_images(given)
    if not source.dataset:  # the images that are labelled `unknown` are not one person
        source.rename(dict.fromkeys(filter(is_unknown, source.names), NOBODY))
    return source
