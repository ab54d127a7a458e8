"""Every method on CelebA, through `f2c compare`."""

import f2c
from f2c.reports.pages import new_plot
from f2c.training.compare import compare
from tools.reproduce import UNSPOILT
from tools.reproduce.bench import Bench
from tools.reproduce.faces import FULL_CLASSIFIER, METHODS

CONTENDERS = {
    "F2C": "f2c",
    "F2C, no gallery net": ",".join(["f2c", *METHODS["probes"]]),
    "full CosFace classifier": ",".join(["f2c", *FULL_CLASSIFIER]),
    "F2C as published": "published,head.pool_size=4000",
    "Partial FC 0.1": "partial_fc",
    "softmax": "softmax",
    "center loss": "center",
    "contrastive": "contrastive",
    "UP's first stage": "up",
    "DeepID, one patch": "deepid,backbone.patches=1,data.size=64",
}


def run(bench: Bench, contenders: list[str]) -> dict:
    """The last score counts, and not the best, so the test people choose nothing."""
    data = [f"data.train={bench.celeba('train')}", f"data.val={bench.celeba('test')}"]
    terms = ["train.images=400000", "train.validations=1", "train.metric=tar_at_far_1e-3"]
    return compare([*contenders, *data, *terms, *UNSPOILT], bench.work / "methods")


def _plot(bench: Bench, rows: dict[str, dict]) -> None:
    axes = new_plot("", "seconds of training on one core, for 400,000 images", "TAR at FAR 1e-3, %", (6.4, 3.8))
    for (name, row), marker in zip(rows.items(), "o*sDv^<>Px", strict=True):
        error = 100 * row["score_standard_error"]
        axes.errorbar(row["seconds"], 100 * row["score"], error, marker=marker, linestyle="", label=name)
    axes.set_xlim(left=0)
    axes.legend(frameon=False, fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
    bench.save_plot("accuracy_by_cost", axes)


def methods(bench: Bench) -> dict:
    """Each method's config at 400,000 probe images, and paired differences from softmax."""
    rows = dict(zip(CONTENDERS, run(bench, list(CONTENDERS.values())).values(), strict=True))
    _plot(bench, rows)
    folder, test = bench.work / "methods", bench.celeba("test")
    compared = {
        name: f2c.evaluate(folder / name, test, against=folder / "softmax") for name in ("center", "contrastive")
    }
    return rows | {f"{name} less softmax": each["comparison"]["tar_at_far_1e-3"] for name, each in compared.items()}


CLAIMS = [methods]
