"""Training time on CelebA: f2c, beside arcface_torch's step with its SGD tuned."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import nn

import f2c
from f2c.data.batching.loader import Batch, Loader
from f2c.data.batching.sampling import Mix, Sampler
from f2c.models.file import Weights
from f2c.models.loading import from_weights
from f2c.training.assembly import build, model_spec, open_corpus
from f2c.training.config import Config, load_config
from tools.benchmark import baselines
from tools.benchmark.harness import DEVICE, Step, race, tune_process
from tools.reproduce import UNSPOILT
from tools.reproduce.arithmetic import peer
from tools.reproduce.bench import Bench, tar
from tools.reproduce.faces import BF16, METHODS, SGD_CLASSIFIER

ROUNDS = 10
Learning = tuple[nn.Module, Loader, Callable[[Batch, float], object]]


def ours(config: Config) -> Learning:
    corpus = open_corpus(config)
    learner, loader = build(config, corpus, model_spec(config, corpus), DEVICE)
    return learner.backbone, loader, learner.step


def arcface_torch(config: Config) -> Learning:
    """It reads through f2c's loader, and has f2c's precision, memory layout and allocator setting."""
    corpus, margin = open_corpus(config), config.head.margin
    spec = model_spec(config, corpus)
    head = baselines.DenseUpdateHead(corpus.identities, config.backbone.dim, 1, DEVICE, margin.scale, margin.margin)
    net = config.backbone.build(spec.size).to(DEVICE, memory_format=torch.channels_last)
    step = baselines.ArcfaceTorchStep(net, head, channels_last=True)

    def learn(batch: Batch, schedule: float) -> None:
        step.optimizer.param_groups[0].update(lr=config.optim.lr * schedule, weight_decay=config.optim.weight_decay)
        step(batch.images, batch.labels)

    sampler = Sampler(corpus, Mix(), config.train.batch_size, config.seed)
    return net, Loader(sampler, spec.preprocess, config.augment), learn


def in_rounds(method: Callable[[Config], Learning], train: Path, test: Path, changes: list[str]) -> Step:
    """Each call trains one round of the budget, and the last one tests the net too."""
    tune_process()
    config = load_config("f2c", [f"data.train={train}", BF16, *UNSPOILT, *changes])
    net, loader, learn = method(config)
    steps, batches, spent = config.train.steps(0), loader.batches(DEVICE), []

    def one_round() -> dict:
        began = time.perf_counter()
        for step in range(steps * len(spent) // ROUNDS, steps * (len(spent) + 1) // ROUNDS):
            learn(next(batches), config.optim.schedule((step + 0.5) / steps))
        spent.append(time.perf_counter() - began)
        if len(spent) < ROUNDS:
            return {}
        model = from_weights(Weights(model_spec(config, loader.sampler.corpus), net.state_dict()), DEVICE)
        score = tar(f2c.evaluate(model, test), "1e-3")
        return {"images": config.train.images, "training_seconds": round(sum(spent), 1), "tar": score}

    return one_round


def time_to_accuracy(bench: Bench) -> dict:
    """f2c and arcface_torch's step in turns, on budgets that gave them the same score on validation."""
    sets = [bench.celeba(part, 32) for part in ("train", "test")]
    contenders = {
        "partners": (ours, *sets, ["train.images=400000"]),
        "probes": (ours, *sets, [*METHODS["probes"], "train.images=400000"]),
        "arcface_torch": (arcface_torch, *sets, [*SGD_CLASSIFIER, "train.images=900000"]),
    }
    results = race({name: partial(in_rounds, *each) for name, each in contenders.items()}, ROUNDS - 1, warm_up=0)
    return {name: {key: each[key] for key in ("images", "training_seconds", "tar")} for name, each in results.items()}


def in_steps(method: Callable[[Config], Learning], train: Path, changes: list[str]) -> Step:
    """Each call takes one step of `faces_resnet`."""
    tune_process()
    config = load_config("faces_resnet", [f"data.train={train}", *changes])
    _, loader, learn = method(config)
    batches, steps = loader.batches(DEVICE), config.train.steps(loader.sampler.corpus.images)

    def one_step() -> dict:
        learn(next(batches), 0.5)
        return {"steps": steps}

    return one_step


def clock(bench: Bench) -> dict:
    """The steps of `faces_resnet` and of arcface_torch in turns, and the time that each one's whole run would take."""
    train = bench.celeba("train", 32)
    contenders = {
        "f2c": partial(in_steps, ours, train, []),
        "arcface_torch": partial(in_steps, arcface_torch, train, [*peer(0.05, 0.006), "train.epochs=13"]),
    }
    results = race(contenders, rounds=10, steps=5)
    return {name: each | {"run_seconds": round(each["steps"] * each["seconds"])} for name, each in results.items()}


CLAIMS = [time_to_accuracy, clock]
