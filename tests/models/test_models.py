import csv
import json
import pickle
import shutil
import sys

import cv2
import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from support import command, f2c, picture, refused, tiny_run

import f2c as package
from f2c.backbones import BackboneConfig
from f2c.data.synth import synth
from f2c.images.preprocess import Preprocess
from f2c.models import onnx_export
from f2c.models.embedder import Embedder
from f2c.models.file import Spec, save_model, snapshot
from f2c.models.loading import read_weights


def exported(folder):
    with open(folder / "items.csv", newline="") as file:
        return np.load(folder / "embeddings.npy"), list(csv.reader(file))


def rgb(paths):
    return torch.tensor(np.stack([cv2.imread(str(path))[..., ::-1] for path in paths])).permute(0, 3, 1, 2).float()


def random_net(name, size, **options):
    """With BatchNorm statistics that matter."""
    config = BackboneConfig(name=name, dim=32, **options)
    net = config.build(size).requires_grad_(False)
    for module in net.modules():
        module.momentum = 1.0
    net(torch.randn(4, 3, *size))
    return config, net.eval()


@pytest.mark.parametrize("net", ["probe", "gallery"])
def test_embeddings_are_the_plain_nets(trained, faces, tmp_path, net):
    f2c("embed", trained, faces / "val", tmp_path / "out", "--net", net)
    vectors, (header, *items) = exported(tmp_path / "out")
    spec, state, _ = read_weights(trained, net)
    plain, x = spec.backbone.build(spec.size).eval(), rgb(faces / "folders" / path for path, _ in items) / 127.5 - 1
    plain.load_state_dict(state)
    assert header == ["path", "identity"] and items[7] == ["s1-00000001/0002.jpg", "s1-00000001"]
    assert vectors.dtype == np.float32
    np.testing.assert_allclose(
        vectors, F.normalize(plain(x) + plain(x.flip(3))).detach(), atol=2e-3 if torch.cuda.is_available() else 1e-5
    )


def test_ranks_templates_and_unreadable_files(trained, faces, tmp_path):
    source = shutil.copytree(faces / "folders", tmp_path / "in")
    (source / "s1-00000030/0001.jpg").write_bytes(b"broken")
    (source / "s1-00000000").rename(source / "=cmd(), x")
    f2c("embed", trained, source, tmp_path / "one")
    command(3, tmp_path / "log", "embed", trained, source, tmp_path / "three").succeed()
    command(2, tmp_path / "log", "embed", trained, source, tmp_path / "people", "--templates").succeed()
    (one, items), (three, same_items), (means, people) = (exported(tmp_path / n) for n in ("one", "three", "people"))
    assert (
        items == same_items
        and len(one) == 199
        and "s1-00000030/0001.jpg" in (tmp_path / "three/rejected.csv").read_text()
    )
    np.testing.assert_allclose(one, three, atol=2e-3)
    assert people[1] == ["", "'=cmd(), x"]
    for mean, (_, name) in zip(means, people[1:], strict=True):
        total = one[[identity == name for _, identity in items[1:]]].sum(0)
        np.testing.assert_allclose(mean, total / np.linalg.norm(total), atol=2e-3)
    assert "--overwrite" in refused("embed", trained, source, tmp_path / "one")


def test_python_takes_paths_bytes_and_arrays(trained, faces):
    path = faces / "folders/s1-00000000/0000.jpg"
    vectors = package.load(trained).embed([path, str(path), path.read_bytes(), cv2.imread(str(path))[..., ::-1]])
    np.testing.assert_allclose(vectors @ vectors.T, 1, atol=1e-4)


