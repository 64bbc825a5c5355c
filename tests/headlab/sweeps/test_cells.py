import errno
import json
import signal

import numpy as np
import pandas
import pytest

from cache.files import owning
from headlab import HeadlabError
from headlab.sweeps import contest
from tests.helpers import write_store


def test_adding_a_head_runs_only_that_head(sweep, prepared):
    first = sweep("lr", "nn")
    second = sweep("lr", "svm", "nn", "lr:C=1.0")
    assert prepared == ["lr", "nn", "svm"]
    assert second.rows[0] == first.rows[0]
    assert not (first.out / "earlier").exists()


@pytest.mark.parametrize(
    "change",
    [{"seed": 1}, {"episodes": 41}, {"queries": 3}, {"split": "val"}, {"head_defaults": "C=2"}],
    ids=str,
)
def test_a_cell_is_keyed_on_its_protocol_and_options(sweep, prepared, change):
    sweep("lr")
    sweep("lr", **change)
    assert len(prepared) == 2


def test_a_cell_is_keyed_on_the_stores_content_and_our_code(sweep, prepared, tmp_path, monkeypatch):
    path = tmp_path / "store.zarr"
    sweep("lr", stores=write_store(path))
    sweep("lr", stores=path.rename(tmp_path / "moved.zarr"))
    assert len(prepared) == 1
    sweep("lr", stores=write_store(path, seed=1))
    monkeypatch.setattr(contest, "code_version", lambda: "a later one")
    sweep("lr", stores=path)
    assert len(prepared) == 3


def test_a_users_head_is_run_again_and_its_earlier_result_stays(sweep, user_file):
    before = sweep(f"{user_file}:nearest").rows[0]
    user_file.write_text(user_file.read_text().replace("sign=1", "sign=-1"))
    after = sweep(f"{user_file}:nearest")
    assert after.rows[0]["accuracy"] < 20 < before["accuracy"]
    (earlier,) = pandas.read_csv(after.out / "earlier/1/results.csv").itertuples()
    assert np.load(after.out / earlier.cells)["accuracy"].mean() == before["accuracy"]


def test_asking_for_less_loses_nothing(sweep, prepared):
    out = sweep("lr", "nn").out
    tables = (out / "results.csv").read_bytes()
    assert len(sweep("nn").rows) == 1
    assert (out / "earlier/1/results.csv").read_bytes() == tables
    sweep("lr", "nn")
    assert prepared == ["lr", "nn"] and (out / "results.csv").read_bytes() == tables


def test_a_killed_sweep_goes_on(run_process, sweep, store, tmp_path, user_file, prepared):
    heads = [f"{user_file}:fatal_once", "lr", "nn"]
    words = [word for head in heads for word in ("--head", head)]
    size = "--episodes", 40, "--queries", 4, "--shots", "1,2"
    killed = run_process("sweep-heads", store, "--out", tmp_path / "out", *words, *size)
    assert killed.returncode == -signal.SIGKILL
    assert len(sweep(*heads, shots=[1, 2]).rows) == 6
    assert prepared == heads[:1] * 2


def test_a_damaged_cell_never_gives_another_number(sweep, prepared):
    first = sweep("lr", "nn")
    cell, other = (first.out / row["cells"] for row in first.rows)
    whole, random = cell.read_bytes(), np.random.default_rng(0)
    flipped = [bytearray(whole) for _ in range(5)]
    for content in flipped:
        content[random.integers(len(whole))] ^= 16
    for content in [b"", whole[:-50], other.read_bytes(), *flipped]:
        cell.write_bytes(content)
        row = sweep("lr", "nn").rows[0]
        for column in ("accuracy", "ci95", "ci95_classes", "calibration_error"):
            assert row[column] == first.rows[0][column]
    assert prepared.count("lr") > 4 and prepared.count("nn") == 1


def test_a_full_disk_leaves_the_last_results_whole(sweep, monkeypatch):
    out = sweep("lr").out
    before = {path: path.read_bytes() for path in out.rglob("*.*")}

    def full(path, **_):
        path.write_bytes(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np, "savez", full)
    with pytest.raises(OSError, match="No space"):
        sweep("lr", "nn")
    assert {path: path.read_bytes() for path in out.rglob("*.*")} == before


def test_a_folder_that_is_not_ours_to_write_is_left_alone(sweep, tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(HeadlabError, match="holds other files"):
        sweep("nn", out=tmp_path)
    out = sweep("nn").out
    with owning(out, "sweep.json", "sweep"), pytest.raises(HeadlabError, match="Another headlab"):
        sweep("nn")
    (out / "sweep.json").write_text(json.dumps({"format": "headlab sweep", "format_version": 99}))
    with pytest.raises(HeadlabError, match="Upgrade headlab"):
        sweep("nn")
