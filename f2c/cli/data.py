"""Commands that make and describe datasets."""

from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from f2c import api
from f2c.cli.options import AsJson, IdentityDepth, IdentityPattern, Landmarks, Overwrite, show


def _report(out: Path) -> None:
    from f2c.data.identities.naming import examples
    from f2c.data.store.dataset import REJECTED

    data = api.open_dataset(out)
    manifest, first_few = data.manifest, range(min(4, len(data.names)))
    counts = Counter({data.names[label]: int(data.starts[label + 1] - data.starts[label]) for label in first_few})
    print(f"{out}: {manifest['images']:,} images of {manifest['identities']:,} identities.")
    print(f"They are {'aligned faces of ' if manifest['aligned'] else ''}{examples(counts)}")
    if manifest["rejected"]:
        print(f"{manifest['rejected']:,} were left out: {out / REJECTED} says why.")
    if not manifest["size"] or max(manifest["size"]) > 256:
        print("These images will be resized each time they are read. Packing with --size does that once.")


def synth(
    out: Path,
    identities: Annotated[int, Option(min=1, max=10**8)],
    images_per_identity: Annotated[int, Option(min=1, max=10**4)],
    size: Annotated[int, Option(min=8, max=1024, help="Side, in pixels.")] = 32,
    seed: Annotated[int, Option(min=0, help="Different seeds give different people.")] = 0,
    folders: Annotated[bool, Option("--folders", help="Write folders of JPEG files, not a dataset.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Draw a dataset of cartoon faces."""
    from f2c.data.synth import synth

    synth(out, identities, images_per_identity, size, seed, folders, overwrite)
    if not folders:
        _report(out)


def pack(
    sources: Annotated[
        list[Path],
        Argument(
            metavar="SOURCE...",
            help="Folders of images, a table, Parquet files, archives, a .rec file, FFC's LMDB, or a dataset.",
        ),
    ],
    out: Path,
    detect: Annotated[bool, Option("--detect", help="Find each photograph's main face, and align it.")] = False,
    size: Annotated[str | None, Option(metavar="PX", help="Fit images to this size: 112, or 112x96.")] = None,
    landmarks: Landmarks = None,
    identity_depth: IdentityDepth = None,
    identity_pattern: IdentityPattern = None,
    label_column: Annotated[str | None, Option(metavar="NAME", help="The column that says who is who.")] = None,
    same_people: Annotated[
        bool | None, Option("--same-people/--different-people", help="Whether a name in two sources is one person.")
    ] = None,
    root: Annotated[Path | None, Option(help="Where a list's paths start. The default is its folder.")] = None,
    exclude: Annotated[Path | None, Option(help="Leave out the images and identities in this file.")] = None,
    repairs: Annotated[Path | None, Option(help="Drop, move, merge and rename as this table says.")] = None,
    min_images: Annotated[int, Option(min=1, help="Leave out identities with fewer images.")] = 1,
    holdout: Annotated[float, Option(min=0, max=1e9, help="Put this many identities, or this share, in OUT-val.")] = 0,
    seed: Annotated[int, Option(min=0, help="For --holdout.")] = 0,
    workers: Annotated[int | None, Option(min=1, help="Processes. The default is one for each core.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Pack labelled images into a dataset."""
    from f2c.data.packing.holdout import validation_path

    api.pack(
        sources,
        out,
        size=size,
        detect=detect,
        landmarks=landmarks,
        identity_depth=identity_depth,
        identity_pattern=identity_pattern,
        label_column=label_column,
        same_people=same_people,
        root=root,
        exclude=exclude,
        repairs=repairs,
        min_images=min_images,
        holdout=holdout,
        seed=seed,
        overwrite=overwrite,
        workers=workers,
    )
    _report(out)
    if holdout:
        _report(validation_path(out))


def info(
    dataset: Path,
    verify: Annotated[bool, Option("--verify", help="Check the index and every record.")] = False,
    as_json: AsJson = False,
) -> None:
    """Describe a dataset."""
    from f2c.data.store.dataset import Dataset

    opened = Dataset(dataset.expanduser(), in_order=verify)
    if verify:
        opened.verify()
    description = opened.describe() | {"verified": verify}
    show(description if as_json else description | {"size": description["size"] or "mixed"}, as_json)
