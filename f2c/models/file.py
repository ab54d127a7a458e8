"""The model file: safetensors holding each net's weights, and the description needed to rebuild and feed them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from pydantic import ValidationError
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from f2c.backbones import MODULE, BackboneConfig
from f2c.config.section import ImageSize, Settings
from f2c.data.identities.people import People
from f2c.errors import UserError, check_version
from f2c.images.preprocess import Preprocess
from f2c.storage import atomic_file

VERSION = 2
FILE_NAME = "model.safetensors"
_TRAINED_ON = "trained_on"
type State = dict[str, Tensor]


class _OwnDraws(TorchFunctionMode):
    """f2c's nets start from a generator of their own. `fork_rng` would make other threads draw their numbers twice."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        draws = function.__name__ in ("randn", "normal_", "uniform_", "kaiming_uniform_")
        return function(*args, **(kwargs or {}) | ({"generator": torch.Generator()} if draws else {}))


class Spec(Settings):
    backbone: BackboneConfig
    size: ImageSize
    mirror: bool  # whether an embedding is the sum of the image's and its mirror's
    aligned: bool = False  # whether its training images were aligned to the five-point template
    package: str | None = None  # that adds the backbone, if it is a plug-in: for messages, and never imported
    space: str | None = None  # the fingerprint of the teacher whose embeddings its own can be compared with
    input: str = "float32 NCHW, RGB, v / 127.5 - 1"

    @property
    def preprocess(self) -> Preprocess:
        return Preprocess(self.size, self.aligned)

    def blank_net(self, source: object) -> nn.Module:
        """For the weights in `source` to be loaded into."""
        name = self.backbone.name
        if name == MODULE:
            raise UserError(
                f"{source} holds the weights of a module from Python, and not its code. Load it with "
                "f2c.load(path, backbone=MyNet()), or give the commands an ONNX file from f2c.export."
            )
        if self.backbone.fault():
            remedy = f"Install the package {self.package}." if self.package else "Upgrade f2c."
            raise UserError(f"{source} needs the backbone '{name}', which is not installed. {remedy}")
        with _OwnDraws() if self.backbone.built_in else torch.random.fork_rng(devices=[]):
            return self.backbone.build(self.size)


class Weights(NamedTuple):
    """One net, as it was stored."""

    spec: Spec
    state: State
    trained_on: People | None = None  # None if its file does not say


def to_host(state: State) -> State:
    """A copy that safetensors can write while training goes on."""
    return {key: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format) for key, tensor in state.items()}


def snapshot(nets: Mapping[str, nn.Module], trained_on: People | None = None) -> State:
    """What `save_model` takes."""
    people = trained_on._asdict() if trained_on else {}
    hashes = {f"{_TRAINED_ON}.{name}": torch.from_numpy(values) for name, values in people.items()}
    return to_host(nn.ModuleDict(nets).state_dict() | hashes)


def save_model(path: Path, spec: Spec, tensors: State, **notes: Any) -> None:
    description = json.dumps({"version": VERSION, "spec": spec.model_dump(mode="json"), **notes})
    with atomic_file(path) as partial:
        partial.write_bytes(safetensors.torch.save(tensors, {"f2c": description}))


def is_safetensors(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.read(9).endswith(b"{") or path.suffix == ".safetensors"


def read_description(path: Path) -> dict[str, Any] | None:
    """What f2c wrote beside the tensors of a safetensors file; None if another program wrote it."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get("f2c")
        if text is None:
            return None
        description = json.loads(text)
        check_version(path, description["version"], VERSION)
        return description | {"spec": Spec(**description["spec"])}
    except (safetensors.SafetensorError, ValidationError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged ({str(error).splitlines()[0]}). Restore it from a copy.") from None


def read_own(path: Path, spec: Spec, net: str) -> Weights:
    with safetensors.safe_open(path, "pt") as file:
        keys = file.keys()
        state, hashes = (
            {key.partition(".")[2]: file.get_tensor(key) for key in keys if key.startswith(f"{part}.")}
            for part in (net, _TRAINED_ON)
        )
    if not state:
        held = ", ".join(sorted({key.partition(".")[0] for key in keys} - {_TRAINED_ON}))
        raise UserError(f"{path} has no {net} net. Choose from: {held}.")
    whole = hashes.keys() == set(People._fields)
    return Weights(spec, state, People(*(hashes[name].numpy() for name in People._fields)) if whole else None)


def load_weights(
    net: nn.Module, state: State, source: object, remedy: str = "Match its backbone.name, backbone.dim and data.size."
) -> None:
    """Load every tensor or none."""
    wanted = net.state_dict()
    for key in (*wanted, *state):
        found, expected = (list(side[key].shape) if key in side else "absent" for side in (state, wanted))
        if found != expected:
            raise UserError(
                f"{source} does not fit the backbone: {key} is {found} there, and {expected} here. {remedy}"
            )
    net.load_state_dict(state)
