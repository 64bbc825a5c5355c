from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import Normalizer

import headlab
from headlab import HeadlabError, as_head, evaluate
from headlab.contract.fitting import fit_each
from headlab.contract.registry import describe_heads
from headlab.contract.spec import as_heads, expand

SEEDED = settings(max_examples=150, derandomize=True, deadline=None, database=None)
WORDS = st.text("abcXYZ019.-", min_size=1, max_size=5)
USER_FILE = """
import numpy as np, headlab
from sklearn.neighbors import KNeighborsClassifier

def nearest(support, labels, query, sign=1):
    return np.eye(labels.max() + 1)[labels[(sign * query @ support.T).argmax(1)]]

@headlab.declare(batched=True)
def batched(support, labels, query):
    return np.eye(5)[np.take_along_axis(labels, (query @ support.mT).argmax(2), 1)]

@headlab.declare(batched=True, torch=True)
def tensors(support, labels, query):
    return (query @ support.mT).unflatten(2, (5, -1)).amax(3)

class Nearest(headlab.Head):
    sign: int = headlab.option(1, "Nearest or farthest.")

    def scores(self, batch):
        return batched(self.sign * batch.support, batch.support_labels, batch.query)

class Mine(KNeighborsClassifier):
    pass
"""


@pytest.fixture(scope="module")
def episodes(store):
    return headlab.sample_episodes(headlab.load(store), shots=2, episodes=20)


@SEEDED
@given(
    WORDS, st.dictionaries(WORDS, st.lists(WORDS, min_size=1, max_size=3, unique=True), max_size=3)
)
def test_a_grid_is_the_product_of_its_options_and_each_cell_parses_to_itself(name, grid):
    cells = expand(":".join([name, *(f"{key}={','.join(values)}" for key, values in grid.items())]))
    assert len(set(cells)) == np.prod([len(values) for values in grid.values()])
    assert all(expand(str(cell)) == [cell] for cell in cells)


@SEEDED
@given(st.text(":=, C1.e-x\0é", max_size=10))
def test_any_text_gives_heads_or_a_clear_error(text):
    try:
        heads = as_heads("lr" + text)
    except HeadlabError:
        return
    assert all(1e-6 <= head.C <= 1e6 for head in heads)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("cosin", "Did you mean 'cosine'"),
        ("lr:c=1", "Unknown lr option 'c'.*C"),
        ("lr:C=big", "takes a number"),
        ("lr:C=0", "at least"),
        ("lr:C=1:C=2", "twice"),
        ("tim:cross-entropy=1:cross_entropy=2", "twice"),
        ("lr:C=", "key=value"),
        ("lr:10", "key=value"),
        ("missing.py:Head", "No such file"),
        (
            "lr" + "".join(f":{key}=1,2,3" for key in "abcdefghijklmnopqrstuvwxyz"),
            "limit is 10,000",
        ),
    ],
)
def test_a_bad_spec_says_why(spec, message):
    with pytest.raises(HeadlabError, match=message):
        as_heads(spec)


@pytest.mark.parametrize(
    "target",
    ["nearest", "nearest:sign=1", "batched", "tensors", "Nearest:sign=1", "Mine:n_neighbors=1"],
)
def test_each_kind_of_head_runs_from_a_user_s_file(tmp_path, episodes, target):
    (tmp_path / "my.py").write_text(USER_FILE)
    result = evaluate(f"{tmp_path}/my.py:{target}", episodes)
    np.testing.assert_array_equal(result.predictions, evaluate("nn", episodes).predictions)
    assert result.head.label.endswith(f"my.py:{target}")


def test_an_edited_file_is_read_again_and_a_wrong_option_is_refused(tmp_path, episodes):
    (path := tmp_path / "my.py").write_text(USER_FILE)
    before = evaluate(f"{path}:nearest", episodes).accuracy
    path.write_text(USER_FILE.replace("sign=1", "sign=-1"))
    assert evaluate(f"{path}:nearest", episodes).accuracy < 20 < before
    with pytest.raises(HeadlabError, match="unexpected keyword argument 'sing'"):
        as_head(f"{path}:nearest:sing=1")


def test_pipelines_and_closures_reach_the_workers(episodes):
    from sklearn.preprocessing import FunctionTransformer

    factor = 3
    steps = FunctionTransformer(lambda rows: factor * rows), Normalizer(), KNeighborsClassifier(1)
    assert evaluate(make_pipeline(*steps), episodes).accuracy == evaluate("nn", episodes).accuracy


