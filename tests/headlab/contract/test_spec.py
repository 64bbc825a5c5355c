import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.ensemble import RandomForestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer

import headlab
from headlab import HeadlabError, as_head, evaluate
from headlab.contract.registry import describe_heads
from headlab.contract.spec import as_heads, expand

SEEDED = settings(max_examples=150, derandomize=True, deadline=None, database=None)
WORDS = st.text("abcXYZ019._-", min_size=1, max_size=5)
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
