"""Training several configs on equal terms, and setting their results side by side."""

import math
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from f2c import disk
from f2c.errors import UserError
from f2c.files import read_json, write_table
from f2c.progress import say
from f2c.reports.pages import new_plot, plot_bytes
from f2c.storage import locked, replacing_together
from f2c.training.assembly import model_spec, open_corpus
from f2c.training.config import Config, load_config
from f2c.training.run import folder, resuming
from f2c.training.watch.monitor import read_history

_EQUAL = ("seed", "data.train", "data.val", "train.images", "train.epochs", "train.seconds", "train.metric")
_AVERAGED = ("score", "images", "seconds", "probe_images_per_second", "peak_memory_bytes")
_OWN_OVERRIDE = re.compile(r",(?=[\w.]+=)")


def launch(config: str, overrides: Sequence[str], ranks: int = 1) -> None:
    """Train in new processes, which have their own peak memory. A run that ends without learning has still ended."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command = [sys.executable, *(torchrun if ranks > 1 else ()), "-m", "f2c", "train", config, *overrides]
    summary = load_config(config, overrides).out / folder.SUMMARY
    if subprocess.run(command).returncode and not (disk.exists(summary) and read_json(summary, None).get("failure")):
        raise UserError(f"Training {config} stopped, for the reason above. Run the same command to carry on.")


def _contenders(arguments: Sequence[str], out: Path) -> dict[str, tuple[str, list[str]]]:
    """Each is CONFIG or CONFIG,key=value,...; a bare key=value is for them all."""
    shared = [item for item in arguments if re.match(r"[\w.]+=", item)]
    contenders = {}
    for item in (item for item in arguments if item not in shared):
        config, *own = _OWN_OVERRIDE.split(item)
        words = [Path(config).stem, *(change.removeprefix("head.") for change in own)]
        name = re.sub(r"[^\w.=,-]", "_", ",".join(words))
        if name in contenders:
            raise UserError(f"Two contenders would both be named {name}. Rename one's file.")
        contenders[name] = (config, [*shared, *own, f"out={out / name}"])
    if not contenders:
        raise UserError("There is no config to compare. Name some, as in `f2c compare f2c partial_fc data.train=...`.")
    return contenders


def _check_equal_terms(configs: dict[str, Config]) -> None:
    (first, reference), *others = ((name, folder.flatten(config)) for name, config in configs.items())
    if not configs[first].data.val:
        raise UserError("data.val is not set, so there is no accuracy to compare. Add data.val=DATASET.")
    for name, keys in others:
        for key in (key for key in _EQUAL if keys[key] != reference[key]):
            raise UserError(f"{key} is {reference[key]} for {first} and {keys[key]} for {name}. Add {key}=... for all.")


def _is_finished(config: Config) -> bool:
    out, earlier = config.out, folder.recorded_config(config.out)
    if not (earlier and disk.exists(out / folder.SUMMARY)):
        return False
    for key, (old, new) in folder.differences(earlier, config).items():
        raise UserError(f"{out} was trained with {key}={old}, not {new}. Choose another --out.")
    corpus, digest = open_corpus(config), folder.data_digest(config)
    resuming.check(config, resuming.fixed_facts(config, corpus, model_spec(config, corpus), config.load_teacher()))
    if read_json(out / folder.SUMMARY, folder.VERSION).get("data", digest) != digest:
        raise UserError(f"{out} was trained or tested on data that has changed since. Choose another --out.")
    return True


def _curve(run: Path, summary: dict[str, Any], cost: str) -> list[tuple[float, float]]:
    """Each validation's cost and score. Every step of a run has the same arithmetic."""
    per_image = (summary.get("tflop") or math.nan) / summary["images"]
    records = [record | {"tflop": per_image * record["images"]} for record in read_history(run)]
    return [(record[cost], record["val/score"]) for record in records if "val/score" in record]


