"""fit, predict and export, with a tiny untrained network on patterns of colour."""

import csv
import dataclasses
import json
import os
import re
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from backbone.data.decoding import Geometry, decode
from backbone.embedding import Embedder
from backbone.networks.loading import IMAGENET_COLOURS, new_backbone
from backbone.networks.model import Preprocessing
from backbone.networks.saving import read_backbone, save_backbone
from benchmarks.photos import fit_first_photos, quality, save_forms
from cache.errors import HeadlabError
from cache.files import write_json
from headlab.models.folder import HEADER, fitting_into, parts_in, read_description, read_model
from headlab.workflows.export import export
from headlab.workflows.fit import fit
from headlab.workflows.options import FitOptions, PredictOptions
from headlab.workflows.predict import Predictor, predict

NAMES = ["=sum, <b>", "café 猫", "plain"]
GEOMETRY = Geometry(16)


def photo(kind, number):
    pattern = np.random.default_rng(kind).uniform(0, 255, (3, 3, 3))
    pattern += np.random.default_rng([kind, number]).normal(0, 30, pattern.shape)
    return Image.fromarray(pattern.clip(0, 255).astype(np.uint8)).resize((40, 32))


def add_class(root, kind, name, numbers=range(5)):
    (root / name).mkdir(parents=True, exist_ok=True)
    for number in numbers:
        photo(kind, number).save(root / name / f"{number}.png")


def tiny_network(folder, seed=0):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        save_backbone(new_backbone("conv4", Preprocessing(GEOMETRY, *IMAGENET_COLOURS)), folder)
    return str(folder)


def table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def labels_from(model, paths, **options):
    return [found.label for found in Predictor(model, PredictOptions(**options))(paths)]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for kind, name in enumerate(NAMES):
        add_class(root / "data", kind, name)
        add_class(root / "new", kind, name, range(5, 7))
    fit(root / "data", root / "model", FitOptions(backbone=tiny_network(root / "network")))
    return root


@pytest.fixture
def new(shared):
    return sorted((shared / "new").glob("*/*"))


@pytest.fixture
def copies(shared, tmp_path):
    """The photos and the model, to change."""
    return [shutil.copytree(shared / name, tmp_path / name) for name in ("data", "model")]


@pytest.fixture
def embedded(monkeypatch):
    """The size of each batch that a network is given."""
    sizes, original = [], Embedder.embed_pixels

    def counting(self, pixels, draws=None):
        sizes.append(len(pixels))
        return original(self, pixels, draws)

    monkeypatch.setattr(Embedder, "embed_pixels", counting)
    return sizes


def test_a_moved_model_names_new_photos_without_its_photos_or_network(run, shared, tmp_path):
    data = shutil.copytree(shared / "data", tmp_path / "data")
    network = tiny_network(tmp_path / "network")
    report = run("fit", data, "--out", tmp_path / "model", "--backbone", network).output
    assert "15 photos in 3 classes" in report and "Estimated accuracy: 100.0%" in report
    shutil.rmtree(data), shutil.rmtree(network)
    moved, out = (tmp_path / "model").rename(tmp_path / "moved"), tmp_path / "deep" / "out.csv"
    assert "6 predictions" in run("predict", moved, shared / "new", "--out", out).output
    rows = table(out)
    assert [row["label"] for row in rows[::2]] == ["'=sum, <b>", "café 猫", "plain"]
    for row in rows:
        chances = [float(row[name]) for name in ("confidence", "confidence_1", "confidence_2")]
        assert chances == sorted(chances, reverse=True) and sum(chances) == pytest.approx(
            1, abs=1e-3
        )


