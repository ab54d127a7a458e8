"""An index that a program builds, changes and searches, with no files in between."""

import numpy as np
import pytest
from support import f2c as command

import f2c


@pytest.fixture(scope="module")
def model(trained):
    return f2c.load(trained)


@pytest.fixture(scope="module")
def people(faces):
    pixels = np.array([image for image, _ in f2c.open_dataset(faces / "val")])
    return {f"person {number}": own for number, own in enumerate(pixels.reshape(40, 5, 32, 32, 3))}


@pytest.mark.parametrize(("as_embeddings", "in_a_folder"), [(False, False), (False, True), (True, False)])
def test_enrol_calibrate_identify_verify_and_remove(model, people, tmp_path, as_embeddings, in_a_folder):
    if as_embeddings:
        people, model = {name: 3 * model.embed(own) for name, own in people.items()}, None
    ann, bo = people["person 0"], people["person 1"]
    index = f2c.build_index(model, {name: own[:2] for name, own in list(people.items())[1:30]})
    if in_a_folder:
        index.save(tmp_path / "index")
        index = f2c.open_index(tmp_path / "index")
    before = index.current()
    assert index.enrol(model, {"Ann": ann[0]}) == index.enrol(model, {"ann": list(ann[1:4])}) == []
    assert [name for _, name in index.items if name].count("Ann") == 1 and len(before.items) == 29
    stated = index.calibrate(model, {name: own[2:] for name, own in list(people.items())[1:]}, fpir=0.05)
    assert 0.04 < stated["fpir"] <= 0.05 and index.identify(model, ann[4])[0]["identity"] == "Ann"
    assert [index.verify(model, ann[4], other)["same"] for other in (ann[0], bo[0])] == [True, False]
    index.remove("Ann")
    assert index.identify(model, ann[4], threshold=-1)[0]["identity"].startswith("person")
    assert not in_a_folder or f2c.open_index(tmp_path / "index").items == index.items


def test_python_and_the_commands_agree(trained, model, faces, tmp_path):
    command("embed", trained, faces / "folders", tmp_path / "staff", "--templates")
    command("embed", trained, faces / "val", tmp_path / "images")
    stated = command("index", tmp_path / "staff", tmp_path / "index", "--calibrate", tmp_path / "images", "--json")
    index, photos = f2c.build_index(trained, faces / "folders"), faces / "folders/s1-00000003"
    assert index.calibrate(model, faces / "val") == index.calibrate(None, tmp_path / "images") == stated["calibration"]
    assert index.identify(model, photos) == command("search", trained, tmp_path / "index", photos, "--json")["results"]


def test_an_index_may_begin_empty_and_says_what_it_leaves_out(model, people, capsys):
    index, ann = f2c.build_index(model, {}), people["person 0"]
    assert index.identify(model, ann[0], threshold=0)[0]["matches"] == []
    index.enrol(model, {name: own[0] for name, own in people.items()})
    left_out = index.enrol(model, {"Bo": [ann[1] // 40], "Cy": [b"no image", ann[2]]})
    assert [(each["identity"], "poor" in each["reason"]) for each in left_out] == [("Bo", True), ("Cy", False)]
    assert "no usable image, such as 'Bo'" in capsys.readouterr().err and index.items[40:] == [("", "Cy")]
    assert "too poor" in index.verify(model, ann[1] // 40, people["person 1"][0] // 40, threshold=0.5)["rejected"]
    assert index.verify(model, ann[0], b"no image", threshold=0.5)["rejected"].startswith("image 1")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda index: index.enrol(None, {"Cy": np.ones(3)}), "4 dimensions"),
        (lambda index: index.enrol(None, {"Cy": np.full(4, np.nan)}), "NaN"),
        (lambda index: index.enrol(None, {"Cy": np.zeros(4)}), "all zeros"),
        (lambda index: index.enrol(None, {" ": np.ones(4)}), "empty name"),
        (lambda index: index.enrol(None, [np.ones(4)]), "as a dict"),
        (lambda index: index.enrol(None, {"Cy": np.ones(4), "Di": "di.jpg"}), "either images or embeddings"),
        (lambda index: index.identify(None, np.zeros((8, 8, 3), np.uint8)), "No model"),
        (lambda index: index.remove("Ann", "Cy"), "no identity 'Cy'"),
        (lambda index: index.calibrate(None, {"Cy": np.ones((5, 4))}), "too few"),
        (lambda index: index.calibrate(None, {"Cy": np.eye(4)[0]}), "under another name"),
        (lambda index: index.verify(None, np.ones(4), np.ones(4)), "no threshold"),
        (lambda index: index.verify(None, np.ones(4), np.ones((2, 4)), 0.5), "two embeddings"),
        (lambda _: f2c.build_index(None, {}), "No model"),
    ],
)
def test_a_mistake_is_refused_and_changes_nothing(call, message):
    index = f2c.build_index(None, {"Ann": np.eye(4)[0], "Bo": np.eye(4)[1]})
    with pytest.raises(f2c.UserError, match=message):
        call(index)
    assert [found[0] for found in index.search(np.eye(4)[:2])] == [("Ann", 1, ""), ("Bo", 1, "")]
