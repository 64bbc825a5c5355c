import numpy as np
import pandas
import pytest
from scipy import stats

import headlab
from headlab.stats.intervals import between_seeds, holm
from tests.helpers import clusters


@pytest.fixture(scope="module")
def episodes(store):
    return headlab.sample_episodes(headlab.load(store), shots=3, queries=4, episodes=200)


def nearest_mean(support, labels, query):
    return query @ (np.eye(labels.max() + 1)[labels].T @ support).T


def test_differences_are_paired_t_tests_with_holms_correction(episodes):
    compared = headlab.compare(["cosine", "nn", nearest_mean], episodes)
    theirs = headlab.evaluate("cosine", episodes).per_episode
    ours = {"nn": headlab.evaluate("nn", episodes).per_episode}
    ours["nearest_mean"] = headlab.evaluate(nearest_mean, episodes).per_episode
    tests = {name: stats.ttest_rel(values, theirs) for name, values in ours.items()}
    for name, adjusted in zip(tests, holm([test.pvalue for test in tests.values()]), strict=True):
        row, (low, high) = compared[name], tests[name].confidence_interval()
        assert row["difference"] == pytest.approx((low + high) / 2)
        assert row["difference_ci95"] == pytest.approx((high - low) / 2)
        assert row["p_episodes"] == pytest.approx(adjusted, rel=1e-6, abs=0)
        assert row["wins"] == 100 * np.mean(ours[name] > theirs)
        assert row["wins"] + row["ties"] + row["losses"] == pytest.approx(100)
    assert compared.against("nn")["cosine"]["difference"] == -compared["nn"]["difference"]


def test_holm_steps_down_and_passes_over_missing_values():
    adjusted = holm([0.04, None, 0.01, 0.03, 0.9])
    np.testing.assert_allclose(adjusted, [0.09, np.nan, 0.04, 0.09, 0.9])


def test_two_trained_heads_get_welchs_test():
    ours, theirs = np.array([61.0, 61.9, 60.7]), np.array([60.1, 60.3, 59.9, 60.0])
    expected = stats.ttest_ind(ours, theirs, equal_var=False).pvalue
    assert between_seeds(ours, theirs).p_value(1.125) == pytest.approx(expected)


def test_equal_heads_do_not_differ_and_keep_rows_of_their_own(episodes):
    twins = [lambda *episode: nearest_mean(*episode) for _ in range(2)]
    row = headlab.compare(twins, episodes)["<lambda> (2)"]
    assert (row["difference"], row["ties"], row["p_episodes"], row["p_classes"]) == (0, 100, 1, 1)


def test_there_is_no_interval_over_classes_when_every_episode_has_them_all(episodes):
    whole = headlab.sample_episodes(episodes.features, ways="all", episodes=20)
    compared = headlab.compare(["cosine", "lr"], whole)
    assert compared["lr"]["ci95_classes"] is None and "± classes" not in str(compared)


def test_finished_results_are_not_scored_again_and_must_share_their_episodes(episodes):
    calls = []

    def counting(*episode):
        calls.append(1)
        return nearest_mean(*episode)

    result = headlab.evaluate(counting, episodes)
    compared = headlab.compare([result, "lr:C=0.01,10"])
    assert compared["counting"]["accuracy"] == result.accuracy and len(calls) == len(episodes)
    assert compared["lr:C=0.01,10"]["selected"]
    with pytest.raises(headlab.HeadlabError, match="other episodes"):
        headlab.compare([result], headlab.sample_episodes(episodes.features.validation))


def test_a_failure_is_named_under_the_others_and_raised_when_alone(episodes):
    def broken(support, labels, query):
        return np.full((len(query), 5), np.nan)

    compared = headlab.compare([broken, "nn"], episodes)
    assert [row["head"] for row in compared.rows] == ["nn"]
    assert "broken failed on episode 0" in str(compared)
    with pytest.raises(headlab.HeadlabError, match="NaN"):
        headlab.compare([broken], episodes)


