import json
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch

import headlab
from backbone.networks.loading import load_backbone
from backbone.options import ExtractOptions
from backbone.training import loop
from backbone.training.stepping import Stepper
from cache.errors import HeadlabError
from cache.fingerprints import fingerprint
from headlab.workflows.stage_one import extract, train
from tests.backbone.toys import (
    TORCHRUN,
    options,
    prepared,
    toy_data,
    toy_network,
    write_toy_folders,
)
from tests.helpers import REPOSITORY

DATA = toy_data()


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    train(DATA, "conv4", folder, **options(recipe="supervised", steps=20))
    return folder


def break_step(monkeypatch, at, fault):
    step = Stepper.step
    monkeypatch.setattr(
        Stepper, "step", lambda self, n, *rest: step(self, n, *rest) if n != at else fault()
    )


def interrupt():
    raise KeyboardInterrupt


def weights(folder):
    return fingerprint((folder / "weights.safetensors").read_bytes())


@pytest.mark.parametrize("recipe", ["supervised", "rotation", "shot-free", "episodic"])
def test_each_recipe_learns_through_any_module_and_leaves_it_unchanged(recipe, tmp_path):
    module, state = toy_network(), torch.get_rng_state()
    chosen = options(recipe=recipe, preset="quick", steps=30, learning_rate=0.05)
    history = train(DATA, module, tmp_path, **chosen).history
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(module[0].weight, toy_network()[0].weight)
    assert [point["step"] for point in history.curve] == [15, 30]
    assert history.curve[1]["loss"] < 0.9 * history.curve[0]["loss"]
    assert history.curve[1]["val_accuracy"] > 70
    assert history.trained_classes == list(DATA.splits["train"].items.class_names)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "network.json",
        "weights.safetensors",
    ]


@pytest.mark.parametrize(("recipe", "starts_as_teacher"), [("distill", False), ("skd", True)])
def test_a_second_generation_starts_as_its_paper_says(recipe, starts_as_teacher, teacher, tmp_path):
    chosen = options(recipe=recipe, teacher=str(teacher), learning_rate=0, seed=1)
    student, first = train(DATA, "conv4", tmp_path, **chosen), load_backbone(teacher)
    assert torch.equal(student.network[0].weight, first.network[0].weight) == starts_as_teacher


def test_feat_fine_tunes_a_checkpoint_and_its_head_reaches_the_store(teacher, tmp_path):
    from headlab.heads.feat import FeatNetwork

    chosen = options(recipe="episodic", train_head="feat", steps=2)
    tuned, first = train(DATA, teacher, tmp_path / "network", **chosen), load_backbone(teacher)
    assert 0 < (tuned.network[0].weight - first.network[0].weight).abs().max() < 0.01
    store = extract(DATA, tmp_path / "network", tmp_path / "store", extraction=ExtractOptions(0))
    assert set(store.extras()) == {f"head.{name}" for name in FeatNetwork(64).state_dict()}


def test_validation_picks_the_checkpoint(tmp_path, capsys):
    def run(name, scores):
        job = prepared(start, DATA, steps=len(scores) * 2, validations=len(scores), recipe="skd")
        told = iter([80, *scores])
        return job.run(tmp_path / name, lambda *_: {"1_shot": next(told)})

    start = train(DATA, toy_network(), tmp_path / "start", **options())
    peaked, stopped = run("peaked", [50, 70, 60]), run("stopped", [50, 70])  # at a constant rate
    assert peaked.history.plan["best_step"] == 4 and peaked.fingerprint == stopped.fingerprint
    assert "Before training: validation 1-shot 80.00%" in capsys.readouterr().err


@pytest.mark.parametrize(
    "values",
    [
        {"recipe": "rotation", "precision": "bfloat16"},
        {"recipe": "shot-free", "optimizer": "adam", "precision": "float16", "batch_size": 1},
        {"recipe": "shot-free", "schedule": "plateau", "validations": 4},
    ],
)
def test_an_interrupted_run_resumes_to_the_same_weights(values, tmp_path, monkeypatch, capsys):
    chosen = options(steps=8, **values)
    train(DATA, toy_network(), tmp_path / "whole", **chosen)
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", -1)
    for at in (0, 3, 5):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            break_step(patch, at, interrupt)
            train(DATA, toy_network(), tmp_path / "broken", **chosen)
    with pytest.raises(HeadlabError, match="unfinished"):
        load_backbone(tmp_path / "broken")
    train(DATA, toy_network(), tmp_path / "broken", **chosen)
    assert "at step 5 of 8" in capsys.readouterr().err
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole")


