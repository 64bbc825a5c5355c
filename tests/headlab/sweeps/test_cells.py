import numpy as np
import pandas
import pytest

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


def test_a_folder_of_other_files_is_left_alone(sweep, tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(HeadlabError, match="holds other files"):
        sweep("nn", out=tmp_path)
    (tmp_path / "sweep.json").write_text("// another program's")
    with pytest.raises(HeadlabError, match="sweep.json"):
        sweep("nn", out=tmp_path)
    assert (tmp_path / "sweep.json").read_text() == "// another program's"
