import dataclasses
import shutil

import numpy as np
import pytest

import headlab
from headlab.metatraining import saving
from headlab.metatraining.command import meta_train
from headlab.metatraining.options import MetaTrainOptions
from tests import helpers

QUICK = "steps=12:validations=2:val_episodes=20:learning_rate=0.01"
SPEC, USUAL = f"hypernet:{QUICK}", MetaTrainOptions()
MODULE = """
from torch import nn

class Mine(nn.Module):
    def __init__(self, dim, width=4):
        super().__init__()
        self.map = nn.Linear(dim, width)

    def forward(self, support, labels, query):
        return self.map(query) @ self.map(nn.functional.one_hot(labels).float().mT @ support).mT
"""


def predictions(spec, store, **protocol):
    episodes = headlab.sample_episodes(headlab.load(store), episodes=20, **protocol)
    return headlab.evaluate(str(spec), episodes).predictions


@pytest.fixture(scope="module")
def original(store, tmp_path_factory):
    out = tmp_path_factory.mktemp("heads") / "head"
    meta_train(store, SPEC, out, USUAL)
    return out


@pytest.fixture
def saved(original, tmp_path):
    return shutil.copytree(original, tmp_path / "head")


@pytest.mark.parametrize("name", ["hypernet", "hypernet:body=conv1d", "feat", "shot-free:width=2"])
def test_a_saved_head_answers_as_one_trained_on_the_spot(name, store, tmp_path, run):
    done = run("meta-train", store, "--head", f"{name}:{QUICK}", "--out", tmp_path, "--ways", 4)
    assert "Validation accuracy" in done.output
    expected = predictions(f"{name}:{QUICK}", store, ways=4)
    assert np.array_equal(predictions(tmp_path, store, ways=4), expected)


def test_a_sweep_says_when_a_saved_head_is_scored_at_other_shots(saved, store, tmp_path):
    swept = headlab.sweep_heads(store, tmp_path / "out", [saved], shots=[1, 5], episodes=2)
    assert [len(one.notes) for one in swept.comparisons] == [0, 1]
    assert "made for 5-way 1-shot" in str(swept)


def test_only_options_that_training_never_read_may_change(saved, store):
    assert headlab.as_head(saved, lr_steps=3).lr_steps == 3
    with pytest.raises(headlab.HeadlabError, match="option of a saved head 'width'"):
        headlab.as_head(saved, width=64)


def test_another_backbone_is_refused_unless_transfer_is_asked_for(saved, tmp_path, monkeypatch):
    made = helpers.Provenance
    other_weights = lambda *given: dataclasses.replace(made(*given), backbone_fingerprint="other")  # noqa: E731
    monkeypatch.setattr(helpers, "Provenance", other_weights)
    other = helpers.write_store(tmp_path / "other.zarr", {"test": 5})
    with pytest.raises(headlab.HeadlabError, match="another backbone"):
        predictions(saved, other)
    assert predictions(f"{saved}:transfer=true", other).shape == (20, 75)
    narrow = helpers.write_store(tmp_path / "narrow.zarr", {"test": 5}, dim=8)
    with pytest.raises(headlab.HeadlabError, match="trained on 32 dimensions"):
        predictions(f"{saved}:transfer=true", narrow)


def test_its_training_classes_are_never_scored_as_novel(saved):
    raw, labels = helpers.clusters()
    renamed = headlab.Features(raw, [f"train-{label}" for label in labels])
    with pytest.raises(headlab.HeadlabError, match="learns from"):
        headlab.evaluate(f"{saved}:transfer=true", headlab.sample_episodes(renamed, episodes=2))


def test_a_finished_head_is_replaced_only_on_request(saved, store, capsys):
    before = predictions(saved, store)
    meta_train(store, SPEC, saved, USUAL)
    assert "up to date" in capsys.readouterr().err
    with pytest.raises(headlab.HeadlabError, match="--overwrite"):
        meta_train(store, f"{SPEC}:seed=1", saved, USUAL)
    assert np.array_equal(predictions(saved, store), before)
    meta_train(store, f"{SPEC}:seed=1", saved, MetaTrainOptions(overwrite=True))
    assert headlab.as_head(saved).seed == 1 and len(list(saved.iterdir())) == 2


def test_a_users_module_is_saved_without_code_and_named_again_to_load_it(store, tmp_path):
    code, out = tmp_path / "mine.py", tmp_path / "head"
    code.write_text(MODULE)
    meta_train(store, f"{code}:Mine:width=9:{QUICK}", out, USUAL)
    expected = predictions(f"{code}:Mine:width=9:{QUICK}", store)
    assert np.array_equal(predictions(f"{code}:Mine:weights={out}", store), expected)
    with pytest.raises(headlab.HeadlabError, match="no code"):
        headlab.as_head(out)
    with pytest.raises(headlab.HeadlabError, match="may have changed"):
        meta_train(store, f"{code}:Mine:width=9:{QUICK}", out, USUAL)


@pytest.mark.parametrize(("head", "message"), [("lr", "no network"), ("feat:tasks=9", "9 tasks")])
def test_a_refusal_writes_nothing(head, message, store, tmp_path, run):
    done = run("meta-train", store, "--head", head, "--out", tmp_path / "head")
    assert done.exit_code == 1 and message in done.output and not any(tmp_path.iterdir())


def test_another_programs_head_json_does_not_make_its_folder_ours(store, tmp_path):
    (tmp_path / "training").mkdir()
    (tmp_path / "head.json").write_text('{"layers": 2}')
    with pytest.raises(headlab.HeadlabError, match="left alone"):
        meta_train(store, SPEC, tmp_path, MetaTrainOptions(overwrite=True))
    assert (tmp_path / "training").exists()


def test_a_cut_off_description_is_replaced_on_request(saved, store):
    (saved / "head.json").write_text('{"form')
    with pytest.raises(headlab.HeadlabError, match="damaged"):
        meta_train(store, SPEC, saved, USUAL)
    meta_train(store, SPEC, saved, MetaTrainOptions(overwrite=True))
    assert saving.read_head(saved).description.label == SPEC
