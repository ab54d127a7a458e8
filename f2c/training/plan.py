"""What a job will need, before it is queued."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from f2c import distributed
from f2c.data.batching.loader import Batch
from f2c.data.store.corpus import Corpus
from f2c.heads import HEADS, Head, HeadConfig, Task
from f2c.training.assembly import build, check_batch, model_spec, open_corpus, task_for, tuned_for_training
from f2c.training.config import Config
from f2c.training.step.learner import Learner
from f2c.training.watch.monitor import peak_memory

_TRIAL_SECONDS = 5.0


def head_memory(head: Head, config: Config, ranks: int) -> int:
    """Bytes on each device: the head's state, its gradients and optimizer moments, and a step's working memory."""
    state = sum(t.nbytes // (ranks if name in head.sharded else 1) for name, t in head.state_dict().items())
    trained = sum(parameter.nbytes for parameter in head.parameters() if parameter.requires_grad)
    moments = 2 if config.optim.name == "adamw" else 1
    working = head.working_bytes(config.train.batch_size // config.train.accumulate, ranks)
    if ranks > 1 or config.train.accumulate > 1:  # the gradient stays, and each backward pass makes another to add
        return state + trained * (moments + 1) + max(working, working // 3 + trained)
    # The gradient is made as the logits are freed.
    return state + trained * moments + max(working, working // 3 + trained)


def _outline(config: HeadConfig, task: Task) -> Head:
    with torch.device("meta"):
        return config.build(task)


def time_steps(learner: Learner, batches: Iterator[Batch], seconds: float) -> float:
    """Seconds for a step, over about so many `seconds`. Every rank takes the same number of steps."""
    # The first also allocates, and tunes kernels. Reading a step's result waits for it.
    bool(learner.step(next(batches), 0.0).kept)
    began, steps = time.perf_counter(), 0
    while not steps or distributed.host_max([time.perf_counter() - began])[0] < seconds:
        outcome, steps = learner.step(next(batches), 0.0), steps + 1
    bool(outcome.kept)
    return distributed.host_max([time.perf_counter() - began])[0] / steps


def _trial(config: Config, corpus: Corpus, identities: int, device: torch.device) -> dict[str, Any]:
    """Real steps as the first rank takes them, with its shards and its share of the batch. Nothing is sent."""
    learner, loader = build(config, corpus, model_spec(config, corpus), device, identities)
    batches = (batch._replace(labels=batch.labels % identities) for batch in loader.batches(device))
    learner.warm_up(next(batches))
    return {"seconds_per_step": time_steps(learner, batches, _TRIAL_SECONDS), "trial_peak_bytes": peak_memory(device)}


def plan(
    config: Config, device: torch.device, ranks: int = 1, identities: int | None = None, trial: bool = True
) -> dict:
    corpus, batch_size = open_corpus(config), config.train.batch_size
    with torch.device("meta"):
        backbone = config.backbone.build(model_spec(config, corpus).size)
    task = replace(task_for(config, backbone, corpus, identities), init=None)
    configs = {name: kind() for name, kind in HEADS.items()} | {config.head.name: config.head}  # type: ignore[call-arg]
    if config.head.name != "up":
        configs["up"] = HEADS["up"].model_validate({"novel_images": 0})
    heads = {name: _outline(head, task) for name, head in configs.items()}
    check_batch(config, heads[config.head.name], ranks)
    steps = config.train.steps(corpus.images * task.identities // corpus.identities)
    answer = {
        "identities": task.identities,
        "ranks": ranks,
        "head": config.head.name,
        "head_bytes": {name: head_memory(head, config, ranks) for name, head in heads.items()},
        "pool_size": len(heads["f2c"].pool),  # type: ignore[arg-type]
        "steps": steps,
        "probe_images": steps * batch_size,
    }
    if trial:
        with tuned_for_training(device), distributed.pretending(ranks):
            answer |= _trial(config, corpus, task.identities, device)
        step = float(answer["seconds_per_step"])  # type: ignore[arg-type]
        answer |= {"probe_images_per_second": batch_size / step, "hours": (config.train.seconds or steps * step) / 3600}
    return answer
