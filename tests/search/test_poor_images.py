"""Poor images and bystanders are not enrolled, and a poor image gets no name."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from support import f2c, save

import f2c as package
from f2c.data.synth import synth
from f2c.files import read_table
from f2c.search import group_photos
from f2c.search.embeddings import read_embeddings
from f2c.search.screen import Screen

RUINS = {
    "dark": lambda image: image.point(lambda value: value // 40),
    "fog": lambda image: image.point(lambda value: value // 30 + 200),
}


@pytest.fixture(scope="module")
def office(trained, faces, tmp_path_factory):
    """Two of the staff have a ruined photograph among their five, and the visitors are ruined ones of strangers."""
    root = tmp_path_factory.mktemp("office")
    shutil.copytree(faces / "folders", root / "staff")
    synth(root / "strangers", 2, 1, seed=7, as_folders=True)
    f2c("embed", trained, faces / "folders", root / "clean")
    f2c("embed", trained, faces / "folders", root / "clean--templates", "--templates")
    for number, (kind, ruin) in enumerate(RUINS.items()):
        own = root / f"staff/s1-{number:08}"
        save(own / f"{kind}.png", ruin(Image.open(own / "0000.jpg")))
        save(root / f"visitors/{kind}.png", ruin(Image.open(root / f"strangers/s7-{number:08}/0000.jpg")))
    return root


def search(model, index, *images, threshold=()):
    return f2c("search", model, index, *images, *threshold, "--json")["results"]


@pytest.mark.parametrize("options", [[], ["--templates"]])
def test_poor_images_are_left_out_with_a_reason(trained, faces, office, tmp_path, options):
    f2c("embed", trained, office / "staff", tmp_path / "staff", *options)
    reasons = dict(read_table(tmp_path / "staff/rejected.csv", 2, 2))
    assert "looks dark" in reasons["s1-00000000/dark.png"] and "too poor" in reasons["s1-00000001/fog.png"]
    clean = read_embeddings(office / "".join(["clean", *options]))
    np.testing.assert_allclose(read_embeddings(tmp_path / "staff").vectors, clean.vectors, atol=2e-3)
    f2c("index", tmp_path / "staff", tmp_path / "index", "--calibrate", office / "clean")
    visitors = search(trained, tmp_path / "index", office / "visitors")
    assert [(found["identity"], "too poor" in found["rejected"]) for found in visitors] == [(None, True)] * 2
    staff = search(trained, tmp_path / "index", faces / "folders")
    assert sum(not found["matches"] for found in staff) <= 2 and staff[0]["identity"] == "s1-00000000"


def test_a_poor_image_is_found_among_a_few(trained, office, tmp_path):
    photos = sorted((office / "staff/s1-00000000").iterdir())[-2:]
    package.embed(trained, {"Ann": photos}, tmp_path / "Ann", templates=True)
    np.testing.assert_allclose(
        read_embeddings(tmp_path / "Ann").vectors, package.load(trained).embed(photos[0]), atol=2e-3
    )


@pytest.mark.parametrize("options", [[], ["--approximate"]])
def test_poor_entries_of_an_older_format_never_match(trained, office, tmp_path, options, capsys):
    staff, index, dark = tmp_path / "staff", tmp_path / "index", office / "visitors/dark.png"
    assert package.embed(trained, office / "staff", staff, keep_poor=True)["rows"] == 202
    manifest = json.loads((staff / "embeddings.json").read_text())
    (staff / "embeddings.json").write_text(json.dumps(manifest | {"version": 1, "screen": None}))
    f2c("index", staff, index, *options)
    query = package.load(trained).embed(dark)
    assert package.open_index(index).search(query)[0][0].path == "s1-00000000/dark.png"  # which is the danger
    assert "too poor" in search(trained, index, dark, threshold=("--threshold", 0.5))[0]["rejected"]
    assert "embed the strangers again" in capsys.readouterr().err
    f2c("index", index, "--calibrate", office / "clean")
    assert "'s1-00000000/dark.png'" in capsys.readouterr().err
    assert all(not match.path.endswith(".png") for match in package.open_index(index).search(query, 3)[0])


def test_a_poor_image_that_is_added_alone_never_matches(trained, office, tmp_path, capsys):
    f2c("index", office / "clean--templates", tmp_path / "index")
    dark, before = office / "visitors/dark.png", package.open_index(tmp_path / "index").vectors_of(np.arange(40))
    for name in ("Ann", "s1-00000005"):
        package.embed(trained, {name: dark}, tmp_path / name)
        f2c("index", tmp_path / name, tmp_path / "index", "--add")
        assert "too poor" in capsys.readouterr().err
    index = package.open_index(tmp_path / "index")
    assert index.search(package.load(trained).embed(dark))[0][0].score < 0.9
    np.testing.assert_array_equal(index.vectors_of(np.arange(40)), before)


@pytest.mark.parametrize("offset", [0, 0.2])
def test_limits_follow_the_ordinary_images_though_many_are_poor(offset):
    def images(count, nearness):
        vectors = rng.normal(size=(count, 100)) / 10 + nearness * np.eye(100)[0]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    rng = np.random.default_rng(0)
    rough = Screen(["blurred", "dark"], np.eye(100)[:2], np.ones(2), np.ones(2), 0.1, 0)
    screen = rough.fitted(np.concatenate([images(200, offset), images(150, 1.5)]))
    assert len(screen.faults(images(5000, offset))) < 10 and len(screen.faults(images(500, 1.0))) > 495


def screened(people, limit, doubt):
    """An index of embeddings whose first dimension is that of a blurred image."""
    index = package.build_index(None, people)
    index.use_screen(Screen(["blurred"], np.eye(3)[:1], np.array([limit]), np.array([doubt]), 0.1, 100), "none")
    return index


def test_a_template_is_as_poor_as_its_images():
    """Both templates point straight at the blurred point, but Ann's images are far from it."""
    index = screened({"Ann": np.array([[0.3, 0.95, 0], [0.3, -0.95, 0]]), "Bo": np.eye(3)[[0, 0]]}, 0.4, 0.2)
    assert index.poor == {1}


