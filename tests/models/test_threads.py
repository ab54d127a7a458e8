"""Loading a model is of no concern to a program's other threads."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import f2c
from f2c.backbones import BackboneConfig
from f2c.models.file import Spec, Weights
from f2c.models.loading import from_weights


def test_other_threads_keep_their_modules_random_numbers_and_environment(trained, export):
    net, drawn, interval = nn.Sequential(nn.Linear(4, 4)), [], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(1) as pool:
            loading = pool.submit(lambda: [f2c.load(path) for path in (trained, export) * 2])
            while not loading.done():
                assert isinstance(net(torch.ones(1, 4)), torch.Tensor) and "PATH" in os.environ
                drawn.append(torch.randint(2**62, ()).item())
    finally:
        sys.setswitchinterval(interval)
    assert len(loading.result()) == 4 and len(set(drawn)) == len(drawn) > 10


@pytest.mark.parametrize(
    ("name", "unfoldable"), [("mobilefacenet", 0), ("iresnet18", 9), ("resnet34", 0), ("vit_t", 0), ("deepid", 0)]
)
def test_a_net_is_built_and_folded_without_torchs_shared_state(name, unfoldable):
    spec = Spec(backbone=BackboneConfig(name=name, dim=8), size=(32, 32), mirror=False)
    net, images = spec.backbone.build(spec.size), torch.randn(4, 3, 32, 32)
    for module in net.modules():
        module.momentum = 1.0
    net(images)  # gives BatchNorm statistics that matter
    before = torch.get_rng_state()
    loaded = from_weights(Weights(spec, net.state_dict()), torch.device("cpu"))
    assert torch.get_rng_state().equal(before)
    assert sum(isinstance(module, nn.BatchNorm2d) for module in loaded.net.modules()) == unfoldable
    torch.testing.assert_close(loaded(images), net.eval()(images), rtol=1e-3, atol=1e-3)
