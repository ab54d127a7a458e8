"""Nets that map images [n, 3, height, width], from -1 to 1, to unnormalised embeddings [n, dim]."""

from collections.abc import Callable
from functools import partial
from typing import Self

from pydantic import Field, field_validator, model_validator
from torch import nn

from f2c import plugins
from f2c.backbones import from_timm, vit
from f2c.backbones.center_nets import LocalFaceNet, lenets_plus_plus
from f2c.backbones.deepid import PATCHES, DeepID
from f2c.backbones.iresnet import DEPTHS, IResNet
from f2c.backbones.mobilefacenet import MobileFaceNet
from f2c.backbones.resnet import resnet34
from f2c.backbones.tiny import tiny
from f2c.config.section import Settings
from f2c.errors import UserError, suggestion

_IRESNETS = {
    f"{family}{depth}": partial(IResNet, blocks, prenorm=family == "iresnet")
    for family in ("iresnet", "postnorm")
    for depth, blocks in DEPTHS.items()
}
BACKBONES: dict[str, Callable[[int, tuple[int, int]], nn.Module]] = {
    "tiny": tiny,
    "mobilefacenet": MobileFaceNet,
    **_IRESNETS,
    **{name: partial(vit.ViT, shape) for name, shape in vit.SHAPES.items()},
    "resnet34": resnet34,
    "lenetspp": lenets_plus_plus,
    "localface": LocalFaceNet,
    "deepid": DeepID,
}
MODULE = "module"  # the name of a net that was given to `f2c.train` itself
_ALIASES = {"mbf": "mobilefacenet"} | {f"r{depth}": f"iresnet{depth}" for depth in DEPTHS}  # arcface_torch's names


class BackboneConfig(Settings):
    """It may name a net that is not installed here, as the description of an ONNX export does."""

    name: str = "iresnet50"
    dim: int = Field(default=512, ge=2, le=8192)
    width: float = Field(default=1, ge=1 / 32, le=8)  # the IResNets only: a multiple of their channels
    patches: int = Field(default=1, ge=1, le=len(PATCHES))  # deepid only: its nets, each of `dim` outputs
    skip: bool = True  # deepid only
    pretrained: bool = False  # timm only
    stage: int | None = Field(default=None, ge=0)  # timm only: the feature map at which the net ends
    drop_path: float | None = Field(default=None, ge=0, lt=1)  # timm and the ViTs; by default, the net's own
    mask: float | None = Field(default=None, ge=0, lt=1)  # the ViTs only

    @field_validator("name")
    @classmethod
    def _one_spelling(cls, name: str) -> str:
        return _ALIASES.get(name.lower(), name.lower()).replace("timm:timm/", "timm:")

    @model_validator(mode="after")
    def _applicable(self) -> Self:
        if self.name != "deepid" and (self.patches > 1 or not self.skip):
            raise ValueError(f"`patches` and `skip` are for deepid, not {self.name}. Leave them out.")
        if self.width != 1 and self.name not in _IRESNETS:
            raise ValueError(f"`width` is for the IResNets, not {self.name}. Set backbone.width=1.")
        if self.pretrained and not self._timm_name:
            raise ValueError(f"`pretrained` is for timm's nets, not {self.name}. Give its weights with init=FILE.")
        if self.stage is not None and not self._timm_name:
            raise ValueError(f"`stage` is for timm's nets, not {self.name}. Set backbone.stage=null.")
        if self.name not in vit.SHAPES and (self.mask or (self.drop_path and not self._timm_name)):
            raise ValueError(f"{self.name} has no `mask` or `drop_path`. Leave that out.")
        return self

    @property
    def outputs(self) -> int:
        return self.dim * self.patches

    @property
    def prenorm_name(self) -> str:
        """For `postnorm50`, `iresnet50`. Any other backbone has its own name."""
        return self.name.replace("postnorm", "iresnet") if self.built_in else self.name

    @property
    def built_in(self) -> bool:
        return self.name in BACKBONES

    @property
    def package(self) -> str | None:
        """The installed package that adds this backbone, if it is a plug-in."""
        return None if self.built_in else plugins.package(plugins.BACKBONES, self.name)

    @property
    def _timm_name(self) -> str:
        return self.name.removeprefix(from_timm.PREFIX) if self.name.startswith(from_timm.PREFIX) else ""

    def fault(self) -> str | None:
        """Why no net of this name can be built here, if that is so."""
        if self.built_in or self._timm_name or self.package:
            return None
        known = [*BACKBONES, *plugins.installed(plugins.BACKBONES), "timm:NAME"]
        return f"unknown backbone '{self.name}'. {suggestion(self.name, known)}"

    def build(self, size: tuple[int, int], download: bool = False) -> nn.Module:
        """Its weights are random, unless it is `pretrained` and may `download` them."""
        if self.name == MODULE:
            raise UserError("This run's backbone is a module from Python. Give it again, as `backbone=MyNet()`.")
        if fault := self.fault():
            raise UserError(fault)
        if self._timm_name:
            pretrained = self.pretrained and download
            return from_timm.TimmNet(self._timm_name, self.dim, size, pretrained, self.drop_path, self.stage)
        if self.name in vit.SHAPES:
            given = self.model_dump(include={"drop_path", "mask"}, exclude_none=True)
            return vit.ViT(vit.SHAPES[self.name]._replace(**given), self.dim, size)
        if self.name in _IRESNETS:
            return _IRESNETS[self.name](self.dim, size, self.width)
        if self.name == "deepid":
            return DeepID(self.dim, size, self.patches, self.skip)
        return (BACKBONES.get(self.name) or plugins.load(plugins.BACKBONES, self.name))(self.dim, size)
