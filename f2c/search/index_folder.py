"""An index on disk: a base, and the entries that were added since, in small files of their own.

A change is worked out in memory, and then stored in one step. An addition writes new files for all the added entries,
and then the manifest that names them. The base is rewritten only to remove or update an entry, or once the added
entries are many.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from f2c import disk
from f2c.data.store.dataset import map_array
from f2c.errors import UserError
from f2c.files import read_json, read_table, write_array, write_json, write_table
from f2c.progress import say
from f2c.search import neighbours
from f2c.search.changes import Change
from f2c.search.embeddings import HEADER, ITEMS, Items, single_images
from f2c.search.index import Calibration, Index
from f2c.search.neighbours import faiss
from f2c.search.screen import Screen
from f2c.storage import atomic_file, atomic_folder, locked, read_whole, recover, remove_partial_files, replacing

VERSION = 3
MANIFEST, VECTORS = "index.json", "index.faiss"
_PATIENCE = 600  # seconds that a writer waits for its turn
_MOST_ADDED = 0.1  # beside the base, as a share of it
type Manifest = dict[str, Any]


def read_manifest(folder: Path) -> Manifest:
    if not disk.is_file(folder / MANIFEST):
        raise UserError(f"{folder} has no {MANIFEST}. Give a folder that `f2c index` wrote.")
    found = read_json(folder / MANIFEST, VERSION, ("entries", "identities", "rows", "recall", "fingerprint"))
    only = {str(found["fingerprint"]): own} if (own := found.pop("calibration", None)) else {}  # as format 2 has it
    manifest: Manifest = {"added": 0, "calibrations": only, "screens": {}, "poor": [], "trained_on": False} | found
    try:
        manifest["calibrations"] = {key: Calibration(**x)._asdict() for key, x in manifest["calibrations"].items()}
        counts = [*(manifest[key] for key in ("entries", "identities", "rows", "added")), *manifest["poor"]]
        if not (all(isinstance(count, int) for count in counts) and isinstance(manifest["screens"], dict)):
            raise TypeError
    except (TypeError, AttributeError):
        raise UserError(f"{folder / MANIFEST} is damaged. Restore it from a copy, or build the index again.") from None
    return manifest


def describe(manifest: Manifest, fingerprint: str | None = None) -> Manifest:
    """For people to read. `calibration` is that of the model with `fingerprint`, or else of the index's own."""
    calibration = manifest["calibrations"].get(fingerprint or manifest["fingerprint"])
    shown = {key: value for key, value in manifest.items() if key != "screens"}
    return shown | {"poor": len(manifest["poor"]), "calibration": calibration}


def _files_beside_base(folder: Path, added: int) -> tuple[Path, Path, Path]:
    """The added entries' vectors and items, and every entry's support, which is small."""
    return folder / f"added-{added}.npy", folder / f"added-{added}.csv", folder / f"support-{added}.npy"


def _read_items(folder: Path, manifest: Manifest) -> Items:
    added = manifest["added"]
    base = read_table(folder / ITEMS, manifest["rows"] - added, 2)
    return base + read_table(_files_beside_base(folder, added)[1], added, 2) if added else base


def _read(folder: Path, manifest: Manifest, items: Items, with_base: bool = True) -> Index:
    """Without the base's vectors, which are most of a large index, it is good only for adding to."""
    rows, added = manifest["rows"], manifest["added"]
    added_file, _, support_file = _files_beside_base(folder, added)
    try:
        base = faiss.read_index(str(folder / VECTORS), 0 if with_base else faiss.IO_FLAG_MMAP_IFC)
    except RuntimeError:
        base = None
    if base is None or base.ntotal != manifest["entries"] - added:
        raise UserError(f"{folder / VECTORS} is damaged. Build the index again.")
    vectors = base if with_base else neighbours.exact(np.empty((0, base.d)))
    if added:
        neighbours.add(vectors, map_array(added_file, (added, base.d), "f"), rows - added)
    return Index(
        vectors,
        items,
        str(manifest["fingerprint"]),
        map_array(support_file, (rows, 3), "f") if manifest["version"] > 2 else single_images(rows),
        manifest["recall"],
        {key: Calibration(**each) for key, each in manifest["calibrations"].items()},
        {key: Screen.from_json(each, base.d, folder / MANIFEST) for key, each in manifest["screens"].items()},
        frozenset(manifest["poor"]),
        bool(manifest["trained_on"]),
    )


