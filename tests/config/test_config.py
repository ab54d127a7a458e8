from types import SimpleNamespace

import numpy as np
import pytest

from f2c.config.layers import read_keys_over, shipped
from f2c.errors import UserError
from f2c.training.assembly import task_for
from f2c.training.config import Config, load_config


@pytest.mark.parametrize("name", shipped())
def test_shipped_configs_survive_a_round_trip(name, tmp_path):
    config = load_config(name)
    (tmp_path / "copy.yaml").write_text(config.model_dump_json())
    assert load_config(str(tmp_path / "copy.yaml")) == config


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("train.batchsize=3", "train: unknown key 'batchsize'. Did you mean 'batch_size'"),
        ("head.poolsize=3", "Did you mean 'pool_size'"),
        ("head.margin.scal=3", "head.margin: unknown key 'scal'"),
        ("head.name=partialfc", "Did you mean 'partial_fc'"),
        ("backbone.name=iresnet5", "Did you mean 'iresnet50'"),
        ("train.images=many", "train.images: should be a valid integer"),
        ("optim.lr=nan", "optim.lr"),
        ("head=softmax", "section of keys"),
        ("seed", "key=value"),
        ("head.margin.scale=65", "head.margin.scale: should be less than or equal to 64"),
        ("head={memory: true, depth: 2}", "head.memory=false"),
        ("head={memory: false, scheme: probes}", "needs the memory"),
    ],
)
def test_mistakes_are_named(change, message):
    with pytest.raises(UserError, match=message):
        load_config("glyphs", [change])


def test_values_as_people_type_them():
    config = load_config("glyphs", ["train.images=2e6", "optim.lr=1e-2", "out=0123", "data.size=112x96", "init=null"])
    assert (config.train.images, config.optim.lr, str(config.out)) == (2_000_000, 0.01, "0123")
    assert (config.data.size, config.init) == ((112, 96), None)


def test_naming_another_head_selects_its_defaults():
    assert load_config("published", ["head.name=center"]).head.model_dump() == {
        "name": "center",
        "lambda": 0.003,
        "alpha": 0.5,
    }
    assert load_config("published", ["head.name=f2c"]).head.scheme == "published"
    assert load_config("published", ["head.sample_rate=1", "head.name=partial_fc"]).head.sample_rate == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed: 1\nseed: 2\n", "line 2: 'seed' is given twice"),
        ("a: &a [1]\nb: [*a, *a]\n", "alias"),
        ("[" * 10_000, "nests"),
        ("#" * 300_000, "too large"),
        ("base: bad.yaml\n", "its own base"),
        ("seed: !!python/object/apply:os.getcwd []\n", "seed: should be"),
        ("train:\n\tepochs: 1\n", "line 2"),
    ],
    ids=lambda value: value[:12],
)
def test_bad_files(tmp_path, content, message):
    (tmp_path / "bad.yaml").write_text(content)
    with pytest.raises(UserError, match=message):
        load_config(str(tmp_path / "bad.yaml"))


def test_a_new_budget_replaces_the_configs_own():
    assert load_config("glyphs", ["train.epochs=2"]).train.steps(2560) == 20


def test_the_margin_heads_keep_the_recipes_margin():
    for recipe, other in (("ms1mv3", "partial_fc"), ("arcface_torch_glint360k", "f2c")):
        assert load_config(recipe, [f"head.name={other}"]).head.margin == load_config(recipe).head.margin
    changed = load_config("arcface_torch_ms1mv3", ["head.name=f2c", "head.margin.margin=0.2"]).head.margin
    assert (changed.name, changed.margin) == ("arcface", 0.2)
    assert load_config("ms1mv3", ["head.name=contrastive"]).head.margin is None


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (["optim.lr=0.4", "optim.weight_decay=1e-4", "optim.momentum=0.8"], (0.4, 0.8, 1e-4)),
        (["optim.lr=0.4", "head.lr=2", "head.weight_decay=0"], (2, 0.9, 0)),
        (["optim.name=muon", "optim.lr=0.1", "optim.weight_decay=0.05"], (1, 0.9, 5e-4)),
    ],
)
def test_class_weights_follow_the_optimizer(changes, expected):
    config = load_config("arcface_torch_ms1mv3", changes)
    task = task_for(config, None, SimpleNamespace(identities=10, images=10, counts=np.ones_like))
    assert config.head.build(task).sgd == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "margin", "sample_rate", "lr", "weight_decay", "batch_size", "warmup_epochs"),
    [
        ("ms1mv3", ("arcface", 0.5), 1, 0.1, 5e-4, 8 * 128, 0),
        ("glint360k", ("cosface", 0.4), 1, 0.1, 1e-4, 8 * 128, 0),
        ("webface42m", ("cosface", 0.4), 0.2, 0.4, 5e-4, 8 * 512, 2),
    ],
)
def test_arcface_torchs_recipes(name, margin, sample_rate, lr, weight_decay, batch_size, warmup_epochs):
    """The figures are from its configs and train_v2.py, at commit 7fadd420c235 of deepinsight/insightface."""
    config = load_config(f"arcface_torch_{name}")
    head, optim = config.head, config.optim
    assert (config.backbone.name, config.backbone.dim, config.data.size) == ("iresnet50", 512, (112, 112))
    assert (head.name, head.sample_rate, head.conflict) == ("partial_fc", sample_rate, None)
    assert (head.margin.name, head.margin.margin, head.margin.scale) == (*margin, 64)
    assert (config.train.batch_size, config.train.epochs, optim.warmup * 20) == (batch_size, 20, warmup_epochs)
    assert (optim.clip, optim.decay, optim.for_class_weights()) == (5, "linear", (lr, 0.9, weight_decay))
    assert (optim.name, optim.nesterov, optim.decay_all) == ("sgd", False, True)
    assert (optim.lr, optim.momentum, optim.weight_decay) == (lr, 0.9, weight_decay)


def test_arcface_torchs_vit_recipe():
    config = load_config("arcface_torch_vit_t")
    net, optim = config.backbone, config.optim
    assert (net.name, net.drop_path, net.mask, config.head.sample_rate) == ("vit_t", 0.05, 0, 0.3)
    assert (optim.name, optim.lr, optim.weight_decay, optim.warmup * 40) == ("adamw", 1e-3, 0.1, 4)
    assert (config.train.batch_size, config.train.epochs, config.head.margin.margin) == (8 * 512, 40, 0.4)


def test_keys_that_an_override_reset_stay_reset_when_an_older_run_resumes(tmp_path):
    (tmp_path / "mine.yaml").write_text("base: demo\noptim: {lr: 0.01}\nhead: {margin: {scale: 20}, pool_size: 999}\n")
    saved = {"optim": {"name": "sgd", "lr": 0.1}, "head": {"name": "partial_fc", "margin": {"scale": 32}}}
    config = Config(**read_keys_over(saved, str(tmp_path / "mine.yaml"), ["optim.name=sgd", "head.name=partial_fc"]))
    assert (config.optim.lr, config.head.margin.scale) == (0.1, 32)
