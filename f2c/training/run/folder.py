"""A run folder's own records: what the run is, what it was trained with, and how it ended."""

import hashlib
from pathlib import Path
from typing import Any

import yaml

from f2c import disk, distributed
from f2c.config.layers import Tree, read_keys
from f2c.data.store.dataset import Dataset, is_dataset
from f2c.files import read_json, write_json
from f2c.storage import atomic_file, remove_partial_files
from f2c.training.config import Config, defaults_digest
from f2c.training.run import migrations
from f2c.training.step.learner import Learner
from f2c.training.step.schedule import Position
from f2c.training.watch.record import Record

VERSION = 1
MANIFEST, CONFIG, SUMMARY, LOCK = "run.json", "config.yaml", "summary.json", ".lock"
CHECKPOINTS, IDENTITIES = "checkpoints", "identities.npy"
# Keys that do not bear on what is learnt, or whose files are compared by their content.
_INCIDENTAL = (
    "out",
    "init",
    "teacher",
    "data.train",
    "data.unlabelled",
    "data.size",
    "data.workers",
    "checkpoint",
    "train.timeout",
    "train.log_every",
)


def flatten(config: Config) -> dict[str, Any]:
    def walk(value: Any, key: str) -> dict[str, Any]:
        if not isinstance(value, dict):
            return {key: value}
        return {k: v for name, item in value.items() for k, v in walk(item, f"{key}.{name}".lstrip(".")).items()}

    return walk(config.model_dump(mode="json"), "")


def is_among(key: str, keys: tuple[str, ...]) -> bool:
    return key in keys or key.split(".")[0] in keys


def differences(before: Config, now: Config) -> dict[str, list[Any]]:
    """Each setting that has changed, with its old and its new value."""
    old, new = flatten(before), flatten(now)
    return {key: [old.get(key), new[key]] for key in new if old.get(key) != new[key] and not is_among(key, _INCIDENTAL)}


def has_checkpoints(out: Path) -> bool:
    return any(disk.matching(step, "*.json") for step in disk.matching(out / CHECKPOINTS))


def recorded_keys(out: Path) -> Tree:
    return migrations.config_keys(read_keys(str(out / CONFIG)))


def recorded_config(out: Path) -> Config | None:
    return Config.checked(recorded_keys(out), f"{out / CONFIG} is damaged:") if disk.exists(out / CONFIG) else None


def read_manifest(out: Path) -> dict[str, Any]:
    """Of the run that `out` holds, or else of one that starts now."""
    if disk.exists(out / MANIFEST) and (has_checkpoints(out) or disk.exists(out / SUMMARY)):
        return read_json(out / MANIFEST, VERSION, ("fixed",))
    return {"version": VERSION, "fixed": {}, "defaults": defaults_digest()}


def write_settings(config: Config, fixed: dict[str, Any], changes: dict[str, list[Any]], at: Position) -> None:
    """`config.yaml` has the settings in force, and the manifest lists the changes that led to them."""
    out, manifest = config.out, read_manifest(config.out)
    history = manifest.get("changes", [])
    if at.step and changes:
        history = [*history, {"images": at.images, "settings": changes}]
    remove_partial_files(out)
    write_json(out / MANIFEST, manifest | {"fixed": fixed | manifest["fixed"], "changes": history})
    (out / SUMMARY).unlink(missing_ok=True)
    with atomic_file(out / CONFIG) as partial:
        partial.write_text(yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False))


def data_digest(config: Config) -> str:
    """Changes if a dataset that the run reads is packed again, or one of its other test files is changed."""
    kinds = ("data", "pairs", "templates", "distractors", "gallery")
    tests = [getattr(test, kind) for test in config.data.val for kind in kinds]
    facts: list[object] = []
    for path in (path for path in (*config.data.train, *config.data.unlabelled, *tests) if path and disk.exists(path)):
        if is_dataset(path):
            facts.append(Dataset(path).manifest["fingerprint"])
        else:
            facts += [file.stat().st_size for file in disk.files_below(path)]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def write_summary(out: Path, at: Position, record: Record, learner: Learner, data: str) -> dict[str, Any]:
    doubts = learner.head.doubts()
    summary = {
        "version": VERSION,
        "metric": record.metric,
        "score": record.last_score,
        "score_standard_error": record.last_error,
        "score_before": record.first_score,
        "failure": record.failure,
        "label_noise": doubts and doubts.noise,
        "images": at.images,
        "seconds": at.seconds,
        "tflop": None if record.flop_of_a_step is None else at.step * record.flop_of_a_step / 1e12,
        "probe_images_per_second": at.images / at.seconds,
        "peak_memory_bytes": record.peak_memory,
        "head_bytes": learner.head_bytes(),
        "ranks": distributed.world_size(),
        "data": data,
    }
    if distributed.rank() == 0:
        write_json(out / SUMMARY, summary)
    return summary
