"""What a teacher adds to the `tiny` net."""

from pathlib import Path

from tools.reproduce.arithmetic import scored
from tools.reproduce.bench import Bench, tar
from tools.reproduce.dirty import dirty_celeba

BUDGET = "train.images=200000"


def forms(teacher: Path, train: Path) -> dict[str, tuple[object, list[str]]]:
    """The labelled data and the keys of each way to train. Without labels, a student only matches features."""
    taught = [f"teacher={teacher}"]
    return {"alone": (train, []), "taught": (train, taught), "matching": ([], [*taught, f"data.unlabelled={train}"])}


def on_celeba(bench: Bench, form: str, flipped: int = 0, *changes: str) -> dict:
    resnet = bench.train("flipped-0-resnet", "faces_resnet", bench.celeba("train", 32), "train.compile=true")
    data, keys = forms(resnet, dirty_celeba(bench, "flipped", flipped))[form]
    return scored(bench, "-".join(["student", form, str(flipped), *changes]), "faces", data, BUDGET, *keys, *changes)


def on_lfw(bench: Bench, form: str) -> list[float]:
    data, keys = forms(bench.raw / "mobilefacenet.onnx", bench.lfw("Train", 112))[form]
    run = bench.train(f"lfw-student-{form}", "faces", data, "train.images=100000", "backbone.dim=128", *keys)
    return tar(bench.test(run, bench.lfw("Test", 112)), "1e-3")


def teacher(bench: Bench) -> dict:
    """`faces_resnet` teaches on CelebA, and a published MobileFaceNet on LFW."""
    results: dict = {form: on_celeba(bench, form) for form in ("alone", "taught", "matching")}
    results["taught, 40% flipped"] = on_celeba(bench, "taught", 40)
    return results | {f"LFW {form}": on_lfw(bench, form) for form in ("alone", "taught")}


CLAIMS = [teacher]
