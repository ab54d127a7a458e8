"""From any kind of model file to an `Embedder`."""

import copy
import hashlib
from itertools import pairwise
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from f2c import disk
from f2c.backbones import MODULE
from f2c.backbones.layout import lay_out
from f2c.errors import UserError
from f2c.images.preprocess import Channels, Scaling, as_scaling
from f2c.models import trial
from f2c.models.embedder import Embedder
from f2c.models.file import FILE_NAME, Spec, Weights, is_safetensors, load_weights, read_description, read_own
from f2c.models.foreign import USE_ONNX, read_foreign
from f2c.precision import Precision
from f2c.progress import say


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and not disk.is_folder(path)


def read_weights(path: Path, net: str = "probe", channels: Channels | None = None) -> Weights:
    """One net from a model file, a run folder, or another trainer's weights."""
    if not disk.exists(path):
        raise UserError(f"{path} does not exist. Give a run folder or a model file.")
    if disk.is_folder(path):
        path = path / FILE_NAME
        if not disk.exists(path):
            raise UserError(f"{path.parent} has no {FILE_NAME}. Give the folder of a run that has saved its model.")
    if is_onnx(path):
        raise UserError(f"{path} is an ONNX file, which can only be run. Give the weights that it was exported from.")
    if not (is_safetensors(path) and (description := read_description(path))):
        return read_foreign(path, net, channels)
    if channels == "bgr":
        raise UserError(f"{path} is f2c's own, and takes RGB. Leave out the channel order.")
    return read_own(path, description["spec"], net)


def read_backbone_name(path: Path) -> str | None:
    """Return the backbone of an f2c run or model file, without loading its weights. For any other path, None."""
    path = path / FILE_NAME if disk.is_folder(path) else path
    description = read_description(path) if disk.is_file(path) and is_safetensors(path) else None
    return description["spec"].backbone.name if description else None


def _fold(net: nn.Module) -> nn.Module:
    """Pairs layers in the order of their definition. Tracing would know better, but patches every thread's modules."""
    for parent in list(net.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())
    return net


@torch.no_grad()
def _folded(net: nn.Module, spec: Spec) -> nn.Module:
    """With each BatchNorm folded into the convolution before it, unless that fails or changes what the net gives."""
    if spec.backbone.built_in:
        return _fold(net)
    images = torch.rand(2, 3, *spec.size, generator=torch.Generator().manual_seed(0))
    try:
        folded = _fold(copy.deepcopy(net))
        torch.testing.assert_close(folded(images), net(images), rtol=1e-3, atol=1e-3)
    except Exception:  # the net's own code may use its layers in any way, and raise anything
        return net
    return folded


def _for_inference(net: nn.Module, spec: Spec) -> nn.Module:
    net = lay_out(_folded(net.eval(), spec), spec.size, spec.backbone.built_in)
    for tensor in net.state_dict().values():  # denormal weights slow a CPU down many times
        if tensor.is_floating_point():
            tensor.masked_fill_(tensor.abs() < torch.finfo(torch.float32).tiny, 0)
    return net.eval().requires_grad_(False)


def from_weights(
    weights: Weights,
    device: torch.device,
    title: object = "The model",
    module: nn.Module | None = None,
    precision: Precision = "auto",
) -> Embedder:
    """The weights go into a copy of `module`, or else into the backbone that their description names."""
    spec, state = weights.spec, weights.state
    if module is not None and spec.backbone.name != MODULE:
        raise UserError(f"{title} names its own backbone, {spec.backbone.name}. Leave out `backbone`.")
    net = spec.blank_net(title) if module is None else copy.deepcopy(module).cpu()
    load_weights(net, state, title, USE_ONNX if module is None else "Give the module that it was trained with.")
    digest = hashlib.sha256(repr((spec.size, spec.mirror)).encode())
    for key in sorted(state):
        digest.update(key.encode() + state[key].float().cpu().numpy().tobytes())
    return Embedder(
        _for_inference(net, spec).to(device),
        spec.preprocess,
        digest.hexdigest()[:16],
        mirror=spec.mirror,
        device=device,
        trained_on=weights.trained_on,
        description=spec.model_dump(mode="json"),
        title=title,
        precision=precision,
    )


def load(
    path: Path,
    net: str,
    device: torch.device,
    mirror: bool | None,
    channels: Channels | None,
    scaling: Scaling | None,
    module: nn.Module | None = None,
    precision: Precision = "auto",
) -> Embedder:
    if channels not in (None, "rgb", "bgr"):
        raise UserError(f"The channel order is rgb or bgr, and not {channels!r}.")
    if is_onnx(path):
        from f2c.models.onnx_model import load_onnx

        if precision not in ("auto", "fp32"):
            raise UserError(f"{path} is an ONNX file, which runs in its stored types. Leave out precision={precision}.")
        output = None if net == "probe" else net
        return load_onnx(path, output, device, mirror, channels, None if scaling is None else as_scaling(scaling))
    if scaling is not None:
        raise UserError(f"The scaling can be set only for an ONNX file. Leave it out for {path}.")
    weights = read_weights(path, net, channels)
    if mirror is not None:
        weights = weights._replace(spec=weights.spec.model_copy(update={"mirror": mirror}))
    model = from_weights(weights, device, path, module, precision)
    if model.preprocess.aligned:  # faces would say nothing of a net for other things
        outputs = model.net(trial.faces(model.preprocess).to(device))
        if fault := trial.blindness(outputs.cpu(), path):
            say(f"Warning: {fault} Check its weights, and test it with `f2c eval`.")
    return model
