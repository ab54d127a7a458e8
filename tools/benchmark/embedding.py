"""Exporting embeddings from LMDB to disk, against the net's bare forward pass."""

from functools import partial
from pathlib import Path

import numpy as np
import torch

import f2c
from f2c.allocator import reuse_freed_memory
from f2c.backbones import BackboneConfig
from f2c.data.store.dataset import Dataset
from f2c.data.store.views import Subset
from f2c.models import inference
from f2c.models.file import Spec, save_model, snapshot
from f2c.precision import autocast
from f2c.search.enrol import export_embeddings
from tools.benchmark.harness import DEVICE, Step, race, ratio
from tools.benchmark.steps import faces


def _save_random_model(work: Path, backbone: str, mirror: bool) -> Path:
    """Its BatchNorm statistics are those of random images, so that its activations have a trained net's range."""
    config, path = BackboneConfig(name=backbone), work / f"{backbone}.safetensors"
    net = config.build((112, 112))
    torch.optim.swa_utils.update_bn([2 * torch.rand(8, 3, 112, 112) - 1], net)
    save_model(path, Spec(backbone=config, size=112, mirror=mirror), snapshot({"probe": net}))
    return path


def _build_export(path: Path, image_count: int, precision: str = "auto", compiled: bool = False) -> Step:
    """With `compiled`, the job counts as long enough to compile for."""
    inference.MIN_SECONDS_TO_COMPILE[DEVICE.type] = 0 if compiled else float("inf")
    reuse_freed_memory()
    model, dataset = f2c.load(path, precision=precision), Dataset(faces(path.parent))
    source = model.prepare(Subset(dataset, np.arange(image_count) % len(dataset)))

    def export() -> dict:
        manifest = export_embeddings(model, source, path.parent / f"embedded-{precision}-{compiled}", overwrite=True)
        return {"rows": manifest["rows"], "dtype": str(model.engine.dtype)}

    if compiled:
        model.run(model.prepare(dataset))
    return export


def _build_forward(path: Path, input_count: int, batch_size: int, compiled: bool = False) -> Step:
    reuse_freed_memory()
    model = f2c.load(path)
    net = torch.compile(model.net, dynamic=False) if compiled else model.net
    inputs = torch.randn(batch_size, 3, 112, 112, device=DEVICE).contiguous(memory_format=torch.channels_last)

    def forward(batch_count: int = input_count // batch_size) -> None:
        with torch.no_grad(), autocast(DEVICE, model.engine.dtype):
            for _ in range(batch_count):
                net(inputs)

    forward(1)
    return forward


def embed(work: Path) -> dict:
    """For a CPU: MobileFaceNet, against its folded, channels-last forward pass at the best of three batch sizes."""
    path, batch_sizes = _save_random_model(work, "mbf", mirror=False), (2, 8, 32)
    faces(work)
    variants = {str(size): partial(_build_forward, path, 256, size) for size in batch_sizes}
    results = race({"embed": partial(_build_export, path, 256)} | variants, 3, 1, 1)
    return results | {"over_forward": max(ratio(results, "embed", name) for name in variants)}


def gpu_embed(work: Path) -> dict:
    """For a GPU: IResNet-50 with mirroring, in each mode, against its compiled float16 forward pass."""
    path, image_count = _save_random_model(work, "r50", mirror=True), 102_400
    faces(work)
    variants = {
        "fp32": partial(_build_export, path, image_count, "fp32"),
        "fp16": partial(_build_export, path, image_count),
        "fp16_compiled": partial(_build_export, path, image_count, compiled=True),
        "forward": partial(_build_forward, path, 2 * image_count, 512, compiled=True),
    }
    results = race(variants, rounds=1, warm_up=0)
    return {
        name: result
        | {"images_per_second": round(image_count / result["seconds"]), "of_forward": ratio(results, "forward", name)}
        for name, result in results.items()
    }


ROWS = [embed, gpu_embed]
