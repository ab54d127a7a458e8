"""A test as the user describes it, and running a model on it: for `f2c eval`, and during training."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator
from torch import Tensor

from f2c import disk
from f2c.config.section import Location, Settings, as_list
from f2c.data.identities.naming import Naming
from f2c.data.identities.people import People
from f2c.data.identities.register import spelt_as_in
from f2c.data.prepared import open_images, prepare
from f2c.data.store.dataset import ImageSet
from f2c.data.store.views import Subset
from f2c.errors import UserError
from f2c.evaluation.protocols import listed
from f2c.evaluation.protocols.all_pairs import all_pairs_protocol, impostor_pairs
from f2c.evaluation.protocols.cameras import cameras_of
from f2c.evaluation.protocols.distractors import distractor_protocol
from f2c.evaluation.protocols.identification import identification_protocol, two_sided_all_pairs
from f2c.evaluation.protocols.low_shot import low_shot
from f2c.evaluation.result import Protocol, Result
from f2c.evaluation.scorers import COSINE, Scorer
from f2c.heads.classifier import read_classifier
from f2c.images.decode import BadImage
from f2c.images.detect import NoFace
from f2c.images.preprocess import Preprocess
from f2c.models.embedder import Embedder
from f2c.precision import matmul_precision
from f2c.progress import say


class Benchmark(Settings):
    """What `f2c eval` takes as DATA and its options. A path alone will do."""

    data: Location
    pairs: Location | None = None
    templates: Location | None = None
    distractors: Location | None = None
    gallery: Location | None = None
    noise: Annotated[tuple[Location, ...], BeforeValidator(as_list)] = ()
    landmarks: Location | None = None
    identity_depth: int | None = Field(default=None, ge=0)
    identity_pattern: str | None = None
    camera_pattern: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"data": value} if isinstance(value, str | Path) else value

    @model_validator(mode="after")
    def _one_protocol(self) -> Self:
        if (
            (self.pairs and (self.distractors or self.gallery))
            or (self.templates and not self.pairs)
            or (self.noise and (self.gallery or not self.distractors))
            or (self.camera_pattern and not self.gallery)
        ):
            raise UserError(
                f"{self.data}: give pairs (with templates, if any), or distractors (with noise, if any), or a gallery "
                "(with distractors and a camera pattern, if any)."
            )
        if self.gallery and self.gallery.resolve() == self.data.resolve():
            raise UserError(f"{self.data} is its own gallery, so each image would find itself. Give other images.")
        if (
            self.gallery
            and self.distractors
            and self.distractors.resolve() in (self.data.resolve(), self.gallery.resolve())
        ):
            raise UserError(
                f"{self.distractors} holds the tested people, so they are no distractors. Give other images."
            )
        return self

    @property
    def naming(self) -> Naming:
        return Naming(self.identity_depth, self.identity_pattern)

    def open_data(self) -> ImageSet:
        if self.pairs:
            return open_images(self.data, self.naming, "listing")
        return open_images(self.data, self.naming, "probing" if self.gallery else "scoring")


def protocol_on(images: ImageSet, test: Benchmark) -> Protocol:
    """For the protocols that need no other images."""
    if not test.pairs:
        return all_pairs_protocol(images, test.data)
    if test.templates:
        return listed.templates_protocol(images, test.templates, test.pairs)
    return listed.pairs_protocol(images, test.pairs)


def open_protocol(
    test: Benchmark, preprocess: Preprocess, source: ImageSet | None = None, two_sided: bool = False
) -> Protocol:
    """`source` stands in for `test.data`. A `two_sided` protocol keeps its probes apart, for another model."""
    is_listed = test.data.suffix.lower() == ".bin" or listed.is_ijb(test.data)
    if two_sided and not test.gallery and (is_listed or test.pairs or test.distractors):
        raise UserError("--gallery-model scores all pairs of DATA, or DATA against a --gallery. Give one of those.")
    if is_listed:
        if test != Benchmark(data=test.data):
            raise UserError(f"{test.data} holds its own pairs and alignment. Leave out the other options.")
        return (listed.ijb_protocol if disk.is_folder(test.data) else listed.bin_protocol)(test.data, preprocess)
    source = source or test.open_data()
    images = prepare(source, preprocess, test.landmarks)
    crowd = None
    if test.distractors:
        crowd = prepare(open_images(test.distractors, Naming(), "listing"), preprocess, test.landmarks)
    if test.gallery:
        gallery = prepare(open_images(test.gallery, test.naming, "searched"), preprocess, test.landmarks)
        images.names = spelt_as_in(gallery.names, images.names)
        cameras = cameras_of([*images.paths, *gallery.paths], test.camera_pattern)
        protocol = identification_protocol(images, gallery, cameras, crowd)
    elif crowd:
        protocol = distractor_protocol(images, crowd, test.noise)
    else:
        protocol = two_sided_all_pairs(images, test.data) if two_sided else protocol_on(images, test)
    return replace(protocol, people=source if protocol.used is None else Subset(source, protocol.used))


def count_trained_people(
    trained_on: People | None, protocol: Protocol, source: object, model: str = "the model"
) -> int:
    """How many of the protocol's people the model was trained on. It warns of any."""
    if trained_on is None or protocol.people is None:
        return 0
    shared, same_numbers = trained_on.overlap(protocol.people)
    if shared:
        say(
            f"Warning: {model} is trained on {len(shared):,} of the {len(np.unique(protocol.people.labels)):,} "
            f"identities tested in {source}, such as '{min(shared)}', so the scores are inflated. Set people aside "
            "with `f2c pack --holdout` or `--exclude`. If they are only namesakes, rename them."
        )
    elif same_numbers:
        say(
            f"Warning: {source} and the training data both count from 0, and share {same_numbers:,} numbers but no "
            "picture. They are taken to be different people. If they are not, the scores are inflated."
        )
    return len(shared)


