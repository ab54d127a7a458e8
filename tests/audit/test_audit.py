"""Finding faults that were planted."""

import csv
import shutil

import cv2
import numpy as np
import pytest
from support import contents, f2c

from f2c.audit.embedded import Embedded
from f2c.audit.split_people import split_people
from f2c.audit.wrong_labels import mislabelled
from f2c.data.store.dataset import Dataset
from f2c.data.store.views import Loose
from f2c.search.vectors import Scratch, unit


def test_audit_finds_planted_faults(trained, faces, tmp_path):
    data = shutil.copytree(faces / "folders", tmp_path / "data")
    people = sorted(data.glob("s1-*"))
    smaller = cv2.resize(cv2.imread(str(people[0] / "0000.jpg")), (64, 64), interpolation=cv2.INTER_CUBIC)
    cv2.imwrite(str(people[0] / "copy.png"), smaller)
    (people[1] / "0000.jpg").rename(people[2] / "wrong.jpg")
    (data / "=twin").mkdir()
    for name in ("0000.jpg", "0001.jpg"):
        (people[3] / name).rename(data / "=twin" / name)
    (tmp_path / "test/someone").mkdir(parents=True)
    for name in ("0000.jpg", "0001.jpg"):
        (people[4] / name).rename(tmp_path / "test/someone" / name)
    f2c("audit", trained, data, "--test", tmp_path / "test", "--out", tmp_path / "out")
    with open(tmp_path / "out/findings.csv", newline="") as file:
        found = {(row["kind"], row["suspect"]) for row in csv.DictReader(file)}
    planted = {
        ("duplicates", f"{people[0].name}/copy.png"),
        ("mislabelled", f"{people[2].name}/wrong.jpg"),
        ("split_identities", "'=twin"),
        ("shared_with_test", people[4].name),
    }
    assert planted <= found and len(found) <= 8
    f2c("pack", data, tmp_path / "clean", "--exclude", tmp_path / "out/exclude.csv")
    assert not any("twin" in path or "wrong" in path or "copy" in path for path in Dataset(tmp_path / "clean").paths)
    f2c("pack", data, tmp_path / "mended", "--repairs", tmp_path / "out/repairs.csv")
    owners = {path: name for path, name, _ in contents(tmp_path / "mended")}
    assert owners[f"{people[2].name}/wrong.jpg"] == people[1].name and owners["=twin/0000.jpg"] == people[3].name
    assert people[4].name not in owners.values() and f"{people[0].name}/copy.png" not in owners


@pytest.mark.parametrize("noise", [0.3, 1.0, 3.0])
def test_audit_does_not_accuse_distinct_people_however_weak_the_model(noise, tmp_path):
    rng, source = np.random.default_rng(0), Loose([b""] * 3000)
    source.labels = np.r_[np.arange(1500), np.arange(1500) % 500]
    vectors = (rng.normal(size=(1500, 32))[source.labels] + noise * rng.normal(size=(3000, 32))).astype("f4")
    data = Embedded(source, np.arange(len(vectors)), unit(vectors).astype("f4"), Scratch(tmp_path))
    assert len(split_people(data, None)) < 3 and len(split_people(data, data.threshold())) < 15
    assert len(mislabelled(data)) < 30


@pytest.mark.parametrize(("blur", "least_recall"), [(0.5, 0.95), (1.5, 0.7)])
def test_nine_in_ten_of_the_labels_that_it_calls_wrong_are_wrong(blur, least_recall, tmp_path):
    rng, source, truth = np.random.default_rng(0), Loose([b""] * 6000), np.arange(6000) % 600
    source.labels, source.names = np.where(rng.random(6000) < 0.2, rng.integers(600, size=6000), truth), range(600)
    vectors = unit(rng.normal(size=(600, 64))[truth] + blur * rng.normal(size=(6000, 64))).astype("f4")
    found = mislabelled(Embedded(source, np.arange(6000), vectors, Scratch(tmp_path)))
    wrong, suspects = source.labels != truth, [finding.suspect for finding in found]
    assert wrong[suspects].mean() > 0.85 and wrong[suspects].sum() > least_recall * wrong.sum()
    moved = [truth[finding.suspect] == source.labels[finding.other] for finding in found if finding.certain]
    assert len(moved) > 200 and np.mean(moved) > 0.95


def embedded_people(centres, people, tmp_path):
    """Five images under each label, which show the one of the `people` that it stands for."""
    source = Loose([b""] * (5 * len(people)))
    source.labels, source.names = np.arange(len(people)).repeat(5), range(len(people))
    vectors = unit(centres[people].repeat(5, 0) + 0.5 * np.random.default_rng(1).normal(size=(len(source.labels), 64)))
    return Embedded(source, np.arange(len(vectors)), vectors.astype("f4"), Scratch(tmp_path))


@pytest.mark.parametrize(("count", "twice"), [(5, 1), (8, 1), (40, 2), (600, 3), (600, 500)])
def test_people_under_two_names_are_found_however_many_they_are(count, twice, tmp_path):
    data = embedded_people(np.random.default_rng(0).normal(size=(count, 64)), np.r_[:count, :twice], tmp_path)
    pairs = {(finding.suspect // 5, finding.other // 5) for finding in split_people(data, None)}
    assert pairs == {(count + person, person) for person in range(twice)}


def test_people_whom_the_model_crowds_together_are_not_merged(tmp_path):
    centres = np.random.default_rng(0).normal(size=(600, 64))
    centres[:40] += 1.5
    data = embedded_people(centres, np.arange(600), tmp_path)
    assert not split_people(data, None) and len(split_people(data, data.threshold())) > 10
