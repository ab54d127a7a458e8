import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import HEADS, assert_identical, f2c, final_state, refused, tiny_run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from f2c.data.synth import synth
from f2c.errors import UserError
from f2c.models.loading import read_weights
from f2c.training.config import load_config
from f2c.training.step.optim_config import OptimConfig
from f2c.training.watch.monitor import read_history


def test_training_beats_the_untrained_net_on_unseen_people(trained, faces):
    summary = json.loads((trained / "summary.json").read_text())
    assert summary["score_before"] < 0.05 and summary["score"] > 0.4
    assert f2c("eval", trained, faces / "val", "--json")["tar_at_far"]["1e-4"] == summary["score"]
    assert f2c("eval", trained, faces / "val", "--net", "gallery", "--json")["rank1"] > 0.8


def test_tensorboard(trained):
    board = EventAccumulator(str(trained / "tensorboard")).Reload()
    tags = board.Tags()
    assert set(tags["scalars"]) >= {
        *("loss/total", "loss/margin", "train/learning_rate", "train/accuracy", "cosine/positive", "cosine/negative"),
        *("speed/probe_images_per_second", "speed/data_wait", "memory/peak_gb", "val/val/rank1"),
        *("pool/fill", "pool/hit_rate", "pool/age_steps"),
    }
    assert tags["images"] == ["batch", "least_trusted"] and tags["tensors"] == [
        "config/text_summary"
    ]  # alarms would be tensors too
    assert b"backbone.dim: 64" in board.Tensors("config/text_summary")[0].tensor_proto.string_val[0]
    start = board.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    assert HParamsPluginData.FromString(start).session_start_info.hparams["backbone.dim"].number_value == 64
    epochs, hours = ([event.value for event in board.Scalars(f"train/{name}")] for name in ("epoch", "hours_left"))
    assert epochs[-1] == pytest.approx(38400 / 2404) and hours[0] > hours[-1] == 0
    assert len(next(trained.rglob("metadata.tsv")).read_text().splitlines()) == 200


@pytest.mark.parametrize(
    ("head", "term"),
    [
        ("flat", "margin"),
        ("published", "hard_negative"),
        ("up", "norm_term"),
        ("center", "center"),
        ("contrastive", "contrastive"),
    ],
)
def test_a_head_logs_its_terms(faces, tmp_path, head, term):
    f2c(*tiny_run(faces, tmp_path, *HEADS[head], "train.images=48"))
    assert read_history(tmp_path)[-1].keys() >= {"loss/total", "loss/head", f"loss/{term}"}


@pytest.mark.parametrize(
    "change", ["optim.name=sgd", "optim.name=adamw", "train.precision=bf16", "train.precision=fp16", "data.workers=2"]
)
def test_options_train_and_resume(faces, tmp_path, change):
    f2c(*tiny_run(faces, tmp_path, change, "train.batch_size=8", "train.images=96"))
    before = final_state(tmp_path)
    f2c(*tiny_run(faces, tmp_path, change, "train.batch_size=8", "train.images=160"))
    after = final_state(tmp_path)
    # A float16 scaler starts high, and each step that it skips halves its scale.
    skipped = math.log2(before.get("scaler.scale", 1) / after.get("scaler.scale", 1))
    assert after["head.pool.clock"] == before["head.pool.clock"] + 8 * (8 - skipped)
    assert after["backbone.0.weight"].isfinite().all() and not after["backbone.0.weight"].equal(
        before["backbone.0.weight"]
    )


@pytest.mark.cuda
@pytest.mark.parametrize(
    "change", ["train.compile=true", "train.compile=reduce-overhead", "train.sync_bn=true", "train.capture=true"]
)
def test_gpu_options_learn(faces, tmp_path, change):
    f2c(*tiny_run(faces, tmp_path, change, f"data.val={faces / 'val'}", "train.images=4800"))
    assert f2c("eval", tmp_path, faces / "val", "--json")["tar_at_far"]["1e-1"] > 0.7


