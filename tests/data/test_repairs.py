"""`pack --repairs`: dropping, moving, merging and renaming, from a file that may have been through a spreadsheet."""

import csv
import io
import random
from unittest import mock

import pytest
from support import contents, f2c, people

import f2c as package
from f2c.data.packing import conform
from f2c.data.packing.repairs import COLUMNS
from f2c.data.store import writer
from f2c.files import write_table

NAMES = ["Ann", "Bo", "Cy", "=x", "Zoë, Jr.", "007", "7", "042", " Ann "]
HEADER = (*COLUMNS, "reason", "score")


def stored(out, names):
    """No image in it can be decoded."""
    with writer.create(out) as dataset:
        dataset.add((f"{name}/{n}.jpg", name, f"{name}{n}".encode(), (8, 8)) for name in names for n in (1, 2))
    return out


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return stored(tmp_path_factory.mktemp("repairs") / "data", NAMES)


def repairs(folder, *rows):
    (folder / "repairs.csv").write_text("\n".join([",".join(COLUMNS), *rows]))
    return folder / "repairs.csv"


def changes(data, out):
    """The new person of each image that has one, or None if it is gone."""
    after = {path: (person, image) for path, person, image in contents(out)}
    assert set(contents(data)) >= {(path, path[:-6], image) for path, (_, image) in after.items()}
    owners = {path: after.get(path, [None])[0] for path, _, _ in contents(data)}
    return {path: person for path, person in owners.items() if person != path[:-6]}


ROWS = [
    ("drop", "007/1.jpg", "007", ""),
    ("move", "007/2.jpg", "007", "7"),
    ("move", "=x/1.jpg", "=x", "Bo"),
    ("merge", "", "Bo", "Cy"),
    ("merge", "", "Cy", "042"),
    ("drop", "", " Ann ", ""),
    ("rename", "", "Zoë, Jr.", "@zoë"),
]
EXPECTED = {"007/1.jpg": None, "007/2.jpg": "7", "=x/1.jpg": "042"} | {
    f"{old}/{n}.jpg": new
    for old, new in (("Bo", "042"), ("Cy", "042"), (" Ann ", None), ("Zoë, Jr.", "@zoë"))
    for n in (1, 2)
}


@pytest.mark.parametrize(
    ("separator", "encoding", "change"),
    [
        (",", "utf-8", str),
        ("|", "utf-8", lambda cell: cell.replace("'", " '")),
        (";", "utf-8-sig", lambda cell: cell.removeprefix("'")),
        ("\t", "utf-16", lambda cell: str(int(cell)) if cell.isdecimal() else cell),
    ],
)
def test_repairs_as_spreadsheets_save_them(data, tmp_path, separator, encoding, change):
    write_table(file := tmp_path / "repairs.csv", HEADER, [(*row, "like a.jpg; or b,\nc", "-0.5") for row in ROWS])
    header, *rows = csv.reader(io.StringIO(file.read_text()))
    with open(file, "w", encoding=encoding, newline="") as saved:
        table = [["My repairs"], map(str.title, header), [""] * 6, *(map(change, row) for row in rows[::-1])]
        csv.writer(saved, delimiter=separator).writerows(table)
    f2c("pack", data, tmp_path / "out", "--repairs", file)
    assert changes(data, tmp_path / "out") == EXPECTED


def test_no_rows_change_nothing(data, tmp_path):
    with mock.patch.object(conform, "decode", side_effect=AssertionError):
        repaired = package.pack(data, tmp_path / "out", repairs=repairs(tmp_path))
    assert repaired.manifest["fingerprint"] == package.open_dataset(data).manifest["fingerprint"]


@pytest.mark.parametrize("seed", range(5))
def test_random_repairs_match_a_plain_loop(tmp_path, seed):
    rng, names = random.Random(seed), [f"p{n}" for n in range(30)]
    merges = {name: rng.choice(names[:n]) for n, name in enumerate(names) if n and rng.random() < 0.6}
    images = {f"{name}/1.jpg": rng.choice([None, *names]) for name in rng.sample(names, 15)}
    rows = [f"merge,,{name},{to}" for name, to in merges.items()]
    rows += [f"{'move' if to else 'drop'},{path},{path[:-6]},{to or ''}" for path, to in images.items()]
    rng.shuffle(rows)
    data, expected = stored(tmp_path / "data", names), []
    for path, person, image in contents(data):
        person = images.get(path, person)
        while person in merges:
            person = merges[person]
        expected += [(path, person, image)] if person else []
    package.pack(data, tmp_path / "out", repairs=repairs(tmp_path, *rows)).verify()
    assert contents(tmp_path / "out") == expected


