"""Files that earlier releases stored must open, whole."""

import json
import tarfile
import zlib
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from support import assert_identical, f2c, final_state, refused

from f2c import load, open_dataset, open_index
from f2c.data.store.trust import read_trust
from f2c.heads.classifier import read_classifier
from f2c.search.embeddings import read_embeddings
from f2c.training.config import load_config
from f2c.training.run.folder import recorded_config
from f2c.training.run.resuming import Start

# Version 1 numbered the parameters of `tiny`: first its matrices, and then each BatchNorm's weight and bias.
V1_PARAMETERS = [f"{layer}.weight" for layer in (0, 3, 6, 9, 13)]
V1_PARAMETERS += [f"{layer}.{kind}" for layer in (1, 4, 7, 10, 14) for kind in ("weight", "bias")]
V1_KEYS = {
    f"optimizer.{i}.momentum_buffer": f"optimizer.backbone.{name}.momentum_buffer"
    for i, name in enumerate(V1_PARAMETERS)
}
V1_KEYS["head.pool.history"] = "head.memory.history"


@pytest.fixture(params=["v1", "v2", "v3"])
def released(request, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parent / "released" / f"{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def test_dataset_model_embeddings_and_index(released):
    assert f2c("info", "data", "--verify", "--json")["images"] == 8
    f2c("embed", "pool", "data", "again")
    np.testing.assert_allclose(np.load("again/embeddings.npy"), np.load("embeddings/embeddings.npy"), atol=2e-3)
    entries = len(Path("index/items.csv").read_text().splitlines()) - 1
    f2c("index", "embeddings", "index", "--add")
    assert f2c("index", "again", "index", "--add", "--json")["entries"] == entries + 16


@pytest.mark.parametrize("released", ["v2"], indirect=True)
def test_a_calibrated_index_with_added_entries(released):
    """The release kept its one calibration, and recent entries, as they are written here."""
    np.save("index/added-1.npy", vector := np.full((1, 4), 0.5, np.float32))
    Path("index/added-1.csv").write_text("path,identity\nann.jpg,Ann\n")
    calibration = {"threshold": 0.75, "fpir": 0.01, "standard_error": 0.002, "strangers": 999, "since": None}
    manifest = json.loads(Path("index/index.json").read_text())
    Path("index/index.json").write_text(
        json.dumps(manifest | {"rows": 17, "entries": 17, "added": 1, "calibration": calibration})
    )
    index = open_index("index")
    assert index.search(vector)[0][0] == ("Ann", 1, "ann.jpg") and index.threshold(index.fingerprint) == 0.75
    assert f2c("index", "index", "--remove", "Ann", "--json")["calibration"]["since"] == "removed"


@pytest.mark.parametrize("released", ["v1"], indirect=True)
def test_classifier(released):
    assert read_classifier(Path()).labels() == {"a": 0, "b": 1}


@pytest.mark.parametrize("released", ["v3"], indirect=True)
def test_trust_classifier_onnx_templates_and_calibration_of_version_3(released):
    dataset, (stored_trust,) = open_dataset("data"), safetensors.torch.load_file("pool/trust.safetensors").values()
    np.testing.assert_array_equal(read_trust(Path("pool"), dataset), stored_trust)
    assert list(read_classifier(Path("softmax")).labels()) == list(dataset.names)
    assert load("model.onnx").fingerprint == load("pool").fingerprint == load("student").space
    index, templates = open_index("calibrated"), read_embeddings(Path("templates"))
    model = load("trained.safetensors")
    calibration = json.loads(Path("calibrated/index.json").read_text())["calibrations"][model.fingerprint]
    assert index.threshold(model.fingerprint) == calibration["threshold"] and templates.fingerprint == model.fingerprint
    assert index.search(np.load("calibrated/added-2.npy"))[0][0].identity == "s4-00000000"
    assert index.search(model.embed(open_dataset("probes")[0][0]))[0][0].score == pytest.approx(1, abs=1e-3)
    np.testing.assert_array_equal(templates.support, np.load("templates/support.npy"))


def get_checkpoint_path(run):
    return min(max(Path(run, "checkpoints").iterdir()).glob("*.safetensors"))


def read_checkpoint_metadata(run):
    with safetensors.safe_open(get_checkpoint_path(run), "pt") as file:
        return json.loads(file.metadata()["f2c"])


@pytest.mark.parametrize(
    ("released", "run"),
    [
        *(("v1", run) for run in ("pool", "partial_fc")),
        ("v2", "pool"),
        *(("v3", run) for run in ("pool", "partial_fc", "softmax", "center", "student")),
    ],
    indirect=["released"],
)
def test_a_checkpoint_restores_every_tensor_and_field(released, run, monkeypatch):
    expected_state = {V1_KEYS.get(key, key): tensor for key, tensor in final_state(Path(run)).items()}
    expected_fields, restore, restored = read_checkpoint_metadata(run)["notes"], Start.restore, {}

    def restore_and_copy(start, learner, *arguments):
        progress, record = restore(start, learner, *arguments)
        restored["state"] = {
            key: tensor.to("cpu", copy=True) for part in learner.state() for key, tensor in part.items()
        }
        restored["fields"] = asdict(progress) | asdict(record)
        return progress, record

    monkeypatch.setattr(Start, "restore", restore_and_copy)
    image_count = expected_fields["images"] + 4
    precision = "fp16" if run == "softmax" else "fp32"  # that run has a loss scale; a GPU's `auto` rounds the pool
    f2c(
        "train",
        f"{run}/config.yaml",
        f"train.images={image_count}",
        "train.compile=false",
        f"train.precision={precision}",
    )
    assert_identical(restored["state"], expected_state)
    assert {key: restored["fields"][key] for key in expected_fields} == expected_fields
    assert read_checkpoint_metadata(run)["notes"]["step"] == expected_fields["step"] + 1


@pytest.mark.parametrize("released", ["v3"], indirect=True)
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("optimizer.backbone.fc.weight.momentum_buffer", None),
        ("head.centres", None),
        ("head.centres", torch.zeros(1, 4)),
        ("optimizer.backbone.fc.bias.momentum_buffer", torch.zeros(1)),  # which would broadcast
        ("head.renamed", torch.zeros(1)),
        ("best_score", None),
        ("renamed_field", 1),
    ],
)
def test_a_missing_or_unknown_key_is_refused_by_name(released, key, value):
    path, metadata = get_checkpoint_path("center"), read_checkpoint_metadata("center")
    tensors = safetensors.torch.load(path.read_bytes())
    section = tensors if "." in key else metadata["notes"]
    section.pop(key) if value is None else section.update({key: value})
    path.write_bytes(content := safetensors.torch.save(tensors, {"f2c": json.dumps(metadata)}))
    path.with_suffix(".json").write_text(json.dumps({"version": 3, "checksum": zlib.crc32(content)}))
    assert key in refused("train", "center/config.yaml", "train.images=12")
    assert path.read_bytes() == content


