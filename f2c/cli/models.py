"""Commands that convert a trained model."""

from pathlib import Path
from typing import Annotated

from typer import Option

from f2c import api
from f2c.cli import options
from f2c.cli.options import AsJson, ModelPath, Overwrite, model_options, show, show_table
from f2c.reports.tables import int8_table


def export(
    model: ModelPath,
    out: Path,
    int8: Annotated[
        Path | None, Option(metavar="DATA", help="Quantise it. Some of these images calibrate it, and others test it.")
    ] = None,
    landmarks: options.Landmarks = None,
    identity_depth: options.IdentityDepth = None,
    identity_pattern: options.IdentityPattern = None,
    net: options.Net = "probe",
    mirror: options.Mirror = None,
    channels: options.Channels = None,
    scaling: options.Scaling = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Write the model as one ONNX file, and check it in onnxruntime."""
    report = api.export(
        model,
        out,
        int8=int8,
        landmarks=landmarks,
        identity_depth=identity_depth,
        identity_pattern=identity_pattern,
        overwrite=overwrite,
        **model_options(net, mirror, channels, scaling),
    )
    if as_json:
        show(report if isinstance(report, dict) else {"cosine": report}, as_json)
    elif isinstance(report, dict):
        print(f"{out}: calibrated on {report['calibration_images']:,} images, tested on {report['tested_images']:,}.")
        show_table(int8_table(report))
    else:
        print(f"{out}: in onnxruntime, its cosine with the model is at least {report:.6f}.")