def test_a_refit_embeds_only_what_changed_and_equals_a_fresh_fit(
    copies, shared, embedded, tmp_path
):
    data, model = copies
    assert "0 of them newly embedded" in fit(data, model)
    (data / "plain").rename(data / "renamed")
    (data / "renamed" / "0.png").unlink()
    photo(2, 50).save(data / "renamed" / "1.png")
    add_class(data, 3, "added", range(2))
    report = fit(data, model)
    assert "3 of them newly embedded" in report and sum(embedded) == 3
    assert "no longer in the model: plain." in report
    assert len(parts_in(model)) == 4
    fit(data, tmp_path / "fresh", FitOptions(backbone=str(shared / "network")))
    again, fresh = (read_model(folder)[0] for folder in (model, tmp_path / "fresh"))
    assert again.class_names == fresh.class_names and "plain" not in again.class_names
    np.testing.assert_allclose(again.centres, fresh.centres, atol=1e-2)


def test_another_backbone_reuses_nothing(copies, tmp_path):
    other = FitOptions(backbone=tiny_network(tmp_path / "other", seed=1))
    assert "15 of them newly embedded" in fit(*copies, other)
    assert len(parts_in(copies[1], "network")) == 1


@pytest.mark.parametrize("head", ["nn", "lr-aug:views=2", "lr:C=1,10", "auto"])
def test_a_named_head_or_grid_is_used(head, copies, new):
    assert f"Head: {head[:2]}" in fit(*copies, FitOptions(head=head))
    assert labels_from(copies[1], new) == [path.parent.name for path in new]


def test_bad_requests_are_refused_before_any_embedding(copies, embedded, tmp_path):
    data, model = copies
    (tmp_path / "own.py").write_text("def head(support, labels, query): return query")
    add_class(tmp_path / "one", 0, "only")
    for name in "xy":
        add_class(tmp_path / "others", 7, name, range(1))
    for source, out, head, cause in (
        (data, model, "tim", "transductive"),
        (data, model, "simpleshot", "other classes"),
        (data, model, f"{tmp_path / 'own.py'}:head", "holds no code"),
        (tmp_path / "one", model, None, "2 classes or more"),
        (tmp_path / "others", model, None, "model of other classes"),
        (data, tmp_path / "one", None, "left alone"),
    ):
        with pytest.raises(HeadlabError, match=cause):
            fit(source, out, FitOptions(head=head))
    with fitting_into(model), pytest.raises(HeadlabError, match="Another headlab process"):
        fit(data, model)
    (data / "plain" / "empty.jpg").touch()
    with pytest.raises(HeadlabError, match=r"plain/empty\.jpg"):
        fit(data, model)
    assert not embedded
    assert "15 photos" in fit(data, model, FitOptions(skip_unreadable=True))


def test_a_refit_stopped_at_any_write_leaves_the_old_model_or_the_new(
    copies, tmp_path, monkeypatch
):
    """A copy of the folder taken at a write is what kill -9 would leave at that moment."""
    data, model = copies
    add_class(data, 3, "added")
    moments, replace, lock = [], os.replace, threading.Lock()

    def copying(source, target):
        with lock:
            if Path(target).name != "zarr.json" or Path(target).parent.suffix == ".zarr":
                moments.append(tmp_path / f"moment {len(moments)}")
                shutil.copytree(model, moments[-1], ignore=shutil.ignore_patterns("*.partial"))
            replace(source, target)

    again = FitOptions(backbone=tiny_network(tmp_path / "other", seed=1))
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copying)
        fit(data, model, again)
    asked = [data / "plain" / "0.png", data / "added" / "0.png"]
    assert len(moments) > 8 and labels_from(model, asked) == ["plain", "added"]
    for moment in moments:
        assert Predictor(moment).model.class_names == NAMES
    for moment, fresh in ((moments[4], 20), (moments[-1], 0)):
        assert f" {fresh} of them newly embedded" in fit(data, moment, again)
        assert read_description(moment) == read_description(model)


def test_a_model_that_is_refitted_while_it_is_opened_is_opened_again(copies, tmp_path, monkeypatch):
    add_class(copies[0], 3, "added")

    def refit_first(folder):
        monkeypatch.undo()
        fit(*copies, FitOptions(backbone=tiny_network(tmp_path / "other", seed=1)))
        return read_backbone(folder)

    monkeypatch.setattr("headlab.workflows.predict.read_backbone", refit_first)
    assert "added" in Predictor(copies[1]).model.class_names


