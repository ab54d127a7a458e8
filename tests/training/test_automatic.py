"""What a run decides for itself: the head's scheme, and the peak rate."""

import pytest
from support import assert_identical, f2c, final_state, tiny_run

from f2c.data.synth import synth
from f2c.training.step.optim_config import OptimConfig
from f2c.training.step.schedule import Position, Schedule, TrainConfig


@pytest.mark.parametrize(
    ("each", "changes", "scheme"),
    [
        (8, ["train.images=120"], "probes"),
        (8, ["train.images=48"], "partners"),
        (3, ["train.images=120"], "partners"),
        (8, ["train.images=120", "head.memory=false"], "partners"),
    ],
)
def test_auto_says_which_scheme_it_chose_and_learns_as_that_does(faces, tmp_path, capsys, each, changes, scheme):
    synth(tmp_path / "data", 4, each)
    changes = [f"data.train={tmp_path / 'data'}", *changes]
    f2c(*tiny_run(faces, tmp_path / "auto", *changes))
    assert f"chose {scheme}" in capsys.readouterr().err
    f2c(*tiny_run(faces, tmp_path / "fixed", *changes, f"head.scheme={scheme}"))
    auto, fixed = final_state(tmp_path / "auto"), final_state(tmp_path / "fixed")
    assert_identical({key: auto[key] for key in fixed}, fixed)
    f2c("embed", tmp_path / "auto", tmp_path / "data", tmp_path / "embeddings", "--net", "gallery")


def test_a_longer_budget_may_change_the_scheme(faces, tmp_path, capsys):
    synth(tmp_path / "data", 4, 8)
    for images, scheme in ((48, "partners"), (120, "probes")):
        f2c(*tiny_run(faces, tmp_path / "run", f"data.train={tmp_path / 'data'}", f"train.images={images}"))
        assert f"chose {scheme}" in capsys.readouterr().err
    assert final_state(tmp_path / "run")["head.pool.clock"] == 120


@pytest.mark.parametrize(("steps", "share"), [(500, 1), (2000, 1), (8000, 0.5), (200_000, 0.1)])
def test_a_longer_run_has_a_lower_rate(steps, share):
    optim, halfway = OptimConfig(lr_steps=2000, warmup=0), Position(step=steps // 2, seconds=30)
    for train in (TrainConfig(images=8 * steps, batch_size=8), TrainConfig(seconds=60)):
        assert Schedule(train, optim, 100).rate(halfway) == pytest.approx(share / 2, rel=3e-3)
