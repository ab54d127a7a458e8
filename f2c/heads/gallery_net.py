"""The gallery net: a copy of the probe net that takes no gradient, and follows it as a moving average."""

import copy

import torch
from torch import Tensor, nn


def gallery_net(backbone: nn.Module) -> nn.Module:
    """Dropout and the like are off in it. Its BatchNorm uses the batch's statistics, and `Follower` moves the rest."""
    gallery = copy.deepcopy(backbone).requires_grad_(False)
    for module in gallery.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.track_running_stats = False
        else:
            module.training = False
    return gallery


class Follower:
    """Lists the two nets' tensors once, since walking a large net takes a millisecond."""

    def __init__(self, gallery: nn.Module, backbone: nn.Module) -> None:
        self.backbone, self._own, self._followed = backbone, _floats(gallery), _floats(backbone)

    def move(self, share: Tensor) -> None:
        """gallery += share * (backbone - gallery)"""
        gaps = torch._foreach_sub(self._followed, self._own)
        torch._foreach_mul_(gaps, share)
        torch._foreach_add_(self._own, gaps)


def _floats(net: nn.Module) -> list[Tensor]:
    return [tensor for tensor in (*net.parameters(), *net.buffers()) if tensor.is_floating_point()]
