"""F2C (after Wang et al., CVPR 2022): a pool of recent identities' centres stands in for the classifier.

For a unit probe x of identity y, with scale s and margin m (CosFace's is shown):

    centre[y] = normalise(what is remembered of y, with the gallery net's feature of x's partner)
    loss = log(1 + sum over j != y of exp(s * (x . centre[j] - x . centre[y] + m)))

where j runs over the identities in the pool and in the batch. Only x takes a gradient. A teacher's feature of x may
take the place of the partner's. An image's weight multiplies both its loss and what it adds to the memory.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from f2c import distributed
from f2c.data.batching.loader import Batch
from f2c.data.batching.sampling import Mix
from f2c.heads.base import ALL, Head, Metrics, Step, balanced, cosine_metrics
from f2c.heads.gallery_net import Follower, gallery_net
from f2c.heads.memory import IdentityMemory, RecentFeatures
from f2c.heads.pool import Lookup, Pool
from f2c.ops import Margin, MarginConfig, Sweep, sweep_bytes


@dataclass
class PoolStep(Step):
    """Its own fields have a row for each of the global batch's."""

    lookup: Lookup
    recalled: Tensor  # [n, k, dim], from the memory
    centres: Tensor  # [n, dim]: unit, or zero for an identity of which nothing is known yet
    targets: Tensor | None  # [n, dim]: the teacher's features, if they take the gallery net's place
    indices: Tensor | None  # [n]


class Scored(NamedTuple):
    """What `forward` leaves for `commit`, for some of this rank's probes."""

    embeddings: Tensor
    overconfidence: Tensor


def _gather_numbers(batch: Batch) -> tuple[Tensor, Tensor | None]:
    """The global batch's labels and any indices, in one message."""
    if batch.indices is None:
        return distributed.gather(batch.labels.long()), None
    labels, indices = distributed.gather(torch.stack([batch.labels.long(), batch.indices], 1)).T.contiguous()
    return labels, indices


