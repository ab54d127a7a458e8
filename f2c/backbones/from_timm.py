"""Any of timm's nets, with a linear layer to the embedding."""

from typing import Any

import torch
from torch import Tensor, nn

from f2c.backbones.layers import FinalLinear
from f2c.errors import UserError, suggestion

PREFIX = "timm:"


def known_settings(name: str) -> Any:
    """What timm records of one of its own nets. Its other kinds of name would fetch a net's description to load it."""
    try:
        import timm
    except ImportError:
        raise UserError(f'The backbone {PREFIX}{name} needs timm. Install it: pip install ".[timm]".') from None
    if ":" not in name and timm.is_model(name):
        try:
            return timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
        except RuntimeError:  # the net is known, and its tag is not
            pass
    names = [*timm.list_models(), *timm.list_pretrained()]
    hint = suggestion(name, names)
    raise UserError(f"timm has no net '{name}'. {hint if len(hint) < 200 else 'timm.list_models() names them.'}")


class TimmNet(nn.Module):
    """Takes f2c's input like any backbone. The net's own normalisation is among its weights, and so in its export."""

    mean: Tensor  # of pixels from 0 to 1
    std: Tensor

    def __init__(
        self, name: str, dim: int, size: tuple[int, int], pretrained: bool, drop_path: float | None, stage: int | None
    ) -> None:
        """With a `stage`, the net ends at that one of its feature maps, which is flattened and not pooled."""
        super().__init__()
        settings, self._pooled = known_settings(name), stage is None
        self.register_buffer("mean", torch.tensor(settings.mean).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(settings.std).view(1, -1, 1, 1))
        options = {"img_size": size if settings.fixed_input_size else None, "drop_path_rate": drop_path}
        ending = {"num_classes": 0} if stage is None else {"features_only": True, "out_indices": (stage,)}
        self.trunk = _create(name, pretrained, options | ending)
        try:
            with torch.no_grad():
                self.trunk.eval()
                features = self._trunk_features(torch.zeros(2, 3, *size)).shape[1]
        except (RuntimeError, AssertionError, IndexError) as error:
            raise UserError(f"data.size: {PREFIX}{name} cannot take {size} ({error}). Try another size.") from None
        self.trunk.train()
        self.fc, self.features = FinalLinear(features, dim, bias=False), nn.BatchNorm1d(dim)

    def forward(self, images: Tensor) -> Tensor:
        return self.features(self.fc(self._trunk_features(images)))

    def _trunk_features(self, images: Tensor) -> Tensor:
        outputs = self.trunk(((images + 1) / 2 - self.mean) / self.std)
        return outputs if self._pooled else outputs[0].flatten(1)


def _create(name: str, pretrained: bool, options: dict[str, Any]) -> nn.Module:
    import timm

    try:
        return timm.create_model(name, pretrained, **options)
    except Exception as error:  # the hub's client raises many kinds
        remedy = "Check data.size, backbone.stage and backbone.drop_path"
        if pretrained:
            remedy += ", and that the Hugging Face hub can be reached, or that HF_HOME has a copy of the weights"
        raise UserError(
            f"timm could not make {name} ({str(error).strip().partition(chr(10))[0][:300]}). {remedy}."
        ) from None
