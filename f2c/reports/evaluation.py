"""The page that `f2c eval --report` writes."""

from pathlib import Path

from matplotlib.axes import Axes

from f2c.data.store.dataset import ImageSet
from f2c.evaluation.result import Pairs, Result
from f2c.reports.pages import Section, new_plot, side_by_side, write_page
from f2c.reports.tables import metric_tables


def _plots(result: Result) -> dict[str, Axes]:
    plots = {"ROC": new_plot("ROC", "false accept rate", "true accept rate")}
    plots["ROC"].semilogx(*result.roc)
    if result.cmc:
        plots["CMC"] = new_plot("CMC", "rank", "identification rate")
        plots["CMC"].plot(range(1, len(result.cmc) + 1), result.cmc, marker=".")
        plots["CMC"].set_xticks([1, 5, 10, 15, 20])
    plots["Scores"] = new_plot("Scores", "score", "share of pairs")
    for kind, (edges, shares) in result.histograms.items():
        plots["Scores"].stairs(shares, edges, fill=True, alpha=0.6, label=kind)
    plots["Scores"].legend(frameon=False)
    return plots


def write_report(path: Path, title: str, result: Result, images: ImageSet) -> None:
    def section(heading: str, note: str, pairs: Pairs) -> Section:
        figures = [side_by_side(score, (images, int(i)), (images, int(j))) for score, i, j in zip(*pairs, strict=True)]
        return Section(heading, note, figures)

    sections = [
        section("Worst false accepts", "Different people, with the highest scores.", result.false_accepts),
        section("Worst false rejects", "The same person, with the lowest scores.", result.false_rejects),
    ]
    note = (
        "A pair is accepted at or above the threshold. After each ± is a standard error over identities or folds. "
        "A template is pictured by its first image."
    )
    write_page(path, title, note, metric_tables(result.metrics), _plots(result), sections)
