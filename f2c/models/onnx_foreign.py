"""Other people's ONNX files, which do not say how they are to be fed."""

import hashlib
from dataclasses import replace

import numpy as np
import onnx
import torch

from f2c.errors import UserError
from f2c.images.preprocess import Channels, Preprocess, Scaling
from f2c.models import onnx_graph, trial
from f2c.models.onnx_net import OnnxNet
from f2c.progress import say

_RAW = (0.0, 1.0)
_USUAL_SCALINGS = ((127.5, 127.5), _RAW, (0.0, 255.0))  # InsightFace's comes first
_SAME, _APART = 0.99, 0.8  # cosines of the trial faces


def _suits_a_first_layer(values: np.ndarray) -> bool:
    """Nets learn on a range that is about 1 to 5 wide, or else 255, and that starts at 0 or is centred on it."""
    values = values[np.isfinite(values)].astype(float)  # a graph may divide a blank image by its contrast
    low, high = (values.min(), values.max()) if values.size else (0, 0)
    width = high - low
    return (0.9 < width < 8 or 200 < width < 330) and (abs(low) < 0.02 * width or abs(low + high) < 0.4 * width)


def _scaling_of(net: OnnxNet, proto: onnx.ModelProto) -> Scaling:
    """The usual scaling which, after whatever the graph itself does to the pixels, suits its first layer."""
    if net.takes_bytes:
        return _RAW
    if (opening := onnx_graph.opening(proto, net.input)) is None:
        return _USUAL_SCALINGS[0]
    extremes = torch.zeros(3, 3, *net.size)  # a black image, a white one, and one that is half of each
    extremes[1] = extremes[2, :, ::2] = 255
    for mean, std in _USUAL_SCALINGS:
        if _suits_a_first_layer(net.through(opening.SerializeToString(), (extremes - mean) / std)):
            return mean, std
    raise UserError(
        f"{net.path} changes its input in a way that fits no usual range of pixels. Say what it takes with --scaling: "
        "0,1 for 0 to 255; 0,255 for 0 to 1; or 127.5,127.5 for -1 to 1."
    )


def preprocess_for(
    net: OnnxNet, proto: onnx.ModelProto, channels: Channels | None, scaling: Scaling | None
) -> Preprocess:
    """An oblong input is for whole crops, as of pedestrians, and a squarish one is for aligned faces."""
    if net.takes_bytes and scaling not in (None, _RAW):
        raise UserError(f"{net.path} takes uint8 pixels, which cannot be scaled. Leave out --scaling.")
    mean, std = scaling or _scaling_of(net, proto)
    if net.takes_grey and (channels == "bgr" or isinstance(mean, tuple)):
        raise UserError(f"{net.path} takes grey images. Leave out --channels, and give --scaling two numbers at most.")
    oblong = max(net.size) >= 1.5 * min(net.size)
    return Preprocess(net.size, not oblong, channels or "rgb", mean, std, stretch=oblong)


def fingerprint_of(proto: onnx.ModelProto, preprocess: Preprocess, mirror: bool, output: str | None) -> str:
    """Indexes store it, so it must stay the same from release to release."""
    settings = (preprocess.size, preprocess.channels, preprocess.mean, preprocess.std, mirror)
    digest = hashlib.sha256(repr((*settings, output) if output else settings).encode())
    for part in (proto.graph, *proto.functions):
        digest.update(part.SerializeToString())
    return digest.hexdigest()[:16]


def check_trial_faces(net: OnnxNet, proto: onnx.ModelProto, preprocess: Preprocess, scaling_is_known: bool) -> None:
    """An image's embedding must depend on that image, and on nothing else."""
    faces = trial.faces(preprocess)
    outputs, alone = net(faces), net(faces[:1])
    if onnx_graph.trains_its_batch_norm(proto) or trial.lowest_cosine(torch.cat([outputs[:1], alone])) < _SAME:
        raise UserError(
            f"{net.path} was exported in training mode, so an image's embedding depends on its batch or on chance. "
            "Export it again, after model.eval()."
        )
    if not (fault := trial.blindness(outputs, net.path)):
        return
    for mean, std in () if scaling_is_known or net.takes_bytes else _USUAL_SCALINGS:
        if trial.lowest_cosine(net(trial.faces(replace(preprocess, mean=mean, std=std)))) < _APART:
            raise UserError(f"{fault} They differ with --scaling {mean:g},{std:g}. Give the scaling that it takes.")
    say(f"Warning: {fault} Check its weights and --scaling, and test it with `f2c eval`.")
