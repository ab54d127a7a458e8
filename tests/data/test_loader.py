import shutil
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance
from scipy.ndimage import gaussian_filter
from support import Job, assert_identical

from f2c.data.batching.augment import Augment
from f2c.data.batching.degrade import DEGRADATIONS, colour
from f2c.data.batching.loader import Loader
from f2c.data.batching.sampling import Mix, Sampler, shuffled
from f2c.data.store.corpus import Corpus
from f2c.data.store.dataset import Dataset
from f2c.data.synth import synth
from f2c.images.decode import decode
from f2c.images.preprocess import Preprocess


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """10 identities of one image, then 10 of five."""
    root = tmp_path_factory.mktemp("corpus")
    synth(root / "a", 10, 1)
    synth(root / "b", 10, 5, seed=1)
    return Corpus([Dataset(root / "a"), Dataset(root / "b")])


@given(size=st.integers(1, 3000), seed=st.integers(0, 99))
def test_each_pass_is_a_new_permutation(size, seed):
    passes = shuffled(np.arange(3 * size), size, (seed,)).reshape(3, size)
    assert (np.sort(passes) == np.arange(size)).all()
    assert size < 20 or len(set(map(tuple, passes))) == 3


def test_shuffling_is_global():
    first = shuffled(np.arange(20_000), 50_000_000, (0,))
    assert np.histogram(first, 10, (0, 50_000_000))[0].min() > 1800
    assert abs(np.corrcoef(first[:-1], first[1:])[0, 1]) < 0.03


def test_datasets_get_distinct_labels(corpus):
    assert corpus.labels(np.arange(60)).tolist() == [*range(10), *np.repeat(range(10, 20), 5)]
    np.testing.assert_array_equal(
        corpus.load(np.array([12, 3]), Preprocess((32, 32)))[0], decode(corpus.datasets[1].read(2))
    )


def test_each_loader_covers_its_items_once_a_pass(corpus):
    probes = np.concatenate([Sampler(corpus, Mix("single", 0.5), 12, 0).draw(step)[0] for step in range(10)])
    assert sorted(probes[0::2]) == list(range(60))
    assert Counter(corpus.labels(probes[1::2])) == dict.fromkeys(range(20), 3)


def test_partners_are_other_images_of_the_identity(corpus):
    draws = [Sampler(corpus, Mix("partners", 0.5), 12, 0).draw(step) for step in range(400)]
    probes, partners = np.concatenate(draws, axis=1)
    assert (corpus.labels(probes) == corpus.labels(partners)).all()
    assert ((probes == partners) == (probes < 10)).all()
    assert len(set(zip(probes, partners, strict=True))) == 10 + 10 * 5 * 4


def test_pairs_mix_both_loaders(corpus):
    pairs = np.stack([Sampler(corpus, Mix("pairs", 2 / 3), 6, 0).draw(step)[0] for step in range(30)]).reshape(30, 3, 2)
    assert sorted(pairs[:, 0].ravel()) == list(range(60))
    assert (corpus.labels(pairs[:, 1:, 0].ravel()) == corpus.labels(pairs[:, 1:, 1].ravel())).all()


def test_oversampling(corpus):
    sampler = Sampler(corpus, Mix(repeated=np.array([2, 7]), repeats=10), 8, 0)
    counts = Counter(np.concatenate([sampler.draw(step)[0] for step in range(10)]))
    assert counts == dict.fromkeys(range(60), 1) | {2: 11, 7: 11}


def first_batches(corpus, workers, start=0):
    loader = Loader(
        Sampler(corpus, Mix("partners", 0.5), 8, 0), Preprocess((32, 32)), Augment(rotate=10, light=0.2), workers
    )
    return list(islice(loader.batches(torch.device("cpu"), start), 3 - start))


def test_a_batch_depends_only_on_its_step(corpus):
    assert_identical(first_batches(corpus, 0, start=2), first_batches(corpus, 0)[2:])


def compare_workers(path):
    corpus = Corpus([Dataset(path)])
    assert_identical(first_batches(corpus, 1), first_batches(corpus, 0))


def test_workers_read_a_read_only_folder_through_a_link(faces, tmp_path):
    copy = shutil.copytree(faces / "val", tmp_path / "copy")
    (tmp_path / "link").symlink_to(copy)
    for path in (*copy.iterdir(), copy):
        path.chmod(0o555)
    before = {path: path.stat().st_mtime_ns for path in (*copy.iterdir(), copy)}
    Job(1, tmp_path / "log", compare_workers, tmp_path / "link").succeed()
    assert {path: path.stat().st_mtime_ns for path in (*copy.iterdir(), copy)} == before  # root ignores permissions


