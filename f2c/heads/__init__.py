"""Training methods. A head is everything that deployment throws away."""

from f2c.data.batching.loader import Batch
from f2c.heads.base import Head, HeadConfig, Step, Task
from f2c.heads.center import CenterConfig
from f2c.heads.contrastive import ContrastiveConfig
from f2c.heads.f2c import F2C
from f2c.heads.f2c_config import F2CConfig
from f2c.heads.partial_fc import PartialFCConfig
from f2c.heads.softmax import SoftmaxConfig
from f2c.heads.sub_center import SubCenterConfig
from f2c.heads.up import UPConfig

HEADS: dict[str, type[HeadConfig]] = {
    "f2c": F2CConfig,
    "softmax": SoftmaxConfig,
    "partial_fc": PartialFCConfig,
    "sub_center": SubCenterConfig,
    "center": CenterConfig,
    "contrastive": ContrastiveConfig,
    "up": UPConfig,
}

__all__ = ["F2C", "HEADS", "Batch", "Head", "HeadConfig", "Step", "Task"]
