"""Landmarks files, and one geometry by every route."""

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from support import contents, f2c, people, picture, refused, save, tiny_run

import f2c as package
from f2c.data import alignment
from f2c.data.store.dataset import Dataset
from f2c.data.synth import synth
from f2c.files import read_table
from f2c.images.align import TEMPLATE, align, similarity
from f2c.images.decode import decode
from f2c.training.assembly import build, model_spec, open_corpus
from f2c.training.config import load_config

POINTS = np.array([[69, 111], [108, 111], [88, 136], [72, 152], [105, 152]])
PHOTOS = ["p0/0.jpg", "p0/1.jpg", "p1/2.jpg", "p1/3.jpg"]


def spelt(points, separator=" "):
    return separator.join(map(str, np.ravel(points)))


@pytest.fixture
def photos(tmp_path):
    for seed, path in enumerate(PHOTOS):
        save(tmp_path / "in" / path, picture(178, 218, seed))
    (tmp_path / "plain.txt").write_text("".join(f"{path} {spelt(POINTS)}\n" for path in PHOTOS))
    return tmp_path / "in"


@pytest.mark.parametrize("corner", [(-150, -150), (400, 200), (800, 550)])
def test_a_face_anywhere_in_a_large_photograph(corner):
    y, x = np.mgrid[:750, :1000].astype("f4")
    photo = (127 + 127 * np.sin(np.dstack([x / 40, y / 40, (x + y) / 60]))).astype("u1")
    points = TEMPLATE @ np.array([[0.8, 0.6], [-0.6, 0.8]]) * 3 + corner + [150, 0]
    direct = cv2.warpAffine(photo, similarity(points, TEMPLATE), (112, 112))
    assert direct.any() and np.abs(align(photo, points, (112, 112)).astype(int) - direct).mean() < 1.5


@pytest.mark.parametrize("number", ["1e6", "-2e6", "nan", "inf"])
def test_a_landmark_beyond_any_image_is_refused(number):
    with pytest.raises(ValueError):
        alignment.parse_points([*["50"] * 9, number])


def test_similarity_is_the_least_squares_fit():
    points = np.random.default_rng(0).uniform(0, 250, (5, 2))
    rows = [row for x, y in points for row in ([x, -y, 1, 0], [y, x, 0, 1])]
    a, b, tx, ty = np.linalg.lstsq(rows, TEMPLATE.ravel())[0]
    np.testing.assert_allclose(similarity(points, TEMPLATE), [[a, -b, tx], [b, a, ty]])


