import numpy as np
import pytest
from scipy.special import softmax

from headlab.kernels.tally import tally


@pytest.mark.parametrize("kind", [np.float32, np.float64, np.int64])
@pytest.mark.parametrize(("queries", "ways"), [(1, 2), (16, 3), (37, 40)])
@pytest.mark.parametrize("by_class", [False, True])
def test_it_counts_as_numpy_does(kind, queries, ways, by_class):
    random = np.random.default_rng(0)
    wide = random.integers(-3, 3, size=(4, ways, queries + 5)).astype(kind)  # with many ties
    scores = wide[..., :queries].mT if by_class else wide[..., :queries].mT.copy()
    labels = random.integers(-1, ways, size=(4, queries))
    labels[:, 0] = 0
    counted = tally(scores, labels, chances=True)
    np.testing.assert_array_equal(counted.predictions, scores.argmax(2))
    np.testing.assert_array_equal(counted.tops, scores.max(2))
    np.testing.assert_allclose(counted.chances, softmax(scores, 2).max(2), rtol=1e-6)
    hits = (scores.argmax(2) == labels).sum(1)
    np.testing.assert_allclose(counted.accuracy, 100 * hits / (labels >= 0).sum(1))


def test_scores_that_float32_cannot_tell_apart_are_told_apart():
    scores = np.array([[[1, 1 + 1e-12], [1e-300, 2e-300], [1e300, 2e300]]])
    assert tally(scores, np.ones((1, 3))).accuracy == 100


@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_only_a_score_of_minus_infinity_beside_a_finite_one_is_sound(kind):
    pairs = [[-np.inf, 0], [np.nan, 0], [0, np.nan], [np.inf, 0], [-np.inf, -np.inf]]
    accuracy = tally(np.array(pairs, kind)[:, None], np.ones((5, 1))).accuracy
    np.testing.assert_array_equal(accuracy, [100, *[np.nan] * 4])


def test_scores_are_read_rightly_however_they_lie_in_memory():
    random = np.random.default_rng(0)
    wide, labels = random.normal(size=(6, 8, 42)).astype("f4"), random.integers(4, size=(3, 21))
    unaligned = np.frombuffer(bytearray(b"\0" + wide.tobytes()), "f4", offset=1).reshape(wide.shape)
    part = np.s_[:3, :4, :21]
    for by_class in (
        wide[::-2, ::-2, :21],
        wide[:3, :4, ::-2],
        np.asfortranarray(wide[part]),
        np.broadcast_to(wide[0, :4, :21], (3, 4, 21)),
        unaligned[part],
        wide[part].astype(">f4"),
    ):
        np.testing.assert_array_equal(tally(by_class.mT, labels).predictions, by_class.argmax(1))
