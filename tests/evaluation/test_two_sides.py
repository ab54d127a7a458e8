"""Cameras, junk and distractors in a gallery, and a gallery that another model embeds, against plain loops."""

import numpy as np
import pytest
import torch
from PIL import Image
from support import save

import f2c
from f2c.evaluation.protocols.all_pairs import all_pairs
from f2c.evaluation.protocols.cameras import cameras_of
from f2c.images.preprocess import Preprocess
from f2c.models.embedder import Embedder


def model(fingerprint, size=8, gain=(1, 1, 1), space=None):
    """It gives an image's colour."""

    def colour(images):
        return images.mean((2, 3)) * torch.tensor(gain)

    return Embedder(colour, Preprocess((size, size)), fingerprint, description={"space": space})


def crops(folder, people, rng):
    """Each crop's colour, person and camera. Colours depend on both of the others."""
    looks, made = np.random.default_rng(0).uniform(60, 195, (20, 3)), []
    for frame, person in enumerate(people):
        camera = rng.integers(1, 4)
        colour = (looks[person] + 15 * np.eye(3)[camera - 1] + rng.uniform(-30, 30, 3)).round()
        name = f"{person:04}_c{camera}s1_{frame:06}_00.png".replace("-001", "-1")
        save(folder / name, Image.new("RGB", (8, 8), tuple(map(int, colour))))
        made.append((colour - 127.5, person, camera))
    return made


def by_the_rule(probes, gallery, cameras=True, gain=1):
    firsts, precisions = [], []
    for colour, person, camera in probes:
        counted = [entry for entry in gallery if entry[1] != -1 and not (cameras and entry[1:] == (person, camera))]
        counted.sort(key=lambda entry: -(gain * colour) @ entry[0] / np.linalg.norm(entry[0]))
        if places := [place for place, entry in enumerate(counted, 1) if entry[1] == person]:
            firsts.append(places[0] == 1)
            precisions.append(np.mean([nth / place for nth, place in enumerate(places, 1)]))
    return pytest.approx([np.mean(firsts), np.mean(precisions), len(firsts)], abs=1e-6)


@pytest.fixture(scope="module")
def market(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("market"), np.random.default_rng(1)
    probes = crops(root / "query", [*range(1, 10)] * 4, rng)
    gallery = crops(root / "test", [-1, 0, 1, 2, 3, 4, 5] * 5 + [6, 7, 8], rng)
    crowd = [(colour, 0, 0) for colour, *_ in crops(root / "crowd", range(1, 20), rng)]  # their names mean nothing

    def evaluate(embedder, **options):
        test = {"gallery": root / "test", "identity_pattern": r"^(-?\d+)_"}
        return f2c.evaluate(embedder, root / "query", **test | options)

    return root, evaluate, probes, gallery, crowd


def figures(metrics):
    return [metrics["rank1"], metrics["map"], metrics["mated_probes"]]


def test_cameras_junk_and_distractors(market):
    root, evaluate, probes, gallery, crowd = market
    metrics = evaluate(model("a"))
    assert figures(metrics) == by_the_rule(probes, gallery) != by_the_rule(probes, gallery, cameras=False).expected
    assert metrics["skipped_probes"] == 32 - metrics["mated_probes"] > 0
    assert (metrics["strangers"], metrics["gallery"]) == (4, 33)
    assert metrics["genuine_pairs"] + metrics["impostor_pairs"] + metrics["same_camera_pairs"] == 36 * 33
    assert evaluate(model("a"), camera_pattern=r"_c(\d)", identity_pattern=r"^(\d+)_") == metrics
    assert figures(evaluate(model("a"), camera_pattern="none")) == by_the_rule(probes, gallery, cameras=False)
    assert figures(evaluate(model("a"), distractors=root / "crowd")) == by_the_rule(probes, gallery + crowd)


def test_published_names_give_their_cameras():
    names = {
        "query/0002_c1s1_000451_03.jpg": "1",
        "0005_c2_f0046985.jpg": "2",
        "0002_c002_00030600_0.jpg": "002",
        "0000/0000_008_14_0303morning_0019_2.jpg": "14",
        "11_5.jpg": "",
        "7_c1_photos/Ann_c2_1.jpg": "",
    }
    assert cameras_of(list(names), None) == list(names.values())


def test_another_model_embeds_the_gallery(market):
    _, evaluate, probes, gallery, _ = market
    student, teacher = model("b", 16, (1, 2, 3), space="a"), model("a")
    metrics = evaluate(student, gallery_model=teacher, against=teacher)
    assert figures(metrics) == by_the_rule(probes, gallery, gain=np.array([1, 2, 3]))
    assert figures(metrics["against"]) == by_the_rule(probes, gallery)

    crossed = evaluate(model("c", space="a"), gallery=None, gallery_model=model("d", space="a"))
    labels, colours = np.array([person for _, person, _ in probes]), np.array([colour for colour, *_ in probes], "f4")
    alone = all_pairs(torch.tensor(colours), labels=labels).metrics
    assert crossed["tar_at_far"]["1e-2"] == alone["tar_at_far"]["1e-2"]
    for name in ("rank1", "auc", "fnir_at_fpir_1e-1"):
        assert crossed[name] == pytest.approx(alone[name], abs=1e-4)


def test_refusals(market):
    root, evaluate, *_ = market
    for message, options in {
        "share no space": {"gallery_model": model("c", space="other")},
        "all pairs of DATA": {"gallery_model": model("a"), "gallery": None, "distractors": root / "crowd"},
        "finds no camera in 0001": {"camera_pattern": "camera(.)"},
        "not a regular expression": {"camera_pattern": "("},
        "from another camera": {"camera_pattern": "png"},
        "no distractors": {"distractors": root / "test"},
    }.items():
        with pytest.raises(f2c.UserError, match=message):
            evaluate(model("b", space="a"), **options)