@pytest.mark.parametrize(("size", "left", "zoom"), [("112", 0, 1.5), ("112x96", 8, 1.5), ("112", 0, 5)])
def test_landmarks_land_on_the_template(tmp_path, size, left, zoom):
    points = TEMPLATE @ np.array([[0.8, 0.6], [-0.6, 0.8]]) * zoom + [70 * zoom, 10]
    canvas = np.zeros((int(200 * zoom), int(200 * zoom), 3), np.uint8)
    ys, xs = np.indices(canvas.shape[:2])
    for x, y in points:
        canvas[np.hypot(xs - x, ys - y) < 3 * zoom] = 255
    for name in ("a/my face.png", "a/unlisted.png"):
        save(tmp_path / "in" / name, Image.fromarray(canvas))
    (tmp_path / "points.txt").write_text("a/my face.png " + " ".join(map(str, points.ravel())))
    f2c("pack", tmp_path / "in", tmp_path / "out", "--size", size, "--landmarks", tmp_path / "points.txt")
    data = Dataset(tmp_path / "out")
    assert data.manifest["aligned"] and data.manifest["rejected"] == 1
    face = decode(data.read(0))[:, :, 0].astype(float)
    ys, xs = np.indices(face.shape)
    for x, y in TEMPLATE - [left, 0]:
        dot = face * (np.hypot(xs - x, ys - y) < 8)
        assert np.hypot((dot * xs).sum() / dot.sum() - x, (dot * ys).sum() / dot.sum() - y) < 0.25


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("", f"{{path}} {spelt(POINTS.T)}"),
        ("", f"{{path}} {spelt(POINTS[[1, 0, 2, 4, 3]])}"),
        ("", f"{{path}}\t7\t{spelt(POINTS, chr(9))}"),
        ("", f"{{path}} 50 70 80 100 {spelt(POINTS)} 0.99"),
        ("", f"0\t{{path}}\t7\t50\t70\t130\t170\t{spelt(POINTS.T, chr(9))}"),
        ("", f"{{stem}} {spelt(POINTS)}"),
        ("", f"{{stem}}.png {spelt(POINTS)}"),
        ("", f"in/{{path}} {spelt(POINTS)}"),
        ("", f"/in/{{path}} {spelt(POINTS)}"),
        ("", f"\\{{path}} {spelt(POINTS)}"),
        ("4\nlefteye_x lefteye_y righteye_x righteye_y nose_x nose_y a b c d\n", f"{{path}} {spelt(POINTS)}"),
        ("file;Y1;Y2;Y3;Y4;Y5;X1;X2;X3;X4;X5;comment\n", f"{{path}};{spelt(POINTS.T[::-1], ',0;')};note"),
        ("", f"{{path}} {spelt(POINTS)}\n{{path}} {spelt(POINTS * 0.4 + [130, -20])}"),
        ("", f"{{path}} {spelt(POINTS * 0.4 + [130, -20])}\n{{path}} {spelt(POINTS)}\n{{path}} {spelt(POINTS)}"),
    ],
)
def test_landmarks_as_tools_write_them(photos, tmp_path, header, line):
    (tmp_path / "other.txt").write_text(header + "".join(line.format(path=p, stem=p[:-4]) + "\n" for p in PHOTOS))
    for name in ("plain", "other"):
        f2c("pack", photos, tmp_path / name, "--landmarks", tmp_path / f"{name}.txt", "--workers", 1)
    assert contents(tmp_path / "other") == contents(tmp_path / "plain")
    assert people(tmp_path / "other") == {"p0": 2, "p1": 2}


def test_points_that_are_no_face_or_are_outside_the_image(photos, tmp_path):
    (tmp_path / "bad.txt").write_text(f"{PHOTOS[0]} {spelt(POINTS[[2, 3, 0, 4, 1]])}")
    assert "do not form faces" in refused("pack", photos, tmp_path / "out", "--landmarks", tmp_path / "bad.txt")
    (tmp_path / "far.txt").write_text(
        "".join(f"{path} {spelt(POINTS * (1 + i % 2))}\n" for i, path in enumerate(PHOTOS))
    )
    f2c("pack", photos, tmp_path / "out", "--landmarks", tmp_path / "far.txt")
    rejected = dict(read_table(tmp_path / "out/rejected.csv", 2, 2))
    assert list(rejected) == PHOTOS[1::2] and all("outside the image" in reason for reason in rejected.values())


def test_a_dataset_that_was_resized_or_aligned_takes_no_landmarks(aligned_model, photos, tmp_path):
    points = ["--landmarks", tmp_path / "plain.txt"]
    for name, options in (("resized", ["--size", 112]), ("aligned", points)):
        f2c("pack", photos, tmp_path / name, *options)
        assert f"was {name}" in refused("pack", tmp_path / name, tmp_path / "again", *points)
        assert f"was {name}" in refused("eval", aligned_model, tmp_path / name, *points)
    f2c("pack", tmp_path / "resized", tmp_path / "copy")
    for name in ("resized", "copy"):
        assert "only resized" in refused("eval", aligned_model, tmp_path / name)
    f2c("eval", aligned_model, tmp_path / "resized", "--landmarks", "none")
    f2c("pack", photos, tmp_path / "whole")
    assert f2c("eval", aligned_model, tmp_path / "whole", *points) == f2c("eval", aligned_model, photos, *points)
    assert "--detect" in refused("pack", tmp_path / "aligned", photos, tmp_path / "mixed")


