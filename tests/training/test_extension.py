"""Backbones, heads and augmentations that are not f2c's own."""

import itertools
import shutil
import subprocess
import sys
import zipfile
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import timm
import torch
from support import HEADS, assert_identical, f2c, final_state, refused, tiny_run
from torch import nn

import f2c as package
from f2c.backbones import BackboneConfig
from f2c.heads import F2C
from f2c.models.file import save_model, snapshot
from f2c.models.loading import read_weights
from f2c.training import loop
from f2c.training.assembly import build, model_spec, open_corpus
from f2c.training.config import load_config
from f2c.training.watch.monitor import read_history

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """tests/plugin, built as a wheel and unpacked as pip would."""
    root = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(Path(__file__).parents[1] / "plugin", root / "source")
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(root.glob("*.whl"))) as wheel:
        wheel.extractall(root / "site")
    return root / "site"


def test_a_plug_in_trains_and_its_model_says_what_it_needs(site, faces, tmp_path):
    run = tmp_path / "run"
    changes = ["backbone.name=perceptron", "head.name=normface", "head.scale=12", f"data.val={faces / 'val'}"]
    with mock.patch.object(sys, "path", [str(site), *sys.path]):
        assert "Did you mean 'perceptron'" in refused(*tiny_run(faces, run, "backbone.name=perceptrn"))
        f2c(*tiny_run(faces, run, *changes, "train.images=4560"))
        f2c("export", run, tmp_path / "model.onnx")
    scores = [record["val/val/tar_at_far_1e-1"] for record in read_history(run) if "val/score" in record]
    assert scores[-1] > scores[0] + 0.2 and "head.weight" in final_state(run)
    assert b"example_plugin" not in (run / "model.safetensors").read_bytes()
    assert "Install the package f2c-example-plugin" in refused("eval", run, faces / "val")
    assert "unknown head 'normface'" in refused(*tiny_run(faces, run, *changes))
    assert f2c("eval", tmp_path / "model.onnx", faces / "val", "--json")["tar_at_far"]["1e-1"] > scores[0] + 0.2


