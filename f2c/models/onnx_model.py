"""From an ONNX file to an `Embedder`, and the metadata by which f2c knows the files that it wrote."""

import base64
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from f2c.data.identities.people import People
from f2c.errors import UserError, check_version
from f2c.images.preprocess import Channels, Scaling, as_scaling
from f2c.models import onnx_foreign
from f2c.models.embedder import Embedder
from f2c.models.file import Spec
from f2c.models.onnx_graph import checksum, has_reduced_precision, read_proto
from f2c.models.onnx_net import OnnxNet

VERSION = 2
# Keys of the metadata: for a net that f2c has the weights of, and for an int8 copy of someone else's ONNX file.
_EXPORT, _COPY = "f2c", "f2c.copy"
# torch's threads spin for a while after each of its operations, which slows onnxruntime's. So images are prepared many
# at a time.
_PREPARED_PIXELS = 2**21


def metadata_of(model: Embedder, proto: onnx.ModelProto, int8: bool = False) -> dict[str, str]:
    """What a file keeps of the `model` that it was made from. An int8 one is another model, in the same space."""
    own = checksum(proto)
    facts = {"version": VERSION, "checksum": own, "fingerprint": own if int8 else model.fingerprint}
    facts |= model.description | {"space": model.space or (model.fingerprint if int8 else None)}
    metadata = {_EXPORT if "backbone" in facts else _COPY: json.dumps(facts)}
    for name, hashes in model.trained_on._asdict().items() if model.trained_on else ():
        metadata[f"f2c.trained_on.{name}"] = base64.b64encode(hashes.astype("<i8").tobytes()).decode()
    return metadata


@contextmanager
def _reading_metadata(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{path} has damaged f2c metadata. Export it again.") from None


def _identify(path: Path, proto: onnx.ModelProto, text: str) -> tuple[str, dict[str, Any], bool]:
    """The fingerprint, the description, and whether the file was edited: tools that change a model keep its metadata.

    Version 1 has no checksum, so only a lower precision shows.
    """
    description = json.loads(text)
    check_version(path, description.pop("version"), VERSION)
    fingerprint, recorded, actual = (
        str(description.pop("fingerprint")),
        description.pop("checksum", None),
        checksum(proto),
    )
    edited = recorded != actual if recorded else has_reduced_precision(proto)
    return (actual, description | {"space": None}, True) if edited else (fingerprint, description, False)


def _written_by_f2c(path: Path, device: torch.device, proto: onnx.ModelProto, metadata: dict[str, str]) -> Embedder:
    with _reading_metadata(path):
        fingerprint, description, edited = _identify(path, proto, metadata.get(_EXPORT) or metadata[_COPY])
        texts = [metadata[key] for name in People._fields if (key := f"f2c.trained_on.{name}") in metadata]
        people = People(*(np.frombuffer(base64.b64decode(text), "<i8") for text in texts)) if texts else None
        net = OnnxNet(path, device, description.get("output"))
        if _EXPORT in metadata:
            preprocess, mirror = Spec(**description).preprocess, False  # any mirroring is in the graph
        else:
            channels, scaling = description["channels"], as_scaling(description["scaling"])
            preprocess, mirror = onnx_foreign.preprocess_for(net, proto, channels, scaling), description["mirror"]
    if edited or preprocess.aligned:
        onnx_foreign.check_trial_faces(net, proto, preprocess, scaling_is_known=True)
    return Embedder(
        net,
        preprocess,
        fingerprint,
        mirror=mirror,
        trained_on=people,
        description=description,
        title=path,
        batch_pixels=_PREPARED_PIXELS,
    )


def load_onnx(
    path: Path,
    output: str | None,
    device: torch.device,
    mirror: bool | None,
    channels: Channels | None,
    scaling: Scaling | None,
) -> Embedder:
    proto = read_proto(path)
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    if metadata.keys() & {_EXPORT, _COPY}:
        model = _written_by_f2c(path, device, proto, metadata)
        if scaling or output or channels not in (None, model.preprocess.channels):
            raise UserError(f"{path} records its own net, channel order and scaling. Leave those out.")
        if mirror not in (None, model.description["mirror"]):
            raise UserError(f"Mirroring is built into {path}, or out of it. Choose it with `f2c export`, and not here.")
        return model
    net, mirror = OnnxNet(path, device, output), mirror is not False
    preprocess = onnx_foreign.preprocess_for(net, proto, channels, scaling)
    onnx_foreign.check_trial_faces(net, proto, preprocess, scaling_is_known=scaling is not None)
    feeding = {"channels": preprocess.channels, "scaling": (preprocess.mean, preprocess.std)}
    return Embedder(
        net,
        preprocess,
        onnx_foreign.fingerprint_of(proto, preprocess, mirror, output),
        mirror=mirror,
        description=feeding | {"mirror": mirror, "output": output},
        title=path,
        batch_pixels=_PREPARED_PIXELS,
    )
