"""The keys of the F2C head, and which of its forms they choose."""

from functools import partial
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from f2c.config.section import Count, Share
from f2c.errors import UserError
from f2c.heads.base import Head, HeadConfig, Task
from f2c.heads.f2c import F2C
from f2c.heads.f2c_published import PublishedF2C
from f2c.heads.f2c_robust import RobustF2C
from f2c.ops import MarginConfig

# The mean number of an identity's images, and of its probes in the run, from which it does better without partners.
_ENOUGH_IMAGES, _ENOUGH_VISITS = 6, 25


class F2CConfig(HeadConfig):
    name: str = "f2c"
    scheme: Literal["auto", "partners", "probes", "published"] = "auto"
    pool_size: Count | None = None  # automatic: a tenth of the identities, and at least two batches
    pool_limit: Count = 100_000  # of an automatic pool, so that a step's cost stops growing with the identities
    memory: bool = True  # of every identity
    robust: bool = True  # with the memory: weigh each image by the chance that its label is right
    decay: float = Field(default=0.7, gt=0, le=1)  # of an identity's memory, at each visit
    depth: int | None = Field(default=None, ge=1, le=16)  # without the memory: features kept for a pooled identity
    momentum: Share = 0.99
    identity_share: Share = 0.1
    margin: MarginConfig = MarginConfig()

    @model_validator(mode="before")
    @classmethod
    def _defaults_that_follow_other_keys(cls, keys: Any) -> Any:
        if isinstance(keys, dict) and keys.get("scheme") == "published":
            return {"memory": False, "identity_share": 0.5} | keys  # only the identity loader gives it pairs
        if isinstance(keys, dict) and keys.get("depth"):
            return {"memory": False} | keys
        return keys

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.memory and (self.depth or self.scheme == "published"):
            raise ValueError("`depth` and the published scheme do without the memory. Set head.memory=false.")
        if self.scheme == "probes" and not self.memory:
            raise ValueError("the scheme `probes` needs the memory. Leave out head.memory=false and head.depth.")
        return self

    def slots(self, identities: int, batch_size: int) -> int:
        if self.pool_size is not None and self.pool_size < batch_size:
            raise UserError(
                f"head.pool_size: {self.pool_size} slots cannot take one global batch of {batch_size}. "
                "Raise it, or leave it out to have it chosen."
            )
        return self.pool_size or max(2 * batch_size, min(identities // 10, self.pool_limit))

    def _wants_partners(self, task: Task) -> bool:
        """Partners add a third to a step. They repay it where the memory alone would hold too little of a person."""
        if self.scheme != "auto":
            return self.scheme != "probes"
        few_images = task.corpus.images < _ENOUGH_IMAGES * task.corpus.identities
        few_visits = task.visits is not None and task.visits < _ENOUGH_VISITS
        return few_images or few_visits or not self.memory

    def build(self, task: Task) -> Head:
        slots, margin, depth = self.slots(task.identities, task.batch_size), self.margin.build(), self.depth or 1
        if self.scheme == "published":
            return PublishedF2C(task.backbone, task.dim, slots, margin, self.momentum, depth, self.identity_share)
        taught = task.taught and self.memory and self.scheme != "partners"
        partners = not taught and self._wants_partners(task)
        kind = partial(RobustF2C, task.corpus.images) if self.robust and self.memory else F2C
        head = kind(
            task.backbone,
            task.dim,
            slots,
            margin,
            momentum=None if taught or self.scheme == "probes" else self.momentum,
            depth=depth,
            identity_share=self.identity_share,
            identities=task.identities if self.memory else None,
            decay=self.decay,
            partners=partners,
        )
        if self.scheme == "auto" and not taught:
            facts = f"{task.corpus.images / task.corpus.identities:,.1f} images"
            facts += f" and {task.visits:,.0f} visits" if task.visits else ""
            scheme = "partners, with the gallery net" if partners else "probes, without partners"
            head.choice = f"head.scheme=auto chose {scheme}. An identity has {facts} on average."
        return head
