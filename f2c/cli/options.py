"""Arguments and output that several commands share."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

ModelPath = Annotated[Path, Argument(metavar="MODEL", help="A run folder, a model file or an ONNX file.")]
DataPath = Annotated[Path, Argument(metavar="DATA", help="A dataset, or a folder of images.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Changes to the config.")]
AsJson = Annotated[bool, Option("--json", help="Print only JSON.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier output of this command.")]
Net = Annotated[str, Option(help="Which of an F2C run's nets to use, probe or gallery; or an ONNX file's output.")]
Landmarks = Annotated[Path | None, Option(help="Align faces by this file's five points; `none` if they are aligned.")]
Channels = Annotated[str | None, Option(metavar="rgb|bgr", help="The order that someone else's model takes.")]
Scaling = Annotated[
    str | None, Option(metavar="MEAN,STD", help="An ONNX file takes (v - MEAN) / STD, for v to 255. Or three of each.")
]
IdentityDepth = Annotated[
    int | None, Option(min=0, metavar="N", help="An identity is the first N folders of a path; 0 is the source itself.")
]
IdentityPattern = Annotated[
    str | None, Option(metavar="REGEX", help="Or this expression's first group, in a file's name or else its path.")
]
Mirror = Annotated[bool | None, Option(help="Add each image's mirror. The default is the model's own setting.")]
Precision = Annotated[
    Literal["auto", "fp32", "fp16", "bf16"], Option(help="Of the net's arithmetic. `auto` is fp16 on a GPU, else fp32.")
]


def model_options(net: str, mirror: bool | None, channels: str | None, scaling: str | None) -> dict[str, Any]:
    """As `f2c.load` takes them."""
    numbers = scaling.split(",") if scaling else None
    return {"net": net, "mirror": mirror, "channels": channels and channels.lower(), "scaling": numbers}


def show(content: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(content, indent=2))
        return
    show_table([[key.replace("_", " "), _plain(value)] for key, value in content.items()])


def _plain(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_plain(item)}" for key, item in value.items())
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{value:,.0f}" if isinstance(value, int) or value >= 1000 else f"{value:.4g}"
    return "x".join(map(str, value)) if isinstance(value, list) else str(value)


def show_table(rows: list[list[str]]) -> None:
    rows = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]  # names can hold anything
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
