"""What `f2c audit` finds of faults that were planted for it."""

import csv
from pathlib import Path

import numpy as np

import f2c
from f2c.audit.job import run_audit
from f2c.data.store import writer
from f2c.data.store.dataset import Dataset
from f2c.images.decode import decode, encode
from tools.reproduce.bench import Bench

EACH = 50


def _plant(source: Dataset, out: Path, seed: int) -> dict[str, set[str]]:
    """Write `out/data` and `out/test`, and return the suspects that a perfect audit would list."""
    rng = np.random.default_rng(seed)
    deep = rng.permutation(np.flatnonzero(np.diff(source.starts) >= 4))
    copied, moved, hosts, split, shared, tested = (deep[i * EACH : (i + 1) * EACH] for i in range(6))
    records = [
        [source.paths[i], source.names[label], source.read(i), (32, 32)] for i, label in enumerate(source.labels)
    ]

    def of(label: int) -> list[list]:
        return [records[i] for i in source.members[source.starts[label] : source.starts[label + 1]]]

    copies = [
        [f"{p}.copy", name, encode(decode(data), lossy=True), size]
        for p, name, data, size in (of(y)[0] for y in copied)
    ]
    for label, host in zip(moved, hosts, strict=True):
        of(label)[0][1] = source.names[host]
    for record in (record for label in split for record in of(label)[: (len(of(label)) - 1) // 2]):
        record[1] += " twin"
    test = [record for label in tested for record in of(label)] + [
        record for label in shared for record in of(label)[:2]
    ]
    left_out = {record[0] for record in test}
    for name, content in (
        ("data", [record for record in records + copies if record[0] not in left_out]),
        ("test", test),
    ):
        with writer.create(out / name, overwrite=True) as dataset:
            dataset.add(content)
    return {
        "duplicates": {record[0] for record in copies},
        "mislabelled": {of(label)[0][0] for label in moved},
        "split_identities": {f"{source.names[label]} twin" for label in split},
        "shared_with_test": {source.names[label] for label in shared},
    }


def audit(bench: Bench) -> dict:
    """50 faults of each kind among the glyph test set's 2,000 identities, audited with the `glyphs` model."""
    test, out = bench.glyphs("test"), bench.work / "audit"
    run = bench.train("glyphs-f2c", "glyphs", bench.glyphs("train"))
    planted = _plant(Dataset(test), out, seed=1)
    model = f2c.load(run)
    data, tested = (model.prepare(Dataset(out / name)) for name in ("data", "test"))
    run_audit(model, data, out / "found", tested, None, overwrite=True)
    with open(out / "found/findings.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    results = {}
    for kind, truth in planted.items():
        found = {row["suspect"] for row in rows if row["kind"] == kind}
        results[kind] = {
            "precision": round(len(found & truth) / max(1, len(found)), 2),
            "recall": len(found & truth) / EACH,
        }
    return results


CLAIMS = [audit]
