import json

import pytest
import torch
import torch.nn.functional as F

from f2c.backbones import BackboneConfig
from f2c.backbones.deepid import PATCHES, ConvNet, DeepID
from f2c.backbones.layers import LocalConv


def outline(name, size=(112, 112), **options):
    with torch.device("meta"):
        return BackboneConfig(name=name, **options).build(size)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        *(("r18", 24_025_600), ("r34", 34_139_328), ("r50", 43_590_848), ("r100", 65_156_160)),
        *(("r200", 118_833_920), ("mbf", 2_059_520), ("resnet34", 21_284_672)),
    ],
)
def test_published_parameter_counts(name, count):
    assert sum(parameter.numel() for parameter in outline(name).parameters()) == count


@pytest.mark.parametrize("name", ["r18", "r50", "mbf"])
def test_arcface_torch_keys(formats, name):
    lines = (line.split(" ", 2) for line in (formats / "arcface_torch_state_dict_keys.txt").read_text().splitlines())
    expected = {key: json.loads(shape) for net, key, shape in lines if net == name}
    assert {key: list(tensor.shape) for key, tensor in outline(name).state_dict().items()} == expected


@pytest.mark.parametrize("name", ["tiny", "mbf", "r18", "postnorm18", "resnet34", "lenetspp", "localface", "deepid"])
@pytest.mark.parametrize("size", [(112, 96), (45, 33)])
def test_any_size_gives_embeddings(name, size):
    size = (112, 96) if name == "localface" else size
    assert outline(name, size, dim=24)(torch.empty(2, 3, *size, device="meta")).shape == (2, 24)


def test_layer_tables():
    assert outline("localface", (112, 96)).fc.in_features == 6656
    assert [ConvNet(3, (39, 31), skip=skip).deepid.in_features for skip in (True, False)] == [360 + 160, 160]
    assert len(set(PATCHES)) == 60
    assert outline("deepid", dim=160, patches=60)(torch.empty(2, 3, 112, 112, device="meta")).shape == (2, 9600)


@pytest.mark.parametrize("region", [1, 2])
def test_local_convolution_is_a_convolution_in_each_block(region):
    layer, x = LocalConv(3, 5, 3, (4, 6), region), torch.randn(2, 3, 6, 8)
    layer.bias.data.normal_()
    y, filters, biases = layer(x), layer.weight.view(*layer.blocks, 5, 3, 3, 3), layer.bias.view(5, *layer.blocks)
    for i in range(4):
        for j in range(6):
            a, b = i // region, j // region
            torch.testing.assert_close(y[:, :, i, j], F.conv2d(x, filters[a, b], biases[:, a, b])[:, :, i, j])


def test_a_mirrored_face_gives_the_opposite_patch_mirrored():
    patches, face = [net[0] for net in DeepID(4, (112, 96), patches=10).nets], torch.rand(1, 3, 112, 96)
    for own, opposite in [(0, 0), (1, 1), (5, 5), (6, 7), (7, 6), (8, 9)]:
        torch.testing.assert_close(patches[own](face.flip(3)), patches[opposite](face).flip(3))
