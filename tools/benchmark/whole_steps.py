"""Whole training steps, from LMDB to the updated weights."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from f2c.data.batching.loader import Batch, Loader
from f2c.data.batching.sampling import Mix, Sampler
from f2c.training.assembly import build, model_spec, open_corpus
from f2c.training.config import load_config
from tools.benchmark import arcface_torch, baselines
from tools.benchmark.harness import DEVICE, Contender, Step, race, ratio, tune_process
from tools.benchmark.steps import DIM, ON_GPU, REPEATS, faces, fill
from tools.reproduce import UNSPOILT

CPU_BATCHES = {"mbf": 64, "r50": 32}  # what lets several contenders share 24 GB


def from_lmdb(loader: Loader, identities: int, learn: Callable[[Batch], object]) -> Step:
    """Each step moves its labels to a new range, so that a small dataset stands in for `identities` people."""
    corpus, batches, spent = loader.sampler.corpus, loader.batches(DEVICE), []

    def step() -> dict:
        began = time.perf_counter()
        batch = next(batches)
        waited = time.perf_counter() - began
        learn(batch._replace(labels=(batch.labels + batch.step * corpus.identities) % identities))
        spent.append((waited, time.perf_counter() - began))
        waits, totals = zip(*spent[-20:][(len(spent) > 2) * 2 :], strict=True)
        return {"data_wait": round(sum(waits) / sum(totals), 4)}

    return step


def ours(changes: list[str], identities: int) -> Step:
    config = load_config("webface42m", changes)
    tune_process()
    if ON_GPU:
        arcface_torch.join_single_rank_group()
    corpus = open_corpus(config)
    learner, loader = build(config, corpus, model_spec(config, corpus), DEVICE, identities)
    fill(learner.head)
    start_time = time.perf_counter()
    learner.warm_up(next(loader.batches(DEVICE)))
    warm_up_seconds = round(time.perf_counter() - start_time, 1)
    step = from_lmdb(loader, identities, lambda batch: learner.step(batch, 0.1))
    return lambda: step() | {"warm_up_seconds": warm_up_seconds}


def peer(name: str, changes: list[str], identities: int) -> Step:
    """The variant "adopting" has f2c's memory layout and process settings, and "peer_compiled" also compiles."""
    config, mix = load_config("arcface_torch_webface42m", changes), Mix()
    torch.backends.cudnn.benchmark = True
    if is_tuned := name in ("adopting", "peer_compiled"):
        tune_process()
    if name == "published":
        mix, net = Mix("pairs", 2 / 3), config.backbone.build((112, 112)).to(DEVICE)
        learn = baselines.PublishedStep(net, baselines.PublishedHead(identities // 10, DIM, DEVICE))
    else:
        learn = arcface_torch.build_step(config, identities, is_tuned, compiled=name == "peer_compiled")
    corpus = open_corpus(config)
    sampler = Sampler(corpus, mix, config.train.batch_size, 0)
    loader = Loader(sampler, model_spec(config, corpus).preprocess, config.augment)
    step = from_lmdb(loader, identities, lambda batch: learn(batch.images, batch.labels))
    if name == "peer_compiled":
        step()
    return step


def heat(contenders: dict[str, Contender], batch: int) -> dict:
    """The last contender is the one that the others are measured against."""
    results, last = race(contenders, **(REPEATS or {"rounds": 3, "warm_up": 1})), list(contenders)[-1]
    for name, result in results.items():
        if "seconds" in result:
            result |= {
                "probe_images_per_second": round(batch / result["seconds"], 1),
                "ratio": ratio(results, last, name),
            }
    return results


AS_THE_PEER = ["optim.name=sgd", *UNSPOILT]  # so that only the head differs
FORMS = {
    "f2c": [],
    "sgd": AS_THE_PEER,
    "sgd_partners": [*AS_THE_PEER, "head.scheme=partners"],
    "partial_fc": ["head.name=partial_fc"],
    "eager": ["train.compile=false"],
    "captured": ["train.capture=true"],
    "postnorm": ["backbone.name=postnorm50"],
}
CPU_HEATS = [("sgd", "sgd_partners", "adopting"), ("sgd_partners", "published")]


def heats(work: Path, backbone: str, identities: int, groups: list[tuple[str, ...]], batch: int | None = None) -> dict:
    """Each group takes turns in one run. All of them together would not fit in memory."""
    batch = batch or (128 if ON_GPU else CPU_BATCHES[backbone])
    common = [f"data.train={faces(work)}", f"backbone.name={backbone}", f"train.batch_size={batch}"]

    def contender(name: str) -> Contender:
        if name in FORMS:
            return partial(ours, [*common, *FORMS[name]], identities)
        return partial(peer, name, common, identities)

    return {f"against {names[-1]}": heat({name: contender(name) for name in names}, batch) for names in groups}


def step_mbf(work: Path) -> dict:
    """MobileFaceNet and 1M identities on a CPU, against each peer."""
    return heats(work, "mbf", 10**6, CPU_HEATS)


def step_r50(work: Path) -> dict:
    """The same with IResNet-50."""
    return heats(work, "r50", 10**6, CPU_HEATS)


def step_growth(work: Path) -> dict:
    """A default step with MobileFaceNet, at 1M identities against 10M."""
    batch = 128 if ON_GPU else 32  # the two memories of identities leave little of 24 GB
    changes = [f"data.train={faces(work)}", "backbone.name=mbf", f"train.batch_size={batch}"]
    return heat({f"{millions}M": partial(ours, changes, millions * 10**6) for millions in (1, 10)}, batch)


def gpu_uncompiled(work: Path) -> dict:
    """For a GPU: IResNet-50 and 2M identities, without the minutes of compiling."""
    return heats(work, "r50", 2 * 10**6, [("eager", "arcface_torch")])


def gpu_step_2m(work: Path) -> dict:
    """The headline: the same compiled, at 128 images, and also against the peer with torch.compile."""
    return heats(work, "r50", 2 * 10**6, [("f2c", "captured", "postnorm", "peer_compiled", "arcface_torch")])


def gpu_step_512(work: Path) -> dict:
    """The same at 512 images."""
    return heats(work, "r50", 2 * 10**6, [("f2c", "peer_compiled", "arcface_torch")], batch=512)


def gpu_forms(work: Path) -> dict:
    """f2c with the peer's optimizer, and with its head."""
    return heats(work, "r50", 2 * 10**6, [("sgd", "partial_fc", "arcface_torch")])


def gpu_step_10m(work: Path) -> dict:
    """The headline at 10M identities, one contender after the other."""
    return heats(work, "r50", 10**7, [("f2c",), ("arcface_torch",)])


ROWS = [step_mbf, step_r50, step_growth, gpu_uncompiled, gpu_step_2m, gpu_step_512, gpu_forms, gpu_step_10m]
