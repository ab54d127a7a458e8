"""Margins, and the tiled loss that every margin head shares."""

from f2c.ops.margins import SV, AdaFace, ArcFace, CosFace, Margin, MarginConfig
from f2c.ops.sweep import Sweep, hardest_negatives, margin_cross_entropy, sweep_bytes, tiles

__all__ = [
    "SV",
    "AdaFace",
    "ArcFace",
    "CosFace",
    "Margin",
    "MarginConfig",
    "Sweep",
    "hardest_negatives",
    "margin_cross_entropy",
    "sweep_bytes",
    "tiles",
]
