from contextlib import suppress

import numpy as np
import pytest

import headlab
from headlab import Features, HeadlabError, load_episodes, sample_episodes
from tests.helpers import clusters, write_store

RAW, LABELS = clusters(each=20)
NAMES = np.array([*"abcdefghij"])[LABELS]
IDS = np.array([f"image {row}" for row in range(len(LABELS))])


def test_features_are_unit_length_whatever_came_in():
    for array in (RAW[0].astype(np.float16), RAW[0].astype(np.float64) * 1e30, RAW[0].tolist()):
        features = Features(array, NAMES)
        assert features.embeddings.dtype == np.float32
        np.testing.assert_allclose(np.linalg.norm(features.embeddings, axis=1), 1, atol=1e-6)
        assert [features.class_names[label] for label in features.labels] == NAMES.tolist()


@pytest.mark.parametrize("value", [np.nan, np.inf, 0])
def test_an_unusable_row_is_refused_by_number(value):
    array = RAW[0].copy()
    array[17] = value
    with pytest.raises(HeadlabError, match=r"from 0: 17\."):
        Features(array, LABELS)


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"ways": 11}, "at most 10 ways"),
        ({"shots": 6}, r"need 21 images.*a \(20\).*add up to 20"),
        ({"dirichlet": 2}, "one class may get all"),
        ({"ways": 1}, "at least 2"),
        ({"episodes": 0}, "at least 1"),
        ({"episodes": 10**9}, "at most"),
        ({"seed": -1}, "at least 0"),
        ({"shots": 10**9}, "past the limit"),
        ({"open_way": 1}, "Did you mean 'open_ways'"),
        ({"shots": 3, "max_shots": 2}, "under shots"),
    ],
)
def test_an_impossible_request_says_why(request_, message):
    with pytest.raises(HeadlabError, match=message):
        sample_episodes(Features(RAW, NAMES), **request_)


def test_a_class_whose_groups_cannot_be_divided_is_named():
    groups = np.where(NAMES == "c", -5, np.arange(len(NAMES)))
    with pytest.raises(HeadlabError, match=r"cannot be divided.*: c\."):
        sample_episodes(Features(RAW, NAMES, groups=groups))


def test_a_short_run_is_the_start_of_a_long_one_on_any_number_of_threads(monkeypatch):
    short = sample_episodes(Features(RAW, NAMES), episodes=600).query
    runs = []
    for threads in (1, 3):
        monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", threads)
        runs.append(sample_episodes(Features(RAW, NAMES), episodes=8000).query)
    np.testing.assert_array_equal(*runs)
    np.testing.assert_array_equal(runs[0][:600], short)


def test_all_classes_at_once():
    episodes = sample_episodes(Features(RAW, NAMES), "all", episodes=4)
    assert (np.sort(episodes.classes) == np.arange(10)).all()


def test_queries_from_other_features_match_by_name_and_never_show_a_support_image():
    order = np.random.default_rng(0).permutation(len(NAMES))
    features = Features(RAW[0, 40:], NAMES[40:], ids=IDS[40:])
    blurred = Features(RAW[0, order] + 1, NAMES[order], ids=IDS[order])
    episodes = sample_episodes(features, 4, 5, 15, 50, query_features=blurred)
    meant = np.take_along_axis(episodes.classes, episodes.query_labels, 1)
    assert (NAMES[order][episodes.query] == np.array(features.class_names)[meant]).all()
    for support, query in zip(episodes.support, episodes.query, strict=True):
        assert not set(IDS[40:][support]) & set(IDS[order][query])
    with pytest.raises(HeadlabError, match=r"no queries.*: a, b\."):
        sample_episodes(blurred, query_features=features)


def test_saved_episodes_replay_on_the_same_images_in_another_order(tmp_path):
    order = np.random.default_rng(0).permutation(len(NAMES))
    protocol = {"max_ways": 6, "max_shots": 3, "open_ways": 1}
    episodes = sample_episodes(Features(RAW, NAMES, ids=IDS), episodes=30, **protocol)
    episodes.save(path := tmp_path / "episodes.npz")
    replayed = load_episodes(path, Features(RAW[:, order], NAMES[order], ids=IDS[order]))
    first, second = (headlab.evaluate("lr", these) for these in (episodes, replayed))
    np.testing.assert_array_equal(first.predictions, second.predictions)
    assert first.auroc == second.auroc

    with pytest.raises(HeadlabError, match="images that are not in.*image 1, image 2"):
        load_episodes(path, Features(RAW[0, 5:], NAMES[5:], ids=IDS[5:]))
    with pytest.raises(HeadlabError, match="another class"):
        load_episodes(path, Features(RAW, NAMES[order], ids=IDS))