@pytest.mark.parametrize("protocol", [{}, {"max_ways": 7, "open_ways": 2, "dirichlet": 1}], ids=str)
def test_classes_and_confusions_agree_with_a_plain_count(episodes, protocol):
    drawn = headlab.sample_episodes(episodes.features, queries=3, episodes=60, **protocol)
    names, answers = drawn.features.class_names, headlab.evaluate("lr", drawn).predictions
    queries = pandas.DataFrame(
        {"real": names[classes[label]], "chosen": names[classes[answer]], "among": among}
        for classes, labels, given, ways in zip(
            drawn.classes, drawn.query_labels, answers, drawn.whole.ways, strict=True
        )
        for among in [{names[one] for one in classes[:ways]}]
        for label, answer in zip(labels, given, strict=True)
        if label >= 0
    )
    compared, right = headlab.compare(["lr"], drawn), queries.real == queries.chosen
    expected = 100 * right.groupby(queries.real).mean()
    assert compared.by_class()["lr"].to_dict() == pytest.approx(expected.to_dict())
    confusions = compared.confusions("lr")
    assert (
        sorted(confusions.times)[::-1]
        == list(queries[~right].value_counts(["real", "chosen"]))[:10]
    )
    for real, mistaken, _, percent in confusions.itertuples(index=False):
        open_to_it = queries[(queries.real == real) & queries.among.map({mistaken}.issubset)]
        assert percent == pytest.approx(100 * np.mean(open_to_it.chosen == mistaken))


def test_calibration_is_the_gap_between_confidence_and_accuracy(episodes):
    @headlab.declare(scores_are="probabilities")
    def sure(*episode):
        return 0.025 + 0.875 * np.eye(5)[nearest_mean(*episode).argmax(1)]

    compared = headlab.compare([sure, "nn"], episodes)
    row = compared["sure"]
    assert row["calibration_error"] == pytest.approx(abs(90 - row["accuracy"]), abs=1e-3)
    assert compared.calibration("sure").values.tolist() == [
        pytest.approx([4000, 90, row["accuracy"]])
    ]
    assert compared["nn"]["calibration_error"] is None


def test_a_users_text_stays_text_in_every_form(tmp_path):
    def named(support, labels, query):
        return nearest_mean(support, labels, query)

    named.__name__ = "=[a]_b|<i>&\\input{x}%\n2"
    drawn = headlab.sample_episodes(headlab.Features(*clusters()), episodes=10)
    compared = headlab.compare(["nn", named], drawn)
    compared.to_csv(tmp_path / "out.csv")
    assert pandas.read_csv(tmp_path / "out.csv")["head"][1] == "'" + named.__name__
    assert compared.to_frame()["head"][1] == named.__name__
    assert r"=\[a\]\_b\|\<i\>\&\\input{x}% 2" in compared.to_markdown()
    assert "<i>" not in compared._repr_html_() and "&lt;i&gt;" in compared._repr_html_()
    latex = compared.to_latex()
    assert r"\&\textbackslash{}input\{x\}\% 2" in latex and r"\midrule" in latex
    assert f"{compared['nn']['accuracy']:.2f} $\\pm$" in latex


def test_a_dictionary_s_keys_are_not_scored_in_place_of_its_heads(store):
    episodes = headlab.sample_episodes(headlab.load(store), episodes=10)
    with pytest.raises(headlab.HeadlabError, match="dictionary"):
        headlab.compare({"lr": "lr:C=100", "cosine": "nn"}, episodes)


def test_tables_and_episodes_are_saved_into_new_folders(store, tmp_path):
    episodes = headlab.sample_episodes(headlab.load(store), episodes=10)
    headlab.compare("nn", episodes).to_csv(tmp_path / "a" / "table.csv")
    episodes.save(tmp_path / "b" / "episodes.npz")
    assert {path.name for path in tmp_path.glob("*/*")} == {"table.csv", "episodes.npz"}
