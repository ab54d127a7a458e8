"""The low-shot protocol of the UP paper: classify new images of the training identities."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

PRECISIONS = ("0.99", "0.999")


def coverage(confidence: np.ndarray, correct: np.ndarray, precision: float) -> float:
    """The largest share of images that one confidence threshold can pass, at `precision` or better."""
    order = np.argsort(-confidence)
    passed, ranked = np.arange(1, len(order) + 1), confidence[order]
    can_cut = np.append(ranked[:-1] > ranked[1:], True)
    return float(passed[can_cut & (correct[order].cumsum() / passed >= precision)].max(initial=0) / len(order))


def low_shot(embeddings: Tensor, labels: np.ndarray, weight: Tensor, bias: Tensor | None, novel: np.ndarray) -> dict:
    """`labels` are rows of `weight`; `novel` marks the test images of novel classes."""
    guesses, odds = [], []
    for part in embeddings.split(max(1, 2**24 // len(weight))):
        logits = F.linear(part, weight, bias)
        top, guess = logits.max(1)
        guesses.append(guess)
        odds.append(top - logits.scatter_(1, guess[:, None], -torch.inf).logsumexp(1))  # unlike p, never rounds to 1
    correct, confidence = torch.cat(guesses).cpu().numpy() == labels, torch.cat(odds).cpu().numpy()
    return {
        "coverage_at_precision": {
            p: coverage(confidence[novel], correct[novel], float(p)) if novel.any() else None for p in PRECISIONS
        },
        "novel_top1": float(correct[novel].mean()) if novel.any() else None,
        "base_top1": float(correct[~novel].mean()) if not novel.all() else None,
        "novel_images": int(novel.sum()),
        "base_images": int((~novel).sum()),
    }
