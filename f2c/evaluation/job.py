"""`f2c eval`: one model or two, or embeddings that were made elsewhere, on one test."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from f2c.data.store.dataset import ImageSet
from f2c.data.store.views import Loose
from f2c.errors import UserError, suggestion
from f2c.evaluation import benchmark
from f2c.evaluation.benchmark import Benchmark
from f2c.evaluation.groups import Groups, group_rates, read_groups
from f2c.evaluation.jackknife import standard_error
from f2c.evaluation.result import Protocol, Result
from f2c.evaluation.scorers import COSINE
from f2c.models.embedder import Embedder
from f2c.precision import matmul_precision

SCORERS = ("cosine", "pca", "joint-bayesian", "neural")


@dataclass(frozen=True)
class Options:
    low_shot: bool = False
    scorer: str = "cosine"
    fit: Path | None = None
    components: int = 150
    report: Path | None = None
    groups: Path | None = None
    far: float | None = None  # at whose threshold the groups are compared

    def __post_init__(self) -> None:
        if self.far is not None and not self.groups:
            raise UserError("--far chooses the threshold for --groups. Give that too, or leave it out.")
        if self.scorer not in SCORERS:
            raise UserError(f"There is no scorer '{self.scorer}'. {suggestion(self.scorer, SCORERS)}")
        if (self.scorer == "cosine") != (self.fit is None):
            raise UserError("--fit goes with --scorer pca, joint-bayesian or neural. Give both, or neither.")
        if self.report and self.report.suffix.lower() not in (".html", ".htm"):
            raise UserError(f"--report {self.report} does not end in .html. Give the name of the page to write.")


def classify(
    model: Embedder, run: Path | None, test: Benchmark, images: ImageSet | None, options: Options
) -> dict[str, Any]:
    """The low-shot protocol."""
    if test.pairs or test.distractors or test.gallery or options != Options(low_shot=True) or run is None:
        raise UserError(
            "--low-shot takes a run's folder, and no pairs, distractors, gallery, scorer, groups or report."
        )
    return benchmark.run_low_shot(run, model, model.prepare(images or test.open_data(), test.landmarks))


def _groups(options: Options, test: Benchmark, protocol: Protocol) -> Groups | None:
    if options.groups and test.distractors:
        raise UserError("Distractors have no identities, so --groups does not go with them. Leave one out.")
    return read_groups(options.groups, protocol.images) if options.groups else None


class _Entrant:
    """One model, with its own view of the test's images and its own scorer."""

    def __init__(
        self, model: Embedder, test: Benchmark, images: ImageSet | None, options: Options, role: str, two_sided: bool
    ) -> None:
        self.protocol = benchmark.open_protocol(test, model.preprocess, images, two_sided)
        self._groups, self._far = _groups(options, test, self.protocol), options.far
        trained_people = benchmark.count_trained_people(model.trained_on, self.protocol, test.data, role)
        self._notes = {"scorer": options.scorer} | ({"trained_on": trained_people} if trained_people else {})
        self._model, self._scorer = model.side_by_side() if options.fit else model, COSINE
        if options.fit:
            self._scorer = benchmark.fit_scorer(
                options.scorer, self._model, options.fit, test, self.protocol, options.components
            )

    def embed(self, rows: range | None = None) -> Tensor:
        return benchmark.embed_protocol(self._model, self.protocol, rows)

    def result(self, outputs: Tensor) -> Result:
        result = benchmark.run_protocol(self._model, self.protocol, self._scorer, outputs)
        result.metrics |= self._notes
        if self._groups:
            with matmul_precision("highest", self._model.device):
                result.metrics["groups"] = group_rates(result, self._groups, self._far)
        return result


def differences(first: Result, second: Result) -> dict[str, dict[str, float | None]]:
    """Each rate of the first less the second's. Both leave out the same people, so the luck of the draw cancels."""
    pairs = {name: (own, second.estimates[name]) for name, own in first.estimates.items() if name in second.estimates}
    return {
        name: {
            "model": own.value,
            "against": other.value,
            "difference": own.value - other.value,
            "standard_error": standard_error(own.replicates - other.replicates),
        }
        for name, (own, other) in pairs.items()
    }


def _check_pair(model: Embedder, gallery_model: Embedder, options: Options) -> None:
    if options.fit:
        raise UserError("--gallery-model scores by cosine. Leave out --scorer and --fit.")
    if not model.shares_space_with(gallery_model) or model.dim != gallery_model.dim:
        raise UserError(
            f"The models {model.fingerprint} and {gallery_model.fingerprint} share no space, so their embeddings "
            "cannot be compared. Give --gallery-model the model's teacher, or the model that it is an int8 copy of, "
            "with the same options as then. To compare two unrelated models' scores, use --against."
        )


def evaluate(
    model: Embedder,
    against: Embedder | None,
    test: Benchmark,
    images: ImageSet | None,
    options: Options,
    gallery_model: Embedder | None = None,
) -> tuple[Result, ImageSet]:
    """The result, and the images that it refers to. `images` stand in for `test.data`."""

    def enter(entrant: Embedder, role: str) -> _Entrant:
        return _Entrant(entrant, test, images, options, role, two_sided=gallery_model is not None)

    if gallery_model:
        _check_pair(model, gallery_model, options)
    first = enter(model, "the model")
    if gallery_model:
        rows, probes = range(len(first.protocol.images.labels)), first.protocol.probes
        gallery = enter(gallery_model, "the model given to --gallery-model").embed(rows[probes:])
        outputs = torch.cat([first.embed(rows[:probes]), gallery.to(model.device)])
    else:
        outputs = first.embed()
    notes = {"gallery_fingerprint": gallery_model.fingerprint} if gallery_model else {}
    if against:
        second = enter(against, "the model given to --against")
        others = second.embed()
        missing = outputs[:, 0].isnan().cpu() | others[:, 0].isnan().cpu()
        outputs[missing] = others[missing] = torch.nan  # both are tested on the same images
    result = first.result(outputs)
    result.metrics |= notes
    if against:
        other = second.result(others)
        result.metrics |= {"against": other.metrics, "comparison": differences(result, other)}
    return result, first.protocol.images


def labelled(labels: Iterable[Any]) -> ImageSet:
    """Stands for images of which only the labels are known. A list of pairs names them by their rows, from 0."""
    names = list(map(str, labels.tolist() if isinstance(labels, np.ndarray | Tensor) else labels))
    return Loose([f"{row}.jpg" for row in range(len(names))], names)


def score_embeddings(embeddings: Tensor, test: Benchmark, images: ImageSet | None, options: Options) -> dict[str, Any]:
    if options != Options(groups=options.groups, far=options.far) or test.distractors or test.gallery or test.landmarks:
        raise UserError("Embeddings are scored by cosine, over all pairs or listed ones. Leave out the other options.")
    images = images or test.open_data()
    if embeddings.ndim != 2 or len(embeddings) != len(images.labels):
        raise UserError(
            f"The embeddings are {list(embeddings.shape)}, for {len(images.labels):,} images. Give one row for each."
        )
    if not embeddings.isfinite().all():
        raise UserError("Some embeddings are not finite. Leave out those rows, and their labels.")
    protocol = benchmark.protocol_on(images, test)
    rows = np.arange(len(embeddings)) if protocol.used is None else protocol.used
    groups = _groups(options, test, protocol)
    with matmul_precision("highest", embeddings.device):
        result = protocol.score(embeddings.detach()[torch.as_tensor(rows)].float(), COSINE)
        by_group = {"groups": group_rates(result, groups, options.far)} if groups else {}
    return result.metrics | {"scorer": "cosine"} | by_group
