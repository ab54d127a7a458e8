import os
import pickle
import shutil
from functools import partial

import cv2
import numpy as np
import pytest
import torch
from support import command, f2c, refused, tiny_run

import f2c as package
from f2c.data.synth import synth
from f2c.evaluation.protocols.insightface_bin import read_bin
from f2c.evaluation.protocols.pair_lists import read_pairs
from f2c.evaluation.scorers import neural_verifier
from f2c.images.align import TEMPLATE, fit
from f2c.images.decode import decode
from f2c.training.watch.monitor import read_history

NAMES = [f"s1-{i:08d}" for i in range(40)]


@pytest.fixture(scope="module")
def model(trained):
    return package.load(trained, device="cpu")


def rate_at_one_in_ten(scores, same):
    scores, same = np.array(scores), np.array(same)
    limit = np.sort(scores[~same])[::-1][(~same).sum() // 10]
    return pytest.approx([np.mean(scores[same] > limit), limit], abs=2e-3)


def reported(metrics):
    return [metrics["tar_at_far"]["1e-1"], metrics["threshold_at_far"]["1e-1"]]


@pytest.mark.parametrize(
    ("name", "count"), [("lfw_pairs.txt", 6000), ("pairs_CALFW.txt", 6000), ("ytf_splits.txt", 5000)]
)
def test_real_lists_have_ten_balanced_folds(formats, name, count):
    pairs = read_pairs(formats / name)
    assert [(kind := pairs.same[pairs.folds == f]).size == count / 10 == 2 * kind.sum() for f in set(pairs.folds)] == [
        True
    ] * 10
    people = np.array([entry.split("/")[0] if "/" in entry else entry.rpartition("_")[0] for entry in pairs.entries])
    assert ((people[pairs.sides[:, 0]] == people[pairs.sides[:, 1]]) == pairs.same).all()


@pytest.mark.parametrize("header", ["", "10\t300\r\n", "10 300\n", "6000\n", "\ufeffname,i,j\n"])
def test_lfw_headers(formats, tmp_path, header):
    body = (formats / "lfw_pairs.txt").read_text().partition("\n")[2]
    (tmp_path / "pairs.txt").write_bytes((header + body.replace("\n", "\r\n")).encode())
    got, expected = read_pairs(tmp_path / "pairs.txt"), read_pairs(formats / "lfw_pairs.txt")
    assert got.entries[:2] == ["Abel_Pacheco/Abel_Pacheco_0001.jpg", "Abel_Pacheco/Abel_Pacheco_0004.jpg"]
    assert all(map(np.array_equal, got, expected))
    assert read_pairs(formats / "lfw_pairsDevTest.txt").same.tolist() == [True] * 500 + [False] * 500


def test_real_bin(formats, trained):
    encoded, same = read_bin(formats / "small_lfw.bin")
    assert same.tolist() == [True] * 10 and {decode(data).shape for data in encoded} == {(112, 112, 3)}
    assert set(f2c("eval", trained, formats / "small_lfw.bin", "--json")["tar_at_far"].values()) == {None}


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("arrays", [False, True])
def test_bin_spellings(tmp_path, protocol, arrays):
    data, same = [b"\xff\x00a", b"\x80b", b"c", b"\xff\x00a"], [True, False]
    content = ([np.frombuffer(d, np.uint8).copy() for d in data], list(np.array(same))) if arrays else (data, same)
    (tmp_path / "x.bin").write_bytes(pickle.dumps(content, protocol))
    encoded, flags = read_bin(tmp_path / "x.bin")
    assert (encoded, flags.tolist()) == (data, same)


def test_bin_from_python_2(tmp_path):
    (tmp_path / "x.bin").write_bytes(b"\x80\x02]q\x00(U\x02\xff\xd8q\x01h\x01e]q\x02\x88a\x86q\x03.")
    assert read_bin(tmp_path / "x.bin")[0] == [b"\xff\xd8"] * 2


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_pickles_are_never_run(trained, faces, tmp_path):
    (tmp_path / "x.bin").write_bytes(pickle.dumps(([MakesFolder(tmp_path / "ran")], [True])))
    torch.save({"conv1.weight": MakesFolder(tmp_path / "ran")}, tmp_path / "model.pt")
    assert "mkdir" in refused("eval", trained, tmp_path / "x.bin")
    assert "will not run" in refused("eval", tmp_path / "model.pt", faces / "val")
    assert not (tmp_path / "ran").exists()


def test_one_set_of_pairs_in_every_form(trained, model, faces, tmp_path):
    pairs = [(a, 1, b, 2) for i, a in enumerate(NAMES) for b in (a, NAMES[i - 1])]
    root = tmp_path / "photos"
    for name in NAMES:
        (root / name).mkdir(parents=True)
        for i in (1, 2):
            shutil.copy(faces / f"folders/{name}/000{i}.jpg", root / f"{name}/{name}_000{i}.jpg")
    files = [(f"{a}/{a}_000{i}.jpg", f"{b}/{b}_000{j}.jpg") for a, i, b, j in pairs]
    same = [a == b for a, _, b, _ in pairs]
    lists = {
        "lfw": ["10\t4", *(f"{a}\t{i}\t{j}" if a == b else f"{a}\t{i}\t{b}\t{j}" for a, i, b, j in pairs)],
        "plain": [f"{a} {b} {int(flag)}" for (a, b), flag in zip(files, same, strict=True)],
        "calfw": [
            f"{path.split('/')[1]} {3 * same[k]}" for k in np.argsort(~np.array(same), stable=True) for path in files[k]
        ],
    }
    (tmp_path / "x.bin").write_bytes(
        pickle.dumps(([(root / path).read_bytes() for two in files for path in two], same))
    )
    results = [f2c("eval", trained, tmp_path / "x.bin", "--json")]
    for name, lines in lists.items():
        (tmp_path / name).write_text("\n".join(lines))
        results.append(f2c("eval", trained, root, "--pairs", tmp_path / name, "--json"))
    scores = [np.dot(*model.embed([root / a, root / b])) for a, b in files]
    assert all(reported(metrics) == rate_at_one_in_ten(scores, same) for metrics in results)
    assert len({metrics["accuracy"] for metrics in results}) == 1 and results[0]["accuracy"] > 0.9

    sets = f"data.val=[{{data: {root}, pairs: {tmp_path / 'lfw'}}}, {tmp_path / 'x.bin'}]"
    command(2, tmp_path / "log", *tiny_run(faces, tmp_path / "run", sets)).succeed()
    last = read_history(tmp_path / "run")[-1]
    alone = f2c("eval", tmp_path / "run", tmp_path / "x.bin", "--json")
    assert last["val/lfw/accuracy"] == last["val/x/accuracy"] == alone["accuracy"]

    (tmp_path / "short").write_text("\n".join(lists["lfw"][:-1]))
    assert "header" in refused("eval", trained, root, "--pairs", tmp_path / "short")
    (root / files[4][0]).write_bytes(b"")
    assert f"{files[4][0]}: empty file" in refused("eval", trained, root, "--pairs", tmp_path / "lfw")
    (root / files[4][0]).unlink()
    assert files[4][0] in refused("eval", trained, root, "--pairs", tmp_path / "lfw")


def test_video_pairs(trained, model, faces, tmp_path):
    for name in NAMES:
        for frame in range(5):
            (tmp_path / f"{name}/{frame % 2}").mkdir(parents=True, exist_ok=True)
            shutil.copy(faces / f"folders/{name}/000{frame}.jpg", tmp_path / f"{name}/{frame % 2}")
    pairs = [(f"{a}/0", f"{b}/1", a == b) for i, a in enumerate(NAMES) for b in (a, NAMES[i - 1])]
    lines = [f"{k // 8 + 1}, {k}, {a}, {b}, {int(same)}\r\n" for k, (a, b, same) in enumerate(pairs)]
    (tmp_path / "splits.txt").write_text(
        "split number, pair number, first name, second name, is same\n" + "".join(lines)
    )
    means = {video: model.embed((tmp_path / video).iterdir()).mean(0) for pair in pairs for video in pair[:2]}
    scores = [means[a] @ means[b] / np.linalg.norm(means[a]) / np.linalg.norm(means[b]) for a, b, _ in pairs]
    metrics = f2c("eval", trained, tmp_path, "--pairs", tmp_path / "splits.txt", "--json")
    assert reported(metrics) == rate_at_one_in_ten(scores, [same for *_, same in pairs])


@pytest.mark.parametrize("ijb", [True, False])
def test_templates_are_pooled_by_media(trained, model, tmp_path, ijb):
    synth(tmp_path / "drawn", 8, 5, size=112, seed=1, as_folders=True)
    for folder in ("loose_crop", "meta") if ijb else ("loose_crop",):
        (tmp_path / folder).mkdir()
    members, points, features = [], [], {}
    for k, path in enumerate(sorted((tmp_path / "drawn").glob("*/*.jpg"))):
        template, media, score = (
            2 * (k // 5) + (k % 5 > 2),
            k // 5 * 5 + (0, 0, 1, 2, 3)[k % 5],
            (k % 3 + 1) / 3 if ijb else 1,
        )
        face = cv2.imread(str(path))
        cv2.imwrite(str(tmp_path / f"loose_crop/{k}.png"), np.pad(face, ((20, 9), (30, 5), (0, 0))) if ijb else face)
        members.append(f"{k}.png {template} {media}\n")
        points.append(f"{k}.png {' '.join(map(str, (TEMPLATE + np.array([30, 20])).ravel()))} {score}\n")
        output = model(model.preprocess.to_input(torch.tensor(fit(face[..., ::-1].copy(), (32, 32)))[None]))[0].numpy()
        features.setdefault(template, {}).setdefault(media, []).append(score * output)
    pooled = [sum(np.mean(group, 0) for group in features[template].values()) for template in range(16)]
    pooled /= np.linalg.norm(pooled, axis=1, keepdims=True)
    pairs = [(a, b, a // 2 == b // 2) for a in range(0, 16, 2) for b in range(1, 16, 2)]
    meta = tmp_path / "meta" if ijb else tmp_path
    (meta / "ijbc_face_tid_mid.txt").write_text("".join(members))
    (meta / "ijbc_name_5pts_score.txt").write_text("".join(points))
    (meta / "ijbc_template_pair_label.txt").write_text("".join(f"{a} {b} {int(same)}\n" for a, b, same in pairs))
    own = [
        tmp_path / "loose_crop",
        "--templates",
        meta / "ijbc_face_tid_mid.txt",
        "--pairs",
        meta / "ijbc_template_pair_label.txt",
    ]
    metrics = f2c("eval", trained, *([tmp_path] if ijb else own), "--json")
    assert reported(metrics) == rate_at_one_in_ten([pooled[a] @ pooled[b] for a, b, _ in pairs], [p[2] for p in pairs])


def test_noise_lists_remove_planted_distractors(trained, faces, tmp_path):
    synth(tmp_path / "crowd", 100, 1, seed=5, as_folders=True)
    arguments = ("eval", trained, faces / "val", "--distractors", tmp_path / "crowd", "--json")
    clean = f2c(*arguments)
    planted = shutil.copytree(faces / "folders" / NAMES[0], tmp_path / "crowd/planted")
    (tmp_path / "noise.txt").write_text(
        "#comment\n" + "".join(f"x\tplanted/{path.name}\n" for path in planted.iterdir())
    )
    assert f2c(*arguments)["rank1"] < clean["rank1"]
    assert f2c(*arguments, "--noise", tmp_path / "noise.txt") == clean and clean["distractors"] == 100


@pytest.mark.parametrize("scorer", ["pca", "joint-bayesian", "neural"])
def test_fitted_scorers(trained, faces, scorer, monkeypatch):
    monkeypatch.setattr(neural_verifier, "NeuralVerifier", partial(neural_verifier.NeuralVerifier, steps=200))
    metrics = f2c(
        "eval", trained, faces / "val", "--scorer", scorer, "--fit", faces / "train", "--components", 32, "--json"
    )
    assert metrics["tar_at_far"]["1e-2"] > 0.8 and metrics["scorer"] == scorer
    assert "shares 40 identities" in refused(
        "eval", trained, faces / "val", "--scorer", scorer, "--fit", faces / "folders"
    )


def test_report_is_self_contained_and_escapes_names(trained, faces, tmp_path):
    for name in NAMES[:3]:
        shutil.copytree(faces / "folders" / name, tmp_path / "in" / f"<script>{name}")
    assert "unavailable" in f2c("eval", trained, tmp_path / "in", "--report", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
    assert page.count("src=") == page.count('src="data:') == 3 + 2 * 24
