"""From a config to the parts of a run: its data, its nets and its loader."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import nn

from f2c import distributed
from f2c.backbones.layout import lay_out
from f2c.data.batching.loader import Loader
from f2c.data.batching.sampling import Sampler
from f2c.data.store.corpus import Corpus
from f2c.data.store.dataset import Dataset
from f2c.errors import UserError, suggestion
from f2c.heads import Head, Task
from f2c.models.embedder import Embedder
from f2c.models.file import Spec, load_weights
from f2c.models.loading import read_weights
from f2c.precision import matmul_precision
from f2c.training.config import Config
from f2c.training.step.learner import Learner


def open_corpus(config: Config) -> Corpus:
    """The unlabelled datasets come last."""
    data = config.data
    paths = (*data.train, *data.unlabelled)
    if not paths:
        raise UserError("data.train is not set. Add data.train=DATASET, where DATASET comes from `f2c pack`.")
    if len({path.resolve() for path in paths}) < len(paths):
        raise UserError("data.train lists a dataset twice, which would give each person two labels. List it once.")
    corpus = Corpus([Dataset(path) for path in paths])
    if corpus.identities < 2 and not data.unlabelled:
        raise UserError(f"{paths[0]} has one identity. Pack a source with one folder per identity.")
    return corpus


def model_spec(config: Config, corpus: Corpus, teacher: Embedder | None = None) -> Spec:
    sizes = {dataset.size or () for dataset in corpus.datasets}
    size = config.data.size or (sizes.pop() if len(sizes) == 1 else ())
    if not size or not 8 <= min(size) <= max(size) <= 1024:
        raise UserError("data.size is not set, and the training images have no one size to use. Add data.size=112.")
    aligned = all(dataset.manifest["aligned"] for dataset in corpus.datasets)
    backbone, mirror = config.backbone, config.augment.mirror
    space = teacher.fingerprint if teacher and teacher.dim == backbone.outputs and config.teaching.weight else None
    return Spec(backbone=backbone, size=size, mirror=mirror, aligned=aligned, package=backbone.package, space=space)  # type: ignore[arg-type]


@torch.no_grad()
def with_module(config: Config, corpus: Corpus, module: nn.Module) -> Config:
    """The config with `backbone.dim` set to what the user's module gives."""
    shape = [2, 3, *model_spec(config, corpus).size]
    try:
        outputs = copy.deepcopy(module).cpu().eval()(torch.zeros(shape))
    except Exception as error:  # the user's code may raise anything
        raise UserError(f"`backbone` failed on images of shape {shape} ({error!r}). Check data.size.") from error
    if not isinstance(outputs, torch.Tensor) or outputs.ndim != 2 or outputs.shape[1] < 2:
        raise UserError(f"`backbone` must map images {shape} to one tensor of embeddings [2, dim]. Wrap it so.")
    return config.with_backbone(dim=outputs.shape[1])


def task_for(config: Config, backbone: nn.Module, corpus: Corpus, identities: int | None = None) -> Task:
    """For more `identities` than the corpus has, each is taken to have as many images as the corpus's do."""
    train, identities = config.train, identities or corpus.identities
    probes = train.steps(corpus.images * identities // corpus.identities) * train.batch_size
    return Task(
        backbone,
        config.backbone.outputs,
        corpus,
        identities,
        train.batch_size,
        config.optim.for_class_weights(),
        groups=config.backbone.patches,
        seed=config.seed,
        init=config.init,
        taught=config.teacher is not None,
        visits=None if train.seconds else probes / identities,
    )


def check_batch(config: Config, head: Head, ranks: int) -> None:
    size, parts = config.train.batch_size, ranks * config.train.accumulate
    unit = parts * (2 if head.mix.layout == "pairs" else 1)
    if size % unit or size < 2 * parts:
        raise UserError(
            f"train.batch_size: {size} does not split evenly, two or more to a part, over {ranks} ranks x "
            f"train.accumulate={config.train.accumulate}. "
            f"Use a multiple of {unit}, such as {max(2, round(size / unit)) * unit}."
        )


def _freeze(backbone: nn.Module, names: Sequence[str]) -> None:
    """A frozen part keeps its BatchNorm statistics too."""
    parts = dict(backbone.named_modules())
    for name in names:
        if not name or name not in parts:
            known = [part for part in parts if part and part.count(".") <= name.count(".")]
            raise UserError(f"train.freeze: the backbone has no part '{name}'. {suggestion(name, known)}")
        parts[name].requires_grad_(False).eval()
    if not any(parameter.requires_grad for parameter in backbone.parameters()):
        raise UserError("train.freeze leaves nothing of the backbone to train. Freeze fewer parts.")


@torch.no_grad()
def _embed(backbone: nn.Module, corpus: Corpus, spec: Spec, device: torch.device, images: np.ndarray) -> torch.Tensor:
    net, preprocess = copy.deepcopy(backbone).to(device).eval(), spec.preprocess
    parts = (corpus.load(images[start : start + 64], preprocess) for start in range(0, len(images), 64))
    return torch.cat([net(preprocess.to_input(torch.from_numpy(part).to(device))).cpu() for part in parts])


@contextmanager
def tuned_for_training(device: torch.device) -> Iterator[None]:
    """cuDNN's search for kernels, and TF32 for the heads. Both are settings of the whole process."""
    before = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = before or device.type == "cuda"
    try:
        with torch.enable_grad(), matmul_precision("high", device):
            yield
    finally:
        torch.backends.cudnn.benchmark = before


@torch.random.fork_rng(devices=[])
def build(
    config: Config,
    corpus: Corpus,
    spec: Spec,
    device: torch.device,
    identities: int | None = None,
    module: nn.Module | None = None,
) -> tuple[Learner, Loader]:
    """The head is for the corpus's identities, or else for that many. The backbone is a copy of `module`, if given."""
    train = config.train
    torch.default_generator.manual_seed(config.seed)
    if module is None:
        backbone = config.backbone.build(spec.size, download=not config.init)
    else:
        backbone = copy.deepcopy(module).train()
    if config.init:
        load_weights(backbone, read_weights(config.init, channels=config.init_channels).state, config.init)
    _freeze(lay_out(backbone, spec.size, config.backbone.built_in), train.freeze)
    embed = partial(_embed, backbone, corpus, spec, device)
    head = config.head.build(replace(task_for(config, backbone, corpus, identities), embed=embed))
    check_batch(config, head, distributed.world_size())
    if train.sync_bn:  # after the head has copied the backbone: a gallery net keeps to its own rank's statistics
        if device.type == "cpu":
            raise UserError("train.sync_bn needs GPUs. Leave it out on a CPU.")
        backbone = nn.SyncBatchNorm.convert_sync_batchnorm(backbone)
    learner = Learner(backbone, head, config.optim, train, device, config.seed, config.teaching.weight)
    sampler = Sampler(corpus, head.mix, train.batch_size, config.seed)
    return learner, Loader(
        sampler, spec.preprocess, config.augment, config.data.workers, learner.auxiliary_compile_mode
    )