def test_a_narrow_model_sees_one_geometry_in_training_and_in_use(faces, photos, tmp_path):
    f2c("pack", photos, tmp_path / "square", "--landmarks", tmp_path / "plain.txt")
    f2c("pack", tmp_path / "square", tmp_path / "narrow", "--size", "112x96")
    changes = [f"data.train={tmp_path / 'square'}", "data.size=112x96", "train.batch_size=2", "train.images=2"]
    config = load_config("demo", changes)
    corpus = open_corpus(config)
    loader = build(config, corpus, model_spec(config, corpus), torch.device("cpu"))[1]
    f2c(*tiny_run(faces, tmp_path / "run", *changes))
    preprocess = package.load(tmp_path / "run").preprocess
    expected = align(decode((photos / PHOTOS[0]).read_bytes()), POINTS, (112, 96)).astype(int)
    routes = [
        corpus.load(np.array([0]), loader.preprocess)[0],
        preprocess.frame(corpus.datasets[0].read(0)),
        preprocess.faces((photos / PHOTOS[0]).read_bytes(), POINTS[None])[0].pixels,
        Dataset(tmp_path / "narrow")[0][0],
    ]
    assert max(np.abs(pixels - expected).mean() for pixels in routes) < 1.5


def test_face_crops_are_known_as_aligned_whatever_they_come_in(tmp_path):
    for side, aligned in ((112, True), (100, False)):
        synth(tmp_path / f"in{side}", 2, 2, size=side, as_folders=True)
        for size in (None, 32):
            assert (
                package.pack(tmp_path / f"in{side}", tmp_path / "out", size=size, overwrite=True).manifest["aligned"]
                is aligned
            )
    assert package.pack(tmp_path / "in100", tmp_path / "told", landmarks="none").manifest["aligned"]


def test_landmarks_serve_every_command(aligned_model, photos, tmp_path):
    points = tmp_path / "plain.txt"
    assert "F2C_DETECTOR" in refused("embed", aligned_model, photos, tmp_path / "a")
    f2c("embed", aligned_model, photos, tmp_path / "a", "--landmarks", points)
    f2c("pack", photos, tmp_path / "packed", "--landmarks", points)
    by_name = {name: sorted((photos / name).iterdir()) for name in ("p0", "p1")}
    given = package.pack(by_name, tmp_path / "given", landmarks=points, workers=1)
    assert [image for *_, image in contents(given.path)] == [image for *_, image in contents(tmp_path / "packed")]
    f2c("embed", aligned_model, tmp_path / "packed", tmp_path / "b")
    one_person = ("embed", aligned_model, photos / "p1", "--identity-depth", 0)
    f2c(*one_person, tmp_path / "c", "--landmarks", points)  # its paths start above this folder
    a, b, c = (np.load(tmp_path / name / "embeddings.npy") for name in "abc")
    assert np.vecdot(a, b).min() > 0.99
    np.testing.assert_allclose(c, a[2:], atol=1e-4)
    np.testing.assert_allclose(package.load(aligned_model).embed([photos / p for p in PHOTOS], points), a, atol=1e-4)

    f2c("index", tmp_path / "a", tmp_path / "index")
    crop = save(tmp_path / "crop.png", Image.fromarray(Dataset(tmp_path / "packed")[3][0]))
    found = f2c("search", aligned_model, tmp_path / "index", crop, photos, "--landmarks", points, "--json")["results"]
    assert [result["matches"][0]["path"] for result in found] == [PHOTOS[3], *PHOTOS]
    (tmp_path / "absolute").write_text("".join(f"{photos / path} {spelt(POINTS)}\n" for path in PHOTOS[:2]))
    assert "2 images of 1" in f2c("pack", photos, tmp_path / "d", "--landmarks", tmp_path / "absolute")
    assert "Add a line" in refused(*one_person, tmp_path / "e", "--landmarks", tmp_path / "absolute")