@pytest.mark.parametrize(("name", "options"), [("mbf", {}), ("r18", {"width": 0.125}), ("deepid", {"patches": 2})])
def test_onnx(faces, tmp_path, name, options):
    config, net = random_net(name, (32, 32), **options)
    next(net.parameters())[0, 0] = 1e-42
    save_model(
        tmp_path / "m.safetensors", Spec(backbone=config, size=32, mirror=name != "r18"), snapshot({"probe": net})
    )
    f2c("export", tmp_path / "m.safetensors", tmp_path / "m.onnx")
    model, proto = package.load(tmp_path / "m.safetensors", device="cpu"), onnx.load(tmp_path / "m.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "m.safetensors"]
    again, photo = package.load(tmp_path / "m.onnx"), faces / "folders/s1-00000000/0000.jpg"
    assert (again.fingerprint, again.preprocess) == (model.fingerprint, model.preprocess)
    np.testing.assert_allclose(again.embed(photo), model.embed(photo), atol=1e-4)
    for sent in (model, again):  # as a pool of workers does
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(sent)).embed(photo), sent.embed(photo))
    assert json.loads(proto.metadata_props[0].value)["fingerprint"] == model.fingerprint
    assert not any(
        local.encode() in (tmp_path / "m.onnx").read_bytes() for local in (sys.prefix, "/f2c/", str(tmp_path))
    )
    weights = np.concatenate([onnx.numpy_helper.to_array(tensor).ravel() for tensor in proto.graph.initializer])
    assert np.abs(weights[weights != 0]).min() > 1e-38
    unfoldable = 9 if name == "r18" else 0  # those that come before a padded convolution, or the flattening
    assert sum(node.op_type == "BatchNormalization" for node in proto.graph.node) == unfoldable
    if name != "deepid":
        paths, client = (
            sorted((faces / "folders/s1-00000000").iterdir()),
            cv2.dnn.readNetFromONNX(str(tmp_path / "m.onnx")),
        )
        client.setInput((rgb(paths) / 127.5 - 1).contiguous().numpy())
        np.testing.assert_allclose(F.normalize(torch.tensor(client.forward())), model.embed(paths), atol=1e-3)


def test_an_export_that_disagrees_is_not_written(trained, export, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_export, "_convert", lambda _: onnx.load(export))
    assert "below 0.9999" in refused("export", trained, tmp_path / "m.onnx", "--no-mirror")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("name", "origin"), [("mbf", "arcface_torch"), ("r18", "ffc")])
def test_other_trainers_weights(tmp_path, name, origin):
    synth(tmp_path / "in", 1, 2, size=112, as_folders=True)
    paths, (_, net) = sorted((tmp_path / "in").glob("*/*.jpg")), random_net(name, (112, 112))
    if origin == "ffc":
        torch.save({"state_dict": net.state_dict(), "lru": [(1, 2)], "qp": {0: 1}}, tmp_path / "model.pt")
        expected = net((rgb(paths).flip(1) - 127.5) / 128)
    else:
        torch.save(net.state_dict(), tmp_path / "model.pt")
        expected = net(rgb(paths) / 127.5 - 1)
    loaded = package.load(tmp_path / "model.pt", device="cpu", mirror=False)
    np.testing.assert_allclose(loaded.embed(paths), F.normalize(expected), atol=2e-4)
    assert loaded.preprocess.aligned


def test_training_starts_from_other_trainers_weights(faces, tmp_path):
    _, net = random_net("mbf", (112, 112))
    torch.save(net.state_dict(), tmp_path / "model.pt")
    synth(tmp_path / "few", 2, 2)
    start = [
        f"data.train={tmp_path / 'few'}",
        f"init={tmp_path / 'model.pt'}",
        "data.size=112",
        "backbone.dim=32",
        "train.batch_size=2",
        "train.images=2",
    ]
    assert "does not fit" in refused(*tiny_run(faces, tmp_path / "run", *start))
    f2c(*tiny_run(faces, tmp_path / "run", *start, "backbone.name=mbf", "optim.name=sgd", "optim.lr=1e-12"))
    key = next(key for key, tensor in net.state_dict().items() if tensor.ndim == 2)
    torch.testing.assert_close(read_weights(tmp_path / "run")[1][key], net.state_dict()[key])


def test_bad_model_files(trained, faces, tmp_path):
    (tmp_path / "short.safetensors").write_bytes((trained / "model.safetensors").read_bytes()[:5000])
    safetensors.torch.save_file({}, tmp_path / "new.safetensors", {"f2c": '{"version": 99}'})
    assert "damaged" in refused("eval", tmp_path / "short.safetensors", faces / "val")
    assert "Upgrade f2c" in refused("eval", tmp_path / "new.safetensors", faces / "val")
    assert "Choose from: gallery, probe" in refused("eval", trained, faces / "val", "--net", "teacher")


