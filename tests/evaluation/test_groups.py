"""Each group's error rates, and who is missed in a search, against float64 loops over the pairs."""

from itertools import combinations, product

import numpy as np
import pytest
import torch
from support import f2c, refused

import f2c as package
from f2c.data.store.views import Loose
from f2c.evaluation.groups import group_rates, read_groups
from f2c.evaluation.protocols import all_pairs, identification

NAMES = [f"Person {number % 26:02}" for number in range(104)]
GROUP = {name: "ab"[int(name[-2:]) % 2] for name in NAMES[:24]}  # the last two people have none


@pytest.fixture
def embeddings():
    """Group b's people are more alike."""
    rng, people = np.random.default_rng(0), np.arange(104) % 26
    vectors = rng.normal(size=(26, 12))[people] + 0.7 * rng.normal(size=(104, 12)) + 0.8 * (people % 2)[:, None]
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.fixture
def table(tmp_path):
    (tmp_path / "groups.csv").write_text("".join(f"{name},{group}\n" for name, group in GROUP.items()))
    return tmp_path / "groups.csv"


def check(found, vectors, pairs):
    scored = [(NAMES[i], NAMES[j], float(vectors[i] @ vectors[j])) for i, j in pairs]
    impostors = sorted((score for a, b, score in scored if a != b), reverse=True)
    highest_refused = impostors[len(impostors) // 10]
    assert (found["far"], found["threshold"]) == ("1e-1", pytest.approx(highest_refused, abs=1e-6))
    for group, (name, same) in product("ab", (("fmr", False), ("fnmr", True))):
        own = [
            (a, b, (score > highest_refused) != same)
            for a, b, score in scored
            if GROUP.get(a) == GROUP.get(b) == group and (a == b) == same
        ]
        people = {person for pair in own for person in pair[:2]}
        without = [np.mean([wrong for a, b, wrong in own if person not in (a, b)]) for person in people]
        rates = found["rates"][group]
        assert rates["genuine_pairs" if same else "impostor_pairs"] == len(own)
        assert rates[name] == pytest.approx(np.mean([wrong for *_, wrong in own]))
        assert rates[f"{name}_standard_error"] == pytest.approx(np.sqrt((len(people) - 1) * np.var(without)))
    assert found["rates"]["b"]["fmr"] > 2 * found["rates"]["a"]["fmr"]


def test_all_pairs(embeddings, table, monkeypatch, capsys):
    monkeypatch.setattr(all_pairs, "TILE", 30)
    metrics = package.evaluate(embeddings, NAMES, groups=table, far=0.1)
    check(metrics["groups"], embeddings, combinations(range(104), 2))
    assert metrics["groups"]["ungrouped_identities"] == 2 and "'Person 24'" in capsys.readouterr().err
    assert package.evaluate(embeddings, NAMES, groups=table)["groups"]["far"] == "1e-3"

    scores, same = embeddings @ embeddings.T - 9 * np.eye(104), np.equal.outer(NAMES, NAMES)
    own, others = np.where(same, scores, -9).max(1), np.where(same, -9, scores).max(1)
    threshold = np.sort(others)[-11]
    assert metrics["fnir_at_fpir_1e-1"] == pytest.approx(np.mean((own <= threshold) | (own <= others)))


def test_listed_pairs(embeddings, table, tmp_path):
    pairs = list(combinations(range(10, 104), 2))[::2]
    (tmp_path / "pairs.txt").write_text("".join(f"{i}.jpg {j}.jpg {int(NAMES[i] == NAMES[j])}\n" for i, j in pairs))
    metrics = package.evaluate(embeddings, NAMES, pairs=tmp_path / "pairs.txt", groups=table, far=0.1)
    check(metrics["groups"], embeddings, pairs)


def test_a_gallery_with_an_image_left_out(embeddings, table):
    images, given = Loose(NAMES, NAMES), torch.tensor(embeddings).float()
    given[3] = torch.nan
    result = identification.identify(given, labels=images.labels, probes=60)
    pairs = product(set(range(60)) - {3}, range(60, 104))
    check(group_rates(result, read_groups(table, images), 0.1), embeddings, pairs)


@pytest.mark.parametrize(
    "text",
    [
        "Our staff\n\nidentity;group\nann_lee;Young, tall\n7;old\nBo;Old\nNobody;old\n",
        'Group,Age,Name\n"Young, tall",20,Ann Lee\nold,70,007\nold,71,Bo\n',
        '"Ann Lee" "Young, tall"\n7.0 old\nstaff/Bo old\n',
    ],
)
def test_tables_as_people_write_them(tmp_path, text):
    (tmp_path / "groups").write_text(text)
    names = ["staff/Ann Lee", "staff/007", "staff/Bo"]
    groups = read_groups(tmp_path / "groups", Loose(names, names))
    assert [groups.names[number] for number in groups.of_image] == ["Young, tall", "old", "old"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Ann Lee,a\nAnn Lee,b\n", "line 2: 'Ann Lee' is in both"),
        ("Ann Lee a\n", "Put a comma"),
        ("Ann Lee,a,20\n", "names the columns"),
        ("07,a\n", "line 1: '07' could be '007' or '7'"),
        ("a,Ann Lee\n", "no group to any"),
    ],
)
def test_a_table_that_cannot_be_read_one_way(tmp_path, text, message):
    (tmp_path / "groups").write_text(text)
    names = ["Ann Lee", "7", "007"]
    with pytest.raises(package.UserError, match=message):
        read_groups(tmp_path / "groups", Loose(names, names))


def test_the_command_and_its_report(trained, faces, tmp_path):
    (tmp_path / "groups.csv").write_text("".join(f"s1-{n:08},{'<b>' if n % 2 else 'even'}\n" for n in range(40)))
    command = ["eval", trained, faces / "val", "--groups", tmp_path / "groups.csv"]
    printed = f2c(*command, "--report", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;" in page and "<td><b>" not in page
    for shown in ("false non-matches", "of 4,750", "of 200", "enrolled people missed"):
        assert shown in printed and shown in page
    assert "1e-1, 1e-2, 1e-3, 1e-4" in refused(*command, "--far", 1e-6)
    assert "Distractors" in refused(*command, "--distractors", faces / "folders")
