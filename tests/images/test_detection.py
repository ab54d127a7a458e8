"""Finding faces with the real YuNet, in scenes made of ORL's portraits."""

import functools
import http.server
import io
import tarfile
import threading

import cv2
import numpy as np
import pytest
import torch.nn.functional as F
from PIL import Image
from support import contents, f2c, people, refused, save

import f2c as package
from f2c.files import read_table
from f2c.images import yunet
from f2c.images.align import TEMPLATE
from f2c.images.decode import Photo, decode
from f2c.images.detect import find_faces
from f2c.images.preprocess import Preprocess
from f2c.models.embedder import Embedder

ALIGNED = Preprocess((112, 112), aligned=True)


@pytest.fixture(scope="module")
def portraits(real_data):
    """One each of six people, 92 wide and 112 high."""
    with tarfile.open(real_data / "data/orl.tar.xz") as archive:
        files = [archive.extractfile(entry).read() for entry in archive if entry.name.endswith(".pgm")][::70]
    return [Image.open(io.BytesIO(data)).convert("RGB") for data in files]


def scene(size, *placed):
    """Each of `placed` is a portrait, its width, and where its centre goes as shares of the scene."""
    canvas = Image.new("RGB", size, (70, 70, 70))
    for portrait, width, x, y in placed:
        face = portrait.resize((width, round(width * 112 / 92)), Image.Resampling.BICUBIC)
        canvas.paste(face, (round(x * size[0] - face.width / 2), round(y * size[1] - face.height / 2)))
    return canvas


def likeness(first, second):
    """The best correlation of their middles within a few pixels' shift, which is how far landmarks wander."""
    return cv2.matchTemplate(first[32:106, 26:86], second[38:100, 32:80], cv2.TM_CCOEFF_NORMED).max()


def crop_of(portrait):
    return ALIGNED.faces(scene((250, 250), (portrait, 120, 0.5, 0.5)))[0].pixels


@pytest.mark.parametrize(
    ("size", "width", "place"),
    [
        ((8000, 6000), 3000, 0.5),
        ((4000, 1500), 45, 0.8),
        ((1600, 1200), 40, 0.3),
        ((700, 850), 800, 0.5),
        ((64, 70), 70, 0.5),
    ],
    ids=["48 megapixels", "tiny in a panorama", "small", "tight", "tight and tiny"],
)
def test_any_photograph_gives_the_same_aligned_face(detector, portraits, tmp_path, size, width, place):
    path = save(tmp_path / "photo.jpg", scene(size, (portraits[0], width, place, place)))
    (crop,) = ALIGNED.faces(path.read_bytes())
    assert likeness(crop.pixels, crop_of(portraits[0])) > 0.75 > likeness(crop.pixels, crop_of(portraits[2]))
    assert crop.box[0] < place * size[0] < crop.box[2] and crop.box[1] < place * size[1] < crop.box[3]
    assert (
        np.abs(find_faces(Photo(np.pad(crop.pixels, ((40, 40), (40, 40), (0, 0)))))[0].points - 40 - TEMPLATE).mean()
        < 4
    )


@pytest.mark.parametrize("degrees", [90, 180, 270])
@pytest.mark.parametrize(("size", "width"), [((300, 200), 100), ((1400, 1000), 700)])
def test_a_turned_photograph_is_set_upright(detector, portraits, degrees, size, width):
    for portrait in portraits[:2]:
        photo = scene(size, (portrait, width, 0.4, 0.5))
        (upright,), (crop,) = (ALIGNED.faces(photo.rotate(angle, expand=True)) for angle in (0, degrees))
        assert likeness(crop.pixels, upright.pixels) > 0.9
        mask = Image.new("1", size)
        mask.paste(1, upright.box)
        assert np.abs(np.subtract(crop.box, mask.rotate(degrees, expand=True).getbbox())).max() < width / 10


