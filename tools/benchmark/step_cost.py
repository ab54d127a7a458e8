"""What a GPU pays for in one step: FLOPs, memory traffic and kernel launches, counted without a GPU.

An eager operation or a library call counts as one launch, which reads its inputs and writes its outputs once. So both
counts are lower bounds. Any time here is an estimate from the counts, and not a measurement.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from f2c import distributed
from f2c.data.batching.loader import Loader
from f2c.images.preprocess import Preprocess
from f2c.training.config import load_config
from f2c.training.step.acceleration import average_gradients
from f2c.training.step.arithmetic import FLOP_CORRECTIONS
from tools.benchmark import baselines
from tools.benchmark.arcface_torch import SAMPLE_RATE
from tools.dry_run import META, Recorder, outline
from tools.inductor_cost import Kernel, count_compiled_kernels

BATCH_SIZE, RANKS, IDENTITIES = 128, 8, 2 * 10**6
FLOPS_PER_SECOND, BYTES_PER_SECOND, SECONDS_PER_LAUNCH = 500e12, 2.8e12, 2e-6  # assumed for an H100, in a CUDA graph


class CostRecorder(Recorder):
    """It attributes each operation to the current `part`."""

    def __init__(self) -> None:
        super().__init__()
        self.part, self.costs = "safeguards", defaultdict(Counter)
        self.flop_formulas = FlopCounterMode(display=False, custom_mapping=FLOP_CORRECTIONS).flop_registry

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(operator, types, args, kwargs)
        operation = self.operations.pop()
        self.add_kernels([Kernel(operation.name, operation.moved)] if operation.moved else [])
        if formula := self.flop_formulas.get(operator._overloadpacket):
            self.costs[self.part]["flop"] += formula(*args, **kwargs or {}, out_val=result)
        return result

    def add_kernels(self, kernels: list[Kernel]) -> None:
        self.costs[self.part].update(launches=len(kernels), bytes=sum(kernel.moved for kernel in kernels))

    def attribute(self, part: str, function: Callable) -> Callable:
        """Return `function`, with its operations attributed to `part`."""

        def call(*args):
            previous, self.part = self.part, part
            result = function(*args)
            self.part = previous
            return result

        return call

    def attribute_backbone(self, forward: Callable) -> Callable:
        """The backward pass is the head's until it reaches the embeddings."""

        def call(images):
            embeddings = self.attribute("backbone", forward)(images)
            embeddings.register_hook(lambda _: setattr(self, "part", "backbone"))
            return embeddings

        return call


def _emulate_autocast(net: nn.Module) -> None:
    """Autocast ignores meta tensors."""
    for layer in net.modules():
        if isinstance(layer, nn.Conv2d):
            layer.forward = lambda x, layer=layer: layer._conv_forward(x.bfloat16(), layer.weight.bfloat16(), None)
        elif isinstance(layer, nn.PReLU):
            layer.forward = lambda x, layer=layer: torch._prelu_kernel(x, layer.weight.bfloat16().view(1, -1, 1, 1))


def count_f2c_step(overrides: list[str], ranks: int = RANKS) -> dict[str, Counter]:
    """Return the first rank's costs for each part. FLOPs are from the eager step, since fusion does not change them."""
    config = load_config("ms1mv3", [f"train.batch_size={BATCH_SIZE * ranks}", "train.precision=bf16", *overrides])
    recorder = CostRecorder()
    with count_compiled_kernels(recorder.add_kernels), outline(config, IDENTITIES, ranks) as (learner, batch):
        objective, attribute = learner._objective, recorder.attribute
        _emulate_autocast(learner.backbone)
        objective._run_backbone = recorder.attribute_backbone(objective._run_backbone)
        learner._backward = attribute("head", learner._backward)
        learner._run_commit = attribute("head", learner._run_commit)
        learner.head.after_step = attribute("periodic", learner.head.after_step)
        for optimizer in learner.optimizers:
            optimizer.step = attribute("optimizers", optimizer.step)
        first_parameter = next(iter(learner.parameters.values()))
        for key, hook in (hooks := first_parameter._post_accumulate_grad_hooks or {}).items():
            hooks[key] = attribute("gradient averaging", hook)
        sampler, size = SimpleNamespace(batch_size=config.train.batch_size), config.data.size
        loader = Loader(sampler, Preprocess(size), config.augment, compile_mode=learner.auxiliary_compile_mode)
        pixels = torch.empty(len(batch.labels), *size, 3, dtype=torch.uint8, device=META)
        draws = torch.from_numpy(config.augment.draw(np.random.default_rng(0), len(pixels))).to(META)

        def record_step(stance: str) -> dict[str, Counter]:
            recorder.costs = defaultdict(Counter)
            with torch.compiler.set_stance(stance), recorder:
                attribute("augmentation", loader.augment_pixels)(pixels, draws)
                learner.step(batch, 0.5)
            return recorder.costs

        eager, costs = record_step("force_eager"), record_step("default")
    interval = getattr(learner.head, "_ema_interval", 1)  # the recorded step is one in which that work is due
    costs["head"].update({name: round(value / interval) for name, value in costs.pop("periodic", {}).items()})
    return {part: Counter({**cost, "flop": eager[part]["flop"]}) for part, cost in costs.items()}


