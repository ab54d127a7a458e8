"""Who is who: in folders, across sources, on each side of a holdout, and between training and testing."""

import csv
import os
import shlex
import shutil

import pytest
from support import contents, f2c, people, refused, tiny_run, tree

import f2c as package
from f2c.data.synth import synth
from f2c.files import read_json

CFP = [f"{person}/{pose}/{n}.jpg" for person in ("001", "002") for pose in ("frontal", "profile") for n in (1, 2)]
MARKET = [
    f"{split}/{person:04d}_c{camera}s1_00.jpg"
    for split, persons in (("bounding_box_train", (0, 1, 2)), ("bounding_box_test", (3, 4)), ("query", (3, 4)))
    for person in persons
    for camera in (1, 2)
]


def enrolled(model, folder, out, *options):
    f2c("embed", model, folder, out, "--templates", "--overwrite", *options)
    with open(out / "items.csv") as file:
        return [row["identity"] for row in csv.DictReader(file)]


@pytest.mark.parametrize(
    ("paths", "readings", "expected"),
    [
        (CFP, ["--identity-depth 1 gives 2", "--identity-depth 2 gives 4"], {"001": 4, "002": 4}),
        (["Ann/1.jpg", "Ann/2019/2.jpg", "Bo/1.jpg"], ["--identity-depth 1 gives 2", "gives 3"], {"Ann": 2, "Bo": 1}),
        (MARKET, [r"--identity-pattern '^(-?\d+)[_-]' gives 5", "--identity-depth 1 gives 3"], None),
        (
            ["train/Ann/1.jpg", "test/Ann/2.jpg", "test/Bo/1.jpg"],
            ["gives 2 identities: 'Ann' (2)"],
            {"Ann": 2, "Bo": 1},
        ),
    ],
    ids=["cfp", "album", "market", "splits"],
)
def test_a_tree_with_two_readings_is_refused_until_one_is_chosen(trained, tmp_path, paths, readings, expected):
    source, out = tree(tmp_path / "in", *paths), tmp_path / "out"
    expected = expected or {"0000": 2, "0001": 2, "0002": 2, "0003": 4, "0004": 4}
    commands = [("pack", source, out), ("eval", trained, source), ("embed", trained, source, tmp_path / "embedded")]
    for arguments in (*commands, ("audit", trained, source, "--out", tmp_path / "audit")):
        message = refused(*arguments)
        assert all(reading in message for reading in readings)
        line = next(line for line in message.splitlines() if readings[0] in line)
        option = [word.strip("'") for word in line.split()[:2]]
        f2c(*arguments, *option)
    assert people(out) == expected and sorted(enrolled(trained, source, tmp_path / "people", *option)) == sorted(
        expected
    )


@pytest.mark.parametrize("paths", [["lfw/Ann/1.jpg", "lfw/Bo/1.jpg"], ["Ann/photos/1.jpg", "Val/photos/1.jpg"]])
def test_a_tree_with_one_reading_needs_no_option(tmp_path, paths):
    printed = f2c("pack", tree(tmp_path / "in", *paths), tmp_path / "out")
    assert list(people(tmp_path / "out")) == [path[:-6] for path in paths] and f"'{paths[0][:-6]}' (1)" in printed


@pytest.mark.parametrize(
    ("folder", "files", "expected"),
    [
        ("badges", ["Ann Lee.jpg", "Bo.png"], ["Ann Lee", "Bo"]),
        ("Badges", ["1.jpg", "2.jpg"], ["1", "2"]),
        ("new", ["Val_Kilmer/1.jpg"], ["Val_Kilmer"]),
        ("Employees", ["1.jpg", "2.jpg"], ["1", "2"]),
        ("emp", ["emp1041.jpg", "emp2230.jpg"], ["emp1041", "emp2230"]),
        ("Sales", ["40213.jpg", "40877.jpg"], ["40213", "40877"]),
        ("mixed", ["Ann/1.jpg", "Bo.jpg", "Cy.jpg"], ["Ann", "Bo", "Cy"]),
    ],
)
def test_enrolling_one_folder_or_one_photo_for_each_person(trained, tmp_path, folder, files, expected):
    source = tree(tmp_path / folder, *files)
    assert enrolled(trained, source, tmp_path / "out") == expected
    assert enrolled(trained, source, tmp_path / "out", "--identity-depth", 0) == [folder]