def test_packing_takes_the_main_face_or_says_why_not(detector, portraits, tmp_path):
    ann, bo = portraits[:2]
    exif = Image.Exif()
    exif[0x0112] = 6
    save(tmp_path / "in/ann/bystander.jpg", scene((600, 400), (ann, 110, 0.5, 0.5), (bo, 130, 0.88, 0.4)))
    save(tmp_path / "in/ann/sideways.jpg", scene((300, 400), (ann, 150, 0.4, 0.6)).rotate(90, expand=True), exif=exif)
    save(tmp_path / "in/ann/twins.jpg", scene((600, 400), (ann, 120, 0.3, 0.5), (ann, 120, 0.7, 0.5)))
    save(tmp_path / "in/ann/behind.jpg", scene((400, 260), (ann, 100, 0.2, 0.5), (bo, 150, 0.62, 0.5)))
    save(tmp_path / "in/bo/crop.jpg", Image.fromarray(crop_of(bo)))
    save(tmp_path / "in/bo/wall.jpg", scene((600, 400)))
    f2c("pack", tmp_path / "in", tmp_path / "out", "--detect")
    (_, _, first), (_, _, second), (_, _, crop) = contents(tmp_path / "out")
    assert min(likeness(decode(data), crop_of(ann)) for data in (first, second)) > 0.75
    assert crop == (tmp_path / "in/bo/crop.jpg").read_bytes() and f2c("info", tmp_path / "out", "--json")["aligned"]
    reasons = dict(read_table(tmp_path / "out/rejected.csv", 3, 2))
    assert "equally likely" in reasons["ann/behind.jpg"]
    assert "equally likely" in reasons["ann/twins.jpg"] and "no face" in reasons["bo/wall.jpg"]

    save(tmp_path / "new/cy/1.jpg", scene((300, 300), (portraits[2], 100, 0.5, 0.5)))
    f2c("pack", tmp_path / "out", tmp_path / "new", tmp_path / "out", "--detect", "--overwrite")
    assert people(tmp_path / "out") == {"ann": 2, "bo": 1, "cy": 1} and contents(tmp_path / "out")[0][2] == first


@pytest.mark.parametrize("size", [(112, 112), (96, 112)])
def test_a_scene_of_a_crops_size_is_searched_too(detector, portraits, tmp_path, size):
    save(tmp_path / "in/ann/small.png", scene(size, (portraits[0], 56, 0.4, 0.45)))
    save(tmp_path / "in/ann/wall.png", scene(size))
    f2c("pack", tmp_path / "in", tmp_path / "out", "--detect", "--workers", 1)
    ((_, _, face),) = contents(tmp_path / "out")
    assert likeness(decode(face), crop_of(portraits[0])) > 0.75
    assert read_table(tmp_path / "out/rejected.csv", 1, 2) == [("ann/wall.png", "no face was found")]


def test_every_route_aligns_each_image_on_its_own(detector, aligned_model, portraits, tmp_path, capsys):
    for number, portrait in enumerate(portraits[:3]):
        save(tmp_path / f"in/p{number}/crop.png", Image.fromarray(crop_of(portrait)))
        save(tmp_path / f"in/p{number}/whole.png", scene((250, 250), (portrait, 120, 0.5, 0.5)))
    wall = save(tmp_path / "in/p2/xyz.png", scene((250, 250)))
    model, paths = package.load(aligned_model), sorted(tmp_path.glob("in/*/*.png"))
    vectors, rejected = model.try_embed(paths)
    assert rejected == {6: "no face was found"}
    np.testing.assert_allclose(vectors[0::2], vectors[1::2], atol=1e-4)
    with pytest.raises(package.UserError, match=r"xyz\.png: no face"):
        model.embed(paths)

    f2c("embed", aligned_model, tmp_path / "in", tmp_path / "embedded")
    np.testing.assert_allclose(np.load(tmp_path / "embedded/embeddings.npy"), vectors, atol=1e-4)
    assert f2c("eval", aligned_model, tmp_path / "in", "--json").items() >= {"rank1": 1, "rejected": 1}.items()
    lines = [f"p{a}/crop.png p{b}/whole.png {int(a == b)}\n" for a in range(3) for b in range(3)]
    (tmp_path / "pairs.txt").write_text("".join(lines) + "p2/crop.png p2/xyz.png 1\n")
    listed = f2c("eval", aligned_model, tmp_path / "in", "--pairs", tmp_path / "pairs.txt", "--json")
    assert (listed["genuine_pairs"], listed["rejected"]) == (3, 1) and "p2/xyz.png: no face" in capsys.readouterr().err
    among = f2c("eval", aligned_model, tmp_path / "in", "--distractors", tmp_path / "in/p2", "--json")
    assert (among["probes"], among["distractors"]) == (6, 2)
    assert f2c("audit", aligned_model, tmp_path / "in", "--out", tmp_path / "audit", "--json")["duplicates"] == 3

    f2c("index", tmp_path / "embedded", tmp_path / "index")
    placed = [(portraits[1], 400, 0.5, 0.5), (portraits[0], 200, 0.2, 0.4), (portraits[2], 60, 0.9, 0.2)]
    group = save(tmp_path / "group.jpg", scene((4000, 3000), *placed))
    found = f2c("search", aligned_model, tmp_path / "index", paths[0], wall, group, "--threshold", 0.5, "--json")
    assert [result["identity"] for result in found["results"]] == ["p0", None, "p1", "p0", "p2"]
    assert found["results"][1]["rejected"] == "no face was found"
    for result, (_, width, x, y) in zip(found["results"][2:], placed, strict=True):
        assert np.abs(np.reshape(result["box"], (2, 2)).mean(0) - [4000 * x, 3000 * y]).max() < width / 4


