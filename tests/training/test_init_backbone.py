"""The large recipes have a post-norm backbone, and still start from an IResNet's weights."""

import shutil

import pytest
import torch
from support import assert_identical, f2c, refused

from f2c.backbones import BackboneConfig
from f2c.models.loading import read_weights
from f2c.training.config import load_config


def make_train_args(faces, output_directory, *overrides):
    backbone = ["data.size=16", "backbone.width=0.03125", "backbone.dim=4", "train.compile=false"]
    budget = ["train.batch_size=4", "train.images=4"]
    return ["train", "ms1mv3", f"data.train={faces / 'val'}", f"out={output_directory}", *backbone, *budget, *overrides]


@pytest.mark.parametrize("name", ["iresnet50", "postnorm50"])
def test_init_decides_the_backbone_and_may_be_deleted_before_resuming(faces, tmp_path, name):
    f2c(*make_train_args(faces, tmp_path / "init", f"backbone.name={name}"))
    command = make_train_args(faces, tmp_path / "run", f"init={tmp_path / 'init'}", "optim.lr=1e-30")
    f2c(*command)
    initial, trained = (read_weights(tmp_path / directory) for directory in ("init", "run"))
    assert trained.spec.backbone.name == name
    assert_identical(trained.state["layer3.0.conv1.weight"], initial.state["layer3.0.conv1.weight"])
    other_name = {"iresnet50": "postnorm50", "postnorm50": "iresnet50"}[name]
    assert "layer1.0.bn1" in refused(*command, f"out={tmp_path / 'other'}", f"backbone.name={other_name}")
    shutil.rmtree(tmp_path / "init")
    f2c(*command, "train.images=8")
    assert load_config(str(tmp_path / "run/config.yaml")).backbone.name == name


@pytest.mark.parametrize("recipe", ["ms1mv3", "glint360k", "webface42m"])
def test_another_trainers_weights_choose_iresnet(recipe, tmp_path):
    torch.save({}, tmp_path / "model.pt")
    assert load_config(recipe).backbone.name == "postnorm50"
    assert load_config(recipe, [f"init={tmp_path / 'model.pt'}"]).backbone.name == "iresnet50"
    assert load_config(f"arcface_torch_{recipe}").backbone.name == "iresnet50"


def test_postnorm_lacks_only_the_first_batch_norm_of_each_block():
    with torch.device("meta"):
        iresnet, postnorm = (BackboneConfig(name=name).build((112, 112)) for name in ("iresnet18", "postnorm18"))
    expected = [key for key in iresnet.state_dict() if not (key.startswith("layer") and ".bn1." in key)]
    assert list(postnorm.state_dict()) == expected and len(iresnet.state_dict()) == len(expected) + 8 * 5
