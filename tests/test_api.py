"""The Python interface, as a notebook or a server would call it."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from support import f2c as command

import f2c
from f2c.evaluation.benchmark import run_protocol
from f2c.evaluation.result import Protocol
from f2c.training.assembly import tuned_for_training


def process_settings():
    torch.optim.SGD([torch.ones(1)])  # which imports more of torch, and that sets some
    handlers = [signal.getsignal(kind) for kind in (signal.SIGINT, signal.SIGTERM)]
    of_torch = [torch.get_rng_state().tolist(), torch.get_num_threads(), torch.get_float32_matmul_precision()]
    of_opencv = [cv2.getNumThreads(), cv2.utils.logging.getLogLevel()]
    return [
        handlers,
        of_torch,
        torch.backends.cudnn.benchmark,
        of_opencv,
        dict(os.environ),
        np.random.get_state()[1].tolist(),
    ]


def test_the_whole_path_on_a_thread_leaves_the_process_as_it_was(faces, tmp_path):
    def whole_path():
        people = {folder.name: [Image.open(path) for path in folder.iterdir()] for folder in faces.glob("folders/s*")}
        data, records = f2c.pack(people, str(tmp_path / "data"), size=(32, 32), holdout=10), []
        keys = {"data.train": data.path, "data.val": f"{data.path}-val", "out": tmp_path / "run", "train.images": 512}
        with torch.no_grad():
            summary = f2c.train(
                "demo", keys | {"train.log_every": 1, "train.compile": False}, callbacks=[records.append]
            )
        assert [record["images"] for record in records if "loss/total" in record] == [256, 512]
        assert summary["score"] == records[-1]["val/score"]
        model = f2c.load(summary["out"])
        assert f2c.evaluate(model, f2c.open_dataset(f"{data.path}-val"))["tar_at_far"]["1e-3"] == summary["score"]
        assert f2c.evaluate(model, people)["trained_on"] == 30
        with pytest.raises(f2c.UserError, match="unknown key 'lrr'"):
            f2c.train("demo", keys | {"optim.lrr": 1})

    before = process_settings()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(whole_path).result()
    assert process_settings() == before


@pytest.mark.parametrize("setting", ["none", "tf32"])
def test_scores_are_never_in_tf32_and_its_setting_is_put_back(request, setting):
    matmul, gpu, seen = torch.backends.cuda.matmul, torch.device("cuda"), []
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = setting
    model = SimpleNamespace(device=gpu, fingerprint="", table=lambda *_, **__: torch.ones(2, 2))
    protocol = Protocol(None, lambda *_: seen.append(matmul.fp32_precision) or SimpleNamespace(metrics={}))
    with tuned_for_training(gpu):
        run_protocol(model, protocol)
        seen.append(matmul.fp32_precision)
    assert [*seen, matmul.fp32_precision] == ["ieee", "tf32", setting]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: f2c.evaluate(np.eye(4), [0, 0, 1, 1], pair="x"), "no option 'pair'"),
        (lambda: f2c.evaluate(np.eye(4), [0, 0, 1, 1], mirror=False), "f2c.load"),
        (lambda: f2c.train({"data.train": "x"}), "A path is needed"),
        (lambda: f2c.load("x", device="gpu"), "no device 'gpu'"),
    ],
)
def test_mistakes_raise_a_user_error(call, message):
    with pytest.raises(f2c.UserError, match=message):
        call()


def test_a_dataset_is_a_sequence_of_arrays_and_labels(faces):
    data = f2c.open_dataset(faces / "val")
    pixels, label = data[-1]
    np.testing.assert_array_equal(pixels, Image.open(faces / "folders" / data.paths[199]))
    assert data.names[label] == "s1-00000039" and len(list(data)) == len(data) == 200
    images, labels = next(iter(torch.utils.data.DataLoader(data, 7, num_workers=1, multiprocessing_context="fork")))
    assert images.shape == (7, 32, 32, 3) and labels.tolist() == [0] * 5 + [1] * 2


def test_evaluate_returns_what_the_command_prints_and_scores_embeddings_too(trained, faces):
    metrics, data = f2c.evaluate(trained, faces / "val"), f2c.open_dataset(faces / "val")
    assert metrics == command("eval", trained, faces / "val", "--json")
    embeddings = 3 * f2c.load(trained).embed(pixels for pixels, _ in data)
    untouched = embeddings.copy()
    for labels in (data.labels, [f"person {y}" for y in data.labels], faces / "val", faces / "folders"):
        again = f2c.evaluate(embeddings, labels)
        assert (again["rank1"], again["tar_at_far"]) == (
            metrics["rank1"],
            pytest.approx(metrics["tar_at_far"], abs=0.003),
        )
    np.testing.assert_array_equal(embeddings, untouched)
    with pytest.raises(f2c.UserError, match="one row for each"):
        f2c.evaluate(embeddings, [0, 1])


def test_ctrl_c_saves_and_raises_and_leaves_the_process_as_it_was(faces, tmp_path):
    before = process_settings()
    keys = {"data.train": faces / "val", "out": tmp_path, "train.log_every": 1, "train.compile": False}
    keys["train.batch_size"] = 16
    with pytest.raises(f2c.Stopped, match="step 2"):
        f2c.train("demo", keys, callbacks=[lambda _: os.kill(os.getpid(), signal.SIGINT)])
    assert (tmp_path / "model.safetensors").exists() and process_settings() == before