def test_saving_episodes_replaces_no_other_file(tmp_path):
    np.savez(path := tmp_path / "features.npz", features=RAW)
    with pytest.raises(HeadlabError, match="not a readable headlab episode file"):
        sample_episodes(Features(RAW, NAMES), episodes=2).save(path)
    assert "features" in np.load(path)


def test_classes_that_the_backbone_was_trained_on_are_not_loaded_as_novel(tmp_path):
    path = write_store(tmp_path / "a.zarr", {"test": 6}, provenance={"trained_classes": ["test-4"]})
    with pytest.raises(HeadlabError, match="test-4.*not novel"):
        headlab.load(path)
    assert len(headlab.load(path, allow_seen=True).class_names) == 6


def test_a_store_s_features_reach_its_views_and_other_splits(store):
    features = headlab.load(store)
    raw, _ = clusters(10, views=3, seed=2)
    np.testing.assert_allclose(
        features.augmented() * features.norms[1:, :, None], raw[1:], rtol=1e-5
    )
    mean = (features.embeddings + features.augmented().sum(0)) / 3
    np.testing.assert_allclose(features.table.averaged(5).embeddings, mean, atol=1e-6)
    assert (len(features.base.class_names), len(features.validation.class_names)) == (24, 8)


def test_a_named_group_stays_on_one_side_of_two_sets_of_features():
    videos = np.array([f"video {row // 2:03}" for row in range(len(LABELS))])
    later = np.arange(len(LABELS)) % 20 >= 4
    support = Features(RAW, NAMES, ids=IDS, groups=videos)
    frames = [f"other {name}" for name in IDS[later]]
    queried = Features(RAW[:, later], NAMES[later], ids=frames, groups=videos[later])
    drawn = sample_episodes(support, shots=2, queries=8, episodes=50, query_features=queried)
    assert not (videos[drawn.support][..., None] == videos[later][drawn.query][:, None]).any()


def test_saved_episodes_are_refused_where_they_straddle_a_group(tmp_path):
    grouped, path = Features(RAW, NAMES, groups=np.arange(len(NAMES)) // 2), tmp_path / "a.npz"
    sample_episodes(grouped, episodes=20, max_shots=2).save(path)
    assert len(load_episodes(path, grouped)) == 20
    sample_episodes(Features(RAW, NAMES), episodes=20).save(path)
    with pytest.raises(HeadlabError, match="support and queries from one group"):
        load_episodes(path, grouped)


def test_saved_episodes_of_all_classes_keep_their_ways_among_more_classes(tmp_path):
    few = Features(RAW[:, :80], NAMES[:80])
    sample_episodes(few, "all", episodes=3).save(path := tmp_path / "a.npz")
    assert load_episodes(path, few).protocol.ways == "all"
    replayed = load_episodes(path, Features(RAW, NAMES))
    assert replayed.protocol.ways == 4
    assert headlab.evaluate("proto", replayed).predictions.shape == replayed.query.shape


def test_a_flipped_bit_in_saved_episodes_changes_nothing_or_is_refused(tmp_path):
    episodes = sample_episodes(features := Features(RAW, NAMES), episodes=2)
    episodes.save(path := tmp_path / "a.npz")
    saved = path.read_bytes()
    for place in range(0, len(saved), 29):
        path.write_bytes(
            saved[:place] + bytes([saved[place] ^ 1 << place % 8]) + saved[place + 1 :]
        )
        with suppress(HeadlabError):
            np.testing.assert_equal(load_episodes(path, features).whole, episodes.whole)


@pytest.mark.parametrize("disjoint", [False, True])
def test_changing_the_arrays_of_episodes_changes_no_score(disjoint):
    episodes = sample_episodes(Features(RAW, NAMES), queries=3, episodes=4, disjoint=disjoint)
    before = headlab.evaluate("proto", episodes).per_episode
    episodes.support[:], episodes.query_labels[:] = 0, 0
    np.testing.assert_array_equal(headlab.evaluate("proto", episodes).per_episode, before)


def test_an_array_in_place_of_features_is_named_as_the_mistake(tmp_path):
    features = Features(RAW, NAMES)
    sample_episodes(features, episodes=2).save(path := tmp_path / "a.npz")
    for mistake in (
        lambda: sample_episodes(RAW),
        lambda: sample_episodes(features, query_features=RAW),
        lambda: Features(RAW, NAMES, base=RAW),
        lambda: load_episodes(path, RAW),
    ):
        with pytest.raises(HeadlabError, match="Expected Features, but got ndarray"):
            mistake()


def test_rows_that_only_share_a_default_id_are_named_as_the_cause():
    with pytest.raises(HeadlabError, match="ids are row numbers unless you give them"):
        sample_episodes(Features(RAW, NAMES), queries=20, query_features=Features(-RAW, NAMES))
