"""Weights from other trainers: arcface_torch's nets and AdaFace's, however they were wrapped and saved."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from f2c.backbones import BackboneConfig
from f2c.backbones.iresnet import DEPTHS
from f2c.backbones.vit import SHAPES
from f2c.errors import UserError
from f2c.images.preprocess import Channels
from f2c.models import adaface
from f2c.models.file import Spec, State, Weights, is_safetensors
from f2c.progress import say

SIZE = (112, 112)
USE_ONNX = "Export other nets to ONNX with their own code, and give that file."
# The last statistic of each net, which shows where the net is in a file, and its first layer.
_IRESNET_END, _MOBILE_END, _VIT_END = (
    "features.running_mean",
    "features.layers.3.running_mean",
    "feature.3.running_mean",
)
_FIRST_LAYERS = {
    _IRESNET_END: "conv1.weight",
    _MOBILE_END: "layers.0.layers.0.weight",
    _VIT_END: "patch_embed.proj.weight",
    adaface.END: adaface.FIRST_LAYER,
}
_FFC_KEYS = {"state_dict", "lru", "qp"}  # only the F2C authors' checkpoints hold a pool's bookkeeping
# AdaFace's checkpoints are Lightning's, whose notes mention these classes. A plain dict stands in for each.
_LIGHTNING_NAMES = [
    f"pytorch_lightning.{name}"
    for name in ("utilities.parsing.AttributeDict", "callbacks.model_checkpoint.ModelCheckpoint")
]


def _load(path: Path) -> Mapping[Any, Any]:
    try:
        if is_safetensors(path):
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals([(dict, name) for name in _LIGHTNING_NAMES]):
            return dict(torch.load(path, "cpu", weights_only=True))  # it builds tensors and plain containers, no more
    except OSError:
        raise
    except Exception:  # a damaged archive or pickle raises many kinds
        raise UserError(
            f"{path} is damaged, is not a model, or holds more than weights, which f2c will not run. "
            "Give an f2c model, or a file saved with torch.save(net.state_dict(), path)."
        ) from None


def _tensors(content: Mapping[Any, Any], above: str = "") -> Iterator[tuple[str, Tensor]]:
    """Nested keys are joined with dots."""
    for key, value in content.items():
        if isinstance(value, Tensor):
            yield f"{above}{key}", value.detach()
        elif isinstance(value, Mapping) and above.count(".") < 8:
            yield from _tensors(value, f"{above}{key}.")


def _prefix(tensors: State, path: Path, net: str) -> str:
    """Where the net is in the file. `net` may be part of that, to choose among several."""
    prefixes = [key.removesuffix(end) for key in tensors for end in _FIRST_LAYERS if key.endswith(end)]
    chosen = [prefix for prefix in prefixes if f".{net}." in f".{prefix}"]
    chosen = chosen or [prefix for prefix in prefixes if prefix.startswith(("state_dict.", "state_dict_backbone."))]
    chosen = chosen or prefixes
    if len(chosen) > 1:
        raise UserError(f"{path} holds several nets: {', '.join(p[:-1] for p in chosen)}. Choose one with --net.")
    return chosen[0] if chosen else ""


def _adaface_channels(prefix: str, path: Path) -> Channels:
    """The two projects share a net, and differ in its channel order. Each wraps it in an attribute of its own."""
    if f".{prefix}".endswith(".net."):
        return "rgb"
    if f".{prefix}".endswith(".model."):
        say(f"Reading {path} as a checkpoint of AdaFace, which trains on BGR images.")
        return "bgr"
    raise UserError(
        f"{path} could be AdaFace's, which takes BGR, or CVLface's, which takes RGB. Say which with --channels, "
        "or with init_channels in training. For --against, convert it first with `f2c export --channels`."
    )


def _blocks(state: State, name: str) -> int:
    return len({key.split(".")[1] for key in state if key.startswith(f"{name}.")})


def _keys_of(config: BackboneConfig) -> set[str]:
    with torch.device("meta"):
        return set(config.build(SIZE).state_dict())


def _backbone(state: State, path: Path) -> tuple[BackboneConfig, str]:
    """And the key of its first layer."""
    end = next((end for end, first in _FIRST_LAYERS.items() if end in state and first in state), None)
    name = "mobilefacenet" if end == _MOBILE_END else None
    if end == _IRESNET_END:
        blocks = tuple(_blocks(state, f"layer{stage}") for stage in (1, 2, 3, 4))
        name = next((f"iresnet{depth}" for depth, known in DEPTHS.items() if blocks == known), None)
    if end == _VIT_END:
        found = len(state[_FIRST_LAYERS[end]]), _blocks(state, "blocks")
        name = next((name for name, shape in SHAPES.items() if (shape.width, shape.depth) == found), None)
    config = BackboneConfig(name=name, dim=state[end].numel()) if end and name else None
    if not (end and config) or state.keys() != _keys_of(config):
        raise UserError(
            f"{path} does not hold arcface_torch's IResNet, MobileFaceNet or ViT, or AdaFace's IResNet. {USE_ONNX}"
        )
    return config, _FIRST_LAYERS[end]


def read_foreign(path: Path, net: str, channels: Channels | None) -> Weights:
    """The weights, converted to take f2c's input. `channels` is the order that they were trained on."""
    content = _load(path)
    tensors = dict(_tensors(content))
    prefix = _prefix(tensors, path, net)
    state = {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
    is_adaface = adaface.END in state
    state = adaface.as_iresnet(state) if is_adaface else state
    backbone, first = _backbone(state, path)
    if is_adaface and not channels:
        channels = _adaface_channels(prefix, path)
    if channels != "rgb" and content.keys() >= _FFC_KEYS:
        say(f"Reading {path} as a checkpoint of the F2C authors' code, which trains on BGR images.")
        state[first] = state[first].flip(1) * (127.5 / 128)  # it divides pixels by 128
    elif channels == "bgr":
        state[first] = state[first].flip(1)
    return Weights(Spec(backbone=backbone, size=SIZE, mirror=True, aligned=True), state)
