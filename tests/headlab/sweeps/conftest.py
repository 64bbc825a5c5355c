import pytest

from headlab.sweeps import running
from headlab.sweeps.sweep import sweep_heads


@pytest.fixture
def sweep(store, tmp_path):
    """A small sweep of the shared store, into the test's own folder."""

    def launch(*heads, stores=store, out=tmp_path / "out", **options):
        small = {} if "replay" in options else {"episodes": 40, "shots": 1, "queries": 4}
        return sweep_heads(stores, out, heads, **small | options)

    return launch


@pytest.fixture
def prepared(monkeypatch):
    """The labels of the heads that sweeps set to work, in order."""
    labels, prepare = [], running.try_to_prepare

    def recording(head, *rest):
        labels.append(head.label)
        return prepare(head, *rest)

    monkeypatch.setattr(running, "try_to_prepare", recording)
    return labels


@pytest.fixture
def user_file(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(
        """
import os, pathlib, signal
import numpy as np

def nearest(support, labels, query, sign=1):
    return sign * query @ (np.eye(labels.max() + 1)[labels].T @ support).T

def broken(support, labels, query):
    raise RuntimeError("out of ideas")

def fatal_once(support, labels, query):
    flag = pathlib.Path(__file__).with_name("died")
    if not flag.exists():
        flag.write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGKILL)
    return nearest(support, labels, query)
"""
    )
    return path
