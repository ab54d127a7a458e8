"""arcface_torch's training step. If $ARCFACE_TORCH names a checkout's `recognition/arcface_torch`, its own modules
run, configured as its `train_v2.py` does. Otherwise the plain versions in `baselines.py` stand in for them.
"""

import os
import sys
from importlib import import_module

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from f2c.training.config import Config
from tools.benchmark import baselines
from tools.benchmark.harness import DEVICE

SAMPLE_RATE = 0.1  # the lowest in its configs, and so the fastest
CHECKOUT = os.environ.get("ARCFACE_TORCH") if DEVICE.type == "cuda" else None  # its code needs a GPU


def join_single_rank_group() -> None:
    """As under torchrun with one GPU: DDP and every collective run."""
    dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)


def build_step(config: Config, identities: int, channels_last: bool, compiled: bool) -> baselines.ArcfaceTorchStep:
    dim = config.backbone.dim
    if CHECKOUT:
        sys.path.insert(0, CHECKOUT)
        join_single_rank_group()
        name = config.backbone.name.replace("iresnet", "r").replace("mobilefacenet", "mbf")
        net = import_module("backbones").get_model(name, dropout=0.0, fp16=True, num_features=dim)
        margin = import_module("losses").CombinedMarginLoss(64, 1.0, 0.0, 0.4, 0)
        head = import_module("partial_fc_v2").PartialFC_V2(margin, dim, identities, SAMPLE_RATE, False).to(DEVICE)
    else:
        net = config.backbone.build(config.data.size)
        head = baselines.DenseUpdateHead(identities, dim, SAMPLE_RATE, DEVICE)
    net.to(DEVICE, memory_format=torch.channels_last if channels_last else torch.contiguous_format)
    if compiled:
        net.compile(dynamic=False)
    if CHECKOUT:
        net = DistributedDataParallel(net, broadcast_buffers=False, bucket_cap_mb=16, static_graph=True)
        net.register_comm_hook(None, fp16_compress_hook)
    return baselines.ArcfaceTorchStep(net, head, channels_last, autocast=not CHECKOUT)  # its net autocasts itself
