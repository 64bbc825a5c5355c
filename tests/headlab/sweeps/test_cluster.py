import os
import socket
import threading
from unittest.mock import patch

import numpy as np
import pytest

import headlab
from headlab.sweeps import cluster
from headlab.sweeps.sweep import SweepError

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def scheduler():
    # Dask sets OMP_NUM_THREADS in this process, where later tests' commands would inherit it.
    with (
        patch.dict(os.environ),
        distributed.LocalCluster(
            host="127.0.0.1",
            n_workers=2,
            threads_per_worker=1,
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
        ) as local,
    ):
        yield local.scheduler_address


def figures(swept):
    rows = swept.to_frame().drop(columns=["seconds", "prepare_seconds", "cells"]).to_csv()
    (comparison,) = swept.comparisons
    return rows, [comparison.per_episode(row["head"]).tolist() for row in swept.rows]


@pytest.mark.parametrize(
    "options", [{"episodes": 1300, "score_support": True}, {"disjoint": True}], ids=str
)
def test_a_cluster_gives_the_same_numbers(sweep, scheduler, tmp_path, options):
    heads = "lr:C=1,10", "svm-aug", "simpleshot", lambda support, _, query: query @ support.T
    remote = sweep(*heads, scheduler=scheduler, **options)
    assert figures(remote) == figures(sweep(*heads, out=tmp_path / "local", **options))


def test_a_killed_worker_changes_nothing(sweep, scheduler, tmp_path, user_file):
    head = f"{user_file}:fatal_once"
    remote = sweep(head, "lr", scheduler=scheduler, episodes=1300)
    assert int((tmp_path / "died").read_text()) != os.getpid()
    assert figures(remote) == figures(sweep(head, "lr", out=tmp_path / "local", episodes=1300))


def test_a_head_that_fails_on_a_worker_is_named(sweep, scheduler, user_file):
    with pytest.raises(SweepError, match="broken failed on episode 0") as raised:
        sweep("nn", f"{user_file}:broken", scheduler=scheduler, episodes=1300)
    assert [row["head"] for row in raised.value.sweep.rows] == ["nn"]


def test_a_head_that_cannot_travel_is_scored_here(sweep, scheduler):
    lock = threading.Lock()

    def guarded(support, _, query):
        with lock:
            return query @ support.T

    (comparison,) = sweep("nn", guarded, scheduler=scheduler).comparisons
    assert np.array_equal(comparison.per_episode("nn"), comparison.per_episode("guarded"))


def test_a_scheduler_that_does_not_answer_is_refused(sweep, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.2)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(headlab.HeadlabError, match="No Dask scheduler answers"):
            sweep("nn", scheduler=f"tcp://127.0.0.1:{silent.getsockname()[1]}")
    assert not (tmp_path / "out").exists()
