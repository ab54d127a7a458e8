"""`f2c audit`: the repairs that a dataset needs, and a page on which to review them."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np

from f2c import distributed
from f2c.audit import findings as audit
from f2c.audit.embedded import Embedded
from f2c.audit.repairs import HEADER, repairs
from f2c.audit.review import write_review
from f2c.audit.split_people import split_people
from f2c.audit.wrong_labels import mislabelled
from f2c.data.prepared import Prepared
from f2c.data.store.dataset import Dataset
from f2c.data.store.trust import read_trust
from f2c.errors import UserError
from f2c.files import write_json, write_table
from f2c.images.decode import BadImage
from f2c.models.embedder import Embedder, check_rejected
from f2c.progress import say
from f2c.search.enrol import unit_blocks
from f2c.search.neighbours import use_every_core
from f2c.search.parts import shared_folder, vector_file
from f2c.search.vectors import Scratch

MANIFEST = "audit.json"
_TITLES = {
    "duplicates": "Copies of an image",
    "mislabelled": "Images under the wrong name",
    "split_identities": "People under a second name",
    "shared_with_test": "People who are in the test set",
}
_THUMBNAIL = 96


def _embed(model: Embedder, source: Prepared, path: Path, trust: np.ndarray | None = None) -> Embedded | None:
    """Every rank writes its part of `path`. Only the first gets a result."""
    total, rejected = len(source.labels), dict[int, BadImage]()
    with vector_file(path, model.dim) as file:
        mine = range(total)[distributed.share(total)]
        file.writelines(vectors.tobytes() for _, vectors in unit_blocks(model, source, mine, rejected))
    rejected = distributed.merge(rejected)
    check_rejected(source, rejected, tolerated=(BadImage,))
    if distributed.rank():
        return None
    scratch, unusable = Scratch(path.parent), np.array(list(rejected), int)
    rows = scratch.table(total, lambda block: np.setdiff1d(np.arange(block.start, block.stop), unusable))
    return Embedded(source, rows, np.asarray(np.load(path, mmap_mode="r")), scratch, trust)


def _find(
    data: Embedded, test: Embedded | None, split_threshold: float | None, shared_threshold: float
) -> dict[str, list[audit.Finding]]:
    labels, paths = data.source.labels, data.source.paths
    wrong = mislabelled(data)
    whole = {"split_identities": split_people(data, split_threshold)}
    if test:
        whole["shared_with_test"] = audit.shared_people(data, test, shared_threshold)
    rows, identities = {f.suspect for f in wrong}, {labels[f.suspect] for found in whole.values() for f in found}
    copies = audit.duplicates(data, leaving=lambda row: row in rows or labels[row] in identities)
    by_path = [copy for copy in copies if paths[copy.suspect] != paths[copy.other]]  # one path would exclude both
    return {"duplicates": by_path, "mislabelled": wrong} | whole


def _report(data: Embedded, test: Embedded | None, threshold: float | None, folder: Path) -> dict[str, Any]:
    if len(data.counts) < 2 or data.counts.max() < 2:
        raise UserError("An audit needs two identities, and two images of at least one. Check the data's folders.")
    source, least = data.source, data.threshold() if threshold is None else threshold
    if (test or threshold is not None) and (usual := data.usual_score) < least:
        say(
            f"Warning: one person's images usually score {usual:.2f} with this model, below the threshold of "
            f"{least:.2f}, so it will miss most people who appear twice. A stronger model finds more."
        )
    found, rows = _find(data, test, threshold, least), []
    for kind, findings in found.items():
        others = test.source if test and kind == "shared_with_test" else source
        for score, suspect, other, _ in findings:
            whole = kind in ("split_identities", "shared_with_test")
            entry = source.names[source.labels[suspect]] if whole else source.paths[suspect]
            rows.append((kind, entry, others.paths[other], f"{score:.4f}"))
    counts, proposed = {kind: len(findings) for kind, findings in found.items()}, repairs(found, data, test)
    write_table(folder / "repairs.csv", HEADER, (repair.cells for repair in proposed))
    side = min(_THUMBNAIL, *source.preprocess.size) if isinstance(source, Prepared) else _THUMBNAIL
    write_review(folder / "repairs.csv", proposed, {_TITLES[kind]: count for kind, count in counts.items()}, side)
    write_table(folder / "findings.csv", ("kind", "suspect", "other", "score"), rows)
    write_table(folder / "exclude.csv", ("exclude",), ((entry,) for entry in dict.fromkeys(row[1] for row in rows)))
    summary = counts | {"threshold": least}
    write_json(folder / MANIFEST, {"version": 1} | summary)
    return summary


def _what_training_learnt(model: Embedder, run: Path | None, source: Prepared) -> np.ndarray | None:
    images = source.source
    trust = read_trust(run, images) if run and isinstance(images, Dataset) else None
    if trust is None and model.trained_on and model.trained_on.overlap(images).names:
        say(
            "Warning: this model was trained on these people, and no record of which labels it trusted was found. If "
            "it has learnt their wrong labels by heart, few will be found. Give the folder of a run with the default "
            "head and the dataset that it trained on, or a model that has not seen these people."
        )
    return trust


def run_audit(
    model: Embedder,
    source: Prepared,
    out: Path,
    test: Prepared | None,
    threshold: float | None,
    overwrite: bool,
    run: Path | None = None,
) -> dict[str, Any]:
    """The ranks share the embedding. The first then searches alone, and only it returns the summary."""
    trust = _what_training_learnt(model, run, source) if distributed.rank() == 0 else None
    with shared_folder(out, MANIFEST, overwrite) as folder:
        work = folder / "embeddings"
        work.mkdir(exist_ok=True)
        data = _embed(model, source, work / "data.npy", trust)
        tested = _embed(model, test, work / "test.npy") if test else None
        if data is None:
            return {}
        if distributed.world_size() > 1:
            use_every_core()
        summary = _report(data, tested, threshold, folder)
        del data, tested  # NFS cannot remove a file that is still mapped
        shutil.rmtree(work)
    return summary
