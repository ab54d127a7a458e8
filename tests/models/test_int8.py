"""An int8 file is small, accurate, in its model's space, and not written otherwise."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import f2c, refused
from test_fingerprints import kernel_of
from test_foreign_onnx import linear

import f2c as package
from f2c.data.store.dataset import Dataset
from f2c.evaluation import int8_export
from f2c.models import int8
from f2c.models.file import save_model
from f2c.models.loading import read_weights
from f2c.models.onnx_net import OnnxNet


@pytest.fixture(scope="module")
def small(export, faces, tmp_path_factory):
    path = tmp_path_factory.mktemp("int8") / "small.onnx"
    return path, f2c("export", export, path, "--int8", faces / "folders", "--json")


def test_the_report_is_of_the_file_on_other_images(small, trained, export, faces):
    (path, report), data = small, Dataset(faces / "val")
    rows, models = int8_export.split(data.labels)[1], {"float": package.load(trained), "int8": package.load(path)}
    assert (report["calibration_images"], report["tested_images"]) == (50, 150)
    vectors = {name: model.embed([data.read(row) for row in rows.tolist()]) for name, model in models.items()}
    for name, own in vectors.items():
        rate = package.evaluate(own, data.labels[rows])["tar_at_far"]["1e-3"]
        assert report["accuracy"][name] == pytest.approx(rate, abs=0.01)
    assert 0.995 < report["cosine"] == pytest.approx((vectors["float"] * vectors["int8"]).sum(1).mean(), abs=1e-4)
    assert report["bytes"]["int8"] == path.stat().st_size < export.stat().st_size / 3
    assert report["fingerprint"] == models["int8"].fingerprint != models["float"].fingerprint == models["int8"].space
    np.testing.assert_equal(models["int8"].trained_on, models["float"].trained_on)
    kernel = onnx.numpy_helper.to_array(kernel_of(onnx.load(path)))
    assert kernel.dtype == np.int8 and 2 * 255 * np.abs(kernel.astype(int)).max() < 2**15  # no CPU saturates


def test_a_student_keeps_its_teachers_space_until_it_is_edited(trained, faces, tmp_path):
    spec, state, _ = read_weights(trained)
    tensors = {f"probe.{key}": value for key, value in state.items()}
    save_model(tmp_path / "m.safetensors", spec.model_copy(update={"space": "teacher"}), tensors)
    printed = f2c("export", tmp_path / "m.safetensors", tmp_path / "m.onnx", "--int8", faces / "val")
    assert all(word in printed for word in ("megabytes", "images a second", "TAR at FAR 1e-3"))
    assert package.load(tmp_path / "m.onnx").space == "teacher"
    proto = onnx.load(tmp_path / "m.onnx")
    kernel = kernel_of(proto)
    kernel.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(kernel), kernel.name))
    onnx.save(proto, tmp_path / "m.onnx")
    assert json.loads(proto.metadata_props[0].value)["space"] and package.load(tmp_path / "m.onnx").space is None


def test_a_copy_of_someone_elses_old_file_remembers_how_it_is_fed(faces, tmp_path, capfd):
    path, options = linear(tmp_path, takes="float[1,3,32,32]", inputs=3072), {"channels": "bgr", "scaling": (99, 64)}
    proto = onnx.load(path)
    proto.ir_version, proto.opset_import[0].version = 3, 9
    proto.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, (3072, 8)))
    onnx.save(proto, path)
    package.export(path, tmp_path / "small.onnx", int8=faces / "val", **options)
    assert not capfd.readouterr().err
    original, copy = package.load(path, **options), package.load(tmp_path / "small.onnx")
    photos = sorted((faces / "folders/s1-00000000").iterdir())
    assert (original.embed(photos) * copy.embed(photos)).sum(1).min() > 0.99 and copy.space == original.fingerprint


def test_prelu_is_rewritten_exactly(tmp_path):
    path = linear(tmp_path, ending="y = PRelu(z, p)", p=np.linspace(-2, 2, 8))
    images, proto = torch.randn(4, 3, 16, 16), onnx.load(path)
    nodes = list(int8._without_prelu(proto.graph.node))
    del proto.graph.node[:]
    proto.graph.node.extend(nodes)
    (rewritten,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x": images.numpy()})
    assert len(nodes) == 7
    np.testing.assert_array_equal(rewritten, OnnxNet(path, torch.device("cpu"))(images))


def test_a_bad_result_is_not_written(export, faces, tmp_path, monkeypatch):
    monkeypatch.setattr(int8_export, "quantise", lambda net, batches: int8.quantise(net, [next(batches) / 20]))
    (tmp_path / "m.onnx").write_text("earlier")
    assert "TAR at FAR 1e-3 falls by" in refused(
        "export", export, tmp_path / "m.onnx", "--int8", faces / "val", "--overwrite"
    )
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
    with pytest.raises(package.UserError, match=r"cosine with the model is 0\.900"):
        int8_export._check({"change": 0, "change_standard_error": 0, "cosine": 0.9}, tmp_path)


def test_refusals(export, faces, tmp_path):
    photos, out = sorted((faces / "folders").glob("*/*.jpg")), tmp_path / "m.onnx"
    for images, message in (({"Ann": photos[:9]}, "has 9 images"), ({"Ann": photos}, "two identities")):
        with pytest.raises(package.UserError, match=message):
            package.export(export, out, int8=images)
    assert "add --int8" in refused("export", export, out)
    assert "images of --int8" in refused("export", export, out, "--landmarks", "none")
    assert "already exists" in refused("export", export, export, "--int8", faces / "val")
    assert not list(tmp_path.iterdir())


@settings(max_examples=20)
@given(count=st.integers(40, 20_000), people=st.integers(2, 3000), seed=st.integers(0, 99))
def test_no_tested_image_is_calibrated_on(count, people, seed):
    calibrating, tested = int8_export.split(np.random.default_rng(seed).integers(people, size=count))
    assert len({*calibrating, *tested}) == len(calibrating) + len(tested)
    assert 10 <= len(calibrating) <= 256 and min(0.7 * count, 1000) <= len(tested) <= 4096


def test_its_probes_are_scored_against_the_float_models_gallery(small, trained, faces):
    data, models = Dataset(faces / "val"), [package.load(each) for each in (small[0], trained)]
    probes, gallery = (model.embed([data.read(row) for row in range(len(data))]) for model in models)
    scores, same = probes @ gallery.T - 9 * np.eye(200), data.labels[:, None] == data.labels
    limit = np.sort(scores[~same])[::-1][(~same).sum() // 1000]
    metrics = f2c("eval", small[0], faces / "val", "--gallery-model", trained, "--against", trained, "--json")
    assert metrics["threshold_at_far"]["1e-3"] == pytest.approx(limit, abs=1e-5)
    assert metrics["tar_at_far"]["1e-3"] == pytest.approx((scores[same] > limit).sum() / 800)
    assert metrics["rank1"] == pytest.approx(same[np.arange(200), scores.argmax(1)].mean())
    assert metrics["gallery_fingerprint"] == metrics["against"]["fingerprint"] == models[1].fingerprint