def test_a_slightly_poor_image_needs_a_stronger_match():
    """Each of these has a cosine of 0.5 or more with the one entry, which is a little blurred too."""
    blurred, ann, other = np.eye(3, dtype="f4")
    entry = 0.38 * blurred + 0.925 * ann
    index = screened({"Ann": entry}, 0.4, 0.2)
    sharp, doubtful = 0.55 * ann + 0.835 * other, 0.35 * blurred + 0.41 * ann + 0.842 * other
    judged = index.identify(None, [sharp, doubtful, entry], 0.5)
    assert [each.get("identity") for each in judged] == ["Ann", None, "Ann"]
    assert judged[1]["matches"][0]["score"] > 0.5 and "weak a match" in judged[1]["rejected"]
    assert "weak a match" in index.verify(None, doubtful, entry, 0.5)["rejected"]


def test_each_photograph_gives_the_face_that_the_others_show():
    ann, bo, cy, di = np.eye(4)
    photographs = [("Ann", [bo, ann]), ("Ann", [ann]), ("Ann", [ann, cy]), ("Bo", [cy, di]), ("Cy", [cy])]
    labels = np.unique([name for name, _ in photographs], return_inverse=True)[1]
    batches = [(np.full(len(found), row), np.array(found)) for row, (_, found) in enumerate(photographs)]
    rejected, kept = {}, []
    for block in group_photos.by_person(batches, labels):
        kept += block[1][group_photos.own_faces(block, labels, (), rejected)].tolist()
    np.testing.assert_array_equal(kept, [ann, ann, ann, cy])
    assert list(rejected) == [3] and "several faces" in str(rejected[3])