@pytest.mark.parametrize("released", ["v1"], indirect=True)
def test_a_stopped_run_resumes_by_the_same_command_with_the_settings_it_had(released):
    """`demo` has other settings now, and the memory is on by default."""
    before = recorded_config(Path("pool"))
    command = ["train", "demo", "data.train=data", "data.workers=0", "out=pool", "backbone.dim=4", "train.batch_size=4"]
    for images in (12, 16):
        f2c(*command, f"train.images={images}")
        after = load_config("pool/config.yaml")
        assert after == before.model_copy(update={"train": before.train.model_copy(update={"images": images})})
    assert (after.head.memory, after.head.depth, after.head.margin.scale, after.optim.lr) == (False, 3, 16, 0.06)
    assert after.train.precision == "fp32" or torch.cuda.is_available()  # which is what `auto` meant on a CPU
    assert after.optim.head_rate == 1
    assert final_state(Path("pool"))["head.pool.clock"] == 16
    assert "head.name was f2c" in refused(command[0], "softmax", *command[2:])
    assert "head.momentum was 0.9" in refused(*command, "head.momentum=0.5")


@pytest.mark.parametrize("released", ["v3"], indirect=True)
def test_a_large_recipe_resumes_with_the_backbone_it_had(released):
    command = ["train", "ms1mv3", "data.train=data", "data.size=16", "backbone.width=0.03125", "backbone.dim=4"]
    command += ["train.batch_size=4", "data.workers=0", "out=ms1mv3", "train.images=12", "train.compile=false"]
    assert "backbone.name was iresnet50" in refused(*command, "backbone.name=postnorm50")
    f2c(*command)
    assert load_config("ms1mv3/config.yaml").backbone.name == "iresnet50"
    assert final_state(Path("ms1mv3"))["head.pool.clock"] == 12


@pytest.mark.parametrize("released", ["v2"], indirect=True)
def test_a_large_recipe_resumes_with_the_method_it_had(released):
    small = ["backbone.name=tiny", "backbone.dim=4", "data.size=8", "train.batch_size=4", "train.precision=fp32"]
    f2c("train", "ms1mv3", *small, "data.train=data", "data.workers=0", "out=pool", "train.images=16")
    after = load_config("pool/config.yaml")
    assert (after.head.scheme, after.optim.name, after.optim.lr) == ("partners", "sgd", 0.1)
    assert (after.head.pool_limit, after.optim.lr_steps, after.augment.colour) == (1_000_000, None, 0)
    assert final_state(Path("pool"))["head.pool.clock"] == 16
