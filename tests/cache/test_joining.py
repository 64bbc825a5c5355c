import numpy as np
import pytest

from cache.errors import HeadlabError
from cache.importing.importer import import_features
from cache.importing.options import ImportOptions
from cache.joining import join_stores
from cache.store import Store

X = np.random.default_rng(0).normal(size=(2100, 6))
IDS = np.arange(2100)


def store_of(path, features, ids, labels):
    np.savez(f"{path}.npz", features=features, ids=ids, labels=labels)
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