@pytest.mark.parametrize(
    ("folder", "files"),
    [("Sales", ["1", "2", "3"]), ("Ann", ["IMG_2291", "IMG_2294"]), ("ann_lee", ["Ann_Lee_0001", "Ann_Lee_0002"])],
)
def test_a_folder_that_may_be_one_person_or_several_is_refused(trained, tmp_path, folder, files):
    source, out = tree(tmp_path / folder, *(f"{file}.jpg" for file in files)), tmp_path / "out"
    message = refused("embed", trained, source, out, "--templates")
    for option, value, expected in (("--identity-depth", "0", [folder]), ("--identity-pattern", r"(.*)\.", files)):
        assert f"{option} {shlex.quote(value)} gives {len(expected)} " in message
        assert enrolled(trained, source, out, option, value) == expected


@pytest.mark.parametrize(
    ("source", "expected"), [("bounding_box_train", {"0002": 2, "0007": 2}), (".", {"0002": 2, "0007": 2, "0001": 1})]
)
def test_the_first_pattern_that_is_offered_finds_markets_people(tmp_path, source, expected):
    training = [f"bounding_box_train/{person}_c{n}s1_00010{n}_00.jpg" for person in ("0002", "0007") for n in (1, 2)]
    test = [f"bounding_box_test/{name}.jpg" for name in ("0001_c1s1_000500_00", "-1_c1s1_000900_00", "stray")]
    source = tree(tmp_path / "in", *training, *test) / source
    message = refused("pack", source, tmp_path / "out")
    f2c("pack", source, tmp_path / "out", *shlex.split(message.splitlines()[1])[:2], "--workers", 1)
    assert people(tmp_path / "out") == expected and "'bounding'" not in message


def test_a_pattern_that_fits_file_names_is_not_tried_on_folders(tmp_path):
    source = tree(tmp_path / "in", "box_test/ann_1.jpg", "box_test/stray.jpg")
    assert list(package.pack(source, tmp_path / "out", identity_pattern="^([^_]+)_").names) == ["ann"]


def test_a_probe_finds_its_person_under_any_spelling(trained, tmp_path):
    gallery = tree(tmp_path / "gallery", *(f"staff list/{name}/a.jpg" for name in ("Ann 1x", "Zoë", "7", "007")))
    probes = tree(tmp_path / "probes", *(f"{name}/b.jpg" for name in ("ann_1x", "Zoe\u0308", "007", "Cy")))
    assert package.evaluate(trained, probes, gallery=gallery)["mated_probes"] == 3
    tree(probes, "07/b.jpg")
    assert "'07' could be 'staff list/007' or 'staff list/7'" in refused("eval", trained, probes, "--gallery", gallery)


def test_unknown_people_are_not_one_person(trained, tmp_path):
    known = tree(tmp_path / "known", "Ann/1.jpg", "Ann/2.jpg", "Bo/1.jpg", "Bo/2.jpg")
    source = tree(shutil.copytree(known, tmp_path / "in"), "Unknown/1.jpg", "Unknown/2.jpg")
    assert list(package.pack(source, tmp_path / "data").names) == ["Ann", "Bo"]
    assert f2c("eval", trained, source, "--json") == f2c("eval", trained, known, "--json")
    assert enrolled(trained, source, tmp_path / "out") == ["Ann", "Bo", "Unknown/1.jpg", "Unknown/2.jpg"]
    gallery = tree(tmp_path / "gallery", "Ann/3.jpg", "Bo/3.jpg", "Unknown/3.jpg")
    scores = package.evaluate(trained, source, gallery=gallery)
    assert (scores["mated_probes"], scores["strangers"]) == (4, 2)


def test_strays_do_not_change_a_score(trained, faces, tmp_path):
    source = shutil.copytree(faces / "folders", tmp_path / "in")
    for number, path in enumerate(sorted(source.glob("*/0000.jpg"))[:20]):
        shutil.copy(path, source / f"{number}.jpg")
    assert f2c("eval", trained, source, "--json") == f2c("eval", trained, faces / "folders", "--json")


def test_sources_are_merged_by_name(faces, tmp_path):
    f2c("pack", tree(tmp_path / "old", "Ann/1.jpg", "Bo/1.jpg"), tmp_path / "data")
    f2c("pack", tree(tmp_path / "new", "2027/Ann/1.jpg", "2027/bo/2.jpg", "2027/Cy/1.jpg"), tmp_path / "more")
    both = f"data.train=[{tmp_path / 'data'},{tmp_path / 'more'}]"
    assert "such as 'Ann'" in refused(*tiny_run(faces, tmp_path / "run", both))
    f2c("pack", tmp_path / "data", tmp_path / "new/2027", tmp_path / "data", "--overwrite")
    assert people(tmp_path / "data") == {"Ann": 2, "Bo": 2, "Cy": 1}
    assert len({path for path, _, _ in contents(tmp_path / "data")}) == 5


