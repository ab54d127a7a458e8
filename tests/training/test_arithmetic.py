"""The count of a run's arithmetic, against sums worked out from the layers' shapes."""

import json

import pytest
import torch
from support import f2c, tiny_run
from torch import nn

from f2c.backbones import BackboneConfig
from f2c.training.step.arithmetic import count_flop


def forward_flop(net, size):
    """Of one image: each output of a layer takes a multiply-add for each of its weights."""
    counts = []
    for layer in net.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.register_forward_hook(lambda layer, _, out: counts.append(2 * out.numel() * layer.weight[0].numel()))
    net.eval()(torch.zeros(1, 3, size, size))
    return counts


@pytest.mark.parametrize("groups", [1, 4])
def test_a_backward_pass_costs_two_forward_ones(groups):
    layer, images = nn.Conv2d(8, 12, 3, padding=1, groups=groups), torch.ones(2, 8, 5, 5, requires_grad=True)
    assert count_flop(lambda: layer(images).sum().backward()) == 3 * 2 * (2 * 12 * 25) * (9 * 8 // groups)


def test_width_scales_the_channels():
    whole, quarter = (BackboneConfig(name="iresnet18", width=width).build((32, 32)) for width in (1, 0.25))
    assert sum(forward_flop(whole, 32)[1:-1]) == 16 * sum(forward_flop(quarter, 32)[1:-1])


def test_a_run_counts_both_nets_and_the_head(faces, tmp_path):
    f2c(*tiny_run(faces, tmp_path, "head.scheme=partners", "head.pool_size=100", "optim.name=sgd", "train.images=48"))
    layers = forward_flop(BackboneConfig(name="tiny", dim=16).build((32, 32)), 32)
    nets = 4 * sum(layers) - layers[0]  # the pixels take no gradient
    head = 2 * 2 * 16 * (100 + 24)  # two products, over the pool and the batch
    counted = json.loads((tmp_path / "summary.json").read_text())["tflop"] * 1e12
    assert counted == pytest.approx(48 * (nets + head), rel=1e-3)
