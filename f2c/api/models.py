"""Loading and exporting models."""

import os
from typing import TYPE_CHECKING, Any

from f2c.api.arguments import PathLike, as_images, as_path, optional_path
from f2c.errors import UserError, suggestion

if TYPE_CHECKING:
    import torch

    from f2c.api.arguments import Data, Model
    from f2c.images.preprocess import Channels, Scaling
    from f2c.models.embedder import Embedder
    from f2c.precision import Precision


def load(
    path: PathLike,
    net: str = "probe",
    device: "str | torch.device | None" = None,
    mirror: bool | None = None,
    *,
    channels: "Channels | None" = None,
    scaling: "Scaling | None" = None,
    backbone: "torch.nn.Module | None" = None,
    precision: "Precision" = "auto",
) -> "Embedder":
    """Load a run folder, a model file, another trainer's weights or an ONNX file, onto a GPU if there is one.

    `mirror` overrides the model's own setting. For other people's models, `channels` is the order that they take, and
    an ONNX file's `scaling` is the mean and the deviation in (v - mean) / deviation, for v from 0 to 255.
    Each may be three numbers, one for each channel. `net` names an ONNX file's embedding among several outputs.
    A run that was given a `backbone` module needs one of that kind again, and loads its weights into a copy.
    `precision` is "fp32", "fp16", "bf16" or "auto", which is float16 on a GPU and float32 on a CPU.
    """
    from f2c.distributed import own_device
    from f2c.models.loading import load

    return load(as_path(path), net, own_device(device), mirror, channels, scaling, backbone, precision)


def check_model_options(model: object, options: dict[str, Any]) -> None:
    known = ("net", "device", "mirror", "channels", "scaling", "backbone", "precision")
    for name in options.keys() - set(known):
        raise UserError(f"There is no option '{name}'. See the function's help for its own. {suggestion(name, known)}")
    if options and not isinstance(model, str | os.PathLike):
        raise UserError(f"'{min(options)}' is for a model that is given by its path. Give it to `f2c.load`.")


def as_embedder(model: "Model", **options: Any) -> "Embedder":
    from f2c.models.embedder import Embedder

    return model if isinstance(model, Embedder) else load(model, **options)


def tested_model(model: "Model", **options: Any) -> "Embedder":
    """The first release's model files do not say whom they were trained on, but their run folders do."""
    loaded = as_embedder(model, **options)
    if isinstance(model, str | os.PathLike) and "backbone" in loaded.description and loaded.trained_on is None:
        from f2c.training.run.lineage import recover_from_run

        loaded.trained_on = recover_from_run(as_path(model))
    return loaded


def export(
    model: PathLike,
    out: PathLike,
    *,
    int8: "Data | None" = None,
    landmarks: PathLike | None = None,
    identity_depth: int | None = None,
    identity_pattern: str | None = None,
    overwrite: bool = False,
    **model_options: Any,
) -> float | dict[str, Any]:
    """Write an ONNX file, and return its lowest cosine with the model in onnxruntime.

    With `int8`, it is quantised: some of those images calibrate it, and others test it. That returns what
    `f2c export --int8 --json` prints, and `model` may be an ONNX file too. `model_options` are those of `load`.
    """
    from f2c.data.identities.naming import Naming
    from f2c.evaluation.int8_export import export_int8
    from f2c.models.loading import is_onnx
    from f2c.models.onnx_export import export_onnx

    check_model_options(model, model_options)
    model_options, naming = model_options | {"device": "cpu"}, Naming(identity_depth, identity_pattern)
    if int8 is None:
        if landmarks or naming.given:
            raise UserError("Landmarks and identity options describe the images of --int8. Give those too, or neither.")
        if is_onnx(as_path(model)):
            raise UserError(f"{model} is an ONNX file already. Give a run folder or a file of weights, or add --int8.")
        return export_onnx(load(model, **model_options), as_path(out), overwrite)
    images = as_images(int8, naming, "scoring")
    return export_int8(load(model, **model_options), images, optional_path(landmarks), as_path(out), overwrite)
