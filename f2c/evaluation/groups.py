"""Error rates for groups of people, at one threshold that all share, as a deployed system has."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from f2c.data import tables
from f2c.data.identities.naming import shared_folders, spelling
from f2c.data.identities.register import Register
from f2c.data.store.dataset import ImageSet
from f2c.errors import UserError
from f2c.evaluation import jackknife
from f2c.evaluation.result import Result
from f2c.files import unescape
from f2c.progress import say

_USUAL_FAR, _NO_GROUP = 1e-3, -1
_IDENTITY_HEADERS, _GROUP_HEADER = ("identity", "name", "person", "id"), "group"


class Groups(NamedTuple):
    names: list[str]
    sizes: list[int]  # in identities
    of_image: np.ndarray  # its group's number
    parts: np.ndarray  # for each image, the part of its group that the jackknife leaves its person out with
    ungrouped: int  # identities


def _finder(identities: list[str]) -> Callable[[str], str | None]:
    """The identity that a cell names, if any."""
    register = Register(shared_folders(identities))
    register.add(identities)

    def find(cell: str) -> str | None:
        name = tables.tidy_name(cell)
        whole_number = tables.without_zero_decimals(name)
        return register.find([name]).get(name) or register.find([whole_number]).get(whole_number)

    return find


def _memberships(path: Path, identities: list[str]) -> Iterator[tuple[int, str, str]]:
    """Line, identity and group. Rows about anyone else are passed over, and so are titles."""
    find, columns = _finder(identities), None
    for line, cells in tables.read_rows(path):
        header = [cell.lower() for cell in cells]
        if _GROUP_HEADER in header and (named := [name for name in _IDENTITY_HEADERS if name in header]):
            columns = header.index(named[0]), header.index(_GROUP_HEADER)
            continue
        identity, group = (unescape("".join(cells[column : column + 1])) for column in columns or (0, 1))
        try:
            found = find(identity)
        except UserError as error:
            raise UserError(f"{path}, line {line}: {error}") from None
        if not columns and len(cells) > 2 and (found or find(" ".join(cells[:-1]))):
            raise UserError(
                f"{path}, line {line}: {cells} is not an identity and its group. Put a comma between the two, or give "
                "a header that names the columns `identity` and `group`."
            )
        if found and group:
            yield line, found, group


def read_groups(path: Path, images: ImageSet) -> Groups:
    """The table has an identity and its group on each line."""
    every_name = list(images.names)
    tested = sorted({every_name[label] for label in np.unique(images.labels).tolist()})
    titles, group_of = dict[str, str](), dict[str, str]()
    for line, identity, cell in _memberships(path, sorted(set(every_name))):
        group = titles.setdefault(spelling(cell), cell)
        if group_of.setdefault(identity, group) != group:
            raise UserError(
                f"{path}, line {line}: '{identity}' is in both '{group_of[identity]}' and '{group}'. Give each "
                "identity one group, and evaluate again for another way of grouping."
            )
    members = defaultdict(list)
    for identity in tested:
        members[group_of.get(identity)].append(identity)
    ungrouped = members.pop(None, [])
    if not members:
        raise UserError(
            f"{path} gives no group to any tested identity, such as '{tested[0]}'. It needs lines of an identity and "
            "then its group."
        )
    if ungrouped:
        say(f"Warning: {path} gives no group to {len(ungrouped):,} tested identities, such as '{ungrouped[0]}'.")
    names = sorted(map(str, members))
    places = {person: (n, place) for n, name in enumerate(names) for place, person in enumerate(members[name])}
    numbers, place = np.array([places.get(name, (_NO_GROUP, 0)) for name in every_name])[images.labels].T
    return Groups(names, [len(members[name]) for name in names], numbers, jackknife.groups_of(place), len(ungrouped))


def _threshold(result: Result, far: float | None) -> tuple[str, float]:
    known = {key: value for key, value in result.metrics["threshold_at_far"].items() if value is not None}
    key = min(known, key=lambda key: abs(float(key) - (_USUAL_FAR if far is None else far)), default=None)
    if key is None or (far is not None and not math.isclose(float(key), far)):
        choices = f"Give --far as one of: {', '.join(known)}." if known else "Test on more people."
        raise UserError(f"This test has no threshold at that FAR to compare the groups at. {choices}")
    return key, known[key]


def _rate(counts: np.ndarray) -> tuple[int, int, float | None, float | None]:
    """Pairs, errors, their rate and its standard error, from `counts` [left's part, right's part, right or wrong]."""
    total = counts.sum((0, 1))
    touched = counts.sum(0) + counts.sum(1) - counts.diagonal().T  # the pairs with someone of each part in them
    rest = (total - touched)[touched.any(1)]
    with np.errstate(invalid="ignore"):
        error = jackknife.standard_error(rest[:, 1] / rest.sum(1))
    return int(total.sum()), int(total[1]), float(total[1] / total.sum()) if total.any() else None, error


def group_rates(result: Result, groups: Groups, far: float | None) -> dict[str, Any]:
    """A group's rates are over the pairs that have both sides in it."""
    assert result.trials
    key, threshold = _threshold(result, far)
    counts = np.zeros((len(groups.names), 2, jackknife.GROUPS, jackknife.GROUPS, 2), int)
    for trials in result.trials():
        group = groups.of_image[trials.left]
        within = (group == groups.of_image[trials.right]) & (group != _NO_GROUP) & (trials.scores > -np.inf)
        scores, left, right, same = (np.broadcast_to(each, within.shape)[within] for each in trials)
        cells = groups.of_image[left], same, groups.parts[left], groups.parts[right], (scores >= threshold) != same
        np.add.at(counts.reshape(-1), np.ravel_multi_index(cells, counts.shape), 1)
    of_impostors = ("impostor_pairs", "false_matches", "fmr", "fmr_standard_error")
    of_genuine = ("genuine_pairs", "false_non_matches", "fnmr", "fnmr_standard_error")
    rates = {
        name: {"identities": size} | dict(zip(of_impostors + of_genuine, _rate(own[0]) + _rate(own[1]), strict=True))
        for name, size, own in zip(groups.names, groups.sizes, counts, strict=True)
    }
    return {"far": key, "threshold": threshold, "ungrouped_identities": groups.ungrouped, "rates": rates}
