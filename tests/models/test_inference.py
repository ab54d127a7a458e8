"""Embedding in half precision, with batches in flight, and compiled."""

from functools import partial

import numpy as np
import pytest
import torch
from support import f2c as run_cli
from support import refused
from torch import nn

import f2c
from f2c.data.store.dataset import Dataset
from f2c.images.preprocess import Preprocess
from f2c.models import inference
from f2c.models.embedder import Embedder

BATCH_SIZE = 4


@pytest.fixture
def gpu_settings(monkeypatch):
    """Give a CPU the dtype and the pipeline depth of a GPU."""
    for table in (inference._AUTO_DTYPES, inference.BATCHES_AHEAD):
        monkeypatch.setitem(table, "cpu", table["cuda"])


def make_images(count, low=0, high=256):
    return list(np.random.default_rng(0).integers(low, high, (count, 8, 8, 3), np.uint8))


def make_embedder(weight, device, precision="auto", bias=0.0):
    layer = nn.Linear(192, len(weight))
    layer.weight.data, layer.bias.data = weight, torch.full((len(weight),), bias)
    net, options = nn.Sequential(nn.Flatten(), layer).to(device), {"batch_pixels": 64 * BATCH_SIZE, "device": device}
    return Embedder(net, Preprocess((8, 8)), "linear", precision=precision, **options)


def compute_expected(weight, images, bias=0.0):
    outputs = (np.stack(images).transpose(0, 3, 1, 2) / 127.5 - 1).reshape(len(images), -1) @ weight.double().numpy().T
    return (outputs + bias) / np.linalg.norm(outputs + bias, axis=1, keepdims=True)


def test_a_trained_net_in_half_precision_stays_close_to_float32(trained, faces, device, gpu_settings):
    models = [f2c.load(trained, device=device, precision=precision) for precision in ("auto", "fp32")]
    actual, reference = (model.run(model.prepare(Dataset(faces / "val"))).unit() for model in models)
    assert models[0].engine.dtype == torch.float16 and actual.dtype == np.float32
    assert (actual != reference).any() and (actual * reference).sum(1).min() > 0.9999


def test_auto_is_float32_on_a_cpu(trained):
    assert f2c.load(trained, device="cpu").engine.dtype == torch.float32


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_an_overflow_in_a_later_batch_falls_back_to_float32(device, precision, gpu_settings, capsys):
    weight, images = 1000 + 100 * torch.randn(5, 192), make_images(9) + make_images(10, low=250)
    model = make_embedder(weight, device, precision)
    np.testing.assert_allclose(model.embed(images), compute_expected(weight, images), atol=5e-3)
    assert model.engine.dtype == torch.float32 and capsys.readouterr().err.count("overflows") == 1


def test_auto_falls_back_if_float16_is_inaccurate(device, gpu_settings, capsys):
    weight, images = 3e-8 * torch.randn(5, 192), make_images(9)  # these weights underflow
    np.testing.assert_allclose(make_embedder(weight, device).embed(images), compute_expected(weight, images), atol=1e-5)
    assert "runs in float32" in capsys.readouterr().err


def test_batches_in_flight_keep_their_order_around_rejected_images(device, gpu_settings):
    weight, images = torch.randn(5, 192), make_images(18)
    vectors, rejected = make_embedder(weight, device).try_embed([*images[:3], *[b"damaged"] * 6, *images[3:]])
    assert list(rejected) == list(range(3, 9))
    np.testing.assert_allclose(vectors, compute_expected(weight, images), atol=2e-3)


@pytest.mark.parametrize(("min_seconds", "graph_count"), [(0, 1), (3600, 0)])
def test_only_a_long_job_is_compiled_and_for_one_shape(device, min_seconds, graph_count, monkeypatch):
    graphs, weight, images = [], torch.randn(5, 192), make_images(30 * BATCH_SIZE - 1)
    torch.compiler.reset()
    monkeypatch.setitem(inference.MIN_SECONDS_TO_COMPILE, device.type, min_seconds)
    backend = lambda graph, inputs, **_: graphs.append(graph) or graph  # noqa: E731
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    np.testing.assert_allclose(make_embedder(weight, device).embed(images), compute_expected(weight, images), atol=2e-3)
    assert len(graphs) == graph_count


def test_a_compiler_error_falls_back_to_eager(monkeypatch, capsys):
    def fail(*_, **__):
        raise RuntimeError("no C++ compiler")

    weight, images = torch.randn(5, 192), make_images(30 * BATCH_SIZE)
    torch.compiler.reset()
    monkeypatch.setitem(inference.MIN_SECONDS_TO_COMPILE, "cpu", 0)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=fail))
    np.testing.assert_allclose(make_embedder(weight, "cpu").embed(images), compute_expected(weight, images), atol=1e-5)
    assert capsys.readouterr().err.count("torch.compile failed") == 1


@pytest.mark.parametrize("command", ["embed", "eval", "audit"])
def test_each_command_passes_its_precision_on(trained, faces, tmp_path, command, monkeypatch):
    dtypes, run_in_dtype = set(), inference._run_in_dtype
    record_dtype = lambda forward, pixels, dtype: dtypes.add(dtype) or run_in_dtype(forward, pixels, torch.float32)  # noqa: E731
    monkeypatch.setattr(inference, "_run_in_dtype", record_dtype)
    options = {"embed": [tmp_path / "out"], "eval": ["--against", trained], "audit": ["--out", tmp_path / "out"]}
    run_cli(command, trained, faces / "val", *options[command], "--precision", "bf16")
    assert dtypes == {torch.bfloat16}


def test_an_unusable_precision_is_refused(trained, faces, tmp_path):
    with pytest.raises(f2c.UserError, match="precision must be one of auto, fp32, bf16, fp16, got 'half'"):
        f2c.load(trained, precision="half")
    assert "precision=fp16" in refused("eval", tmp_path / "model.onnx", faces / "val", "--precision", "fp16")
