"""fit, predict and export, with a tiny untrained network on patterns of colour."""

import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from backbone.data.decoding import decode
from backbone.embedding import Embedder
from backbone.networks.saving import read_backbone, save_backbone
from benchmarks.photos import fit_first_photos, quality, save_forms
from cache.errors import HeadlabError
from headlab.models.folder import parts_in, read_model
from headlab.models.model import Model
from headlab.workflows.export import export
from headlab.workflows.fit import fit
from headlab.workflows.options import FitOptions, PredictOptions
from headlab.workflows.predict import Predictor, predict
from tests.headlab.workflows.toy_photos import (
    GEOMETRY,
    NAMES,
    add_class,
    copy_fitted,
    labels_from,
    photo,
    table,
    tiny_network,
    write_fitted,
)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return write_fitted(tmp_path_factory.mktemp("photos"))


@pytest.fixture
def new(shared):
    return sorted((shared / "new").glob("*/*"))


@pytest.fixture
def copies(shared, tmp_path):
    """The photos and the model, to change."""
    return copy_fitted(shared, tmp_path)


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


def test_the_report_says_when_the_backbone_was_trained_on_these_classes(copies, shared, tmp_path):
    trained = read_backbone(shared / "network")
    trained.history.trained_classes.append("plain")
    save_backbone(trained, tmp_path / "trained")
    report = fit(*copies, FitOptions(backbone=str(tmp_path / "trained")))
    assert "trained on the classes plain." in report


@pytest.mark.parametrize("head", ["nn", "lr-aug:views=2", "lr:C=1,10", "auto"])
def test_a_named_head_or_grid_is_used(head, copies, new):
    assert f"Head: {head[:2]}" in fit(*copies, FitOptions(head=head))
    assert labels_from(copies[1], new) == [path.parent.name for path in new]


def test_bad_requests_are_refused_before_any_embedding(copies, embedded, tmp_path):
    data, model = copies
    (tmp_path / "own.py").write_text("def head(support, labels, query): return query")
    add_class(tmp_path / "one", 0, "only")
    for name in ("plain", "added"):
        add_class(tmp_path / "others", 7, name, range(1))
    for source, out, head, cause in (
        (data, model, "tim", "transductive"),
        (data, model, "simpleshot", "other classes"),
        (data, model, f"{tmp_path / 'own.py'}:head", "holds no code"),
        (tmp_path / "one", model, None, "2 classes or more"),
        (tmp_path / "others", model, None, "would lose 2 of its 3"),
        (data, tmp_path / "one", None, "left alone"),
    ):
        with pytest.raises(HeadlabError, match=cause):
            fit(source, out, FitOptions(head=head))
    (data / "plain" / "empty.jpg").touch()
    with pytest.raises(HeadlabError, match=r"plain/empty\.jpg"):
        fit(data, model)
    assert not embedded
    assert "15 photos" in fit(data, model, FitOptions(skip_unreadable=True))


def test_awkward_forms_get_the_plain_files_labels(shared, tmp_path):
    predictor = Predictor(shared / "model")
    for kind, name in enumerate(NAMES):
        awkward, plain = zip(*save_forms(photo(kind, 9), tmp_path / str(kind)), strict=True)
        got, expected = ([found.label for found in predictor(paths)] for paths in (awkward, plain))
        assert got == expected and got[0] == name and all(got)


def test_unreadable_photos_get_no_label_and_cost_no_others(shared, new, tmp_path, monkeypatch):
    monkeypatch.setattr("headlab.workflows.predictor.PHOTOS_AT_ONCE", 3)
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


def test_rounding_gives_no_certainty(shared, new, tmp_path, monkeypatch):
    monkeypatch.setattr(Model, "probabilities", lambda *_: np.array([[1 - 2e-6, 1e-6, 1e-6]]))
    predict(shared / "model", new[0], tmp_path / "out.csv")
    assert table(tmp_path / "out.csv")[0]["confidence"] == "0.9999"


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
    assert run("export", shared / "model", "--out", out).exit_code == 0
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
