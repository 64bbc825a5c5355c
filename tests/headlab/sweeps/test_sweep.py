import functools
import http.server
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pandas
import pytest

import headlab
from headlab import HeadlabError
from headlab.sweeps.sweep import SweepError
from tests import helpers
from tests.helpers import REPOSITORY, write_store


def episodes_of(store, split="test", **changes):
    small = {"shots": 1, "queries": 4, "episodes": 40}
    return headlab.sample_episodes(headlab.load(store, split), **small | changes)


def test_the_command_prints_and_records_what_evaluate_gives(run, store, tmp_path):
    words = "--head lr --head lr-aug --ways 3,all --shots 1,2 --episodes 30 --queries 4 --seed 7"
    done = run("sweep-heads", store, "--out", tmp_path, *words.split())
    frame = pandas.read_csv(tmp_path / "results.csv")
    assert done.exit_code == 0
    assert len(frame) == 8 and set(frame.ways) == {3, 10}
    assert frame.groupby("head").views.max().to_dict() == {"lr": 0, "lr-aug": 2}
    assert set(frame.pretraining) == {"unknown"} and set(frame.store) == {str(store)}
    for row in frame.itertuples():
        episodes = episodes_of(store, ways=row.ways, shots=row.shots, episodes=30, seed=7)
        result = headlab.evaluate(row.head, episodes)
        assert (row.accuracy, row.ci95) == pytest.approx((result.accuracy, result.ci95))
        assert np.array_equal(np.load(tmp_path / row.cells)["accuracy"], result.per_episode)
        assert f"{result.accuracy:.2f} ± {result.ci95:.2f}" in done.stdout


@pytest.mark.parametrize(
    "protocol",
    [{"max_ways": 7, "max_shots": 3}, {"dirichlet": 2}, {"open_ways": 2}, {"disjoint": True}],
    ids=str,
)
def test_every_protocol_gives_what_evaluate_gives(sweep, store, protocol):
    row = sweep("cosine", "nn", **protocol).rows[0]
    result = headlab.evaluate("cosine", episodes_of(store, **protocol))
    assert (row["accuracy"], row["auroc"]) == (result.accuracy, result.auroc)
    assert row["episodes"] == len(result.episodes) and protocol.items() <= row.items()
    assert (row["ci95_images"] is not None) == ("disjoint" in protocol)


def test_the_smallest_sweep_has_no_intervals_and_does_not_fail(sweep):
    swept = sweep("cosine", "lr:C=1,2", ways=2, queries=1, episodes=1)
    assert {row["ci95"] for row in swept.rows} == {None}
    assert "nan" not in str(swept) + (swept.out / "report.html").read_text().replace("nance", "")


def test_default_heads_that_a_store_cannot_serve_are_named(sweep, tmp_path, capsys):
    bare = write_store(tmp_path / "bare.zarr", {"test": 6}, views=1)
    assert [row["head"] for row in sweep(stores=bare).rows] == [
        "lr",
        "svm",
        "nn",
        "proto",
        "cosine",
    ]
    said = capsys.readouterr().err
    assert "lr-aug needs augmented views" in said and "hypernet needs base classes" in said
    with pytest.raises(HeadlabError, match="lr-aug needs augmented views"):
        sweep("lr-aug", stores=bare, preset="table1")


@pytest.mark.parametrize(
    ("heads", "options", "message"),
    [
        (["lr", "lrr"], {}, "Unknown head 'lrr'"),
        (["lr:D=1"], {}, "Unknown lr option 'D'"),
        (["lr"], {"ways": [5, 11]}, "at most 10 ways"),
        (["lr"], {"shots": ["1", "29"]}, "33 images a class"),
        (["lr"], {"shots": ["1", "x"]}, "shots takes a whole number"),
        (["lr"], {"shots": []}, "between 1 and"),
        (["lr"], {"split": "novel"}, "no split 'novel'"),
        (["lr"], {"stores": "absent.zarr"}, "no store at"),
        (["lr"], {"device": "cuda:99"}, "cuda:99"),
        (["lr"], {"baseline": "svm"}, "Unknown baseline 'svm'"),
        (["lr"], {"head_defaults": ["steps=3"]}, "Unknown option of these heads 'steps'"),
        (["lr"], {"head_defaults": ["C"]}, "key=value"),
        (["lr"], {"training_seeds": 2}, "no head here has a seed"),
        (["lr"], {"replay": "a.npz", "shots": 5}, "have their own shots"),
        (["lr"], {"preset": "table9"}, "Unknown preset 'table9'"),
        (["lr"], {"preset": "table1", "config": "a.toml"}, "not both"),
    ],
)
def test_an_impossible_request_is_refused_before_any_work(sweep, tmp_path, heads, options, message):
    with pytest.raises(HeadlabError, match=message):
        sweep(*heads, **options)
    assert not (tmp_path / "out").exists()


