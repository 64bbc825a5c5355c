import csv
from dataclasses import replace
from functools import partial

import pytest

from cache.errors import HeadlabError
from headlab.workflows import demo as workflow
from headlab.workflows.glyphs import CHARACTERS, write_glyphs


def test_the_demo_runs_the_whole_pipeline_and_then_reuses_it(tmp_path, monkeypatch, capsys):
    smaller = partial(write_glyphs, characters=CHARACTERS[:25], each=20)
    monkeypatch.setattr(workflow, "write_glyphs", smaller)
    monkeypatch.setattr(workflow, "TRAINING", replace(workflow.TRAINING, epochs=8, validations=1))
    monkeypatch.setattr(workflow, "HEADS", ("cosine", "hypernet:steps=2:width=128"))
    assert "hypernet" in workflow.demo(tmp_path)
    assert "DejaVu" in capsys.readouterr().err
    with (tmp_path / "results" / "results.csv").open(encoding="utf-8-sig") as file:
        accuracies = [float(row["accuracy"]) for row in csv.DictReader(file)]
    assert len(accuracies) == 4 and min(accuracies) > 30
    workflow.demo(tmp_path)
    assert capsys.readouterr().err.count("is up to date") == 2


def test_the_demo_leaves_someone_elses_folder_alone(tmp_path):
    (tmp_path / "images").mkdir()
    with pytest.raises(HeadlabError, match="left alone"):
        workflow.demo(tmp_path)
