"""Training."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from f2c.api.arguments import PathLike, as_path

if TYPE_CHECKING:
    import torch


def train(
    config: PathLike,
    overrides: Mapping[str, Any] | Sequence[str] = (),
    *,
    callbacks: Iterable[Callable[[dict[str, float]], object]] = (),
    backbone: "torch.nn.Module | None" = None,
    augment: "Callable[[torch.Tensor], torch.Tensor] | None" = None,
) -> dict[str, Any]:
    """Train or resume a run, and return its summary, with its folder under "out".

    `config` is a YAML file or a shipped name, and `overrides` has values by their dotted keys. Each callback gets
    every record of `metrics.jsonl`. A run that has not learnt raises `NotLearning`, and one that a signal stopped
    raises `Stopped`.

    `backbone` maps images [n, 3, height, width], from -1 to 1, to embeddings. It takes the place of the config's, and
    ends up with the trained weights. `augment` changes such a batch on the device, after the config's augmentation.
    """
    from f2c.backbones import MODULE
    from f2c.distributed import process_group
    from f2c.training.job import train
    from f2c.training.run.resuming import config_to_run

    if backbone is not None:
        named = {"backbone.name": MODULE}
        overrides = (
            {**overrides, **named} if isinstance(overrides, Mapping) else [*overrides, f"backbone.name={MODULE}"]
        )
    settings = config_to_run(str(as_path(config)), overrides)
    with process_group(settings.train.timeout) as device:
        return train(settings, device, list(callbacks), backbone, augment) | {"out": str(settings.out)}
