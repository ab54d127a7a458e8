"""The trainer's periodic tests."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from f2c import distributed
from f2c.data.identities.people import People
from f2c.data.store.dataset import ImageSet
from f2c.data.store.views import Subset
from f2c.evaluation.benchmark import Benchmark, count_trained_people, open_protocol, run_protocol
from f2c.images.align import fit
from f2c.models.embedder import Embedder
from f2c.models.file import Spec, Weights
from f2c.models.loading import from_weights
from f2c.precision import Precision
from f2c.progress import say
from f2c.training.step.learner import Learner
from f2c.training.watch.monitor import Projection

_PROJECTED, _THUMBNAIL = 1000, (32, 32)


class Validation(NamedTuple):
    values: dict[str, float]  # for TensorBoard
    title: str
    score: float  # the judge's headline figure
    standard_error: float | None
    at_chance: bool
    projection: Projection | None
    misses: float | None = None  # 1 - TAR at the judge's loosest FAR


class Validator:
    """Opens every set at once, so that a fault in one shows before training starts.

    The judge is the first set with no trained people in it. If there is none, no score is `fair` to choose by.
    """

    def __init__(
        self,
        sets: Sequence[Benchmark],
        metric: str | None,
        trained_on: People | None,
        spec: Spec,
        learner: Learner,
        module: nn.Module | None,
    ) -> None:
        names = [(test.pairs or test.data).stem for test in sets]
        self._names = [name if names.count(name) == 1 else f"{name}_{index}" for index, name in enumerate(names)]
        self._protocols = [open_protocol(test, spec.preprocess) for test in sets]
        self._metric, self._spec, self._learner, self._module = metric, spec, learner, module
        trained = [
            count_trained_people(trained_on, p, test.data) for p, test in zip(self._protocols, sets, strict=True)
        ]
        trained = distributed.gather_objects(trained)[0]  # only the first rank knows the training people
        self.fair = 0 in trained
        self._judge = trained.index(0) if self.fair else 0
        self.judge = sets[self._judge].model_dump_json(exclude_defaults=True) + (f" by {metric}" if metric else "")
        if not self.fair:
            say("Warning: no validation set is of unseen people only, so no best model will be chosen.")

    def __call__(self, last: bool) -> Validation:
        weights = Weights(self._spec, self._learner.backbone.state_dict())
        precision: Precision = "fp32" if self._learner.dtype == torch.float32 else "auto"
        model = from_weights(weights, self._learner.device, module=self._module, precision=precision)
        results = [run_protocol(model, protocol) for protocol in self._protocols]
        values: dict[str, float] = {}
        for name, result in zip(self._names, results, strict=True):
            values |= {f"val/{name}/{key}": value for key, value in result.figures().items()}
        judged = results[self._judge]
        title, score, error = judged.headline(self._metric)
        projection = _project(model, self._protocols[self._judge].images) if last else None
        misses = next((1 - tar for name, tar in judged.figures().items() if name.startswith("tar_at_far")), None)
        return Validation(values | {"val/score": score}, title, score, error, judged.at_chance(), projection, misses)


def _project(model: Embedder, source: ImageSet) -> Projection | None:
    outputs, rows, _, _ = model.run(Subset(source, np.arange(min(len(source.labels), _PROJECTED))))
    if not rows:
        return None
    thumbnails = np.stack([fit(np.asarray(source.read(row)), _THUMBNAIL) for row in rows])
    names = [source.names[source.labels[row]] for row in rows]
    return Projection(F.normalize(outputs), names, torch.from_numpy(thumbnails).permute(0, 3, 1, 2) / 255)