def test_augmentations(device):
    pixels = torch.randint(64, 192, (1, 8, 8, 3), dtype=torch.uint8, device=device)
    plain = pixels.permute(0, 3, 1, 2) / 127.5 - 1

    def augmented(place, **options):
        return Augment(**options).apply(
            Preprocess((8, 8)).to_input(pixels), torch.eye(7, device=device)[place : place + 1]
        )

    torch.testing.assert_close(augmented(0, mirror=False), plain)
    torch.testing.assert_close(augmented(0), plain.flip(3))
    torch.testing.assert_close(augmented(1, shift=0.25)[..., :6], plain[..., 2:])
    torch.testing.assert_close(augmented(4, rotate=90), plain.rot90(1, (2, 3)))
    torch.testing.assert_close(augmented(6, light=0.25), plain + 0.25)


def degraded(kind, images, *draws):
    return Augment(mirror=False, **{kind: 0.5}).apply(images, torch.tensor([[0.0] * 7 + list(draws)] * len(images)))


@pytest.mark.parametrize("kind", [each.__name__ for each in DEGRADATIONS])
def test_a_degradation_changes_its_share_of_the_images_and_waits_for_nothing(kind):
    augment, images = Augment(mirror=False, **{kind: 0.3}), 1.6 * torch.rand(400, 3, 20, 16) - 0.8
    draws = torch.from_numpy(augment.draw(np.random.default_rng(0), 400))
    changed = augment.apply(images, draws)
    assert 0.22 < (changed != images).flatten(1).any(1).float().mean() < 0.38 and changed.abs().max() <= 1
    assert augment.apply(images.to("meta"), draws.to("meta")).shape == images.shape


def test_degradations_against_other_libraries():
    images = 2 * torch.rand(1, 3, 40, 30) - 1
    small = F.interpolate(images, (16, 12), mode="bilinear", antialias=True)
    torch.testing.assert_close(
        degraded("low_resolution", images, 0, 0.25, 0, 0, 0), F.interpolate(small, (40, 30), mode="bilinear")
    )
    blurred = gaussian_filter(images.numpy(), (0, 0, 1.6, 1.6))
    inside = np.s_[..., 7:-7, 7:-7]
    np.testing.assert_allclose(degraded("blur", images, 0, 1, 0, 0, 0)[inside], blurred[inside], atol=1e-3)

    photo = Image.fromarray((127.5 * (images[0] + 1)).round().byte().permute(1, 2, 0).numpy())
    enhanced = ImageEnhance.Color(ImageEnhance.Contrast(ImageEnhance.Brightness(photo).enhance(0.7)).enhance(1.3))
    for ours, theirs in (
        (degraded("colour", images, 0, 0.2, 0.8, 0.1, 0), enhanced.enhance(0.6)),
        (degraded("grey", images, 0, 0, 0, 0, 0), photo.convert("L").convert("RGB")),
    ):
        np.testing.assert_allclose(127.5 * (ours[0].permute(1, 2, 0) + 1), np.asarray(theirs), atol=3.5)

    square = torch.ones(1, 3, 100, 100)
    assert (degraded("erase", square, 0, 0.23 / 0.31, 0.5, 0, 1)[0, 0] == 0).nonzero()[[0, -1]].tolist() == [
        [0, 50],
        [49, 99],
    ]
    assert (degraded("crop", square, 0, 0.2, 0.5, 1, 0)[0, 0] == 1).nonzero()[[0, -1]].tolist() == [[40, 0], [99, 59]]


@given(count=st.integers(1, 200), probability=st.sampled_from([0.01, 0.1, 0.5, 1]), seed=st.integers(0, 999))
def test_degrading_only_some_rows_equals_degrading_all_and_selecting(count, probability, seed):
    augment, images = Augment(mirror=False, colour=probability), 2 * torch.rand(count, 3, 4, 4) - 1
    draws, original = torch.from_numpy(augment.draw(np.random.default_rng(seed), count)), images.clone()
    expected = torch.where(draws[:, 7, None, None, None] < probability, colour(images, draws[:, 8:]), images)
    torch.testing.assert_close(augment.apply(images, draws), expected)
    assert_identical(images, original)
