"""An evaluation's figures, laid out for people to read."""

from typing import Any

from f2c.evaluation.titles import title_of


def _estimate(value: float | None, error: float | None, form: str) -> str:
    if value is None:
        return "unavailable"
    return f"{value:{form}}" if error is None else f"{value:{form}} ± {error:{form}}"


def metric_tables(metrics: dict[str, Any]) -> list[list[list[str]]]:
    """The rates at each FAR, the other measures, and any of searches, groups and another model, with header rows."""

    def estimate(name: str, far: str, form: str) -> str:
        return _estimate(metrics[f"{name}_at_far"][far], metrics[f"{name}_standard_error"][far], form)

    rates = [[far, estimate("tar", far, ".2%"), estimate("threshold", far, ".4f")] for far in metrics["tar_at_far"]]
    plain = [name for name, value in metrics.items() if not isinstance(value, dict | list) and "_at_fpir_" not in name]
    tables = [
        [["FAR", "TAR", "threshold"], *rates],
        [["measure", "value"], *(_measure(metrics, name) for name in plain)],
    ]
    tables += [_searches(metrics)] if "fnir_at_fpir_1e-1" in metrics else []
    tables += [_groups(metrics["groups"])] if "groups" in metrics else []
    return [*tables, _comparison(metrics["comparison"])] if "comparison" in metrics else tables


def _searches(metrics: dict[str, Any]) -> list[list[str]]:
    rows = [["search", "strangers named", "enrolled people missed", "threshold"]]
    for name in (name for name in metrics if name.startswith("fnir_at_fpir_")):
        fpir, missed = name.rpartition("_")[2], _estimate(metrics[name], metrics["standard_error"][name], ".2%")
        rows.append([title_of(name), f"{100 * float(fpir):g}%", missed, f"{metrics[f'threshold_at_fpir_{fpir}']:.4f}"])
    return rows


def _groups(groups: dict[str, Any]) -> list[list[str]]:
    def rate(own: dict[str, Any], name: str, form: str, errors: str, pairs: str) -> list[str]:
        return [_estimate(own[name], own[f"{name}_standard_error"], form), f"{own[errors]:,} of {own[pairs]:,}"]

    title = f"group, at threshold {groups['threshold']:.4f} (FAR {groups['far']})"
    return [[title, "identities", "false matches", "pairs", "false non-matches", "pairs"]] + [
        [
            name,
            f"{own['identities']:,}",
            *rate(own, "fmr", ".3%", "false_matches", "impostor_pairs"),
            *rate(own, "fnmr", ".2%", "false_non_matches", "genuine_pairs"),
        ]
        for name, own in groups["rates"].items()
    ]


def _measure(metrics: dict[str, Any], name: str) -> list[str]:
    value, errors = metrics[name], metrics.get("standard_error", {})
    if name in errors or name.endswith("_std"):
        return [title_of(name), _estimate(value, errors.get(name), ".2%")]
    return [title_of(name), f"{value:{'.4f' if isinstance(value, float) else ',' if isinstance(value, int) else ''}}"]


def _comparison(rates: dict[str, dict[str, Any]]) -> list[list[str]]:
    rows = [["measure", "model", "against", "difference"]]
    for name, rate in rates.items():
        difference = _change(rate["difference"], rate["standard_error"])
        rows.append([title_of(name), f"{rate['model']:.2%}", f"{rate['against']:.2%}", difference])
    return rows


def _change(value: float, error: float | None) -> str:
    return ("+" if value >= 0 else "") + _estimate(value, error, ".2%")


def int8_table(report: dict[str, Any]) -> list[list[str]]:
    """What `f2c export --int8` measured."""
    size, speed, accuracy = (list(report[key].values()) for key in ("bytes", "images_per_second", "accuracy"))
    change = _change(report["change"], report["change_standard_error"])
    return [
        ["", "float", "int8", "change"],
        ["megabytes", *(f"{each / 1e6:,.2f}" for each in size), f"x {size[1] / size[0]:.2f}"],
        ["images a second", *(f"{each:,.1f}" for each in speed), f"x {speed[1] / speed[0]:.2f}"],
        [report["metric"], *(f"{each:.2%}" for each in accuracy), change],
        ["mean cosine with the float model", "1", f"{report['cosine']:.4f}", ""],
    ]
