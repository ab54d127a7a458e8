"""Lists of pairs as people write them, and the accuracy that they give."""

import pickle

import numpy as np
import pytest

import f2c
from f2c.errors import UserError
from f2c.evaluation.protocols.insightface_bin import read_bin
from f2c.evaluation.protocols.listed import _read_templates
from f2c.evaluation.protocols.pair_lists import read_pairs

PAIRS = [(f"p{i // 2}/a{i}.jpg", f"p{i // 2 + i % 2}/b{i}.jpg", i % 2 == 0) for i in range(20)]


def listed(path):
    pairs = read_pairs(path)
    return [(pairs.entries[a], pairs.entries[b], same) for (a, b), same in zip(pairs.sides, pairs.same, strict=True)]


@pytest.mark.parametrize("flags", [("0", "1"), ("-1", "1"), ("no", "Yes"), ("False", "True"), ("0.0", "1.0")])
@pytest.mark.parametrize(
    ("header", "line", "extension"),
    [
        ("", "{a} {b} {flag}", ".jpg"),
        ("", "{flag} {a} {b}", ".jpg"),
        ("", "{flag}\t{a}\t{b}", ""),
        (",a,b,same\n", "{row},{a},{b},{flag}", ".jpg"),
        (",0,1,2\n", "{row},{a},{b},{flag}", ""),
        ("Pairs for 2027\nid;same;left;right\n", "{row};{flag};{a};{b}", ".jpg"),
    ],
)
def test_columns_and_flags(tmp_path, header, line, extension, flags):
    pairs = [(a[:-4] + extension, b[:-4] + extension, same) for a, b, same in PAIRS]
    lines = [line.format(row=row, a=a, b=b, flag=flags[same]) for row, (a, b, same) in enumerate(pairs)]
    (tmp_path / "pairs.csv").write_text(header + "\n".join(lines))
    assert listed(tmp_path / "pairs.csv") == pairs


@pytest.mark.parametrize(
    "content",
    [
        "Ann 1 2x\n" + "Bo 1 2\nBo 1 Cy 2\n" * 5,
        "Ann 1\n" + "Bo 1 2\nBo 1 Cy 2\n" * 5,
        "Ann/1 Ann/2 l\n" + "Bo/1 Bo/2 1\nBo/1 Cy/2 0\n" * 5,
        "11 12 2\n" + "21 22 1\n21 32 0\n" * 5,
        "a.jpg b.jpg\n" + "c.jpg d.jpg 1\nc.jpg e.jpg 0\n" * 5,
    ],
)
def test_a_typo_in_the_first_row_is_not_a_heading(tmp_path, content):
    (tmp_path / "pairs.txt").write_text(content)
    with pytest.raises(UserError, match="line 1: "):
        read_pairs(tmp_path / "pairs.txt")


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize(
    "flags",
    [
        [1, -1, 1, -1],
        [1.0, 0.0, 1.0, 0.0],
        *(np.array([1, -1, 1, -1], kind) for kind in ("i8", ">i4", "f4")),
        list(np.array([1, -1, 1, -1])),
    ],
    ids=repr,
)
def test_bin_flags(tmp_path, flags, protocol):
    (tmp_path / "x.bin").write_bytes(pickle.dumps(([b"image"] * 8, flags), protocol))
    assert read_bin(tmp_path / "x.bin")[1].tolist() == [True, False, True, False]


def scored(tmp_path, embeddings, rows):
    (tmp_path / "pairs.txt").write_text("".join(f"{a} {b} {int(same)}\n" for a, b, same in rows))
    return f2c.evaluate(embeddings, range(len(embeddings)), pairs=tmp_path / "pairs.txt")


def test_accuracy_is_the_same_with_the_positives_first(tmp_path):
    rng = np.random.default_rng(0)
    embeddings = rng.normal(size=(400, 8)) + np.repeat(rng.normal(size=(200, 8)), 2, 0)
    mixed = [row for i in range(0, 400, 2) for row in ((i, i + 1, True), (i, (i + 3) % 400, False))]
    first, second = (scored(tmp_path, embeddings, rows) for rows in (mixed, sorted(mixed, key=lambda row: not row[2])))
    assert 0.6 < first["accuracy"] == second["accuracy"] < 0.9
    assert "accuracy" not in scored(tmp_path, embeddings, mixed[::2])


@pytest.mark.parametrize("genuine", [5, 195])
def test_a_threshold_at_chance_is_still_a_cosine(tmp_path, genuine):
    embeddings = np.random.default_rng(0).normal(size=(400, 2))
    metrics = scored(tmp_path, embeddings, [(2 * i, 2 * i + 1, i < genuine) for i in range(200)])
    assert -1 <= metrics["accuracy_threshold"] <= 1 and metrics["accuracy"] > 0.96


def test_templates_by_their_header_and_rows_that_must_not_vanish(tmp_path):
    path = tmp_path / "list.csv"
    path.write_text("Media,note,template_id,file\n5,x,11,a/1.jpg\n6,,12,b/1.jpg\n")
    assert _read_templates(path) == [("a/1.jpg", "11", "5"), ("b/1.jpg", "12", "6")]
    path.write_text("a/1.jpg,11,5\na/2.jpg,,5\n")
    with pytest.raises(UserError, match="line 2"):
        _read_templates(path)
    path.write_text("0,a.jpg,b.jpg,1\n#REF!,a.jpg,c.jpg,0\n# a comment\n2,a.jpg,d.jpg,0\n")
    assert len(listed(path)) == 3
