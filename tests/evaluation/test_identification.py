"""EER, AUC, searching a gallery, CFP's lists and paired errors, against scikit-learn, SciPy and plain loops."""

import shutil

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy.optimize import brentq
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve
from support import f2c, refused, tiny_run
from test_metrics import people, signs

import f2c as package
from f2c.backbones import BackboneConfig
from f2c.evaluation import impostors, roc
from f2c.evaluation.job import differences
from f2c.evaluation.protocols import identification
from f2c.evaluation.protocols.all_pairs import all_pairs
from f2c.models.file import Spec, read_description, save_model, snapshot
from f2c.training.watch.monitor import read_history


def eer_and_auc(same, scores):
    far, tar, _ = roc_curve(same, scores)
    return brentq(lambda x: 1 - x - np.interp(x, far, tar), 0, 1), roc_auc_score(same, scores)


def of_all_pairs(x, labels):
    x, upper = x / np.linalg.norm(x, axis=1, keepdims=True), np.triu_indices(len(x), 1)
    return eer_and_auc((labels[:, None] == labels)[upper], (x @ x.T)[upper])


@settings(max_examples=20)
@given(count=st.integers(6, 120), identities=st.integers(2, 30), seed=st.integers(0, 999))
def test_eer_and_auc_with_ties(count, identities, seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(identities, size=count)
    assume(1 < len(set(labels)) < count)
    x = signs(labels, rng)
    metrics = all_pairs(torch.tensor(x), labels=labels).metrics
    assert (metrics["eer"], metrics["auc"]) == pytest.approx(of_all_pairs(x, labels), abs=1e-6)


def test_eer_and_auc_from_a_sample_of_many_impostors(monkeypatch):
    monkeypatch.setattr(roc, "_EXACT", 10_000)
    labels = np.arange(1500) // 5
    x = people(labels, np.random.default_rng(0), noise=1.3)
    metrics = all_pairs(torch.tensor(x), labels=labels).metrics
    assert metrics["impostor_pairs"] > 5 * impostors._SAMPLE
    assert (metrics["eer"], metrics["auc"]) == pytest.approx(of_all_pairs(x, labels), abs=1e-3)


@settings(max_examples=20)
@given(probes=st.integers(1, 150), gallery=st.integers(2, 60), seed=st.integers(0, 999))
def test_a_gallery(probes, gallery, seed, device):
    rng = np.random.default_rng(seed)
    labels = np.r_[rng.integers(30, size=probes), rng.integers(12, size=gallery)]
    mated = np.isin(labels[:probes], labels[probes:])
    assume(mated.any())
    x = signs(labels, rng)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(identification, "_TILE_SCORES", 1)
        metrics = identification.identify(torch.tensor(x, device=device), labels=labels, probes=probes).metrics
    scores, same = x[:probes] @ x[probes:].T / 16, labels[:probes, None] == labels[probes:]
    rows = list(zip(scores[mated], same[mated], strict=True))
    first = np.array([row[mates].max() > row[~mates].max(initial=-2) for row, mates in rows])
    assert metrics["rank1"] == pytest.approx(first.mean())
    assert metrics["map"] == pytest.approx(np.mean([average_precision_score(mates, row) for row, mates in rows]))
    strangers, best = scores[~mated].max(1), scores[mated].max(1)
    for fpir in ("1e-1", "1e-2"):
        if len(strangers) < 1 / float(fpir) - 0.5:
            assert f"fnir_at_fpir_{fpir}" not in metrics
            continue
        allowed = [t for t in np.arange(-16, 18) / 16 if np.mean(strangers >= t) <= float(fpir)]
        assert metrics[f"fnir_at_fpir_{fpir}"] == pytest.approx(min(1 - np.mean(first & (best >= t)) for t in allowed))


def test_a_gallery_is_matched_by_name(trained, faces, tmp_path):
    for person in sorted((faces / "folders").glob("s1-*")):
        for nth, image in enumerate(sorted(person.iterdir())):
            part = "gallery" if nth < 2 and int(person.name[-2:]) >= 20 else "probes"
            (tmp_path / part / person.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(image, tmp_path / part / person.name)
    test = [tmp_path / "probes", "--gallery", tmp_path / "gallery"]
    metrics = f2c("eval", trained, *test, "--json")
    assert (metrics["mated_probes"], metrics["strangers"], metrics["gallery"]) == (60, 100, 40)
    assert metrics["map"] > 0.8 and metrics["fnir_at_fpir_1e-1"] < 0.5
    assert "FNIR at FPIR 1e-2" in f2c("eval", trained, *test, "--report", tmp_path / "report.html")
    assert "own gallery" in refused("eval", trained, faces / "val", "--gallery", faces / "val")
    assert "No probe's identity" in refused("eval", trained, faces / "val", "--gallery", faces / "train")


@pytest.mark.parametrize("views", ["FF", "FP"])
def test_cfp(trained, faces, tmp_path, views):
    images, rng = {"F": [], "P": []}, np.random.default_rng(0)
    for number, person in enumerate(sorted((faces / "folders").glob("s1-*"))):
        for nth, image in enumerate(sorted(person.iterdir())[:4]):
            path = f"Data/Images/{number + 1:03d}/{'frontal' if nth < 2 else 'profile'}/{nth % 2 + 1:02d}.jpg"
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            images["FP"[nth // 2]].append(shutil.copy(image, tmp_path / path))
    split, model, expected = tmp_path / "Protocol/Split" / views, package.load(trained), []
    left, right = (model.embed(images[view]) for view in views)
    for fold in range(10):
        own = np.arange(8 * fold, 8 * fold + 8, 2)
        kinds = {"same": np.c_[own, own + 1], "diff": np.c_[own, rng.permutation(np.roll(own, 1) + 8) % 80]}
        (split / f"{fold + 1:02d}").mkdir(parents=True)
        for kind, pairs in kinds.items():
            (split / f"{fold + 1:02d}/{kind}.txt").write_text("".join(f"{a + 1},{b + 1}\r\n" for a, b in pairs))
        scores = [left[a] @ right[b] for pairs in kinds.values() for a, b in pairs]
        expected.append(eer_and_auc([1] * 4 + [0] * 4, scores))
    for view, paths in images.items():
        lines = (f"{number} ../{path.relative_to(tmp_path)}\n" for number, path in enumerate(paths, 1))
        (tmp_path / f"Protocol/Pair_list_{view}.txt").write_text("".join(lines))
    for data in (tmp_path, tmp_path / "Data/Images"):
        metrics = f2c("eval", trained, data, "--pairs", split, "--json")
        assert (metrics["eer"], metrics["auc"]) == pytest.approx(np.mean(expected, 0), abs=1e-6)
        assert metrics["genuine_pairs"] == 40 and metrics["accuracy"] > 0.7
    (split / "03/diff.txt").write_text("1,999\n")
    assert "the number 999" in refused("eval", trained, tmp_path, "--pairs", split)
    (split / "03/diff.txt").write_text(",1\n2,3\n")
    assert "not a pair" in refused("eval", trained, tmp_path, "--pairs", split)


def test_the_paired_error_matches_the_spread_over_fresh_people(monkeypatch):
    monkeypatch.setattr(roc, "_LEVELS", 500)
    labels, compared, alone = np.arange(240) // 4, [], []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        x = people(labels, rng)
        first, second = (all_pairs(torch.tensor(y), labels=labels) for y in (x, x + 0.2 * people(labels, rng, 5) / 5))
        compared.append(differences(first, second))
        alone.append(first.metrics["standard_error"]["eer"])
    for name in ("tar_at_far_1e-2", "rank1", "eer", "auc"):
        spread = np.std([each[name]["difference"] for each in compared], ddof=1)
        assert 0.7 < np.mean([each[name]["standard_error"] for each in compared]) / spread < 1.5, name
    assert np.mean([each["eer"]["standard_error"] for each in compared]) < 0.7 * np.mean(alone)


def test_against(trained, faces, tmp_path):
    spec = Spec(backbone=BackboneConfig(name="tiny", dim=4), size=24, mirror=False)
    save_model(tmp_path / "model.safetensors", spec, snapshot({"probe": spec.backbone.build(spec.size)}))
    both, weak = (
        f2c("eval", *models, faces / "val", "--json") for models in ([trained, "--against", tmp_path], [tmp_path])
    )
    rank1 = both["comparison"]["rank1"]
    assert (
        both["against"] == weak and rank1["difference"] == both["rank1"] - weak["rank1"] > 3 * rank1["standard_error"]
    )
    itself = f2c("eval", trained, faces / "val", "--against", trained, "--json")["comparison"]
    assert {(rate["difference"], rate["standard_error"]) for rate in itself.values()} == {(0, 0)}
    assert "difference" in f2c("eval", trained, faces / "val", "--against", tmp_path)


def test_a_key_chooses_the_metric_of_the_best_model(faces, tmp_path):
    arguments = tiny_run(faces, tmp_path, f"data.val={faces / 'val'}")
    assert "Did you mean 'eer'" in refused(*arguments, "train.metric=err")
    f2c(*arguments, "train.metric=eer")
    lowest = min(record["val/val/eer"] for record in read_history(tmp_path) if "val/score" in record)
    assert read_description(tmp_path / "best.safetensors")["score"] == 1 - lowest
