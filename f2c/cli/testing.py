"""The command that tests a model."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from f2c import api
from f2c.cli import options
from f2c.cli.options import AsJson, ModelPath, model_options, show, show_table
from f2c.progress import is_first_rank
from f2c.reports.tables import metric_tables


class ScorerName(StrEnum):
    cosine = "cosine"
    pca = "pca"
    joint_bayesian = "joint-bayesian"
    neural = "neural"


def evaluate(
    model: ModelPath,
    data: Annotated[
        Path, Argument(metavar="DATA", help="A dataset, a folder of images, a .bin file, or IJB's folder.")
    ],
    against: Annotated[Path | None, Option(metavar="MODEL", help="Score this too, and give the difference.")] = None,
    pairs: Annotated[Path | None, Option(help="Score the pairs in this list, or in CFP's FF or FP folder.")] = None,
    gallery: Annotated[Path | None, Option(help="Search these for DATA's images: rank, mAP and FNIR.")] = None,
    gallery_model: Annotated[
        Path | None, Option(metavar="MODEL", help="Embed the gallery side with this: the teacher, or the float model.")
    ] = None,
    camera_pattern: Annotated[
        str | None, Option(metavar="REGEX", help="Finds the camera in an image's path, for --gallery; or `none`.")
    ] = None,
    templates: Annotated[Path | None, Option(help="Lines of image, template and media, for --pairs.")] = None,
    distractors: Annotated[
        Path | None, Option(help="Identify DATA's images among these, or add these to the --gallery.")
    ] = None,
    noise: Annotated[list[Path] | None, Option(help="A list of noisy probes or distractors.")] = None,
    groups: Annotated[Path | None, Option(help="Lines of identity and group: give each group's error rates.")] = None,
    far: Annotated[float | None, Option(help="At whose threshold the groups are compared.  [default: 1e-3]")] = None,
    low_shot: Annotated[bool, Option("--low-shot", help="Classify DATA with the run's own classifier.")] = False,
    scorer: ScorerName = ScorerName.cosine,
    fit: Annotated[Path | None, Option(help="Other identities, on which the scorer is fitted.")] = None,
    components: Annotated[int, Option(min=1, help="That PCA keeps.")] = 150,
    landmarks: options.Landmarks = None,
    identity_depth: options.IdentityDepth = None,
    identity_pattern: options.IdentityPattern = None,
    net: options.Net = "probe",
    mirror: options.Mirror = None,
    channels: options.Channels = None,
    scaling: options.Scaling = None,
    precision: options.Precision = "auto",
    report: Annotated[Path | None, Option(help="Write an HTML page with curves and the worst errors.")] = None,
    as_json: AsJson = False,
) -> None:
    """Score a model on identities that it has not seen."""
    metrics = api.evaluate(
        model,
        data,
        against=against,
        pairs=pairs,
        gallery=gallery,
        gallery_model=gallery_model,
        camera_pattern=camera_pattern,
        templates=templates,
        distractors=distractors,
        noise=noise or (),
        landmarks=landmarks,
        identity_depth=identity_depth,
        identity_pattern=identity_pattern,
        low_shot=low_shot,
        scorer=scorer.value,
        fit=fit,
        components=components,
        report=report,
        groups=groups,
        far=far,
        precision=precision,
        **model_options(net, mirror, channels, scaling),
    )
    if not is_first_rank():
        return
    if as_json or low_shot:
        return show(metrics, as_json)
    rates, others, *more = metric_tables(metrics)
    show_table(others[1:])
    for table in (rates, *more):
        print()
        show_table(table)
