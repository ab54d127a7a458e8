"""AdaFace's and CVLface's IResNet, which is arcface_torch's under other keys, with two small differences."""

import torch

from f2c.models.file import State

END, FIRST_LAYER = "output_layer.4.running_mean", "input_layer.0.weight"
_EPS = 1e-5  # BatchNorm's
_OUTER = {
    "input_layer.0": "conv1",
    "input_layer.1": "bn1",
    "input_layer.2": "prelu",
    "output_layer.0": "bn2",
    "output_layer.3": "fc",
    "output_layer.4": "features",
}
_IN_A_BLOCK = {f"res_layer.{i}": name for i, name in enumerate(("bn1", "conv1", "bn2", "prelu", "conv2", "bn3"))}
_IN_A_BLOCK |= {"shortcut_layer.0": "downsample.0", "shortcut_layer.1": "downsample.1"}


def _layer_names(state: State) -> dict[str, str]:
    """Its blocks are one list, in which a stage starts wherever a shortcut has weights."""
    names, stage, place, block = dict(_OUTER), 1, 0, 0
    while f"body.{block}.res_layer.0.weight" in state:
        if f"body.{block}.shortcut_layer.0.weight" in state:
            stage, place = stage + 1, 0
        names |= {f"body.{block}.{theirs}": f"layer{stage}.{place}.{ours}" for theirs, ours in _IN_A_BLOCK.items()}
        block, place = block + 1, place + 1
    return names


def _plain_shortcut(state: State) -> State:
    """Its first shortcut only skips pixels. So ours gets an identity kernel, and a BatchNorm that undoes itself.

    That takes the statistics of the block's input, so that it changes little in training too.
    """
    mean, variance = (state[f"layer1.0.bn1.running_{name}"].float() for name in ("mean", "var"))
    norm = {"running_mean": mean, "running_var": variance, "bias": mean, "weight": (variance + _EPS).sqrt()}
    shortcut = {f"1.{name}": values.clone() for name, values in norm.items()}
    shortcut |= {"0.weight": torch.eye(len(mean))[:, :, None, None], "1.num_batches_tracked": torch.tensor(0)}
    return {f"layer1.0.downsample.{key}": tensor for key, tensor in shortcut.items()}


def as_iresnet(state: State) -> State:
    """Keys that it does not know are kept, for the caller to refuse."""
    names, renamed = _layer_names(state), {}
    for key, tensor in state.items():
        layer, _, kind = key.rpartition(".")
        renamed[f"{names.get(layer, layer)}.{kind}"] = tensor
    if not {"layer1.0.bn1.running_mean", "layer1.0.bn1.running_var"} <= renamed.keys():
        return renamed
    dim = state[END].numel()  # its last BatchNorm has no weights
    return {"features.weight": torch.ones(dim), "features.bias": torch.zeros(dim)} | renamed | _plain_shortcut(renamed)
