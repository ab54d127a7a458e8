"""Commands that train."""

from datetime import timedelta
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from f2c import api
from f2c.cli.options import AsJson, Overrides, show, show_table
from f2c.errors import NotLearning, Stopped
from f2c.progress import is_first_rank, say

_NOT_LEARNING = 3  # an exit status
ConfigName = Annotated[str, Argument(metavar="CONFIG", help="A YAML file, or the name of a shipped config.")]
Ranks = Annotated[int, Option(min=1, help="Devices, or CPU processes, to train on.")]


def demo(out: Annotated[Path, Option(help="Where everything is written.")] = Path("runs/demo")) -> None:
    """Draw faces, pack them, train, evaluate and embed, offline."""
    import torch

    from f2c.cli.demo import demo

    demo(out, min(2, torch.cuda.device_count() or 2))


def doctor(config: ConfigName = "ms1mv3", overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Check this machine for a config. Under torchrun, check the whole cluster."""
    from f2c.doctor.job import examine
    from f2c.training.config import load_config

    if "=" in config:  # no config was named
        config, overrides = "ms1mv3", [config, *(overrides or ())]
    rows = examine(load_config(config, overrides or ()))
    unfit = [row for row in rows if not row["fit"]]
    if not is_first_rank():  # had it failed too, torchrun might end the first rank before that has printed
        return
    if as_json:
        show({"fit": not unfit, "checks": rows}, as_json)
    else:
        show_table([[row["check"], "ok" if row["fit"] else "UNFIT", row["found"]] for row in rows])
        for row in unfit:
            print(f"\n{row['check']}, on {row['host']} (rank {row['rank']}): {row['remedy']}")
    if unfit:
        raise Exit(1)


def plan(
    config: ConfigName,
    overrides: Overrides = None,
    ranks: Ranks = 1,
    identities: Annotated[int | None, Option(min=2, help="Size the heads for this many, not the dataset's.")] = None,
    trial: Annotated[bool, Option(help="Time a few steps on this machine.")] = True,
    as_json: AsJson = False,
) -> None:
    """Estimate a job's memory, steps and time."""
    from f2c.distributed import own_device
    from f2c.training.config import load_config
    from f2c.training.plan import plan

    answer = plan(load_config(config, overrides or ()), own_device(), ranks, identities, trial)
    if as_json:
        return show(answer, as_json)
    heads = answer.pop("head_bytes")
    if trial:
        answer["time"] = timedelta(seconds=round(3600 * answer.pop("hours")))
        answer["trial_peak_MB"] = round(answer.pop("trial_peak_bytes") / 1e6)
    show(answer, as_json)
    print()
    show_table([["head", "MB on each device"], *([name, f"{size / 1e6:,.0f}"] for name, size in heads.items())])
    print("\nf2c's includes its gallery net, a copy of the backbone.")


def compare(
    arguments: Annotated[
        list[str], Argument(metavar="CONFIG[,KEY=VALUE]... [KEY=VALUE]...", help="Contenders, and changes to them all.")
    ],
    out: Annotated[Path, Option(help="Where the runs, the table and the plots go.")] = Path("runs/compare"),
    ranks: Ranks = 1,
    seeds: Annotated[int, Option(min=1, max=100, help="Runs of each, from the config's seed up.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Train several configs on the same data, seed and budget."""
    from f2c.training.compare import compare, table

    rows = compare(arguments, out, ranks, seeds)
    show(rows, as_json) if as_json else show_table(table(rows))
    say(f"The table and plots are in {out}. For the curves: tensorboard --logdir {out}")


def train(config: ConfigName, overrides: Overrides = None) -> None:
    """Train, or resume the run in `out`. Under torchrun, use `-m f2c train`."""
    try:
        summary = api.train(config, overrides or ())
    except Stopped as stop:
        say(str(stop))
        raise Exit(128 + stop.signal) from None
    except NotLearning as failure:
        say(f"FAILED: {failure}")
        raise Exit(_NOT_LEARNING) from None
    if summary["score_before"] is not None:
        say(f"Validation: {summary['score_before']:.2%} before training, {summary['score']:.2%} after.")
    images, seconds = summary["images"], summary["seconds"]
    say(f"Trained on {images:,} probe images in {seconds:,.0f} s. The model is in {summary['out']}.")