def test_an_unseeded_estimator_gives_repeatable_numbers(episodes):
    forest = RandomForestClassifier(2)
    assert evaluate(forest, episodes).accuracy == evaluate(forest, episodes).accuracy
    assert forest.random_state is None


@pytest.mark.parametrize("name", ["lr", "svm"])
def test_scikit_learn_s_heads_agree_with_ours(episodes, name):
    theirs = evaluate(f"sklearn-{name}:C=5:tol=1e-7", episodes).predictions
    assert (theirs == evaluate(f"{name}:C=5", episodes).predictions).mean() >= 0.999


def test_an_installed_package_adds_a_head(tmp_path, monkeypatch, episodes):
    (tmp_path / "plugin_heads.py").write_text(USER_FILE)
    (info := tmp_path / "plugin-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[headlab.heads]\nplugged = plugin_heads:Nearest\n")
    monkeypatch.syspath_prepend(tmp_path)
    for spec in ("plugged:sign=1", "plugin_heads:Nearest"):
        assert evaluate(spec, episodes).accuracy == evaluate("nn", episodes).accuracy
    assert "plugged: from plugin_heads:Nearest" in describe_heads()


class Plain(headlab.Head):
    size: int
    centre: bool = True
    anything: Any = None


def test_a_plainly_annotated_option_is_read_as_its_type():
    head = as_head(f"{__name__}:Plain:size=3:centre=false:anything=0.5")
    assert head.options == {"size": 3, "centre": False, "anything": 0.5}
    with pytest.raises(HeadlabError, match="size takes a whole number"):
        as_head(f"{__name__}:Plain:size=big")
    assert Plain(size=1, anything=np.ones(2)).label == "Plain:size=1:anything=[1. 1.]"


@pytest.mark.parametrize(
    ("thing", "cause"),
    [
        (Plain, "missing 1 required .* 'size'"),
        (Pipeline, "Give an instance"),
        (Ridge(), "Is it a classifier"),
        (headlab.declare(scores_are="logit")(lambda s, y, q: q), "Did you mean 'logits'"),
    ],
)
def test_a_mistaken_head_is_refused_with_the_cause(thing, cause, episodes):
    with pytest.raises(HeadlabError, match=cause):
        evaluate(thing, episodes)


@pytest.mark.parametrize("ways", [2, 5])
def test_a_classifier_without_probabilities_tells_open_set_queries_by_its_margin(episodes, ways):
    drawn = headlab.sample_episodes(episodes.features, ways, shots=5, episodes=8, open_ways=3)
    prepared = evaluate(RidgeClassifier(), episodes).head
    assert evaluate(prepared, drawn).auroc > 55


def test_a_prediction_that_defies_the_probabilities_keeps_its_own_chance():
    class Contrary(KNeighborsClassifier):
        def predict(self, query):
            return self.predict_proba(query).argmin(1)

    support = np.eye(3)[None]
    scores = fit_each(Contrary(3), support, np.array([[0, 0, 1]]), support, margins=False)
    np.testing.assert_allclose(scores[0], [[0, 1 / 3]] * 3)


def test_a_file_that_exits_when_loaded_does_not_end_the_program(tmp_path):
    (tmp_path / "script.py").write_text("raise SystemExit(0)")
    with pytest.raises(HeadlabError, match="exits when it is loaded"):
        as_head(f"{tmp_path}/script.py:head")


def test_a_folder_does_not_hide_the_built_in_head_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("cosine").mkdir()
    Path("cosine/head.json").write_text("{}")
    assert headlab.as_head("cosine").name == "cosine"
    for folder in ("./cosine", Path("cosine")):
        with pytest.raises(HeadlabError, match="cosine is not a headlab"):
            headlab.as_head(folder)


def test_traits_are_declared_on_a_head_class_and_kept_through_partial():
    @headlab.declare(transductive=True)
    class Declared(headlab.Head):
        pass

    function = headlab.declare(transductive=True)(lambda support, labels, query, sign: query)
    assert as_head(Declared).transductive and as_head(partial(function, sign=1)).transductive
    assert not as_head("proto").transductive
    with pytest.raises(HeadlabError, match="for functions"):
        headlab.declare(torch=True)(Declared)
