"""Self-contained HTML pages of tables, plots and pairs of pictures. Everything from the data is escaped."""

import base64
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from f2c.data.store.dataset import ImageSet
from f2c.images.decode import encode
from f2c.images.preprocess import Preprocess
from f2c.storage import atomic_file


class Pictures(NamedTuple):
    score: float
    pictures: list[str]
    lines: list[str]


class Section(NamedTuple):
    title: str
    note: str
    figures: list[Pictures]


def _inline(kind: str, data: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def side_by_side(score: float, *shown: tuple[ImageSet, int]) -> Pictures:
    thumbnails = [Preprocess((112, 112)).frame(source.read(row)) for source, row in shown]
    pictures = [_inline("jpeg", encode(thumbnail, lossy=True)) for thumbnail in thumbnails]
    return Pictures(float(score), pictures, [source.paths[row] for source, row in shown])


def new_plot(title: str, x: str, y: str, size: tuple[float, float] = (4.2, 3.2)) -> Axes:
    axes = Figure(size, layout="constrained").add_subplot(title=title, xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def plot_bytes(axes: Axes, kind: str) -> bytes:
    buffer = io.BytesIO()
    axes.figure.savefig(buffer, format=kind, dpi=110)  # type: ignore[union-attr]
    return buffer.getvalue()


def write_page(
    path: Path,
    title: str,
    note: str,
    tables: Sequence[Sequence[Sequence[str]]],
    plots: Mapping[str, Axes],
    sections: Sequence[Section],
) -> None:
    sources = {name: _inline("svg+xml", plot_bytes(axes, "svg")) for name, axes in plots.items()}
    render("page.html", path, title=title, note=note, tables=tables, plots=sources, sections=sections)


def render(template: str, path: Path, **values: object) -> None:
    templates = jinja2.Environment(loader=jinja2.PackageLoader("f2c.reports"), autoescape=True)
    with atomic_file(path) as partial:
        partial.write_text(templates.get_template(template).render(values), encoding="utf-8", errors="replace")