def test_two_processes_agree_with_one(tmp_path, run):
    short = "--backbone conv4 --precision float32 --device cpu --batch-size 8 --steps 4 --views 1"
    words = ["extract", write_toy_folders(tmp_path / "data"), *short.split()]
    words += ["--freeze-batch-norm", "--out"]
    command = [*TORCHRUN, REPOSITORY / "cli.py", *words, tmp_path / "two.zarr"]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0 and finished.stderr.count("Step 4 of") == 1, finished.stderr
    run(*words, tmp_path / "one.zarr")
    one, two = (load_backbone(tmp_path / f"{name}.network") for name in ("one", "two"))
    torch.testing.assert_close(two.network.state_dict(), one.network.state_dict())
    assert two.history.curve[0]["loss"] == pytest.approx(one.history.curve[0]["loss"])
    for split in ("train", "val", "test"):
        views = [
            headlab.load(tmp_path / f"{name}.zarr", split).augmented() for name in ("one", "two")
        ]
        np.testing.assert_allclose(*views, atol=1e-5)


@pytest.mark.parametrize(("loss", "at", "kept"), [(np.nan, 4, 3), (1e6, 2, 2)])
def test_divergence_stops_the_run_and_keeps_the_last_good_network(
    loss, at, kept, tmp_path, monkeypatch
):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", -1)
    break_step(monkeypatch, at, lambda: torch.tensor(loss))
    with pytest.raises(HeadlabError, match=f"diverged.*at step {at + 1}.*of step {kept}"):
        train(DATA, "conv4", tmp_path, **options())
    assert load_backbone(tmp_path).history.plan["best_step"] == kept


def test_a_run_that_diverges_at_once_can_be_retried_at_a_lower_rate(tmp_path):
    with pytest.raises(HeadlabError, match="diverged.*no checkpoint yet"):
        train(DATA, "conv4", tmp_path, **options(learning_rate=1e6))
    assert train(DATA, "conv4", tmp_path, **options()).history.curve


def test_an_unfinished_run_with_a_checkpoint_is_not_replaced_unasked(tmp_path, monkeypatch):
    break_step(monkeypatch, 4, interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(DATA, toy_network(), tmp_path, **options())
    with pytest.raises(HeadlabError, match="differs in its recipe, rotation"):
        train(DATA, toy_network(), tmp_path, **options(recipe="shot-free"))


def test_the_starting_network_is_not_overwritten_when_named_from_home(teacher, monkeypatch):
    monkeypatch.setenv("HOME", str(teacher.parent))
    with pytest.raises(HeadlabError, match="starts from"):
        train(DATA, f"~/{teacher.name}", teacher, **options(overwrite=True))


@pytest.mark.parametrize("command", [train, extract])
@pytest.mark.parametrize(
    ("source", "values", "message"),
    [
        ("ResNet12", None, "no backbone"),
        ("conv4", {"preset": "fast"}, "Unknown rotation preset"),
        ("conv4", {"dropout": 0.3}, "belongs to --recipe shot-free"),
        ("conv4", {"recipe": "distill", "teacher": "absent"}, "no backbone 'absent'"),
    ],
)
def test_slips_are_refused_before_the_images_are_read(command, source, values, message, tmp_path):
    with pytest.raises(HeadlabError, match=message):
        command(
            tmp_path / "unread", source, tmp_path / "out", **options(**values) if values else {}
        )


def test_a_finished_network_is_kept_refused_or_replaced(tmp_path, capsys):
    def again(**values):
        train(DATA, toy_network(), tmp_path, **options(**values))
        return weights(tmp_path), capsys.readouterr().err

    first, _ = again()
    assert "up to date" in again()[1]
    with pytest.raises(HeadlabError, match="differs in seed"):
        again(seed=1)
    assert again(seed=1, overwrite=True)[0] != first


def test_other_folders_and_the_starting_network_are_left_alone(teacher, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(HeadlabError, match="left alone"):
        train(DATA, "conv4", tmp_path, **options(overwrite=True))
    with pytest.raises(HeadlabError, match="starts from"):
        train(DATA, teacher, teacher, **options(overwrite=True))
    assert json.loads((teacher / "network.json").read_text())["state"] == "finished"


def test_without_validation_classes_the_last_network_is_kept(tmp_path):
    base_only = replace(DATA, splits={"train": DATA.splits["train"]})
    history = train(base_only, toy_network(), tmp_path, **options()).history
    assert history.plan["best_step"] == 6 and history.curve[0]["val_accuracy"] is None


@pytest.mark.parametrize(
    ("changes", "values", "message"),
    [
        ({"rotations_are_classes": True}, {}, "turns images"),
        ({"splits": {"test": DATA.splits["test"]}}, {}, "needs a train split"),
        ({"splits": {"train": DATA.splits["train"]}}, {"schedule": "plateau"}, "needs validation"),
        ({}, {"identity_width": 2}, "belongs to --recipe shot-free"),
        ({}, {"recipe": "distill"}, "needs --teacher"),
        ({}, {"image_size": 8}, "at least 16"),
        ({}, {"device": "cuda:99"}, "GPUs here"),
    ],
)
def test_impossible_requests_are_refused_before_anything_is_written(
    changes, values, message, tmp_path
):
    with pytest.raises(HeadlabError, match=message):
        train(replace(DATA, **changes), "conv4", tmp_path / "out", **options(**values))
    assert not (tmp_path / "out").exists()