def test_seen_classes_are_scored_only_when_allowed(sweep, tmp_path):
    seen = write_store(tmp_path / "seen.zarr", provenance={"trained_classes": ["test-0"]})
    with pytest.raises(HeadlabError, match="--allow-seen"):
        sweep("nn", stores=seen)
    assert len(sweep("nn", stores=seen, allow_seen=True).rows) == 1


def test_a_grids_winner_is_chosen_on_validation_alone(sweep, store):
    test_rows = {row.tobytes() for row in headlab.load(store).embeddings}

    class TwoFaced(headlab.Head):
        good_on: str = "test"

        def scores(self, batch):
            split = "test" if batch.query[0, 0].tobytes() in test_rows else "val"
            return (1 if split == self.good_on else -1) * batch.query @ batch.support.mT

    sys.modules[__name__].TwoFaced = TwoFaced
    on_test, on_val = sweep(f"{__name__}:TwoFaced:good_on=test,val").rows
    assert on_test["accuracy"] > on_val["accuracy"]
    assert (on_test["selected"], on_val["selected"]) == (False, True)
    assert on_val["val_accuracy"] == headlab.evaluate("nn", episodes_of(store, "val")).accuracy


def test_a_grid_names_no_winner_without_validation_classes(sweep, tmp_path):
    swept = sweep("lr:C=1,10", stores=write_store(tmp_path / "bare.zarr", {"test": 6}))
    assert [(row["val_accuracy"], row["selected"]) for row in swept.rows] == [(None, False)] * 2
    assert "No winner" in str(swept)


def test_a_winner_is_not_chosen_on_the_classes_that_are_scored(sweep, tmp_path, monkeypatch):
    items = helpers.Items
    monkeypatch.setattr(helpers, "Items", lambda ids, labels, _: items(ids, labels, list("abcde")))
    same = write_store(tmp_path / "same.zarr", {"val": 5, "test": 5})
    swept = sweep("lr:C=1,10", stores=same)
    assert not any(row["selected"] for row in swept.rows) and "also scored" in str(swept)
    assert any(row["selected"] for row in sweep("lr:C=1,10", stores=same, allow_seen=True).rows)


def test_it_is_said_when_heads_are_scored_where_they_were_tuned(sweep):
    assert "too good" in str(sweep("auto", split="val"))
    assert not sweep("nn", split="val").remarks


def test_a_grid_is_judged_on_as_many_ways_as_validation_has(sweep):
    swept = sweep("lr:C=1,10", ways=10)
    assert {row["val_ways"] for row in swept.rows} == {8} and "8-way" in str(swept)


def test_a_transductive_head_is_marked_and_also_scored_on_unbalanced_queries(sweep, store):
    swept = sweep("cosine", "pt-map", queries=15)
    inductive, transductive = swept.rows
    fitting = episodes_of(store, queries=5, dirichlet=2)  # a class has 29 images to spare
    assert transductive["unbalanced_accuracy"] == headlab.evaluate("pt-map", fitting).accuracy
    assert transductive["unbalanced_queries"] == 5 and inductive["unbalanced_accuracy"] is None
    assert "pt-map (transductive)" in str(swept)


def test_support_accuracy_is_of_the_support_itself(sweep, store):
    nearest, mean = sweep("nn", "proto", shots=6, score_support=True).rows
    episodes = episodes_of(store, shots=6)
    support = episodes.features.embeddings[episodes.support]
    means = support.reshape(40, 5, 6, -1).mean(2)
    chosen = np.square(support[:, :, None] - means[:, None]).sum(-1).argmin(-1)
    expected = 100 * np.mean(chosen == episodes.support_labels)
    assert nearest["support_accuracy"] == 100
    assert mean["support_accuracy"] == pytest.approx(expected) and expected < 100