def count_peer_step() -> dict[str, Counter]:
    """arcface_torch's eager step on one rank: its shard of the classes scores the global batch."""
    config, recorder = load_config("arcface_torch_webface42m"), CostRecorder()
    with META:
        net = config.backbone.build(config.data.size)
        head = baselines.DenseUpdateHead(IDENTITIES // RANKS, config.backbone.dim, SAMPLE_RATE, META)
        images, labels = torch.empty(BATCH_SIZE, 3, 112, 112), torch.empty(BATCH_SIZE * RANKS, dtype=torch.long)
    _emulate_autocast(net)
    parameters = [parameter for parameter in net.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD([*parameters, head.weight], 0.1, 0.9, weight_decay=5e-4, foreach=True)
    bucket = torch.empty(sum(parameter.numel() for parameter in parameters), device=META)
    for _ in range(2):  # the first step creates the momenta
        recorder.costs = defaultdict(Counter)
        with distributed.pretending(RANKS), recorder:
            recorder.part = "head"
            head(recorder.attribute_backbone(net)(images).repeat(RANKS, 1), labels).backward()
            recorder.part = "gradient averaging"
            average_gradients(torch.float16, SimpleNamespace(buffer=lambda: bucket))
            recorder.part = "safeguards"  # the loss scale is undone in one pass, and then the norm is clipped
            torch._foreach_mul_([parameter.grad for parameter in (*parameters, head.weight)], 0.5)
            gradients = [parameter.grad for parameter in parameters]
            torch._foreach_mul_(gradients, torch.stack(torch._foreach_norm(gradients)).norm())
            recorder.part = "optimizers"
            optimizer.step()
            optimizer.zero_grad()
    return recorder.costs


def summarize_costs(costs: dict[str, Counter]) -> dict[str, dict]:
    outside = sum((cost for part, cost in costs.items() if part != "backbone"), Counter())
    totals = {"outside the backbone": outside, "total": outside + costs["backbone"]}
    return {
        part: {
            "gflop": round(cost["flop"] / 1e9),
            "gb": round(cost["bytes"] / 1e9, 2),
            "launches": cost["launches"],
            "estimated_ms": round(1e3 * _estimate_seconds(cost), 1),
        }
        for part, cost in (dict(sorted(costs.items())) | totals).items()
    }


def _estimate_seconds(cost: Counter) -> float:
    return cost["flop"] / FLOPS_PER_SECOND + cost["bytes"] / BYTES_PER_SECOND + cost["launches"] * SECONDS_PER_LAUNCH


def step_cost(work: Path) -> dict:
    """FLOPs, bytes and launches for each part of a step of `ms1mv3` and of the peer, on the first of 8 GPUs."""
    variants = {
        "f2c": ["train.compile=true"],
        "f2c_iresnet": ["train.compile=true", "backbone.name=iresnet50"],
        "f2c_eager": ["train.compile=false"],
    }
    costs = {name: count_f2c_step(overrides) for name, overrides in variants.items()}
    return {name: summarize_costs(cost) for name, cost in (costs | {"arcface_torch": count_peer_step()}).items()}


ROWS = [step_cost]
