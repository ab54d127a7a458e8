"""The training step, and the state that it changes.

Nothing in a step waits for the device, and no shape or Python value in it depends on the data or on the schedule.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from f2c import distributed
from f2c.compilation import compile_function
from f2c.data.batching.loader import Batch
from f2c.heads.base import Head, Metrics, Step
from f2c.precision import autocast, choose_dtype
from f2c.randomness import seeded
from f2c.training.step.acceleration import Captured, checkpoint_blocks, data_parallel, on_stream
from f2c.training.step.arithmetic import count_flop
from f2c.training.step.optim_config import OptimConfig
from f2c.training.step.safeguards import LossScale, Statistics
from f2c.training.step.schedule import TrainConfig

_STREAM = 4  # of the seed's random numbers; the loader has those below


class Outcome(NamedTuple):
    kept: Tensor  # false if any rank met a non-finite value
    host_values: Tensor  # of each number that a rank's host gave the step, the largest
    metrics: Metrics


class _Objective(nn.Module):
    """Images to loss, as one module, so that DDP averages a head's gradients with the backbone's."""

    def __init__(
        self, backbone: nn.Module, head: Head, dtype: torch.dtype, teacher_weight: float, compile_mode: str | None
    ) -> None:
        super().__init__()
        self.backbone, self.head, self._dtype, self._teacher_weight = backbone, head, dtype, teacher_weight
        self._run_backbone = compile_function(self.embed, compile_mode)
        self._run_loss = compile_function(self._compute_loss, compile_mode and "default")

    def forward(self, batch: Batch, step: Step, rows: slice) -> tuple[Tensor, Metrics]:
        return self._run_loss(self._run_backbone(batch.images[rows]), batch.targets, step, rows)

    def embed(self, images: Tensor) -> Tensor:
        with autocast(images.device, self._dtype):
            return self.backbone(images).float()

    def _compute_loss(
        self, embeddings: Tensor, targets: Tensor | None, step: Step, rows: slice
    ) -> tuple[Tensor, Metrics]:
        by_head, metrics = self.head(embeddings, step, rows)
        terms = {"loss/head": by_head}
        if targets is not None:
            cosines = (F.normalize(embeddings) * targets[rows]).sum(1)
            terms["loss/teacher"] = self._teacher_weight * (1 - cosines).mean()
            metrics["cosine/teacher"] = cosines.mean()
        loss = reduce(torch.add, terms.values())
        unit = F.normalize(embeddings.detach())
        strangers = (unit * unit.roll(len(unit) // 2, 0)).sum(1)  # rows half a batch apart are unrelated
        metrics |= {"cosine/negative": strangers.mean(), "cosine/negative_squared": strangers.square().mean()}
        return loss, {name: value.detach() for name, value in (metrics | terms | {"loss/total": loss}).items()}


class Learner:
    def __init__(
        self,
        backbone: nn.Module,
        head: Head,
        optim: OptimConfig,
        train: TrainConfig,
        device: torch.device,
        seed: int,
        teacher_weight: float = 0,
    ) -> None:
        self.backbone, self.head, self.optim, self.device = backbone, head, optim, device
        self.nets, self.dtype = {"probe": backbone, **head.nets()}, choose_dtype(train.precision, device)
        self._train, self._seed, self._compile_mode = train, seed, train.compile_mode(device)
        # The modes with CUDA graphs are for the backbone only: the other parts mutate their inputs.
        self.auxiliary_compile_mode = mode = self._compile_mode and "default"
        self._objective = _Objective(backbone, head, self.dtype, teacher_weight, self._compile_mode).to(device)
        if device.type != "cpu" and self.dtype != torch.float32:
            head.use_half_precision()
        if train.checkpoint_activations:
            checkpoint_blocks(backbone)
        self._stream = torch.cuda.Stream() if train.capture else None
        self._parallel: nn.Module = self._objective
        if distributed.joined():
            self._parallel = on_stream(self._stream, lambda: data_parallel(self._objective, self.dtype))

        own, heads = (
            {name: p for name, p in module.named_parameters(prefix) if p.requires_grad}
            for prefix, module in (("backbone", backbone), ("head", head))
        )
        self.parameters = own | heads
        self.loss_scale = LossScale(device) if self.dtype == torch.float16 else None
        self._statistics = Statistics(backbone)
        # What the host tells a step. These are filled in place, so that a captured step sees the new values.
        self._rate, self._learning = torch.zeros((), device=device), torch.ones((), dtype=torch.bool, device=device)
        self._host_values = torch.zeros(2, dtype=torch.float64, device=device)
        self._run: Callable[[Batch], Outcome] = self._learn
        self.optimizers = optim.build(own, heads, self.dtype, mode)
        self._run_stage, self._run_commit = compile_function(head.stage, mode), compile_function(head.commit, mode)
        self._run_check = compile_function(self._check_gradients, mode)

    def step(self, batch: Batch, rate: float, host_values: tuple[float, float] = (0, 0)) -> Outcome:
        """Learn from `batch` at `rate` times the peak rate, or change nothing if a value is not finite.

        The `host_values` reach the other ranks with the step's own messages.
        """
        self._rate.fill_(rate)
        for place, number in zip(self._host_values, host_values, strict=True):
            place.fill_(number)
        with seeded(self.device, self._seed, _STREAM, batch.step, distributed.rank()):
            outcome = self._run(batch)
        self.head.after_step(self.backbone, batch.step, outcome.kept)
        return outcome

    def _learn(self, batch: Batch) -> Outcome:
        statistics = self._statistics.copy()
        step, metrics = self._backward(batch)
        with torch.no_grad():
            norms = torch.stack(torch._foreach_norm([p.grad for p in self.parameters.values() if p.grad is not None]))
            magnitude = self._statistics.largest()
            keep, norm, gradient_divisor, host_values = self._run_check(norms, metrics["loss/total"], magnitude)
            for optimizer in self.optimizers:
                optimizer.step(self._rate, keep, gradient_divisor)
            self._statistics.restore(statistics, unless=keep)
        self._run_commit(self.backbone, step, keep, self._rate)
        for parameter in self.parameters.values():
            parameter.grad = None
        return Outcome(keep, host_values, metrics | {"train/gradient_norm": norm})

    def _backward(self, batch: Batch) -> tuple[Step, Metrics]:
        with autocast(self.device, self.dtype):
            step = self._run_stage(batch)
        count, parts = len(batch.images), []
        size = count // self._train.accumulate
        weight = (self.loss_scale.scale if self.loss_scale else 1) / self._train.accumulate
        for start in range(0, count, size):
            last = start + size == count
            with nullcontext() if last else getattr(self._parallel, "no_sync", nullcontext)():
                loss, metrics = self._parallel(batch, step, slice(start, start + size))
                # Running blocks again would count this batch in their statistics twice.
                with self._statistics.preserved() if self._train.checkpoint_activations else nullcontext():
                    (loss * weight).backward()
            parts.append(metrics)
        if len(parts) == 1:
            return step, metrics
        return step, {name: torch.stack([part[name] for part in parts]).mean() for name in metrics}

    def _check_gradients(
        self, norms: Tensor, loss: Tensor, statistics_magnitude: Tensor | int
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Agree with the other ranks on the update, given each gradient's norm, and update the loss scale.

        Returns whether to apply the update, the total norm, the divisor that unscales and clips the gradients, and
        the maxima of the host values. The norm is reduced too, since the ranks' kernels may round it differently.
        """
        scale = self.loss_scale.scale if self.loss_scale else 1
        norm = norms.norm() / scale
        is_non_finite = ~(norm + loss + statistics_magnitude).isfinite()
        maxima = distributed.max_(torch.cat([is_non_finite.double()[None], norm.double()[None], self._host_values]))
        is_finite, norm = maxima[0] == 0, maxima[1].float()
        divisor = ((norm + 1e-6) / (self.optim.clip or torch.inf)).clamp_min(1) * scale
        if self.loss_scale:
            self.loss_scale.update(is_finite, self._learning)
        return is_finite & self._learning, norm, divisor, maxima[2:]

    def _rehearse(self, batch: Batch) -> None:
        """A step that changes nothing."""
        self._learning.fill_(False)
        on_stream(self._stream, lambda: self.step(batch, 0))
        self._learning.fill_(True)

    def flop_of_a_step(self, batch: Batch) -> int:
        """Return the sum over all ranks. Call this before `warm_up`."""
        return sum(distributed.gather_objects(count_flop(lambda: self._rehearse(batch))))

    def warm_up(self, batch: Batch) -> None:
        """Take steps that learn nothing, so that whatever happens only at the start is over.

        DDP regroups the gradients after its first step, which would make a resumed run round differently. torch.compile
        records its own CUDA graphs in the third, and DDP can be captured only after its eleventh.
        """
        count = 11 if self._train.capture else 3 if self._compile_mode else int(distributed.joined())
        for _ in range(count):
            self._rehearse(batch)
        if self._stream:
            self._run = Captured(self._learn, batch, self._stream)

    def close(self) -> None:
        """Release any CUDA graph. NCCL cannot shut down while one holds its collectives."""
        if isinstance(self._run, Captured):
            self._run.release()
            self._run = self._learn

    @torch.no_grad()
    def embed(self, images: Tensor) -> Tensor:
        """As a step would, with the statistics of this batch, which an untrained net has too. Nothing is learnt."""
        with self._statistics.preserved(), seeded(self.device, self._seed):
            return self._objective.embed(images)

    def share_statistics(self) -> None:
        """Give every rank the first one's BatchNorm statistics, so that all test the net that is saved."""
        for buffer in nn.ModuleDict(self.nets).buffers():
            distributed.broadcast(buffer)

    def state(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the replicated tensors and this rank's shards. This is a collective."""
        for optimizer in self.optimizers:
            optimizer.synchronize_moments()
        common = dict(self._objective.state_dict())
        shards = {f"head.{name}": common.pop(f"head.{name}") for name in self.head.sharded}
        return common | self._training_state(), shards

    def restore(self, state: dict[str, Tensor]) -> None:
        """Load all of `state`, or raise `ValueError` and load nothing.

        Only the loss scale is optional on either side, since a resumed run may change its precision.
        """
        modules, training = self._objective.state_dict(), self._training_state()
        expected, actual = (
            {key: list(tensor.shape) for key, tensor in side.items() if not key.startswith("scaler.")}
            for side in (modules | training, state)
        )
        for key in (*expected, *actual):
            if expected.get(key) != actual.get(key):
                stored_shape, expected_shape = (side.get(key, "absent") for side in (actual, expected))
                raise ValueError(f"the tensor {key} is {stored_shape} there, and {expected_shape} in this run")
        self._objective.load_state_dict({key: state[key] for key in modules})
        for key in training.keys() & state.keys():
            training[key].copy_(state[key])

    def head_bytes(self) -> int:
        """The head's state on this rank, with its optimizer moments."""
        common, shards = self.state()
        return sum(t.nbytes for key, t in (common | shards).items() if key.startswith(("head.", "optimizer.head.")))

    def get_moments(self) -> dict[str, Tensor]:
        return {f"optimizer.{key}": t for optimizer in self.optimizers for key, t in optimizer.moments.items()}

    def _training_state(self) -> dict[str, Tensor]:
        return self.get_moments() | (self.loss_scale.state() if self.loss_scale else {})
