"""The child process of `step_modes`: it takes a few steps in one mode, and stores what they computed.

Usage: python -m f2c.doctor.step_trial DIRECTORY ROW_COUNT, where DIRECTORY holds config.json.
"""

import json
import sys
import time
from itertools import repeat
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from f2c import distributed
from f2c.data.batching.loader import Batch, Loader
from f2c.training.assembly import build, model_spec, open_corpus, tuned_for_training
from f2c.training.config import Config
from f2c.training.plan import time_steps
from f2c.training.step.learner import Learner

CONFIG_FILE, RESULT_FILE = "config.json", "result.safetensors"
_TIMED_SECONDS = 2.0
_MAX_ATTEMPTS = 25  # at one step: a float16 loss scale may have to halve many times


def _build_trial(config: Config, device: torch.device, row_count: int) -> tuple[Learner, Batch, Batch]:
    """The second batch has the first one's labels, so that a head with a memory has a loss in its second step."""
    corpus = open_corpus(config)
    learner, loader = build(config, corpus, model_spec(config, corpus), device)
    batches = Loader(loader.sampler, loader.preprocess, loader.augment, workers=0).batches(device)
    first, second = (next(batches).map(lambda tensor: tensor[:row_count]) for _ in range(2))
    return learner, first, second._replace(labels=first.labels)


def _compute_loss_and_gradient(learner: Learner, *batches: Batch) -> tuple[Tensor, Tensor]:
    """At a learning rate of 0 the weights stay fixed, and the optimizers' first moments sum the gradients."""
    for batch in batches:
        for _ in range(_MAX_ATTEMPTS):
            if (outcome := learner.step(batch, 0.0)).kept:
                break
        else:
            raise FloatingPointError(f"{_MAX_ATTEMPTS} steps in a row had non-finite values")
    moments = (t for key, t in learner.state()[0].items() if key.endswith((".momentum_buffer", ".exp_avg")))
    return outcome.metrics["loss/total"].cpu(), torch.cat([moment.flatten().cpu() for moment in moments])


def _perturb_batch(batch: Batch, dtype: torch.dtype) -> Batch:
    """Change the images by one rounding error of `dtype`, and the seed of the random layers."""
    noise = torch.finfo(dtype).eps * torch.randn_like(batch.images)
    return batch._replace(images=batch.images * (1 + noise), step=batch.step + 2)


def run_trial(config: Config, device: torch.device, row_count: int) -> dict[str, Tensor]:
    """An eager trial is repeated on perturbed images, which shows how far rounding alone moves the results."""
    learner, first, second = _build_trial(config, device, row_count)
    start_time = time.perf_counter()
    learner.warm_up(first)
    results = {"warm_up_seconds": torch.tensor(time.perf_counter() - start_time)}
    results["loss"], results["gradient"] = _compute_loss_and_gradient(learner, first, second)
    results["step_seconds"] = torch.tensor(time_steps(learner, repeat(second), _TIMED_SECONDS))
    learner.close()
    if not (config.train.compile or config.train.capture):
        del learner
        learner = _build_trial(config, device, row_count)[0]
        perturbed = (_perturb_batch(batch, learner.dtype) for batch in (first, second))
        results["perturbed_loss"], results["perturbed_gradient"] = _compute_loss_and_gradient(learner, *perturbed)
    return results


def main(directory: Path, row_count: int) -> None:
    config = Config.model_validate(json.loads((directory / CONFIG_FILE).read_text()))
    with distributed.process_group(config.train.timeout) as device, tuned_for_training(device):
        safetensors.torch.save_file(run_trial(config, device, row_count), directory / RESULT_FILE)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
