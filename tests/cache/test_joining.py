import numpy as np
import pytest

from cache.errors import HeadlabError
from cache.importing.importer import import_features
from cache.importing.options import ImportOptions
from cache.joining import join_stores
from cache.store import Store
from tests.helpers import write_store

X = np.random.default_rng(0).normal(size=(2100, 6))
IDS = np.arange(2100)


def store_of(path, features, ids, labels, **columns):
    np.savez(f"{path}.npz", features=features, ids=ids, labels=labels, **columns)
    import_features([f"{path}.npz"], path, ImportOptions())
    return str(path)


def test_stores_are_joined_by_id_whatever_their_order(tmp_path):
    order = np.random.default_rng(1).permutation(IDS)
    first = store_of(tmp_path / "a", X[:, :2], IDS, IDS % 7)
    second = store_of(tmp_path / "b", X[order, 2:], order, order % 7)
    join_stores([first, second], tmp_path / "out", False)
    units = [part / np.linalg.norm(part, axis=1, keepdims=True) for part in np.hsplit(X, [2])]
    joined = Store(tmp_path / "out")
    np.testing.assert_allclose(joined.embeddings("test"), np.hstack(units) / 2**0.5, atol=1e-6)
    np.testing.assert_allclose(joined.norms("test")[0], np.linalg.norm(X, axis=1), rtol=1e-5)


@pytest.mark.parametrize(
    ("ids", "labels", "cause"), [(IDS + 1, IDS % 7, "items"), (IDS, IDS % 5, "classes")]
)
def test_stores_that_disagree_are_refused(ids, labels, cause, tmp_path):
    stores = [store_of(tmp_path / "a", X, IDS, IDS % 7), store_of(tmp_path / "b", X, ids, labels)]
    with pytest.raises(HeadlabError, match=cause):
        join_stores(stores, tmp_path / "out", False)


def test_each_view_is_joined_with_its_like_in_a_shuffled_store(tmp_path):
    views, back = np.stack([X, X**2, -X]), IDS[::-1]
    first = store_of(tmp_path / "a", views[:2], IDS, IDS % 7)
    second = store_of(tmp_path / "b", views[:, back], back, back % 7)
    join_stores([first, second], tmp_path / "out")
    joined = Store(tmp_path / "out")
    assert joined.views == 2
    expected = np.tile(Store(first).embeddings("test", 1), 2) / 2**0.5
    np.testing.assert_allclose(joined.embeddings("test", 1), expected, atol=1e-6)


def test_a_join_has_the_common_splits_and_remembers_all_trained_classes(store, tmp_path):
    seen = {"trained_classes": ["test-3"]}
    other = write_store(tmp_path / "b", {"test": 10}, seed=1, provenance=seen)
    join_stores([store, other], tmp_path / "out")
    joined = Store(tmp_path / "out")
    assert list(joined.splits) == ["test"]
    assert list(joined.provenance.trained_classes) == ["test-3"]


def test_groups_are_kept_from_whichever_store_has_them_and_must_agree(tmp_path):
    back = IDS[::-1]
    plain = store_of(tmp_path / "a", X, IDS, IDS % 7)
    grouped = store_of(tmp_path / "b", X, back, back % 7, groups=back % 70)
    join_stores([plain, grouped], tmp_path / "out")
    groups = Store(tmp_path / "out").items("test").groups
    assert len(set(groups)) == len(set(zip(groups, IDS % 70, strict=True))) == 70
    otherwise = store_of(tmp_path / "c", X, IDS, IDS % 7, groups=IDS % 35)
    with pytest.raises(HeadlabError, match="different groups"):
        join_stores([grouped, otherwise], tmp_path / "refused")


def test_a_join_needs_two_stores(store, tmp_path):
    with pytest.raises(HeadlabError, match="at least two"):
        join_stores([store], tmp_path / "out")


def test_imports_without_ids_are_joined_only_in_one_order(tmp_path):
    random, stores = np.random.default_rng(1), {}
    other = np.tanh(X @ random.normal(size=(6, 9))) + random.normal(size=(len(X), 9))
    for name, features in {"first": X, "alike": other, "shuffled": np.roll(other, 7, 0)}.items():
        np.savez(tmp_path / f"{name}.npz", features=features, labels=IDS % 7)
        stores[name] = tmp_path / name
        import_features([f"{stores[name]}.npz"], stores[name], ImportOptions())
    join_stores([stores["first"], stores["alike"]], tmp_path / "out")
    with pytest.raises(HeadlabError, match="not seem to be the same images"):
        join_stores([stores["first"], stores["shuffled"]], tmp_path / "refused")