def test_a_long_chain_of_merges(tmp_path):
    data = stored(tmp_path / "data", [f"p{n}" for n in range(2000)])
    file = repairs(tmp_path, *(f"merge,,p{n},p{n + 1}" for n in range(1999)))
    assert list(package.pack(data, tmp_path / "out", repairs=file).names) == ["p1999"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["dorp,Ann/1.jpg,Ann,"], "Did you mean 'drop'"),
        (["drop,Ann/3.jpg,Ann,"], "no image 'Ann/3.jpg'"),
        (["drop,Ann/1.jpg,Bo,"], "belongs to 'Ann'"),
        (["move,,Ann,Bo"], "needs an image"),
        (["move,Ann/1.jpg,Ann,Di"], "nobody called 'Di'"),
        (["merge,,Ann,Di"], "nobody called 'Di'"),
        (["merge,Ann/1.jpg,Ann,Bo"], "image must be empty"),
        (["merge,,7,Bo"], "could be '007' or '7'"),
        (["merge,,7,7"], "could be '007' or '7'"),
        (["merge,,Ann,Bo", "merge,,Bo,Ann"], "no name is left"),
        (["merge,,Ann,Bo", "merge,,Ann,Cy"], "line 2 does something else with 'Ann'"),
        (["move,Ann/1.jpg,Ann,Bo", "move,Ann/1.jpg,Ann,Cy"], "does something else"),
        (["drop,,Bo,", "move,Ann/1.jpg,Ann,Bo"], "another row drops 'Bo'"),
        (["rename,,Bo,cy"], "use `merge`"),
        (["rename,,Bo,Di", "rename,,Cy,Di"], "use `merge`"),
        (['drop,"Ann/1.jpg,Ann,', "drop,Bo/1.jpg,Bo,"], "quotation marks"),
    ],
)
def test_a_row_that_does_not_fit_changes_nothing(data, tmp_path, rows, message):
    with pytest.raises(package.UserError, match=f"line {len(rows) + 1}: .*{message}"):
        package.pack(data, tmp_path / "out", repairs=repairs(tmp_path, *rows))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("row", "expected"), [("merge,,'7,Bo", {"7": "Bo"}), ("merge,,007,7", {"007": "7"}), ("drop,,042.0", {"042": None})]
)
def test_a_number_that_can_only_mean_one_person(data, tmp_path, row, expected):
    package.pack(data, tmp_path / "out", repairs=repairs(tmp_path, row))
    assert {path[:-6]: person for path, person in changes(data, tmp_path / "out").items()} == expected


@pytest.mark.parametrize("holdout", [4, 0.4])
@pytest.mark.parametrize("name", ["D", "elsewhere"])
def test_nobody_ends_on_both_sides_of_a_holdout(tmp_path, holdout, name):
    sides, out = [tmp_path / "D", tmp_path / "D-val"], tmp_path / name
    package.pack(stored(tmp_path / "all", [f"p{n}" for n in range(12)]), sides[0], holdout=holdout)
    (a, b, *training), (x, y, *held) = (list(people(side)) for side in sides)
    renames = [f"rename,,{person},{person}!" for person in training + held]
    file = repairs(tmp_path, f"merge,,{a},{x}", f"merge,,{y},{b}", f"move,{x}/1.jpg,{x},{b}", *renames)
    with pytest.raises(package.UserError, match="both sides"):
        package.pack(sides, sides[0], repairs=file, overwrite=True)
    package.pack(sides, out, repairs=file, holdout=holdout, overwrite=True)
    assert people(out) == {b: 5} | {f"{person}!": 2 for person in training}
    assert people(tmp_path / f"{name}-val") == {x: 3} | {f"{person}!": 2 for person in held}

    package.pack(out, out, repairs=repairs(tmp_path), overwrite=True)
    with pytest.raises(package.UserError, match="both sides"):
        package.pack(out, tmp_path / "other", repairs=repairs(tmp_path, f"rename,,{b},{x}"))
