"""Commands that enrol people and name them."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from f2c import api
from f2c.cli import options
from f2c.cli.options import AsJson, DataPath, ModelPath, Overwrite, model_options, show, show_table
from f2c.errors import UserError
from f2c.progress import say


def embed(
    model: ModelPath,
    data: DataPath,
    out: Path,
    templates: Annotated[bool, Option("--templates", help="One row for each identity: its images' mean.")] = False,
    keep_poor: Annotated[bool, Option("--keep-poor", help="Keep images that are too poor to recognise.")] = False,
    landmarks: options.Landmarks = None,
    identity_depth: options.IdentityDepth = None,
    identity_pattern: options.IdentityPattern = None,
    net: options.Net = "probe",
    mirror: options.Mirror = None,
    channels: options.Channels = None,
    scaling: options.Scaling = None,
    precision: options.Precision = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Write OUT/embeddings.npy and OUT/items.csv."""
    summary = api.embed(
        model,
        data,
        out,
        templates=templates,
        keep_poor=keep_poor,
        landmarks=landmarks,
        identity_depth=identity_depth,
        identity_pattern=identity_pattern,
        overwrite=overwrite,
        precision=precision,
        **model_options(net, mirror, channels, scaling),
    )
    say(f"{out}: {summary['rows']:,} embeddings of {summary['identities']:,} identities.")
    if summary["rejected"]:
        say(f"{summary['rejected']:,} images were left out: {out / 'rejected.csv'} says why.")
    if summary["rejected_identities"]:
        say(f"Warning: {summary['rejected_identities']:,} identities have no usable image. Add better ones.")


def index(
    paths: Annotated[
        list[Path], Argument(metavar="[EMBEDDINGS] INDEX", help="A folder from `f2c embed`, and the index.")
    ],
    approximate: Annotated[bool, Option("--approximate", help="Search faster, at a measured loss of recall.")] = False,
    add: Annotated[bool, Option("--add", help="Add EMBEDDINGS to an existing INDEX.")] = False,
    remove: Annotated[list[str] | None, Option(metavar="IDENTITY", help="Remove it from an existing INDEX.")] = None,
    calibrate: Annotated[
        Path | None, Option(metavar="STRANGERS", help="Store a threshold, from embeddings of single images.")
    ] = None,
    fpir: Annotated[float | None, Option(help="The share of strangers who may be named.  [default: 0.01]")] = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Build, change or calibrate a searchable index of embeddings."""
    from f2c.search.calibration import promise
    from f2c.search.changes import FPIR, Change, build
    from f2c.search.embeddings import read_embeddings
    from f2c.search.index import Calibration
    from f2c.search.index_folder import change_index, describe, write_index

    building = len(paths) == 2 and not (add or remove)
    changing = len(paths) == (2 if add else 1) and bool(add or remove or calibrate) and not approximate
    if not (building or changing) or (fpir is not None and not calibrate):
        raise UserError(
            "Give EMBEDDINGS INDEX [--approximate], or EMBEDDINGS INDEX --add, or INDEX --remove IDENTITY, "
            "or INDEX --calibrate STRANGERS [--fpir 0.01]."
        )
    new = read_embeddings(paths[0]) if len(paths) == 2 else None
    strangers = read_embeddings(calibrate) if calibrate else None
    fpir = FPIR if fpir is None else fpir
    if new and building:
        manifest = write_index(lambda: build(new, approximate, strangers, fpir), paths[-1], overwrite)
    else:
        manifest = change_index(paths[-1], Change(remove or (), new, strangers, fpir))
    summary = describe(manifest, strangers.fingerprint if strangers else None)
    plain = {key: summary[key] for key in ("entries", "identities")} | {"recall": summary["recall"] or "exact"}
    show(summary if as_json else plain, as_json)
    if summary["calibration"]:
        say(promise(Calibration(**summary["calibration"])))


def _search_row(result: dict[str, Any], decided: bool) -> list[str]:
    nearest = ", ".join(f"{match['identity']} {match['score']:.4f}" for match in result["matches"])
    identity = result["identity"] or ("left out" if "rejected" in result else "unknown" if decided else "undecided")
    return [result["image"], identity, result.get("rejected", nearest), ",".join(map(str, result["box"] or ()))]


def search(
    model: ModelPath,
    index: Annotated[Path, Argument(help="A folder from `f2c index`.")],
    images: Annotated[list[Path], Argument(help="Image files, or folders of them.")],
    threshold: Annotated[
        float | None, Option(help="The cosine below which a face is unknown. The default is the index's own.")
    ] = None,
    top: Annotated[int, Option(min=1, max=64, help="Candidates to list for each face.")] = 1,
    landmarks: options.Landmarks = None,
    net: options.Net = "probe",
    mirror: options.Mirror = None,
    channels: options.Channels = None,
    scaling: options.Scaling = None,
    as_json: AsJson = False,
) -> None:
    """Name each face in the images, or say that it is unknown."""
    from f2c.search.calibration import promise
    from f2c.search.identify import identify

    loaded, opened = api.load(model, **model_options(net, mirror, channels, scaling)), api.open_index(index).current()
    results = identify(opened, loaded, images, threshold, top, landmarks)
    if calibration := opened.calibrations.get(loaded.fingerprint) if threshold is None else None:
        threshold = calibration.threshold
        say(promise(calibration))
    if as_json:
        return show({"threshold": threshold, "fpir": calibration and calibration.fpir, "results": results}, as_json)
    show_table([["image", "identity", "nearest", "box"], *(_search_row(r, threshold is not None) for r in results)])
    if threshold is None:
        say("A stranger has a nearest entry too. To tell them apart, run `f2c index INDEX --calibrate STRANGERS`.")