def test_sets_that_merely_both_count_from_0_stay_distinct(faces, tmp_path):
    for name in "ab":
        f2c("pack", tree(tmp_path / f"{name}-in", "0/0.jpg", "1/0.jpg"), tmp_path / name)
    f2c(*tiny_run(faces, tmp_path / "run", f"data.train=[{tmp_path / 'a'},{tmp_path / 'b'}]", "train.images=24"))
    message = refused("pack", tmp_path / "a", tmp_path / "b", tmp_path / "both")
    assert "--same-people gives 2" in message and "--different-people gives 4" in message
    f2c("pack", tmp_path / "a", tmp_path / "b", tmp_path / "both", "--different-people")
    assert list(people(tmp_path / "both")) == ["0", "1", "b/0", "b/1"]
    later = tree(tmp_path / "later/b", "0/1.jpg", "1/1.jpg")
    f2c("pack", tmp_path / "both", later, tmp_path / "both", "--overwrite", "--different-people")
    assert list(people(tmp_path / "both"))[4:] == ["b-2/0", "b-2/1"]
    f2c("pack", tmp_path / "a-in", tmp_path / "b-in", tmp_path / "merged", "--identity-depth", 1)
    assert people(tmp_path / "merged") == {"0": 2, "1": 2}
    (tmp_path / "b").rename(tmp_path / "a-val")  # which does not make it a holdout
    assert "--same-people" in refused("pack", tmp_path / "a", tmp_path / "a-val", tmp_path / "other")


@pytest.mark.parametrize("newcomers", ["123", "3"])
def test_numbered_people_grow_on_their_own_sides_once_they_are_said_to_be_the_same(tmp_path, newcomers):
    sides = [tmp_path / "D", tmp_path / "D-val"]
    package.pack(tree(tmp_path / "old", "1/a.jpg", "2/a.jpg", "3/a.jpg"), sides[0], holdout=1)
    before, new = list(map(people, sides)), tree(tmp_path / "new", *(f"{n}/b.jpg" for n in newcomers))
    growth = ("pack", *sides, new, sides[0], "--holdout", 1, "--overwrite", "--workers", 1)
    assert "--same-people gives 3" in refused(*growth) and list(map(people, sides)) == before
    f2c(*growth, "--same-people")
    assert list(map(people, sides)) == [{name: 1 + (name in newcomers) for name in side} for side in before]


def test_lists_that_put_each_number_in_the_same_folder_have_the_same_people(tmp_path):
    for name, folder in (("train", "a"), ("val", "a"), ("other", "b")):
        paths = [f"{folder}/000{number}/{name}.jpg" for number in range(3)]
        tree(tmp_path / "images", *paths)
        (tmp_path / name).write_text("".join(f"{path} {number}\n" for number, path in enumerate(paths)))
    options = (tmp_path / "out", "--root", tmp_path / "images", "--workers", 1)
    assert "--different-people gives 6" in refused("pack", tmp_path / "train", tmp_path / "other", *options)
    f2c("pack", tmp_path / "train", tmp_path / "val", *options)
    assert people(tmp_path / "out") == dict.fromkeys("012", 2)


@pytest.mark.parametrize("sizes", [(None, None), (24, None), (24, 16)])
def test_growing_twice_adds_nothing(tmp_path, capsys, sizes):
    sides = [tmp_path / "D", tmp_path / "D-val"]
    package.pack(tree(tmp_path / "old", "Ann/a.jpg", "Bo/a.jpg", "Cy/a.jpg"), sides[0], holdout=1)
    new = tree(tmp_path / "new", "Ann/b.jpg", "Bo/b.jpg", "Cy/a.jpg")
    for size in sizes:
        assert "adds nothing" not in capsys.readouterr().err
        f2c("pack", *sides, new, sides[0], "--holdout", 1, "--overwrite", *(["--size", size] if size else []))
        assert people(sides[0]) | people(sides[1]) == {"Ann": 2, "Bo": 2, "Cy": 2}
        next(new.glob("Bo/*")).rename(new / "Bo/renamed.jpg")
    assert "adds nothing" in capsys.readouterr().err