class Net(nn.Module):
    """Random in training, and impossible to trace."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.Dropout(0.2), nn.Flatten(), nn.Linear(512, 12))

    def forward(self, images):
        return self.layers(images) if images.shape[1] == 3 else None


def stopping_at(step):
    """As if SIGTERM came before this step."""
    steps = itertools.count()
    return mock.patch.object(loop, "stop_requests", lambda: nullcontext(lambda: 15 * (next(steps) >= step)))


def test_a_module_and_an_augmentation_resume_bit_for_bit(faces, tmp_path):
    keys = tiny_run(faces, tmp_path / "whole", f"data.val={faces / 'val'}")[2:]
    whole, broken, seen = Net(), Net(), []
    broken.load_state_dict(whole.state_dict())

    def noisy(images):
        seen.append(images.shape)
        return images + 0.1 * torch.randn_like(images)

    state = torch.get_rng_state()
    package.train("demo", keys, backbone=whole, augment=noisy)
    assert seen[0] == (48, 3, 32, 32) and torch.get_rng_state().equal(state)
    assert_identical(dict(whole.state_dict()), read_weights(tmp_path / "whole").state)
    with stopping_at(7), pytest.raises(package.Stopped, match="step 8"):
        package.train("demo", [*keys, f"out={tmp_path / 'broken'}"], backbone=broken, augment=noisy)
    package.train("demo", [*keys, f"out={tmp_path / 'broken'}"], backbone=Net(), augment=noisy)
    assert_identical(final_state(tmp_path / "broken"), final_state(tmp_path / "whole"))

    assert "backbone=MyNet()" in refused("eval", tmp_path / "whole", faces / "val")
    package.export(tmp_path / "whole", tmp_path / "model.onnx", backbone=Net())
    metrics = package.evaluate(tmp_path / "whole", faces / "val", backbone=Net())
    assert metrics["auc"] == pytest.approx(
        f2c("eval", tmp_path / "model.onnx", faces / "val", "--json")["auc"], abs=1e-3
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backbone": nn.Linear(5, 5)}, "failed on images of shape"),
        ({"backbone": nn.Conv2d(3, 3, 1)}, "one tensor of embeddings"),
        ({"augment": lambda images: images[:, :, :8]}, "shape that it was given"),
    ],
)
def test_a_module_or_augmentation_that_does_not_fit(faces, tmp_path, options, message):
    with pytest.raises(package.UserError, match=message):
        package.train("demo", tiny_run(faces, tmp_path)[2:], **options)


def test_a_vit_resumes_bit_for_bit_and_its_gallery_net_is_not_random(faces, tmp_path):
    changes = ["backbone.name=vit_t", "data.size=18", "optim.name=adamw", "train.batch_size=4", "train.images=16"]
    f2c(*tiny_run(faces, tmp_path / "whole", *changes))
    with stopping_at(1), pytest.raises(package.Stopped):
        package.train("demo", tiny_run(faces, tmp_path / "broken", *changes)[2:])
    f2c(*tiny_run(faces, tmp_path / "broken", *changes))
    assert_identical(final_state(tmp_path / "broken"), final_state(tmp_path / "whole"))

    net, images = BackboneConfig(name="vit_t").build((27, 27)), torch.randn(4, 3, 27, 27)
    gallery = F2C(net, 512, 8).gallery
    assert not net(images).equal(net(images)) and gallery(images).equal(gallery(images))
    assert gallery(images).mean(0).abs().max() < 1e-4  # its BatchNorm still uses the batch


def test_a_timm_net_downloads_once_and_keeps_its_normalisation(faces, tmp_path):
    create, downloads, trunk = timm.create_model, [], timm.create_model("test_resnet", num_classes=0).eval()

    def stand_in_for_the_hub(name, pretrained, **options):
        net = create(name, False, **options)
        if pretrained:
            downloads.append(name)
            net.load_state_dict(trunk.state_dict())
        return net

    changes = ["backbone.name=timm:test_resnet", "backbone.pretrained=true", "train.freeze=trunk"]
    with mock.patch.object(timm, "create_model", stand_in_for_the_hub):
        for images in (48, 96):
            f2c(*tiny_run(faces, tmp_path / "run", *changes, f"train.images={images}"))
        f2c("export", tmp_path / "run", tmp_path / "model.onnx", "--no-mirror")
    assert downloads == ["test_resnet"]

    pixels, settings = np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8), trunk.pretrained_cfg
    state = read_weights(tmp_path / "run").state
    features = trunk(torch.tensor((pixels / 255 - settings["mean"]) / settings["std"]).float().permute(0, 3, 1, 2))
    norm = [state[f"features.{name}"] for name in ("running_mean", "running_var", "weight", "bias")]
    expected = nn.functional.normalize(nn.functional.batch_norm(features @ state["fc.weight"].T, *norm))
    np.testing.assert_allclose(package.load(tmp_path / "model.onnx").embed(pixels), expected.detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("backbone.name=timm:resnett18", "Did you mean 'resnet18'"),
        ("backbone.name=timm:hf-hub:someone/net", "timm has no net"),
        ("backbone.pretrained=true", "is for timm's nets"),
        ("backbone.mask=0.1", "has no `mask`"),
        ("train.checkpoint_activations=true", "no sequence of blocks"),
    ],
)
def test_backbone_keys_that_do_not_apply(faces, tmp_path, change, message):
    assert message in refused(*tiny_run(faces, tmp_path, change))


FAMILIES = [
    "tiny",
    "mobilefacenet",
    "iresnet18",
    "vit_t",
    "resnet34",
    "lenetspp",
    "localface",
    "deepid",
    "timm:test_vit",
]


def size_for(name):
    return (112, 96) if name == "localface" else (32, 32)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_backbone_exports_and_takes_a_step_with_each_kind_of_head(name, faces, tmp_path):
    small = [f"backbone.name={name}", "data.size={}x{}".format(*size_for(name)), "train.batch_size=4", "optim.name=sgd"]
    for head in ("f2c", "published", "softmax"):  # with partners, with pairs, and with weights of its own
        config = load_config(
            "demo", [f"data.train={faces / 'val'}", "backbone.dim=8", "train.compile=false", *small, *HEADS[head]]
        )
        corpus = open_corpus(config)
        spec = model_spec(config, corpus)
        learner, loader = build(config, corpus, spec, CPU)
        batch = next(loader.batches(CPU))
        if head == "published":  # which may have nothing to learn from identities' first visit
            learner.step(batch, 0)
        outcome = learner.step(batch, 0.001)
        assert outcome.kept and outcome.metrics["train/gradient_norm"] > 0, head
    save_model(tmp_path / "model.safetensors", spec, snapshot(learner.nets))
    assert package.export(tmp_path, tmp_path / "model.onnx") > 0.9999


class SharedLayers(nn.Module):
    """Folding BatchNorm would change it, and its `view` cannot take a channels-last map."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.fc = nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4), nn.Linear(256, 8)

    def forward(self, images):
        maps = self.norm(self.conv(images)) + self.norm(self.conv(images.flip(3))).relu()
        return self.fc(maps.view(maps.size(0), -1))


def test_a_loaded_module_gives_what_the_trained_one_does(faces, tmp_path):
    net, images = SharedLayers(), torch.rand(4, 3, 32, 32)
    package.train("demo", tiny_run(faces, tmp_path, f"data.val={faces / 'val'}")[2:], backbone=net)
    loaded = package.load(tmp_path, mirror=False, device="cpu", backbone=SharedLayers())
    torch.testing.assert_close(loaded(images.contiguous(memory_format=torch.channels_last)), net.eval()(images))


def test_a_timm_net_can_end_at_an_early_stage(faces, tmp_path):
    f2c(*tiny_run(faces, tmp_path, "backbone.name=timm:resnet18", "backbone.stage=2", "train.images=48"))
    state = read_weights(tmp_path).state
    assert state["fc.weight"].shape == (16, 128 * 4 * 4) and not any("layer3" in key for key in state)
    assert package.export(tmp_path, tmp_path / "model.onnx") > 0.9999
    assert "backbone.stage" in refused(
        *tiny_run(faces, tmp_path / "b", "backbone.name=timm:resnet18", "backbone.stage=9")
    )
