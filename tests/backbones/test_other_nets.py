"""ViTs and AdaFace's nets, against plain versions that are written from their layer tables."""

import sys
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import refused
from torch import nn

import f2c as package
from f2c.backbones import BackboneConfig
from f2c.models.loading import read_weights

PIXELS = np.random.default_rng(0).integers(256, size=(2, 112, 112, 3), dtype=np.uint8)
IMAGES = torch.tensor(PIXELS).permute(0, 3, 1, 2) / 127.5 - 1


@torch.no_grad()
def unsettled(net):
    """With no weight or statistic at its starting value, which could hide a mix-up."""
    for name, tensor in net.state_dict().items():
        if tensor.ndim == 1:
            tensor.add_(0.2 * (torch.rand_like(tensor) if "var" in name else torch.randn_like(tensor)))
    return net.eval()


def plain_vit(w, images):
    def norm(x, name):
        return F.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"])

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    patches = F.unfold(images, 9, stride=9).mT
    x = patches @ w["patch_embed.proj.weight"].flatten(1).T + w["patch_embed.proj.bias"] + w["pos_embed"]
    for block in (f"blocks.{i}" for i in range(12)):
        q, k, v = (part.split(32, 2) for part in linear(norm(x, f"{block}.norm1"), f"{block}.attn.qkv").split(256, 2))
        heads = [(q[h] @ k[h].mT / 32**0.5).softmax(2) @ v[h] for h in range(8)]
        x = x + linear(torch.cat(heads, 2), f"{block}.attn.proj")
        x = x + linear(linear(norm(x, f"{block}.norm2"), f"{block}.mlp.fc1").clamp(0, 6), f"{block}.mlp.fc2")
    x = norm(x, "norm").flatten(1)
    for layer, bn in (("feature.0", "feature.1"), ("feature.2", "feature.3")):
        x = (linear(x, layer) - w[f"{bn}.running_mean"]) / (w[f"{bn}.running_var"] + 2e-5).sqrt()
        x = x * w[f"{bn}.weight"] + w[f"{bn}.bias"]
    return x


def test_a_vits_weights_load_and_give_the_formulas_embeddings(tmp_path):
    state = unsettled(BackboneConfig(name="vit_t", dim=24).build((112, 112))).state_dict()
    torch.save(state, tmp_path / "model.pt")
    expected = plain_vit({key: tensor.double() for key, tensor in state.items()}, IMAGES.double())
    embedded = package.load(tmp_path / "model.pt", mirror=False).embed(PIXELS)
    np.testing.assert_allclose(embedded, F.normalize(expected), atol=1e-5)


def test_masking_hides_its_share_of_each_images_patches():
    net, seen = BackboneConfig(name="vit_t", mask=0.25, drop_path=0).build((36, 36)), []
    net.feature.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].unflatten(1, (16, 256))))
    net(torch.randn(6, 3, 36, 36))
    hidden = (seen[0] == net.mask_token).all(2)
    assert hidden.sum(1).tolist() == [4] * 6 and len(hidden.unique(dim=0)) > 1


class Unit(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        projection = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))
        self.shortcut_layer = nn.MaxPool2d(1, stride) if inputs == outputs else projection
        self.res_layer = nn.Sequential(
            *(nn.BatchNorm2d(inputs), nn.Conv2d(inputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)),
            *(nn.PReLU(outputs), nn.Conv2d(outputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)),
        )

    def forward(self, x):
        return self.res_layer(x) + self.shortcut_layer(x)


@pytest.fixture(scope="module")
def ir18():
    net, widths = nn.Sequential(), [64, 64, 128, 256, 512]
    net.input_layer = nn.Sequential(nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.BatchNorm2d(64), nn.PReLU(64))
    net.body = nn.Sequential(*(unit for a, b in pairwise(widths) for unit in (Unit(a, b, 2), Unit(b, b, 1))))
    last = [nn.Linear(512 * 49, 16), nn.BatchNorm1d(16, affine=False)]
    net.output_layer = nn.Sequential(nn.BatchNorm2d(512), nn.Dropout(), nn.Flatten(), *last)
    return unsettled(net).requires_grad_(False)


@pytest.mark.parametrize(("prefix", "bgr"), [("state_dict.model.", True), ("model.net.", False)])
def test_adaface_is_bgr_and_cvlface_rgb(ir18, tmp_path, prefix, bgr):
    torch.save({prefix + key: tensor for key, tensor in ir18.state_dict().items()}, tmp_path / "model.ckpt")
    embedded = package.load(tmp_path / "model.ckpt", mirror=False).embed(PIXELS)
    np.testing.assert_allclose(embedded, F.normalize(ir18(IMAGES.flip(1) if bgr else IMAGES)), atol=1e-4)


def test_bare_adaface_weights_need_their_channel_order(ir18, faces, tmp_path):
    torch.save(ir18.state_dict(), tmp_path / "model.pt")
    assert "--channels" in refused("eval", tmp_path / "model.pt", faces / "val")
    assert read_weights(tmp_path / "model.pt", channels="rgb").spec.backbone.name == "iresnet18"


def test_a_net_that_only_resembles_a_known_one_is_sent_to_onnx(ir18, faces, tmp_path):
    """face.evoLVe's blocks lack a BatchNorm, and CVLface's ViT has other patches."""
    with torch.device("meta"):
        vit = BackboneConfig(name="vit_t").build((112, 112)).state_dict()
    shapes = {key: tensor.shape for key, tensor in vit.items()} | {"pos_embed": (1, 196, 256)}
    evolve = {key: tensor.shape for key, tensor in ir18.state_dict().items() if "res_layer.2" not in key}
    for net in (shapes, evolve):
        torch.save({key: torch.ones(()).expand(shape) for key, shape in net.items()}, tmp_path / "model.pt")
        message = refused("eval", tmp_path / "model.pt", faces / "val")
        assert "ONNX" in message and "--channels" not in message and "backbone.name" not in message


def test_lightnings_own_classes_in_a_checkpoint_are_not_needed(ir18, tmp_path):
    name = "pytorch_lightning.utilities.parsing"
    notes = type("AttributeDict", (dict,), {"__module__": name})
    modules = dict.fromkeys((name, "pytorch_lightning"), SimpleNamespace(AttributeDict=notes))
    state = {f"model.{key}": tensor for key, tensor in ir18.state_dict().items()}
    with mock.patch.dict(sys.modules, modules):
        torch.save({"state_dict": state, "hyper_parameters": notes(lr=0.1)}, tmp_path / "last.ckpt")
    assert read_weights(tmp_path / "last.ckpt").spec.backbone.dim == 16
