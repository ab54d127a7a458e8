"""The keys of a run. Each section's own keys are defined beside the code that uses them."""

import hashlib
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Self

import torch
from pydantic import BeforeValidator, Field, SerializeAsAny, field_validator, model_validator

from f2c import disk, plugins
from f2c.backbones import MODULE, BackboneConfig
from f2c.config.layers import Overrides, read_keys, shipped, shipped_keys, users_keys
from f2c.config.section import Count, ImageSize, Location, Settings, as_list
from f2c.data.batching.augment import Augment
from f2c.errors import suggestion
from f2c.evaluation.benchmark import Benchmark
from f2c.heads import HEADS, HeadConfig
from f2c.images.preprocess import Channels
from f2c.models.embedder import Embedder
from f2c.models.loading import read_backbone_name
from f2c.training.step.optim_config import OptimConfig
from f2c.training.step.schedule import TrainConfig
from f2c.training.teacher import TeachingConfig


class DataConfig(Settings):
    train: Annotated[tuple[Location, ...], BeforeValidator(as_list)] = ()
    unlabelled: Annotated[tuple[Location, ...], BeforeValidator(as_list)] = ()  # learnt from the teacher alone
    val: Annotated[tuple[Benchmark, ...], BeforeValidator(as_list)] = ()
    size: ImageSize | None = None  # that of the training images, unless given
    workers: int | None = Field(default=None, ge=0, le=256)  # for each rank


class CheckpointConfig(Settings):
    every_steps: Count = 2000
    keep: int = Field(default=2, ge=2)  # two at least, so that one can be lost


class Config(Settings):
    out: Location = Path("runs/run")
    init: Location | None = None
    init_channels: Channels | None = None  # the order that another trainer's weights were trained on
    teacher: Location | None = None
    teaching: TeachingConfig = TeachingConfig()
    seed: int = Field(default=0, ge=0, lt=2**32)
    data: DataConfig = DataConfig()
    augment: Augment = Augment()
    backbone: BackboneConfig = BackboneConfig()
    head: SerializeAsAny[HeadConfig] = Field(default_factory=HEADS["f2c"])
    optim: OptimConfig = OptimConfig()
    train: TrainConfig = TrainConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()

    @field_validator("head", mode="before")
    @classmethod
    def _choose_head(cls, section: Any) -> Any:
        if not isinstance(section, dict):
            return section
        name = str(section.get("name", "f2c")).lower()
        return _head_config(name).model_validate(section | {"name": name})

    @field_validator("backbone")
    @classmethod
    def _known_backbone(cls, backbone: BackboneConfig) -> BackboneConfig:
        if backbone.name != MODULE and (fault := backbone.fault()):
            raise ValueError(fault)
        return backbone

    @model_validator(mode="after")
    def _taught_if_unlabelled(self) -> Self:
        if self.data.unlabelled and not self.teacher:
            raise ValueError("data.unlabelled needs a teacher to learn from. Add teacher=MODEL.")
        return self

    def without_starting_weights(self) -> Self:
        """For a run whose checkpoint has all that came from a download, or from an `init` that has since gone."""
        init = self.init if self.init and disk.exists(self.init) else None
        return self.model_copy(update={"init": init}).with_backbone(pretrained=False)

    def load_teacher(self, device: str | torch.device = "cpu") -> Embedder | None:
        return self.teaching.load(self.teacher, torch.device(device)) if self.teacher else None

    def with_backbone(self, **keys: Any) -> Self:
        return self.model_copy(update={"backbone": self.backbone.model_copy(update=keys)})


def _head_config(name: str) -> type[HeadConfig]:
    if name in HEADS:
        return HEADS[name]
    if name not in (added := plugins.installed(plugins.HEADS)):
        remedy = f"{suggestion(name, [*HEADS, *added])} If it is a plug-in, install its package."
        raise ValueError(f"unknown head '{name}'. {remedy}")
    kind = plugins.load(plugins.HEADS, name)
    if not (isinstance(kind, type) and issubclass(kind, HeadConfig)):
        raise ValueError(f"the plug-in '{name}' is not a subclass of f2c.heads.HeadConfig. Correct its entry point.")
    return kind


def load_config(source: str, overrides: Overrides = ()) -> Config:
    """Unless the user has set them, a student's dim is its teacher's, and a post-norm backbone yields to `init`."""
    config = Config.checked(read_keys(source, overrides), f"{source} is not a valid config:")
    user_backbone, name = users_keys(source, overrides).get("backbone", {}), config.backbone.name
    yields_to_init = "name" not in user_backbone and name != config.backbone.prenorm_name
    if yields_to_init and config.init and read_backbone_name(config.init) != name:
        config = config.with_backbone(name=config.backbone.prenorm_name)
    if "dim" not in user_backbone and (teacher := config.load_teacher()):
        config = config.with_backbone(dim=teacher.dim)
    return config


@cache
def defaults_digest() -> str:
    """Changes whenever a default or a shipped config does."""
    trees = [{"head": {"name": name}} for name in HEADS] + [{"optim": {"name": name}} for name in ("adamw", "muon")]
    dumps = (Config.model_validate(tree).model_dump_json() for tree in (*trees, *map(shipped_keys, shipped())))
    return hashlib.sha256("".join(dumps).encode()).hexdigest()[:16]