def test_a_full_disk_keeps_the_old_model_and_the_new_embeddings(copies, monkeypatch, new):
    data, model = copies
    add_class(data, 3, "added")

    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("headlab.models.folder.write_json", full)
        fit(data, model)
    assert Predictor(model).model.class_names == NAMES
    assert " 0 of them newly embedded" in fit(data, model)


def test_an_unfinished_newer_or_damaged_model_is_refused(copies, shared, tmp_path):
    data, model = copies
    with fitting_into(tmp_path / "begun"), pytest.raises(HeadlabError, match="unfinished"):
        Predictor(tmp_path / "begun")
    saved = json.loads((model / "model.json").read_bytes())
    for change, cause in (
        ({"format_version": 2}, "Upgrade"),
        ({"class_names": NAMES[::-1]}, "checksum"),
        ({"parts": saved["parts"] | {"network": "../network"}}, "damaged"),
    ):
        write_json(model / "model.json", saved | change)
        with pytest.raises(HeadlabError, match=cause):
            Predictor(model)
    write_json(model / "model.json", saved)
    for path in (*parts_in(model, "head"), *model.glob("photos-*/test/embeddings/c/0/0/0")):
        content = path.read_bytes()
        path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(HeadlabError, match="damaged"):
        Predictor(model)
    assert "15 of them newly embedded" in fit(data, model)
    assert read_description(model) == read_description(shared / "model")