def test_a_failing_head_is_named_and_the_others_are_kept(run, store, tmp_path, user_file):
    heads = "--head", f"{user_file}:broken", "--head", "nn"
    done = run("sweep-heads", store, "--out", tmp_path / "out", "--episodes", 20, *heads)
    assert done.exit_code == 1
    assert "broken failed on episode 0: RuntimeError: out of ideas" in done.stderr
    assert list(pandas.read_csv(tmp_path / "out/results.csv")["head"]) == ["nn", "nn"]
    assert "out of ideas" in (tmp_path / "out/report.html").read_text()


def test_a_sweep_whose_heads_all_fail_says_so(sweep, user_file):
    with pytest.raises(SweepError, match="out of ideas") as raised:
        sweep(f"{user_file}:broken")
    assert raised.value.sweep.rows == []


def test_several_stores_and_queries_from_another(sweep, store, tmp_path):
    other = write_store(tmp_path / "other.zarr", seed=1)
    rows = sweep("nn", stores=[store, other]).rows
    assert [row["accuracy"] for row in rows] == [
        headlab.evaluate("nn", episodes_of(each)).accuracy for each in (store, other)
    ]
    (row,) = sweep("nn", query_store=other).rows
    crossed = episodes_of(store, query_features=headlab.load(other))
    assert (row["accuracy"], row["query_store"]) == (
        headlab.evaluate("nn", crossed).accuracy,
        str(other),
    )


def test_saved_episodes_replay(sweep, tmp_path):
    first = sweep("lr", shots=[1, 3], seed=5, save_episodes=True)
    files = sorted((first.out / "episodes").iterdir())
    again = sweep("lr", replay=files, out=tmp_path / "again")
    figures = [[(row["shots"], row["accuracy"]) for row in one.rows] for one in (first, again)]
    assert figures[0] == figures[1]


def test_training_is_repeated_over_seeds_and_reused(sweep, store, prepared):
    spec = "hypernet:start=xavier:steps=6:validations=2:val_episodes=10"
    swept = sweep(spec, "cosine", training_seeds=2, baseline="cosine")
    row = swept.rows[0]
    alone = [headlab.evaluate(f"{spec}:seed={n}", episodes_of(store)).accuracy for n in (0, 1)]
    assert prepared == ["cosine", spec, spec]
    assert row["accuracy"] == pytest.approx(np.mean(alone)) and alone[0] != alone[1]
    assert row["ci95_seeds"] == pytest.approx(12.7062 * abs(alone[0] - alone[1]) / 2, rel=1e-4)
    assert "training loss" in (swept.out / "report.html").read_text()
    weights = {path: path.stat().st_mtime_ns for path in swept.out.rglob("*.safetensors")}
    sweep(spec, episodes=41)
    assert weights
    assert weights == {path: path.stat().st_mtime_ns for path in swept.out.rglob("*.safetensors")}


def test_a_store_is_swept_by_url(sweep, store, tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=store.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            remote = sweep("lr-aug", stores=f"http://127.0.0.1:{server.server_port}/{store.name}")
        finally:
            server.shutdown()
    assert remote.rows[0]["accuracy"] == sweep("lr-aug", out=tmp_path / "local").rows[0]["accuracy"]


def test_a_sweep_of_numba_heads_loads_no_heavy_library(store, tmp_path):
    script = (
        "import sys; from headlab.sweeps.sweep import sweep_heads;"
        "sweep_heads(sys.argv[1], sys.argv[2], ['lr:C=1,2', 'svm-aug', 'nn'], episodes=9);"
        "print({'torch', 'sklearn', 'pandas', 'matplotlib', 'distributed'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, store, tmp_path]
    assert subprocess.check_output(command, cwd=REPOSITORY, text=True).strip() == "set()"


def test_memory_grows_by_a_few_numbers_an_episode(sweep):
    peaks = []
    for episodes in (15_000, 215_000):
        tracemalloc.start()
        sweep("cosine", "proto", episodes=episodes, queries=15)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 200_000 * 100


def test_it_is_said_when_unbalanced_episodes_have_fewer_queries(sweep):
    (remark,) = sweep("tim", queries=15).remarks
    assert "have 5 queries a class" in remark
