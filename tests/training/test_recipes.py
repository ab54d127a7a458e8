"""The shipped recipes learn, with their own heads, margins and optimizers, and a small net."""

import re

import pytest
from support import f2c

from f2c.config.layers import shipped
from f2c.training.config import load_config
from f2c.training.run.folder import flatten
from f2c.training.watch.monitor import read_history


def method_of(config):
    keys = flatten(config)
    kinds = ("head.name", "head.scheme", "head.margin.name", "optim.name", "optim.lr_steps", "backbone.patches")
    return *map(keys.get, kinds), keys.get("head.margin.scale") == "auto"


def distinct_recipes():
    """One of each set that differ only in their numbers. test_baselines has `up_stage2`."""
    return list({method_of(load_config(name)): name for name in shipped() if name != "up_stage2"}.values())


@pytest.mark.parametrize("command", [*distinct_recipes(), "demo head.depth=3"])
def test_it_learns(command, faces, tmp_path, capsys):
    recipe, *changes = command.split()
    config = load_config(recipe)
    small = ["backbone.name=tiny", "backbone.pretrained=false", "backbone.drop_path=null", "backbone.stage=null"]
    net = ["backbone.patches=1"] if config.backbone.name == "deepid" else [*small, "backbone.width=1"]
    if config.head.name == "f2c":  # a classifier needs its dimensions to learn this soon
        net += ["backbone.dim=64"]
    budget = ["train.batch_size=48", "train.images=7200", "train.validations=1", "train.compile=false"]
    if config.optim.name == "sgd":  # its rate goes with its batch, and it is slower than Muon
        budget += [f"optim.lr={config.optim.lr * 48 / config.train.batch_size}", "train.images=14400"]
    if config.optim.name == "adamw":
        budget += ["train.images=14400"]
    data = [f"data.train={faces / 'train'}", f"data.val={faces / 'val'}", "data.size=32"]
    f2c("train", recipe, *net, *budget, *data, *changes, f"out={tmp_path}")
    before, after = (record["val/val/tar_at_far_1e-2"] for record in read_history(tmp_path) if "val/score" in record)
    assert after > before + 0.25
    assert not re.search("ALARM|Warning", capsys.readouterr().err)
