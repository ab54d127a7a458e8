"""Margins: what a cosine becomes before it is scaled into a logit."""

import math
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import BeforeValidator, Field
from torch import Tensor, nn

from f2c.config.section import Settings

MAX_SCALE = 64.0  # up to here, sums of exp(logit) fit float32 without a running maximum
type MarginName = Literal["cosface", "arcface", "sv", "adaface"]
type Scale = float | Literal["auto"]

_FIRST_SCALE, _LEAST_SCALE, _SCALE_RATE = 16.0, 1.0, 0.2


class Margin(nn.Module):
    """With `scale="auto"`, `observe` moves the scale to follow the net.

    A fixed large scale makes a weak net pay so much for its hardest negative that it does best by making all its
    cosines equal. So the scale moves towards the one at which the softmax, without its margin, is calibrated.
    """

    largest_negative = 1.0  # the most that `negatives` can make of a cosine
    automatic_scale: Tensor | None

    def __init__(self, scale: Scale = 32.0, margin: float = 0.4) -> None:
        super().__init__()
        if scale != "auto" and not 0 < scale <= MAX_SCALE:
            raise ValueError(f"scale must be 'auto', or above 0 and at most {MAX_SCALE:g}, not {scale}")
        self.largest_scale, self.margin = MAX_SCALE if scale == "auto" else scale, margin
        self.register_buffer("automatic_scale", torch.tensor(_FIRST_SCALE) if scale == "auto" else None)

    @property
    def scale(self) -> float | Tensor:
        return self.largest_scale if self.automatic_scale is None else self.automatic_scale

    def target(self, cosines: Tensor, norms: Tensor | None) -> Tensor:
        """The margined target cosines [n]. `norms` are the embeddings' lengths before they were normalised."""
        raise NotImplementedError

    def compute_losses(self, log_sum_exp: Tensor, cosines: Tensor, norms: Tensor | None) -> Tensor:
        """Return the cross-entropies [n], given the negatives' `log_sum_exp` and the target `cosines`.

        The target logit is added only here, since subtracting it from a sum again would lose precision.
        """
        return F.softplus(log_sum_exp - self.scale * self.target(cosines, norms), threshold=40)

    def negatives(self, logits: Tensor, targets: Tensor) -> Tensor | None:
        """Change negative `logits` [n, classes] in place, given the target cosines; return the change's slope."""
        return None

    def observe(self, norms: Tensor, overconfidence: Tensor, keep: Tensor) -> None:
        """End a step, given the global batch's embedding lengths and its mean `Sweep.overconfidence`."""
        if (scale := self.automatic_scale) is not None:
            moved = scale * (-_SCALE_RATE * overconfidence / scale).exp()
            scale.copy_(torch.where(keep, moved.clamp(_LEAST_SCALE, MAX_SCALE), scale))

    def metrics(self) -> dict[str, Tensor]:
        return {} if self.automatic_scale is None else {"train/scale": self.automatic_scale.clone()}


class CosFace(Margin):
    def target(self, cosines: Tensor, norms: Tensor | None) -> Tensor:
        return cosines - self.margin


def _sines(cosines: Tensor) -> Tensor:
    return (1 - cosines.square()).clamp_min(1e-12).sqrt()  # the floor keeps the gradient finite at +-1


class ArcFace(Margin):
    def target(self, cosines: Tensor, norms: Tensor | None) -> Tensor:
        m = self.margin
        turned = cosines * math.cos(m) - _sines(cosines) * math.sin(m)
        return torch.where(cosines > math.cos(math.pi - m), turned, cosines - m * math.sin(m))


class SV(Margin):
    """MV-Softmax: negatives that come within the margin of the target count for more."""

    emphasis = 1.2
    largest_negative = 2 * emphasis - 1

    def target(self, cosines: Tensor, norms: Tensor | None) -> Tensor:
        return torch.where(cosines > self.margin, cosines - self.margin, cosines)

    def negatives(self, logits: Tensor, targets: Tensor) -> Tensor:
        extra = (logits > self.scale * (targets[:, None] - self.margin)).to(logits.dtype).mul_(self.emphasis - 1)
        slope = extra + 1
        logits.mul_(slope).add_(extra.mul_(self.scale))
        return slope


class AdaFace(Margin):
    """The margin follows image quality, for which the embedding's length stands in."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, scale: Scale = 32.0, margin: float = 0.4) -> None:
        super().__init__(scale, margin)
        self.register_buffer("mean", torch.tensor(20.0))
        self.register_buffer("deviation", torch.tensor(100.0))

    def target(self, cosines: Tensor, norms: Tensor | None) -> Tensor:
        if norms is None:
            raise ValueError("AdaFace needs `norms`, the embeddings' lengths before they were normalised")
        quality = (0.333 * (norms.detach().clamp(1e-3, 100) - self.mean) / (self.deviation + 1e-3)).clamp(-1, 1)
        angles = torch.atan2(_sines(cosines), cosines) - self.margin * quality
        return angles.clamp(1e-3, math.pi - 1e-3).cos() - self.margin * (1 + quality)

    def observe(self, norms: Tensor, overconfidence: Tensor, keep: Tensor) -> None:
        super().observe(norms, overconfidence, keep)
        norms = norms.clamp(1e-3, 100)
        for running, now in ((self.mean, norms.mean()), (self.deviation, norms.std())):
            running.copy_(torch.where(keep, running.lerp(now, 0.01), running))


class MarginConfig(Settings):
    name: Annotated[MarginName, BeforeValidator(lambda name: str(name).lower())] = "cosface"
    scale: Annotated[float, Field(gt=0, le=MAX_SCALE)] | Literal["auto"] = "auto"
    margin: float = Field(default=0.3, ge=0, le=1)

    def build(self) -> Margin:
        kinds = {"cosface": CosFace, "arcface": ArcFace, "sv": SV, "adaface": AdaFace}
        return kinds[self.name](self.scale, self.margin)