def read_index(folder: Path) -> Index:
    def read() -> Index:
        manifest = read_manifest(folder)
        return _read(folder, manifest, _read_items(folder, manifest))

    return read_whole(folder, MANIFEST, read)


def _write_beside_base(index: Index, folder: Path, counts: Manifest, like: Path) -> Manifest:
    """The manifest is written last, and until then nothing refers to the new files. They get the access of `like`."""
    vectors_file, items_file, support_file = _files_beside_base(folder, added := counts["added"])
    rows, arrays = len(index.items), {support_file: index.support}
    if added:
        arrays[vectors_file] = index.vectors_of(np.arange(rows - added, rows))
        with atomic_file(items_file, like) as path:
            write_table(path, HEADER, index.items[-added:])
    for target, array in arrays.items():
        with atomic_file(target, like) as path:
            write_array(path, array.astype(np.float32, copy=False))
    manifest = {
        "version": VERSION,
        **counts,
        "rows": rows,
        "recall": index.recall,
        "fingerprint": index.fingerprint,
        "trained_on": index.trained_on,
        "poor": sorted(index.poor),
        "calibrations": {key: each._asdict() for key, each in index.calibrations.items()},
        "screens": {key: each.to_json() for key, each in index.screens.items()},
    }
    write_json(folder / MANIFEST, manifest)
    return manifest


def _write(index: Index, folder: Path, old: Path) -> Manifest:
    """All of it as the base, into a new `folder` that will replace `old`."""
    with open(folder / VECTORS, "wb") as file:  # given a path, faiss ignores an error in its last flush
        faiss.write_index(index.vectors, faiss.PyCallbackIOWriter(file.write))  # type: ignore[attr-defined]
    write_table(folder / ITEMS, HEADER, index.items)
    counts = {"entries": index.vectors.ntotal, "identities": len({name for _, name in index.items if name}), "added": 0}
    return _write_beside_base(index, folder, counts, (old if disk.exists(old / VECTORS) else folder) / VECTORS)


def _clear_up(folder: Path) -> None:
    """Delete the files that the manifest does not refer to. The caller holds the lock."""
    try:
        remove_partial_files(folder)
        for path in set(disk.matching(folder)).difference(_files_beside_base(folder, read_manifest(folder)["added"])):
            if re.fullmatch(r"(added|support)-\d+\.(npy|csv)", path.name):
                path.unlink()
    except OSError as error:  # the change is made or not by now, and this must not seem to undo it
        say(f"Warning: {folder} may hold old files with people's data ({error}). Its next change deletes them.")


def write_index(make: Callable[[], Index], out: Path, overwrite: bool = False) -> Manifest:
    """`make` is called once `out` is known to be free, since it may take long."""
    with atomic_folder(out, MANIFEST, overwrite) as folder:
        manifest = _write(make(), folder, out)
    with locked(out, _PATIENCE):
        _clear_up(out)  # what an index that stood here had added
    return manifest


def change_index(folder: Path, change: Change) -> Manifest:
    with locked(folder, _PATIENCE):
        recover(folder)
        manifest, new = read_manifest(folder), change.add.items if change.add else []
        items = _read_items(folder, manifest)
        templates, newcomers = (
            change.templates_among(items),
            {name for _, name in new}.difference(name for _, name in items),
        )
        growth = {"entries": len(new), "identities": len(newcomers), "added": len(new)}
        counts = {key: manifest[key] + more for key, more in growth.items()}
        few = counts["added"] <= _MOST_ADDED * (counts["entries"] - counts["added"])
        base_stays = few and not change.remove and not templates
        index = _read(folder, manifest, items, with_base=not base_stays or change.strangers is not None)
        notes = change.apply(index, templates)
        try:
            if base_stays:
                manifest = _write_beside_base(index, folder, counts, folder / VECTORS)
            else:
                with replacing(folder) as replacement:
                    manifest = _write(index, replacement, folder)
        finally:
            _clear_up(folder)
    for note in notes:
        say(note)
    return manifest
