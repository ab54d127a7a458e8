"""The command that looks for faults in a dataset."""

from pathlib import Path
from typing import Annotated

from typer import Option

from f2c import api
from f2c.cli import options
from f2c.cli.options import AsJson, DataPath, ModelPath, Overwrite, model_options, show
from f2c.progress import is_first_rank, say


def audit(
    model: ModelPath,
    data: DataPath,
    out: Annotated[Path, Option(help="Where the page and the lists go.")] = Path("audit"),
    test: Annotated[Path | None, Option(help="A test set, whose people should not be in DATA.")] = None,
    threshold: Annotated[float | None, Option(help="A mean cosine above which two identities are one.")] = None,
    landmarks: options.Landmarks = None,
    identity_depth: options.IdentityDepth = None,
    identity_pattern: options.IdentityPattern = None,
    net: options.Net = "probe",
    mirror: options.Mirror = None,
    channels: options.Channels = None,
    scaling: options.Scaling = None,
    precision: options.Precision = "auto",
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Find duplicates, wrong labels, split identities and test-set overlap."""
    summary = api.audit_dataset(
        model,
        data,
        out,
        test=test,
        threshold=threshold,
        landmarks=landmarks,
        identity_depth=identity_depth,
        identity_pattern=identity_pattern,
        overwrite=overwrite,
        precision=precision,
        **model_options(net, mirror, channels, scaling),
    )
    if is_first_rank():
        show(summary, as_json)
    say(f"Review {out / 'audit.html'}. Then pack with --repairs and the file that it saves.")