def test_a_bystander_is_not_enrolled(detector, portraits, tmp_path):
    ann, bo, cy = portraits[:3]
    alone, in_front = (
        scene((250, 250), (ann, 120, 0.5, 0.5)),
        scene((400, 260), (ann, 100, 0.2, 0.5), (bo, 150, 0.5, 0.5)),
    )
    far_behind = scene((400, 260), (cy, 150, 0.5, 0.5), (bo, 50, 0.1, 0.3))
    photos = {"Ann": [in_front, alone], "Bo": [in_front] * 2, "Cy": far_behind}
    model = Embedder(
        lambda faces: F.layer_norm(faces[:, 0, 10:28, 8:24].flatten(1), [288]), Preprocess((32, 32), True), ""
    )
    package.embed(model, photos, tmp_path / "out", keep_poor=True)
    known = model.embed([alone, in_front, far_behind])  # by their main faces
    assert (np.load(tmp_path / "out/embeddings.npy") @ known.T).argmax(1).tolist() == [0, 0, 2]
    assert all("several faces" in reason for _, reason in read_table(tmp_path / "out/rejected.csv", 2, 2))


def test_a_face_that_the_edge_cuts_off_does_not_spoil_the_others(portraits):
    points = np.stack([TEMPLATE + 60, TEMPLATE + np.array([215, 60])])
    assert len(ALIGNED.faces(scene((250, 250), (portraits[0], 120, 0.5, 0.5)), points, "every")) == 1


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in on loopback. It serves the file that this yields, and lists the requests."""
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    file = tmp_path / "hub/opencv/face_detection_yunet/resolve/main" / yunet.FILE_NAME
    file.parent.mkdir(parents=True)
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path / "hub")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        yield file, requests
        server.shutdown()


def test_the_weights_are_fetched_once_and_checked(detector, hub, portraits, tmp_path, monkeypatch):
    monkeypatch.delenv("F2C_DETECTOR")
    (file, requests), arguments = hub, ["pack", tmp_path / "in", tmp_path / "out", "--detect", "--overwrite"]
    save(tmp_path / "in/ann/1.jpg", scene((250, 250), (portraits[0], 120, 0.5, 0.5)))
    assert "set F2C_DETECTOR" in refused(*arguments)
    file.write_bytes(detector.read_bytes() + b"changed")
    assert "SHA256" in refused(*arguments) and not list(tmp_path.glob("cache/*/*"))
    file.write_bytes(detector.read_bytes())
    assert "1 images" in f2c(*arguments)
    requests.clear()
    yunet._download.cache_clear()
    assert "1 images" in f2c(*arguments) and not requests
    monkeypatch.setenv("F2C_DETECTOR", str(tmp_path / "in/ann/1.jpg"))
    assert "is not YuNet's weights" in refused(*arguments)
