import functools
import os
from pathlib import Path

import pytest
import torch
import typer
from hypothesis import HealthCheck, settings
from support import f2c, tiny_run

from f2c.data.synth import synth
from f2c.models.file import save_model
from f2c.models.loading import read_weights

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)
typer.main.get_command = functools.cache(typer.main.get_command)  # which a command would otherwise do on each call


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    if "F2C_TEST_DATA" not in os.environ:
        pytest.skip("F2C_TEST_DATA does not name a folder with real files")
    return Path(os.environ["F2C_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def formats(real_data):
    return real_data / "formats"


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path_factory):
    """No test reaches the hub, or a detector that was cached earlier."""
    monkeypatch.delenv("F2C_DETECTOR", raising=False)
    monkeypatch.setenv("HF_ENDPOINT", "file:///nowhere")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def detector(real_data, monkeypatch, offline):
    path = real_data / "data/yunet/face_detection_yunet_2023mar.onnx"
    monkeypatch.setenv("F2C_DETECTOR", str(path))
    return path


@pytest.fixture(scope="session")
def aligned_model(trained, tmp_path_factory):
    """The weights of `trained`, marked as taking aligned faces."""
    spec, state, _ = read_weights(trained)
    path = tmp_path_factory.mktemp("aligned") / "model.safetensors"
    save_model(path, spec.model_copy(update={"aligned": True}), {f"probe.{key}": value for key, value in state.items()})
    return path


@pytest.fixture(scope="session")
def faces(tmp_path_factory):
    """Cartoon faces: the datasets `train` and `val`, and the people of `val` again as `folders`."""
    root = tmp_path_factory.mktemp("faces")
    synth(root / "train", 601, 4)
    synth(root / "val", 40, 5, seed=1)
    synth(root / "folders", 40, 5, seed=1, as_folders=True)
    return root


@pytest.fixture(scope="session")
def trained(faces, tmp_path_factory):
    """A run that is long enough to tell cartoon faces apart."""
    out = tmp_path_factory.mktemp("trained") / "run"
    changes = ("train.images=38400", "train.batch_size=128", "backbone.dim=64", "train.log_every=20")
    f2c(*tiny_run(faces, out, f"data.val={faces / 'val'}", *changes))
    return out
