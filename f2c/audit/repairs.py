"""From findings to the rows of `repairs.csv`. No two rows contradict each other, whichever of them the user keeps."""

from typing import NamedTuple

import numpy as np

from f2c.audit.embedded import Embedded
from f2c.audit.findings import Finding
from f2c.data.packing.repairs import COLUMNS, DROP, MERGE, MOVE
from f2c.data.store.dataset import ImageSet

HEADER = (*COLUMNS, "reason", "score")


class Repair(NamedTuple):
    cells: tuple[str, ...]
    pictures: list[tuple[ImageSet, int]]  # the image or person in question, that person, and whom they resemble


def repairs(found: dict[str, list[Finding]], data: Embedded, test: Embedded | None) -> list[Repair]:
    source, rows = data.source, dict[tuple[str, str], Repair]()

    def person(row: int) -> str:
        return source.names[source.labels[row]]

    def add(action: str, image: str, to: str, reason: str, finding: Finding, others: ImageSet = source) -> None:
        score, suspect, other, _ = finding
        identity = data.labels.item(np.searchsorted(data.rows, suspect).item())
        pictures = [(source, suspect), (source, data.picture(identity)), (others, other)]
        rows.setdefault(
            (image, person(suspect)), Repair((action, image, person(suspect), to, reason, f"{score:.4f}"), pictures)
        )

    def is_dropped(name: str) -> bool:
        return ("", name) in rows and rows["", name].cells[0] == DROP

    for finding in found.get("shared_with_test", ()) if test else ():
        add(DROP, "", "", "is in the test set", finding, test.source)  # type: ignore[union-attr]
    for finding in found["split_identities"]:
        if is_dropped(to := person(finding.other)):
            add(DROP, "", "", "is someone in the test set, under another name", finding)
        else:
            add(MERGE, "", to, "is the same person", finding)
    for finding in found["duplicates"]:
        if not is_dropped(person(finding.suspect)):
            add(DROP, source.paths[finding.suspect], "", "is a copy", finding)
    for finding in found["mislabelled"]:
        image, to = source.paths[finding.suspect], person(finding.other)
        if is_dropped(person(finding.suspect)):
            continue
        if finding.certain and not is_dropped(to):
            add(MOVE, image, to, "shows that person", finding)
        else:
            add(DROP, image, "", "shows someone else", finding)
    return list(rows.values())