def test_cuda_graphs_are_refused_with_accumulation():
    config = load_config("glyphs", ["train.compile=reduce-overhead", "train.accumulate=2"])
    with pytest.raises(UserError, match="CUDA graphs"):
        config.train.compile_mode(torch.device("cuda"))


def test_another_validation_set_chooses_the_best_model_afresh(trained, faces, tmp_path):
    synth(tmp_path / "easy", 2, 2, seed=2)
    start = [f"init={trained}", "backbone.dim=64", "optim.lr=1e-4", "train.validations=1"]
    f2c(*tiny_run(faces, tmp_path / "run", *start, f"data.val={tmp_path / 'easy'}", "train.images=24"))
    f2c(*tiny_run(faces, tmp_path / "run", *start, f"data.val={faces / 'val'}", "train.images=48"))
    scores = [record["val/score"] for record in read_history(tmp_path / "run") if "val/score" in record]
    assert scores[0] > scores[-1]
    assert_identical(read_weights(tmp_path / "run/best.safetensors")[1], read_weights(tmp_path / "run")[1])


def test_a_budget_in_seconds(faces, tmp_path):
    f2c(*tiny_run(faces, tmp_path, "train.seconds=0.5", "train.log_every=1"))
    times = [record["seconds"] for record in read_history(tmp_path)]
    assert times[-1] >= 0.5 > max(times[:-1], default=0)


def test_fine_tuning_with_frozen_parts(trained, faces, tmp_path, capsys):
    start = [f"init={trained}", "backbone.dim=64", f"data.val={faces / 'val'}"]
    f2c(*tiny_run(faces, tmp_path / "a", *start, "train.freeze=[0,1]"))
    assert "before training" in capsys.readouterr().err
    scores = [json.loads((run / "summary.json").read_text()) for run in (trained, tmp_path / "a")]
    assert scores[1]["score_before"] == scores[0]["score"]
    before, after = read_weights(trained)[1], read_weights(tmp_path / "a")[1]
    assert {key[0] for key in before if before[key].equal(after[key])} == {"0", "1"}
    assert "13.weight is [64, 1536] there" in refused(*tiny_run(faces, tmp_path / "b", f"init={trained}"))
    assert "no part 'stem'" in refused(*tiny_run(faces, tmp_path / "b", "train.freeze=stem"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("data.train=null", "data.train is not set"),
        ("data.train={faces}/folders", "f2c pack"),
        ("data.val={faces}/nowhere", "nowhere does not exist"),
        ("data.val={faces}/folders/s1-00000000", "in no identity's folder"),
        ("train.accumulate=5", "multiple of 5"),
        ("head.pool_size=23", "global batch of 24"),
        ("out={faces}/val/dataset.json/run", "Not a directory"),
    ],
)
def test_faults_are_found_before_step_one(faces, tmp_path, change, message):
    assert message in refused(*tiny_run(faces, tmp_path / "run", change.format(faces=faces)))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("decay", "expected"),
    [("linear", [0.5, 1, 0.75, 0]), ("cosine", [0.5, 1, 0.853553, 0]), ("steps", [0.5, 1, 0.1, 0.01])],
)
def test_schedules(decay, expected):
    config = OptimConfig(warmup=0.2, decay=decay, milestones=(0.3, 0.9))
    np.testing.assert_allclose([config.schedule(p) for p in (0.1, 0.2, 0.4, 1)], expected, atol=1e-6)


def test_a_finished_run_is_left_as_it_is(faces, tmp_path):
    f2c(*tiny_run(faces, tmp_path))
    before = read_weights(tmp_path)[1]
    f2c(*tiny_run(faces, tmp_path))
    assert_identical(read_weights(tmp_path)[1], before)


def test_help_and_info_do_not_import_torch(faces):
    for arguments in (["--help"], ["info", faces / "val"]):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "f2c", *arguments], capture_output=True, text=True
        )
        assert done.returncode == 0 and "typer" in done.stderr and "torch" not in done.stderr