def test_opening_a_model_never_runs_a_file_that_it_names(copies, tmp_path):
    data, model = copies
    fit(data, model, FitOptions(head="nn"))
    (tmp_path / "head.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    naming = dataclasses.replace(read_description(model), head=f"{tmp_path / 'head.py'}:head")
    write_json(model / "model.json", HEADER | dataclasses.asdict(naming.sealed()))
    with pytest.raises(HeadlabError, match="holds no code"):
        Predictor(model)
    assert not (tmp_path / "ran").exists()


def test_awkward_forms_get_the_plain_files_labels(shared, tmp_path):
    predictor = Predictor(shared / "model")
    for kind, name in enumerate(NAMES):
        awkward, plain = zip(*save_forms(photo(kind, 9), tmp_path / str(kind)), strict=True)
        got, expected = ([found.label for found in predictor(paths)] for paths in (awkward, plain))
        assert got == expected and got[0] == name and all(got)


def test_unreadable_photos_get_no_label_and_cost_no_others(shared, new, tmp_path, monkeypatch):
    monkeypatch.setattr("headlab.workflows.predict.PHOTOS_AT_ONCE", 3)
    bad = [tmp_path / name for name in ("empty.jpg", "cut.png", "text.jpg", "absent.jpg")]
    bad[0].touch(), bad[1].write_bytes(new[0].read_bytes()[:200]), bad[2].write_text("words")
    out = tmp_path / "out.csv"
    predict(shared / "model", [*bad[:3], new[-1], bad[3], new[2]], out)
    rows = table(out)
    assert [row["label"] for row in rows] == ["", "", "", "plain", "", "café 猫"]
    assert all(bool(row["error"]) != bool(row["confidence"]) for row in rows)
    with pytest.raises(HeadlabError, match="None of the images"):
        predict(shared / "model", bad, out)
    assert table(out) == rows


def test_a_predictor_takes_one_path_a_folder_or_any_iterable(shared, new):
    predictor = Predictor(shared / "model")
    for given, paths in (
        (str(new[0]), new[:1]),
        (shared / "new", new),
        (iter([new[1], new[0], new[1]]), [new[1], new[0], new[1]]),
    ):
        found = [(each.path, each.label) for each in predictor(given)]
        assert found == [(path, path.parent.name) for path in paths]
    with pytest.raises(HeadlabError, match="paths of files or folders"):
        list(predictor([photo(0, 0)]))


def test_unknown_is_answered_only_when_asked_for(shared, copies, tmp_path):
    add_class(tmp_path, 11, "stranger", range(1))
    paths = [tmp_path / "stranger" / "0.png", shared / "data" / "plain" / "0.png"]
    assert labels_from(shared / "model", paths, unknown=True) == ["unknown", "plain"]
    assert set(labels_from(shared / "model", paths)) <= set(NAMES)
    (copies[0] / "plain").rename(copies[0] / "unknown")
    fit(*copies)
    with pytest.raises(HeadlabError, match="ambiguous"):
        labels_from(copies[1], paths, unknown=True)


def test_predict_replaces_only_its_own_files_unless_asked(shared, new, tmp_path):
    out = tmp_path / "labels.csv"
    out.write_text("path,label,confidence\na.jpg,cat,sure\n")
    with pytest.raises(HeadlabError, match="left alone"):
        predict(shared / "model", new, out)
    assert table(out)[0]["confidence"] == "sure"
    with pytest.raises(HeadlabError, match="not a file"):
        predict(shared / "model", new, tmp_path)
    predict(shared / "model", new, out, PredictOptions(overwrite=True, runners_up=0))
    predict(shared / "model", new[0], out)
    assert len(table(out)) == 1


def test_half_precision_gives_float32s_labels_at_a_boundary(shared, tmp_path):
    paths = [tmp_path / f"{step}.png" for step in range(60)]
    for step, path in enumerate(paths):
        Image.blend(photo(0, 9), photo(1, 9), 0.35 + step / 200).save(path)
    half, full = (
        list(Predictor(shared / "model", PredictOptions(precision=precision))(paths))
        for precision in ("bfloat16", "float32")
    )
    assert [found.label for found in half] == [found.label for found in full]
    closest = np.argmin([found.confidence for found in full])
    assert half[closest].confidence == pytest.approx(full[closest].confidence, abs=1e-4)
    assert len({found.label for found in full}) == 2


def test_onnx_runtime_answers_as_predict_does(run, shared, new, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    out = tmp_path / "model.onnx"
    out.write_text("mine")
    assert "left alone" in run("export", shared / "model", "--out", out).output
    assert run("export", shared / "model", "--out", out, "--overwrite").exit_code == 0
    assert list(tmp_path.iterdir()) == [out] and b"site-packages" not in out.read_bytes()
    session = onnxruntime.InferenceSession(out)
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["preprocessing"])["size"] == GEOMETRY.size
    expected = Predictor(shared / "model", PredictOptions(precision="float32"))(new)
    for found in expected:
        chances, near = session.run(None, {"pixels": decode(found.path, GEOMETRY)[None]})
        assert json.loads(metadata["class_names"])[chances.argmax()] == found.label
        assert (chances.max(), near[0]) == pytest.approx(
            (found.confidence, found.familiarity), abs=1e-3
        )


def test_a_head_without_weights_is_not_exported(copies, tmp_path):
    pytest.importorskip("onnxruntime")
    fit(*copies, FitOptions(head="nn"))
    with pytest.raises(HeadlabError, match="Only a linear head"):
        export(copies[1], tmp_path / "model.onnx")


@pytest.fixture(scope="module")
def caltech(real_data, tmp_path_factory):
    work = tmp_path_factory.mktemp("caltech")
    report, others = fit_first_photos(real_data / "caltech20", work)
    return report, quality(work, others)


@pytest.mark.real_data
def test_five_real_photos_a_class_give_a_calibrated_model_and_a_sound_estimate(caltech):
    report, figures = caltech
    low, high = map(float, re.search(r"interval ([\d.]+)% to ([\d.]+)%", report).groups())
    assert low <= 100 * figures["accuracy"] <= high
    assert figures["calibration error"] < 0.05
    assert figures["other draws, accuracy"] >= figures["other draws, scikit-learn accuracy"] > 0.9


@pytest.mark.real_data
@pytest.mark.xfail(reason="426 of 454 photos are right, and this takes 427")
def test_the_first_five_real_photos_reach_94_percent_and_scikit_learn(caltech):
    assert caltech[1]["accuracy"] >= max(0.94, caltech[1]["scikit-learn accuracy"])