@pytest.mark.parametrize(("holdout", "second"), [(0.3, "elsewhere"), (0.3, "data"), (20, "data")])
def test_a_person_stays_on_their_side_of_a_holdout(tmp_path, holdout, second):
    source = tree(tmp_path / "in", *(f"person {n}/1.jpg" for n in range(80)))

    def sides(out, *options):
        f2c("pack", source, tmp_path / out, "--holdout", holdout, "--overwrite", "--workers", 1, *options)
        return set(people(tmp_path / out)), set(people(tmp_path / f"{out}-val"))

    training, held = sides("data")
    tree(source, *(f"newcomer {n}/1.jpg" for n in range(30)))
    (tmp_path / "gone.txt").write_text("\n".join([*sorted(held)[:8], *sorted(training)[:3]]))
    new_training, new_held = sides(second, "--exclude", tmp_path / "gone.txt")
    assert not training & new_held and not held & new_training
    assert len(new_held) == 20 if holdout == 20 else 15 < len(new_held) < 45


@pytest.mark.parametrize("holdout", [0.5, 10])
@pytest.mark.parametrize("name", ["lfw/P{}", "{}"])
def test_a_dataset_grows_without_anyone_changing_sides(tmp_path, name, holdout):
    data, held = tmp_path / "data", tmp_path / "data-val"
    package.pack(tree(tmp_path / "old", *(f"{name.format(n)}/1.jpg" for n in range(40))), data, holdout=holdout)
    before = [set(people(side)) for side in (data, held)]
    new = tree(tmp_path / "new", "Cy/2.jpg", f"{name.format(25).removeprefix('lfw/')}/2.jpg")
    package.pack([data, held, new], data, holdout=holdout, overwrite=True)
    assert all(names <= set(people(side)) for names, side in zip(before, (data, held), strict=True))
    everyone = people(data) | people(held)
    assert len(everyone) == 41 and everyone[name.format(25)] == 2


def test_one_persons_albums_are_not_people(tmp_path):
    source = tree(tmp_path / "in", "Ann/2019/1.jpg", "Ann/2020/1.jpg")
    assert "--identity-depth 1 gives 1 identities: 'Ann' (2)" in refused("pack", source, tmp_path / "out")


def test_splitting_a_dataset_in_place_never_loses_the_holdout(faces, tmp_path):
    data = shutil.copytree(faces / "val", tmp_path / "data")
    f2c("pack", data, data, "--holdout", 5, "--overwrite")
    held = people(tmp_path / "data-val")
    assert "as a source" in refused("pack", data, data, "--holdout", 5, "--overwrite")
    f2c("pack", data, tmp_path / "data-val", data, "--holdout", 5, "--overwrite")
    assert people(tmp_path / "data-val") == held and len(people(data)) == 35


@pytest.mark.parametrize("name", ["Name", "Path", " Ann ", "a\\b", "=x", "# one"])
def test_any_identity_can_be_excluded(tmp_path, name):
    source = tree(tmp_path / "in", f"{name}/1.jpg", "Ann/1.jpg", "Bo/1.jpg")
    spelt = f"'{name}" if name[0] in "=#" else name
    for content, left in ((f"{spelt}\n", ["Ann", "Bo"]), (f"exclude\r\nBo\r\n{spelt}\r\n", ["Ann"])):
        (tmp_path / "drop.csv").write_text(content)
        f2c("pack", source, tmp_path / "out", "--exclude", tmp_path / "drop.csv", "--overwrite", "--workers", 1)
        assert list(people(tmp_path / "out")) == left


def test_an_excluded_name_may_be_spelt_loosely(tmp_path):
    (tmp_path / "drop.txt").write_text("ann lee\nZoe\u0308\n7\n")
    source = tree(tmp_path / "in", "Ann_Lee/1.jpg", "Zoë/1.jpg", "007/1.jpg", "Ann/1.jpg")
    assert list(package.pack(source, tmp_path / "out", exclude=tmp_path / "drop.txt").names) == ["Ann"]


def test_a_loose_spelling_never_excludes_two_people(tmp_path):
    source, drop = tree(tmp_path / "in", "7/1.jpg", "007/1.jpg", "Ann/1.jpg"), tmp_path / "drop.txt"
    drop.write_text("07\n")
    assert "could be '007' or '7'" in refused("pack", source, tmp_path / "out", "--exclude", drop)
    drop.write_text("7\n")
    assert list(package.pack(source, tmp_path / "out", exclude=drop).names) == ["007", "Ann"]