def test_face_weights_that_see_no_difference_draw_a_warning(aligned_model, tmp_path, capsys):
    package.load(aligned_model)
    assert not capsys.readouterr().err
    spec, state, _ = read_weights(aligned_model)
    state["0.weight"] *= 0
    save_model(tmp_path / "m.safetensors", spec, {f"probe.{key}": value for key, value in state.items()})
    package.load(tmp_path / "m.safetensors")
    assert "look alike" in capsys.readouterr().err


def test_weights_under_any_wrapper_load_as_rgb_unless_told(tmp_path):
    state, image = random_net("mbf", (112, 112))[1].state_dict(), np.asarray(picture(112, 112))
    prefixed = {f"model.backbone.{key}": value for key, value in state.items()}
    files = {
        "plain.pt": state,
        "keyed.pt": {"state_dict": state, "epoch": 3},
        "other.pt": {"net": {f"module._orig_mod.{key}": value for key, value in state.items()}},
        "lightning.ckpt": {"state_dict": prefixed | {"model.head.weight": torch.zeros(3, 32)}},
        "two.pt": {"student": state, "teacher": state},
    }
    for name, content in files.items():
        torch.save(content, tmp_path / name)
    safetensors.torch.save_file(prefixed, tmp_path / "bare.safetensors")
    expected = package.load(tmp_path / "plain.pt")
    for name in ("keyed.pt", "other.pt", "lightning.ckpt", "bare.safetensors"):
        assert package.load(tmp_path / name).fingerprint == expected.fingerprint
    with pytest.raises(package.UserError, match="student, teacher"):
        package.load(tmp_path / "two.pt")
    assert package.load(tmp_path / "two.pt", "teacher").fingerprint == expected.fingerprint
    flipped = package.load(tmp_path / "keyed.pt", channels="bgr")
    np.testing.assert_allclose(flipped.embed(image), expected.embed(image[..., ::-1]), atol=1e-4)
    assert np.abs(flipped.embed(image) - expected.embed(image)).max() > 0.01


def test_an_export_serves_every_command_and_its_runs_index(trained, export, faces, tmp_path):
    model, photo = shutil.copy(export, tmp_path / "m.onnx"), faces / "folders/s1-00000003/0000.jpg"
    f2c("embed", trained, faces / "val", tmp_path / "people", "--templates")
    f2c("index", tmp_path / "people", tmp_path / "index")
    assert "s1-00000003" in f2c("search", model, tmp_path / "index", photo, "--threshold", 0.5)
    ours, theirs = (f2c("eval", each, faces / "val", "--json") for each in (trained, model))
    assert theirs["tar_at_far"] == pytest.approx(ours["tar_at_far"], abs=0.005)
    assert "duplicates" in f2c("audit", model, faces / "val", "--out", tmp_path / "audit")
    assert "f2c export" in refused("eval", model, faces / "val", "--no-mirror")
    assert "records its own" in refused("eval", model, faces / "val", "--scaling", "0,255")
    assert "can only be run" in refused(*tiny_run(faces, tmp_path / "run", f"init={model}"))
    model.write_bytes(model.read_bytes()[:999])
    assert "damaged" in refused("eval", model, faces / "val")


def test_any_callable_is_a_net(faces):
    def colours(batch):
        return (batch[:, :, 4:12, 4:12] if batch.sum() != 0 else batch[:, :, :8, :8]).flatten(
            1
        )  # a branch, so it cannot be traced

    model, image = Embedder(colours, Preprocess((16, 16)), "middle pixels"), picture(16, 16)
    expected = (np.asarray(image)[4:12, 4:12].transpose(2, 0, 1) - 127.5).ravel()
    np.testing.assert_allclose(model.embed(image)[0], expected / np.linalg.norm(expected), atol=1e-6)
    assert package.evaluate(model, faces / "val")["fingerprint"] == "middle pixels"
