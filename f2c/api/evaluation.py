"""Testing models."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from f2c.api.arguments import PathLike, as_path, optional_path, path_or_images
from f2c.api.models import as_embedder, check_model_options, tested_model
from f2c.errors import UserError
from f2c.progress import is_first_rank

if TYPE_CHECKING:
    import numpy as np
    import torch

    from f2c.api.arguments import Data, Model


def evaluate(
    model: "Model | np.ndarray | torch.Tensor",
    data: "Data | Sequence[Any] | np.ndarray",
    *,
    against: "Model | None" = None,
    pairs: PathLike | None = None,
    templates: PathLike | None = None,
    distractors: PathLike | None = None,
    gallery: PathLike | None = None,
    gallery_model: "Model | None" = None,
    camera_pattern: str | None = None,
    noise: PathLike | Sequence[PathLike] = (),
    landmarks: PathLike | None = None,
    identity_depth: int | None = None,
    identity_pattern: str | None = None,
    low_shot: bool = False,
    scorer: str = "cosine",
    fit: PathLike | None = None,
    components: int = 150,
    report: PathLike | None = None,
    groups: PathLike | None = None,
    far: float | None = None,
    **model_options: Any,
) -> dict[str, Any]:
    """What `f2c eval --json` prints. The options are that command's, and `model_options` are those of `load`.

    `against` is tested too, with the same `mirror`. `gallery_model` embeds the side that `model`'s probes are searched
    for in, with its own settings. Both share `precision`. To give either of them other options, load it first.

    In place of a model, it takes embeddings [n, dim] that were made elsewhere. `data` is then their n labels, or the
    dataset or folder whose images they are, in its order.
    """
    import numpy as np
    import torch

    from f2c import distributed
    from f2c.data.store.dataset import Dataset
    from f2c.evaluation import job
    from f2c.evaluation.benchmark import Benchmark

    check_model_options(model, model_options)
    if isinstance(model, np.ndarray | list):
        model = torch.from_numpy(np.array(model, np.float32))
    made_elsewhere = isinstance(model, torch.Tensor)
    labels_only = made_elsewhere and not isinstance(data, str | os.PathLike | Dataset | Mapping)
    source = job.labelled(data) if labels_only else path_or_images(data)  # type: ignore[arg-type]
    lists = {"pairs": pairs, "templates": templates, "distractors": distractors, "noise": noise, "landmarks": landmarks}
    keys: dict[str, Any] = {"data": source if isinstance(source, Path) else "the images", **lists}
    keys |= {"gallery": gallery, "identity_depth": identity_depth, "identity_pattern": identity_pattern}
    keys |= {"camera_pattern": camera_pattern}
    test, images = Benchmark.checked(keys, "These options are not valid:"), None if isinstance(source, Path) else source
    options = job.Options(
        low_shot, scorer, optional_path(fit), components, optional_path(report), optional_path(groups), far
    )
    if (against is not None or gallery_model is not None) and (made_elsewhere or low_shot):
        raise UserError("--against and --gallery-model do not go with embeddings or --low-shot. Leave them out.")
    if isinstance(model, torch.Tensor):
        return job.score_embeddings(model, test, images, options)

    path = as_path(model) if isinstance(model, str | os.PathLike) else None
    if low_shot and model_options.get("mirror"):
        raise UserError("--low-shot classifies each image as it is. Leave out --mirror.")
    with distributed.process_group() as device:
        model_options = {"device": device} | model_options
        if low_shot:
            return job.classify(as_embedder(model, **model_options | {"mirror": False}), path, test, images, options)
        shared = {name: value for name, value in model_options.items() if name in ("device", "mirror", "precision")}
        other = None if against is None else tested_model(against, **shared)
        shared.pop("mirror", None)
        enrolling = None if gallery_model is None else tested_model(gallery_model, **shared)
        result, shown = job.evaluate(tested_model(model, **model_options), other, test, images, options, enrolling)
    if options.report and is_first_rank():
        from f2c.reports.evaluation import write_report

        title = f"{path.resolve().name if path else 'The model'} on {(test.pairs or test.data).resolve().name}"
        write_report(options.report, title, result, shown)
    return result.metrics