class F2C(Head):
    """Given the number of `identities`, it remembers them all, and labels must be below that number.

    Without it, labels are any non-negative integers, and only the pooled identities' last `depth` features are kept.
    Without `partners`, the gallery net never runs, so an identity's first probe is only remembered. `after_step` may
    then be what updates it. With `momentum=None` there is no gallery net at all.
    """

    def __init__(
        self,
        backbone: nn.Module,
        dim: int,
        pool_size: int,
        margin: Margin | None = None,
        momentum: float | None = 0.99,
        depth: int = 1,
        identity_share: float = 0.0,
        identities: int | None = None,
        decay: float = 0.7,
        *,
        partners: bool = True,
    ) -> None:
        super().__init__()
        partners = partners and momentum is not None
        if not (partners or identities):
            raise ValueError("Without partners and a gallery net, F2C needs a memory: give the number of `identities`")
        self.mix = Mix("partners" if partners else "single", identity_share)
        self.margin, self.momentum = margin or MarginConfig().build(), momentum
        self.pool = Pool(pool_size, dim)
        self.memory = IdentityMemory(identities, dim, decay) if identities else RecentFeatures(pool_size, dim, depth)
        self.sharded = ("memory.sums",) if identities else ()
        self.gallery = None if momentum is None else gallery_net(backbone)
        # A gallery net that never runs is only exported, so five updates for each time constant of its average suffice.
        self._ema_interval = 1 if partners or momentum in (None, 1) else max(1, round(0.2 / (1 - momentum)))  # type: ignore[operator]
        self._staged: PoolStep | None = None
        self._follower: Follower | None = None

    @torch.no_grad()
    def stage(self, batch: Batch) -> PoolStep:
        """Work out the centres of the batch's identities."""
        labels, indices = _gather_numbers(batch)
        lookup, targets = self.pool.look_up(labels), self._teachers_features(batch)
        recalled = self._recall(lookup, self._gallery_features(batch.partners) if targets is None else targets)
        centres = F.normalize(recalled.sum(1))
        self._staged = PoolStep(batch.labels, lookup, recalled, centres, targets, indices, weights=batch.weights)
        return self._staged

    def forward(self, embeddings: Tensor, step: PoolStep | None = None, rows: slice = ALL) -> tuple[Tensor, Metrics]:
        step, embeddings = self._current(step), embeddings.to(self.pool.compute_dtype)
        lookup, known = step.lookup, step.centres.any(1)
        mine, probes = distributed.share(len(known)), F.normalize(embeddings)
        weights = balanced(known)[mine][rows].to(embeddings.dtype) * self._weights(step, probes, rows)

        sweep = Sweep(probes, positives=step.centres[mine][rows], margin=self.margin)
        sweep.add(self.pool.weights, own=lookup.slots[mine][rows], dead=self.pool.outdated(lookup))
        sweep.add(step.centres, own=lookup.last[mine][rows], dead=lookup.repeated | ~known)
        loss = (weights * sweep.losses(sweep.log_sum_exp(), embeddings.norm(dim=1))).mean()

        step.parts.append(Scored(embeddings.detach(), weights * sweep.overconfidence()))
        metrics = cosine_metrics(sweep.cosines, sweep.hardest, weights) | self.pool.metrics(lookup)
        return loss, {"loss/margin": loss} | metrics | self.margin.metrics()

    @torch.no_grad()
    def commit(
        self, backbone: nn.Module, step: PoolStep | None = None, keep: Tensor | None = None, rate: Tensor | None = None
    ) -> None:
        """Remember the probes, put the batch's identities in the pool, and move the gallery net."""
        step, self._staged = self._current(step), None
        if not step.parts:
            raise RuntimeError("This step has scored no probes. Call the head on their embeddings before `commit`.")
        keep = self.pool.clock.new_ones((), dtype=torch.bool) if keep is None else keep
        embeddings, overconfidence = (distributed.gather(torch.cat(part)) for part in zip(*step.parts, strict=True))

        probes = F.normalize(embeddings)
        if step.weights is not None:
            probes = probes * distributed.gather(step.weights)[:, None]
        self.pool.write(step.lookup, F.normalize(self._remember(step, probes, keep)), keep)
        self.margin.observe(embeddings.norm(dim=1), overconfidence.mean(), keep)
        if self._ema_interval == 1:
            self._update_gallery(backbone, keep)

    @torch.no_grad()
    def after_step(self, backbone: nn.Module, step_index: int, keep: Tensor) -> None:
        if self._ema_interval > 1 and step_index % self._ema_interval == 0:
            self._update_gallery(backbone, keep)

    def _update_gallery(self, backbone: nn.Module, keep: Tensor) -> None:
        if self.gallery is None or self.momentum is None:
            return
        follower = self._follower
        if torch.compiler.is_compiling():  # tracing traverses the modules only once, and a cache would recompile
            follower = Follower(self.gallery, backbone)
        elif follower is None or follower.backbone is not backbone:
            follower = self._follower = Follower(self.gallery, backbone)
        follower.move(keep * (1 - self.momentum**self._ema_interval))

    def _apply(self, *arguments: Any, **options: Any) -> Self:
        self._follower = None  # `to`, `cuda` and the like replace the buffers that it has listed
        return super()._apply(*arguments, **options)

    def use_half_precision(self) -> None:
        self.pool.half()

    def nets(self) -> dict[str, nn.Module]:
        return {} if self.gallery is None else {"gallery": self.gallery}

    def working_bytes(self, batch_size: int, ranks: int) -> int:
        return 32 * len(self.pool) + sweep_bytes(batch_size // ranks, self.pool.weights.shape[1])

    def _recall(self, lookup: Lookup, features: Tensor | None) -> Tensor:
        if features is None:
            assert isinstance(self.memory, IdentityMemory)
            return self.memory.decay * self.memory.read(lookup.labels).to(self.pool.compute_dtype)[:, None]
        return self.memory.recall(lookup, features)

    def _weights(self, step: PoolStep, probes: Tensor, rows: slice) -> Tensor | int:
        """Of the losses of these `rows` of this rank's probes."""
        return 1 if step.weights is None else step.weights[rows]

    def _remember(self, step: PoolStep, probes: Tensor, keep: Tensor) -> Tensor:
        """A student's features stay out of the memory, which has its teacher's."""
        return self.memory.remember(step.lookup, step.recalled, probes * (step.targets is None), keep)

    def _teachers_features(self, batch: Batch) -> Tensor | None:
        if batch.targets is None or self.gallery is not None:
            return None
        return distributed.gather(batch.targets if batch.weights is None else batch.targets * batch.weights[:, None])

    def _gallery_features(self, images: Tensor | None) -> Tensor | None:
        """Unit features for the global batch, if the probes have partners."""
        if self.gallery is None or self.mix.layout == "single":
            return None
        if images is None:
            raise ValueError("F2C needs `batch.partners`: another image of each probe's identity")
        return distributed.gather(F.normalize(self.gallery(images).to(self.pool.compute_dtype)))

    def _current(self, step: PoolStep | None) -> PoolStep:
        """A step's lookup describes the pool as it was staged, so it cannot be used once the pool has changed."""
        if self._staged is None or (step is not None and step is not self._staged):
            raise RuntimeError("This step has been committed already, or was not the last staged. Call `stage` first.")
        return self._staged