def embed_protocol(model: Embedder, protocol: Protocol, rows: range | None = None) -> Tensor:
    """A row for each of its images, or for each of `rows`. It is NaN for one that is left out."""
    images = protocol.images if rows is None else Subset(protocol.images, np.array(rows))
    with matmul_precision("highest", model.device):  # training turns on TF32, which would move the scores
        return model.table(images, tolerated=(NoFace if protocol.complete else BadImage,))


def run_protocol(model: Embedder, protocol: Protocol, scorer: Scorer = COSINE, outputs: Tensor | None = None) -> Result:
    """`outputs` are those of `embed_protocol`, if it has been called already."""
    outputs = embed_protocol(model, protocol) if outputs is None else outputs
    rejected = int(outputs[:, 0].isnan().sum())
    with matmul_precision("highest", model.device):
        result = protocol.score(outputs, scorer)
    result.metrics |= {"rejected": rejected, "fingerprint": model.fingerprint}
    return result


def fit_scorer(name: str, model: Embedder, fit: Path, test: Benchmark, protocol: Protocol, components: int) -> Scorer:
    """Fit on the identities in `fit`. `model` gives an image's and its mirror's features side by side."""
    from f2c.evaluation.scorers.joint_bayesian import JointBayesian, PCACosine
    from f2c.evaluation.scorers.neural_verifier import NeuralVerifier

    source = open_images(fit, test.naming, "scoring")
    if protocol.people and (shared := People.of(source).overlap(protocol.people).names):
        raise UserError(
            f"{fit} shares {len(shared):,} identities with the test set, such as '{min(shared)}', which would inflate "
            "the result. Pack it with --exclude."
        )
    embedded = model.table(model.prepare(source, test.landmarks), tolerated=(NoFace,))
    usable = ~embedded[:, 0].isnan()
    features, labels = embedded[usable], source.labels[usable.cpu().numpy()]
    impostor_pairs(labels, fit)
    if name == "neural":
        patches = model.description.get("backbone", {}).get("patches", 1)
        return NeuralVerifier(features, np.unique(labels, return_inverse=True)[1], patches, 1 + model.mirror)
    if name == "pca":
        return PCACosine(features.cpu().numpy(), components)
    return JointBayesian(features.cpu().numpy(), labels, components)


def run_low_shot(run: Path, model: Embedder, source: ImageSet) -> dict[str, Any]:
    """Classify new images of the training identities with the run's own classifier."""
    classifier = read_classifier(run)
    known = classifier.labels()
    names = spelt_as_in(known, source.names)
    if missing := set(names) - known.keys():
        raise UserError(f"{run} was not trained on '{min(missing)}'. Low-shot tests take the training identities only.")
    embedded = model.table(source, tolerated=(NoFace,))
    usable = ~embedded[:, 0].isnan()
    labels = np.array([known[name] for name in names])[source.labels[usable.cpu().numpy()]]
    novel = np.zeros(len(labels), bool) if classifier.novel is None else classifier.novel.numpy()[labels]
    bias = None if classifier.bias is None else classifier.bias.to(model.device)
    return low_shot(embedded[usable], labels, classifier.weight.to(model.device), bias, novel)
