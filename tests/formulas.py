"""Slow float64 versions of the losses, written from their formulas, one sample at a time."""

import math

import torch


def target_cosine(name, c, m, quality=0.0):
    if name == "cosface":
        return c - m
    if name == "arcface":
        return torch.cos(torch.acos(c) + m) if c > math.cos(math.pi - m) else c - m * math.sin(m)
    if name == "sv":
        return c - m if c > m else c
    return torch.cos(torch.clamp(torch.acos(c) - m * quality, 0.001, math.pi - 0.001)) - m * (1 + quality)


def margin_loss(x, positive, negatives, name, scale, m, norm=20.0, conflict=None):
    """For one unit probe. AdaFace's statistics are at their starting values."""
    c = x @ positive
    quality = min(1, max(-1, 0.333 * (min(100, max(0.001, float(norm))) - 20) / 100.001))
    cosines = [target_cosine(name, c, m, quality)]
    for weight in negatives:
        n = x @ weight
        n = n * 0 if conflict is not None and n > conflict else n
        cosines.append(1.2 * n + 0.2 if name == "sv" and n > c - m else n)
    logits = scale * torch.stack(cosines)
    return logits.logsumexp(0) - logits[0]


def classifier_loss(x, weights, targets, name, scale, m, norms=None, conflict=None):
    losses = []
    for i, y in enumerate(targets):
        others = [w for j, w in enumerate(weights) if j != y]
        losses.append(
            margin_loss(x[i], weights[y], others, name, scale, m, 20 if norms is None else norms[i], conflict)
        )
    return torch.stack(losses).mean()


def softmax_loss(x, weight, bias, labels):
    logits = [weight @ row + (0 if bias is None else bias) for row in x]
    return torch.stack([z.exp().sum().log() - z[y] for z, y in zip(logits, labels, strict=True)]).mean()


def unit(x):
    return x / x.norm(dim=-1, keepdim=True)