def test_an_audits_list_may_name_a_path_that_is_not_utf8(trained, tmp_path):
    source = tree(tmp_path / "in", *(f"{name}/{n}.jpg" for name in ("Ann", "Bo") for n in (1, 2)))
    for name in (b"caf\xe9.jpg", b"caf\xe8.jpg"):
        tree(source, "Ann/0.jpg").joinpath("Ann/0.jpg").rename(source / "Ann" / os.fsdecode(name))
    f2c("audit", trained, source, "--out", tmp_path / "audit", "--threshold", 1)
    assert b"Ann/caf\xe9.jpg" in (tmp_path / "audit/exclude.csv").read_bytes()
    f2c("pack", source, tmp_path / "out", "--exclude", tmp_path / "audit/exclude.csv", "--workers", 1)
    assert [path for path, _, _ in contents(tmp_path / "out") if "caf" in path] == [os.fsdecode(b"Ann/caf\xe8.jpg")]


def test_one_copy_of_every_picture_survives_an_audit(trained, faces, tmp_path):
    data = shutil.copytree(faces / "folders", tmp_path / "data")
    (data / "s1-00000000").rename(data / "Zoe")
    shutil.copytree(data / "Zoe", data / "Zo", ignore=shutil.ignore_patterns("0004.jpg"))
    found = f2c("audit", trained, data, "--out", tmp_path / "audit", "--json")
    assert found["duplicates"] == 4 and found["split_identities"] >= 1
    f2c("pack", data, tmp_path / "clean", "--exclude", tmp_path / "audit/exclude.csv")
    assert {name: count for name, count in people(tmp_path / "clean").items() if name[0] == "Z"} == {"Zoe": 5}


def test_a_model_knows_whom_it_was_trained_on(trained, faces, tmp_path, monkeypatch):
    synth(tmp_path / "seen", 3, 2, as_folders=True)
    synth(tmp_path / "others", 5, 2, seed=3)
    monkeypatch.chdir(tmp_path)
    f2c(*tiny_run(faces, "run", f"init={trained}", "backbone.dim=64", "data.train=others", "train.images=24"))
    f2c("export", "run", "alone.onnx")
    shutil.move("run/model.safetensors", "alone.safetensors")
    shutil.rmtree("run")
    for model in ("alone.safetensors", "alone.onnx"):
        counts = [package.evaluate(model, data).get("trained_on", 0) for data in ("seen", "others", faces / "val")]
        assert counts == [3, 5, 0] and b"s0-0000" not in (tmp_path / model).read_bytes()


def test_numbers_overlap_unless_both_sets_merely_count_from_0(faces, tmp_path):
    def numbered(name, numbers):
        return tree(tmp_path / name, *(f"{number}/{i}.jpg" for number in numbers for i in (0, 1)))

    f2c("pack", numbered("training", range(30)), tmp_path / "data", "--size", 24)  # so no stored picture is a file's
    f2c(*tiny_run(faces, tmp_path / "run", f"data.train={tmp_path / 'data'}", "train.images=24"))
    copied = numbered("copied", range(5))
    shutil.copy(tmp_path / "training/3/0.jpg", copied / "3/0.jpg")
    sets = [numbered("unrelated", range(5)), copied, numbered("some", ["007", "021", "450"])]
    sets.append(package.pack(copied, tmp_path / "resized", size=16).path)
    assert [package.evaluate(tmp_path / "run", data).get("trained_on", 0) for data in sets] == [0, 5, 2, 5]


def test_validation_on_trained_people_never_chooses_the_best_model(faces, tmp_path, capsys):
    synth(tmp_path / "seen", 3, 2, as_folders=True)
    f2c(*tiny_run(faces, tmp_path / "a", f"data.val={tmp_path / 'seen'}", "train.images=24"))
    assert "3 of the 3 identities" in capsys.readouterr().err and not (tmp_path / "a/best.safetensors").exists()
    f2c(*tiny_run(faces, tmp_path / "b", f"data.val=[{tmp_path / 'seen'},{faces / 'val'}]", "train.images=24"))
    fair = package.evaluate(tmp_path / "b", faces / "val")["tar_at_far"]["1e-4"]
    assert read_json(tmp_path / "b/summary.json", 1)["score"] == fair and (tmp_path / "b/best.safetensors").exists()
