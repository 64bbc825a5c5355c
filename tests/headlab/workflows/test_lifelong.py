import csv
from dataclasses import replace

import numpy as np
import pytest

import headlab
from backbone.data.options import DataOptions
from backbone.networks.loading import load_backbone
from headlab.metatraining.options import LifelongOptions
from headlab.workflows import growing
from headlab.workflows.lifelong import lifelong
from headlab.workflows.stage_one import train
from tests.backbone.toys import options, write_toy_folders
from tests.helpers import write_store


def results(out):
    with (out / "lifelong.csv").open() as file:
        return {(row["learns"], int(row["classes"])): row for row in csv.DictReader(file)}


def test_old_and_new_accuracy_agree_with_a_plain_count(tmp_path, run):
    store = write_store(tmp_path / "s.zarr", {"test": 7})
    done = run("lifelong", store, "--out", tmp_path / "out", "--arriving", 3, "--runs", 4)
    assert done.exit_code == 0 and "over 4 runs" in done.output
    rows, features = results(tmp_path / "out"), headlab.load(store)
    assert {count for _, count in rows} == {3, 6, 7} and rows["means", 3]["old"] == ""
    episodes = headlab.sample_episodes(features, "all", 5, 15, episodes=4)
    means = features.embeddings[episodes.support].reshape(4, 7, 5, -1).mean(2)[:, :6]
    means /= np.linalg.norm(means, axis=2, keepdims=True)
    truth = episodes.query_labels
    right = (features.embeddings[episodes.query] @ means.transpose(0, 2, 1)).argmax(2) == truth
    for group, labels in {"old": range(3), "new": range(3, 6), "all": range(6)}.items():
        expected = 100 * right[np.isin(truth, labels)].mean()
        assert float(rows["means", 6][group]) == pytest.approx(expected, abs=1e-3)
    implicit = headlab.evaluate("shot-free:fit=identities", episodes).accuracy
    assert float(rows["identities", 7]["all"]) == pytest.approx(implicit, abs=0.3)


def test_results_for_other_options_are_replaced_only_on_request(store, tmp_path):
    quick = {"head": "shot-free:steps=2:val_episodes=2", "runs": 2}
    first = lifelong(str(store), tmp_path, LifelongOptions(**quick))
    assert lifelong(str(store), tmp_path, LifelongOptions(**quick)) == first
    with pytest.raises(headlab.HeadlabError, match="--overwrite"):
        lifelong(str(store), tmp_path, LifelongOptions(shots=1, **quick))
    assert (
        lifelong(str(store), tmp_path, LifelongOptions(shots=1, overwrite=True, **quick)) != first
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--head", "lr"], "runs shot-free"),
        (["--classes", 11], "needs 11 classes"),
        (["--steps", 5], "--steps needs image data"),
    ],
)
def test_a_refusal_writes_nothing(words, message, store, tmp_path, run):
    done = run("lifelong", store, "--out", tmp_path / "out", *words)
    assert done.exit_code == 1 and message in done.output and not any(tmp_path.iterdir())


def test_the_backbone_goes_on_training_and_never_on_a_scored_image(tmp_path, monkeypatch):
    data, out = write_toy_folders(tmp_path / "data"), tmp_path / "out"
    start = train(
        data, "conv4", tmp_path / "net", **options(recipe="shot-free", steps=1, batch_size=1)
    )
    taught, training = set(), growing.Training

    def watched(lesson, *others):
        taught.update(lesson.splits["train"].items.ids)
        return training(lesson, *others)

    monkeypatch.setattr(growing, "Training", watched)
    asked = LifelongOptions(
        backbone=str(tmp_path / "net"), arriving=3, shots=1, queries=4, steps=1, replay=2
    )
    with pytest.raises(headlab.HeadlabError, match="give --backbone"):
        lifelong(str(data), out, LifelongOptions())
    lifelong(str(data), out, asked)
    assert 0 <= float(results(out)["backbone", 5]["old"]) <= 100
    arriving = growing.GrowingBackbone(str(data), asked, DataOptions())
    episodes, ids = (
        headlab.sample_episodes(arriving.labelled(), "all", 1, 4, 1),
        arriving.arriving.items.ids,
    )
    assert (
        taught & set(ids) == {ids[row] for row in episodes.support[0]} and len(taught) == 5 + 6 * 2
    )
    last = out / "run-0" / "classes-5"
    assert load_backbone(last).fingerprint != start.fingerprint
    with pytest.raises(headlab.HeadlabError, match="not new"):
        lifelong(str(data), tmp_path / "again", LifelongOptions(backbone=str(last)))
    other = replace(asked, arriving=5, overwrite=True)
    with pytest.raises(headlab.HeadlabError, match="starts from"):
        lifelong(str(data), out, replace(other, backbone=str(last), split="val"))
    (out / "lifelong.csv").unlink()  # as if it had been stopped just before the end
    with pytest.raises(headlab.HeadlabError, match="--overwrite"):
        lifelong(str(data), out, replace(other, overwrite=False))
    (out / "run-1").mkdir()
    lifelong(str(data), out, other)
    assert [*out.glob("run-*")] == [last.parent] and [*last.parent.iterdir()] == [last]


def test_class_folders_are_split_as_they_were_for_training(tmp_path):
    data = write_toy_folders(tmp_path / "data", each=4) / "train"
    halves = DataOptions(split_fractions=(0.5, 0, 0.5))
    train(data, "conv4", tmp_path / "net", halves, **options(steps=1))
    asked = LifelongOptions(backbone=str(tmp_path / "net"), shots=1, queries=2, steps=1)
    lifelong(str(data), tmp_path / "out", asked, halves)
    assert {count for _, count in results(tmp_path / "out")} == {3}


def test_the_classes_that_picked_the_checkpoint_do_not_arrive_as_test_classes(tmp_path):
    data = write_toy_folders(tmp_path / "data")
    train(data, "conv4", tmp_path / "net", **options(steps=2, validations=2))
    asked = LifelongOptions(backbone=str(tmp_path / "net"), shots=1, queries=2, steps=1)
    with pytest.raises(headlab.HeadlabError, match="validated on 5 of the classes"):
        lifelong(str(data / "val"), tmp_path / "out", asked)


def test_a_users_own_lifelong_json_is_left_alone(store, tmp_path):
    (tmp_path / "lifelong.json").write_text('{"mine": 1}')
    with pytest.raises(headlab.HeadlabError, match="left alone"):
        lifelong(str(store), tmp_path, LifelongOptions())
    assert (tmp_path / "lifelong.json").read_text() == '{"mine": 1}'
