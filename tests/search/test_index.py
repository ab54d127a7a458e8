from unittest import mock

import numpy as np
import pytest
from support import f2c, refused

import f2c as package
from f2c.data.synth import synth
from f2c.search import neighbours
from f2c.search.vectors import Scratch


@pytest.fixture(scope="module")
def embedded(trained, faces, tmp_path_factory):
    root = tmp_path_factory.mktemp("embedded")
    synth(root / "new", 2, 2, seed=9, as_folders=True)
    for name, data in (("old", faces / "val"), ("more", root / "new")):
        f2c("embed", trained, data, root / name)
    return root


@pytest.mark.parametrize("options", [[], ["--approximate"]])
def test_build_search_add_and_remove(trained, faces, embedded, tmp_path, options, capsys):
    index, known = tmp_path / "index", faces / "folders/s1-00000003/0000.jpg"
    stranger = embedded / "new/s9-00000001/0000.jpg"

    def names():
        found = f2c("search", trained, index, known, stranger, "--threshold", 0.99, "--json")
        return [result["identity"] for result in found["results"]]

    assert (f2c("index", embedded / "old", index, *options, "--json")["recall"] is None) == (not options)
    assert names() == ["s1-00000003", None]
    assert f2c("index", embedded / "more", index, "--add", "--json")["entries"] == 204
    assert names() == ["s1-00000003", "s9-00000001"]
    assert f2c("index", index, "--remove", "s1-00000003", "--json")["identities"] == 41
    assert names() == [None, "s9-00000001"]
    assert not any(b"s1-00000003" in path.read_bytes() for path in index.iterdir())
    assert "no identity 'nobody'" in refused("index", index, "--remove", "nobody")
    assert "unknown" in f2c("search", trained, index, known, "--threshold", 0.99)
    assert "twice" not in capsys.readouterr().err
    f2c("index", embedded / "more", index, "--add")
    assert "already has 4 of these entries" in capsys.readouterr().err


def test_scores_thresholds_and_other_models(trained, faces, tmp_path):
    index, image = tmp_path / "index", faces / "folders/s1-00000003/0000.jpg"
    f2c("embed", trained, faces / "val", tmp_path / "people", "--templates")
    f2c("index", tmp_path / "people", index)
    found = f2c("search", trained, index, image, "--top", 5, "--json")
    scores = np.load(tmp_path / "people/embeddings.npy") @ package.load(trained).embed([image])[0]
    expected = [(f"s1-{i:08d}", pytest.approx(scores[i], abs=1e-4)) for i in np.argsort(-scores)[:5]]
    assert [(match["identity"], match["score"]) for match in found["results"][0]["matches"]] == expected
    assert f2c("search", trained, index, image, "--json")["results"][0]["identity"] is None

    package.embed(trained, {"Ann": image}, tmp_path / "other", net="gallery")
    assert "fingerprint" in refused("index", tmp_path / "other", index, "--add")
    assert "fingerprint" in refused("search", trained, index, image, "--no-mirror")
    (index / "index.faiss").write_bytes((index / "index.faiss").read_bytes()[:999])
    assert "damaged" in refused("search", trained, index, image)


def test_reported_recall_holds_for_new_queries():
    rng = np.random.default_rng(5)
    vectors, noise = (
        x / np.linalg.norm(x, axis=1, keepdims=True) for x in rng.normal(size=(2, 10_000, 64)).astype("f4")
    )
    index, recall = neighbours.approximate(vectors)
    queries = 0.6 * vectors[:1000] + 0.8 * noise[:1000]
    actual = np.mean(index.search(queries, 1)[1][:, 0] == (queries @ vectors.T).argmax(1))
    assert index.nprobe < index.nlist and recall > 0.97 and actual == pytest.approx(recall, abs=0.02)


@pytest.mark.parametrize("approximate", [False, True])
@pytest.mark.parametrize("room", [100, 1000])
def test_an_index_that_the_gpu_cannot_hold_is_searched_on_the_cpu(monkeypatch, capsys, room, approximate):
    """A copy in memory stands in for the GPU's."""

    def to_gpu(index, ngpu):
        if index.ntotal > room:
            raise RuntimeError("StandardGpuResources: alloc fail: cudaMalloc error out of memory")
        copies.append(mock.Mock(wraps=neighbours.faiss.clone_index(index)))
        return copies[-1]

    copies, vectors = [], np.random.default_rng(0).normal(size=(300, 16))
    for name, function in (("get_num_gpus", lambda: 1), ("index_cpu_to_all_gpus", to_gpu)):
        monkeypatch.setattr(neighbours.faiss, name, function)
    monkeypatch.setattr(neighbours.faiss, "index_gpu_to_cpu", lambda copy: copy._mock_wraps, raising=False)
    index = package.build_index(None, dict(enumerate(vectors)), approximate=approximate)
    assert [found[0].identity for found in index.search(vectors[:3])] == ["0", "1", "2"]
    assert any(copy.search.called for copy in copies) == (room > 300)
    assert ("the CPU searches" in capsys.readouterr().err) == (room < 300)


@pytest.mark.parametrize(("visits", "exact"), [(1000, 3), (8, 1)])
def test_search_by_clusters_finds_what_brute_force_does(monkeypatch, tmp_path, visits, exact):
    """All clusters give every neighbour; a few give the one that is close."""
    monkeypatch.setattr(neighbours, "EXACT_LIMIT", 100)
    vectors, noise = np.random.default_rng(0).normal(size=(2, 3000, 16)).astype("f4")
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    queries = (vectors + 0.05 * noise)[:700]
    scores, found = neighbours.Neighbours(vectors, Scratch(tmp_path)).search(queries, 3, visits)
    products = queries @ vectors.T
    np.testing.assert_allclose(scores, np.take_along_axis(products, found, 1), atol=1e-5)
    np.testing.assert_array_equal(found[:, :exact], np.argsort(-products)[:, :exact])