def _plots(out: Path, rows: dict[str, dict[str, Any]]) -> Iterator[tuple[Path, bytes]]:
    for cost, label in (("seconds", "training seconds"), ("images", "probe images"), ("tflop", "TFLOP")):
        axes = new_plot("", label, next(iter(rows.values()))["metric"], (6.4, 4.0))
        for name, row in rows.items():
            axes.plot(*zip(*_curve(out / name, row, cost), strict=True), marker=".", label=name)
        axes.legend(frameon=False, fontsize="small")
        yield out / f"accuracy_by_{cost}.png", plot_bytes(axes, "png")
    for key in ("score", "probe_images_per_second", "peak_memory_bytes", "head_bytes"):
        axes = new_plot("", key.replace("_", " "), "", (6.4, 1 + 0.35 * len(rows)))
        axes.barh(list(rows)[::-1], [row[key] for row in rows.values()][::-1])
        yield out / f"{key}.png", plot_bytes(axes, "png")


def _over_seeds(summaries: list[dict[str, Any]]) -> dict[str, Any]:
    """The first seed's summary, with means in place of its measurements."""
    scores, errors = ([summary.get(key) for summary in summaries] for key in ("score", "score_standard_error"))
    means = {key: fmean(summary[key] for summary in summaries) for key in _AVERAGED} if len(summaries) > 1 else {}
    return (
        summaries[0]
        | means
        | {
            "scores": scores,
            "score_standard_error": None if None in errors else fmean(errors),  # type: ignore[arg-type]
            "seed_standard_error": stdev(scores) / len(scores) ** 0.5 if len(scores) > 1 else None,  # type: ignore[type-var,operator]
            "failure": next((summary["failure"] for summary in summaries if summary.get("failure")), None),
        }
    )


def compare(arguments: Sequence[str], out: Path, ranks: int = 1, seeds: int = 1) -> dict[str, dict[str, Any]]:
    """Train what is not finished, write the table and plots into `out`, and return each contender's summary."""
    contenders = _contenders(arguments, out)
    first_seeds = {name: resuming.config_to_run(*contender) for name, contender in contenders.items()}
    _check_equal_terms(first_seeds)
    runs, folders = dict(contenders), {name: [name] for name in contenders}
    for later, (name, (config, overrides)) in product(range(1, seeds), contenders.items()):
        seed = first_seeds[name].seed + later
        folders[name].append(f"{name},seed={seed}")
        runs[folders[name][-1]] = (config, [*overrides, f"seed={seed}", f"out={out / folders[name][-1]}"])
    for name in [name for name, run in runs.items() if not _is_finished(resuming.config_to_run(*run))]:
        say(f"== {name}")
        launch(*runs[name], ranks)
    summaries = {name: read_json(out / name / folder.SUMMARY, folder.VERSION) for name in runs}
    if len(metrics := {summary["metric"] for summary in summaries.values()}) > 1:
        raise UserError(f"The runs in {out} were scored by {' and '.join(sorted(metrics))}. Choose another --out.")
    rows = {name: _over_seeds([summaries[run] for run in own]) for name, own in folders.items()}
    header, *cells = table(rows)
    plots = dict(_plots(out, rows))
    with locked(out, lock_file=out / folder.LOCK), replacing_together([out / "table.csv", *plots]) as (csv, *pictures):
        write_table(csv, header, cells)
        for path, picture in zip(pictures, plots.values(), strict=True):
            path.write_bytes(picture)
    return rows


def _percent(share: float | None) -> str:
    return "" if share is None else f"{100 * share:.2f}"


def table(rows: dict[str, dict[str, Any]]) -> list[list[str]]:
    """New columns go at the end, so that the others stay where a script expects them."""
    metric = next(iter(rows.values()))["metric"]
    costs = ["probe images", "seconds", "probe images/s", "peak memory, MB", "head, MB"]
    cells = [["run", f"{metric}, %", *costs, "error over the test set", "error over seeds", "TFLOP"]]
    for name, row in rows.items():
        speed = [f"{row[key]:.0f}" for key in ("images", "seconds", "probe_images_per_second")]
        memory = [f"{row['peak_memory_bytes'] / 1e6:.0f}", f"{row['head_bytes'] / 1e6:.1f}"]
        errors = [_percent(row["score_standard_error"]), _percent(row["seed_standard_error"])]
        title, tflop = f"{name} (failed)" if row["failure"] else name, f"{row['tflop']:.4g}" if row.get("tflop") else ""
        cells.append([title, _percent(row["score"]), *speed, *memory, *errors, tflop])
    return cells
