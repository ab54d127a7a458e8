"""The share of strangers that a search names is the share that it states."""

import numpy as np
import pytest
from support import f2c, refused

import f2c as package
from f2c.data.synth import synth


def crowd(rng, people, images):
    """[people, images, 24]. Like real embeddings, they share a direction, so templates score higher than images."""
    vectors = 0.3 + rng.normal(size=(people, 1, 24)) + 0.7 * rng.normal(size=(people, images, 24))
    return (vectors / np.linalg.norm(vectors, axis=2, keepdims=True)).astype("f4")


def named(title, people):
    return {f"{title} {number}": own for number, own in enumerate(people)}


@pytest.mark.parametrize(("templates", "enrolled_serve"), [(False, False), (True, False), (True, True)])
def test_the_stated_rates_and_the_error_hold_on_fresh_strangers(templates, enrolled_serve):
    rng, rates, pair_rates, errors = np.random.default_rng(0), [], [], []
    fresh = crowd(rng, 4000, 1)[:, 0]
    for _ in range(45):
        staff = named("staff", crowd(rng, 50, 4))
        index = package.build_index(None, staff, templates=templates)
        stated = index.calibrate(None, staff if enrolled_serve else named("stranger", crowd(rng, 50, 4)), fpir=0.1)
        entries = index.vectors_of(np.arange(len(index.items)))
        rates.append(np.mean((fresh @ entries.T).max(1) >= stated["threshold"]) - stated["fpir"])
        pair_rates.append(np.mean((fresh[1:] * fresh[:-1]).sum(1) >= stated["pair_threshold"]))
        errors.append(stated["standard_error"])
    assert np.mean(rates) == pytest.approx(0, abs=0.01) and np.mean(pair_rates) == pytest.approx(0.1, abs=0.01)
    assert np.std(rates) == pytest.approx(np.mean(errors), rel=0.25)


def test_an_enrolled_person_is_scored_against_the_others_however_many_entries_they_have(capsys):
    rng = np.random.default_rng(0)
    ann, bo = crowd(rng, 2, 2100)
    index = package.build_index(None, {"Ann Lee": ann, "Bo": bo}, templates=False)
    stated = index.calibrate(None, {"ann_lee": ann[:19]}, fpir=0.2)
    assert stated["threshold"] == pytest.approx((ann[:19] @ bo.T).max())
    assert stated["fpir"] == 1  # one person's images are one lump, which promises nothing
    assert "so few people" in capsys.readouterr().err


@pytest.fixture(scope="module")
def unseen(trained, tmp_path_factory):
    """A hundred strangers with two images each, as `photos` and as `embedded`."""
    root = tmp_path_factory.mktemp("unseen")
    synth(root / "photos", 100, 2, seed=7, as_folders=True)
    package.embed(trained, root / "photos", root / "embedded", keep_poor=True)
    return root


def test_search_uses_the_stored_threshold_until_the_index_grows(trained, faces, unseen, tmp_path, capsys):
    index, known = tmp_path / "index", faces / "folders/s1-00000003/0000.jpg"
    package.embed(trained, {"Cy": known.parents[1] / "s1-00000005/0000.jpg"}, tmp_path / "late")
    f2c("embed", trained, faces / "val", tmp_path / "staff", "--templates")
    f2c("index", tmp_path / "staff", index)
    stored = f2c("index", index, "--calibrate", unseen / "embedded", "--fpir", 0.1, "--json")["calibration"]
    found = f2c("search", trained, index, known, unseen / "photos", "--json")
    assert (found["threshold"], found["results"][0]["identity"]) == (stored["threshold"], "s1-00000003")
    assert sum(result["identity"] is not None for result in found["results"][1:]) in (19, 20)

    f2c("index", index, "--remove", "s1-00000005")
    assert "s1-00000003" in f2c("search", trained, index, known)
    assert f"at most {100 * stored['fpir']:.3g}%" in capsys.readouterr().err
    f2c("index", tmp_path / "late", index, "--add")
    assert "--calibrate" in refused("search", trained, index, known)
    f2c("search", trained, index, known, "--threshold", 0.5)
    f2c("index", index, "--calibrate", unseen / "embedded")
    assert package.open_index(index).identify(package.load(trained), known)[0]["identity"] == "s1-00000003"

    assert "too few" in refused("index", index, "--calibrate", unseen / "embedded", "--fpir", 0.001)
    assert "templates" in refused("index", index, "--calibrate", tmp_path / "staff")


@pytest.mark.parametrize("templates", [False, True])
def test_calibration_says_how_many_enrolled_people_are_missed(trained, faces, unseen, tmp_path, templates, capsys):
    package.embed(trained, faces / "val", tmp_path / "staff", templates=templates)
    stated = f2c("index", tmp_path / "staff", tmp_path / "index", "--calibrate", unseen / "embedded", "--json")
    vectors = package.load(trained).embed(pixels for pixels, _ in package.open_dataset(faces / "val")).astype(float)
    if templates:
        firsts, others = vectors[::5], vectors.reshape(40, 5, -1)[:, 1:].sum(1)
        scores = (firsts * others).sum(1) / np.linalg.norm(others, axis=1)
    else:
        every = vectors @ vectors.T - 9 * np.eye(200)
        scores = np.where(np.arange(200)[:, None] // 5 == np.arange(200) // 5, every, -1).max(1)
        scores = package.open_index(tmp_path / "index").screen.discounted(vectors, scores)
    calibration = stated["calibration"]
    missed = np.mean(scores < calibration["threshold"])
    assert missed > 0 and (calibration["fnir"], calibration["probes"]) == (pytest.approx(missed), len(scores))
    assert f"{missed:.1%} ± " in capsys.readouterr().err


def test_strangers_stand_in_for_enrolled_people_who_were_trained_on(trained, unseen, tmp_path):
    synth(tmp_path / "seen", 10, 2)
    package.embed(trained, tmp_path / "seen", tmp_path / "staff", templates=True)
    stated = f2c("index", tmp_path / "staff", tmp_path / "index", "--calibrate", unseen / "embedded", "--json")
    vectors, calibration = np.load(unseen / "embedded/embeddings.npy").reshape(100, 2, -1), stated["calibration"]
    scores = (vectors[:, 0] * vectors[:, 1]).sum(1)
    assert (calibration["fnir_measured_on"], calibration["probes"]) == ("strangers", 100)
    assert calibration["fnir"] == pytest.approx(np.mean(scores < calibration["threshold"]))


def test_a_stand_in_has_a_template_of_as_many_images_as_the_enrolled_have():
    staff, strangers = crowd(rng := np.random.default_rng(0), 10, 3), crowd(rng, 100, 6)
    index = package.build_index(None, named("staff", staff))
    index.current().trained_on = True
    stated, templates = index.calibrate(None, named("stranger", strangers)), strangers[:, 1:4].sum(1)
    scores = (strangers[:, 0] * templates).sum(1) / np.linalg.norm(templates, axis=1)
    assert 0 < stated["fnir"] == pytest.approx(np.mean(scores < stated["threshold"]))


def test_people_who_were_trained_on_are_no_strangers(trained, faces, tmp_path):
    synth(tmp_path / "photos", 12, 1)
    f2c("embed", trained, tmp_path / "photos", tmp_path / "seen")
    package.embed(trained, {"Ann": faces / "folders/s1-00000003/0000.jpg"}, tmp_path / "staff")
    message = refused("index", tmp_path / "staff", tmp_path / "index", "--calibrate", tmp_path / "seen")
    assert "12 people whom the model was trained on" in message
    assert not (tmp_path / "index").exists()
