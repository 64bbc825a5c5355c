"""fit, predict and export under kills, full disks, damage, second writers and wrong paths."""

import dataclasses
import json
import os
import pickle
import random
import shutil
import subprocess
import sys
import threading
from importlib.util import find_spec
from pathlib import Path

import pytest

from backbone.networks.saving import read_backbone
from cache.errors import HeadlabError
from cache.files import owning_file, write_json
from headlab.models.folder import HEADER, fitting_into, parts_in, read_description
from headlab.workflows.fit import fit
from headlab.workflows.options import FitOptions
from headlab.workflows.predict import Predictor
from tests.faults.harness import forked, killed_at_random
from tests.headlab.workflows.toy_photos import (
    NAMES,
    add_class,
    copy_fitted,
    labels_from,
    table,
    tiny_network,
    write_fitted,
)
from tests.helpers import REPOSITORY

HAS_ONNX = bool(find_spec("onnxscript"))
NO_ONNX = pytest.mark.skipif(not HAS_ONNX, reason="needs the ONNX packages")
# Tracing a network takes seconds and writes nothing, so a forked export is given its result.
MODULES = (
    f"{'onnx, ' * HAS_ONNX}headlab.workflows.fit, headlab.workflows.predict, headlab.heads.lr, "
    "headlab.workflows.export as export; export._as_onnx = lambda *_: b'new' * 1000"
)
FILE_COMMANDS = ["predict", pytest.param("export", marks=NO_ONNX)]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return write_fitted(tmp_path_factory.mktemp("photos"))


@pytest.fixture
def copies(shared, tmp_path):
    return copy_fitted(shared, tmp_path)


@pytest.fixture
def answers(shared):
    """What a model says of the new photos."""
    return lambda model: [found[1:5] for found in Predictor(model)(shared / "new")]


@pytest.fixture
def command(shared):
    """The words of predict or export."""
    inputs = {"predict": [shared / "new"], "export": []}
    return lambda name, model, out, *rest: [name, model, *inputs[name], *rest, "--out", out]


def contents(folder):
    return {path: path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def flipped(content, chance):
    """With one bit changed, as often as not in a header."""
    at = chance.randrange(len(content[: chance.choice([2000, None])]))
    return content[:at] + bytes([content[at] ^ 1 << chance.randrange(8)]) + content[at + 1 :]


def test_a_killed_first_fit_leaves_the_right_model_or_none(shared, answers, run, tmp_path):
    model, expected = tmp_path / "model", answers(shared / "model")
    words = ["fit", shared / "data", "--backbone", shared / "network", "--out", model]
    for _ in killed_at_random(words, MODULES, moments=150, rounds=10):
        try:
            assert answers(model) == expected
        except HeadlabError as error:
            assert any(cause in str(error) for cause in ("unfinished", "no model"))
    assert run(*words).exit_code == 0
    assert read_description(model) == read_description(shared / "model")
    assert set(model.iterdir()) == {model / "model.json", *parts_in(model)}


def test_a_killed_refit_leaves_the_old_model_or_the_new(copies, answers, run, tmp_path):
    """nn has no weights, so it needs the old photos' store as well."""
    data, model = copies
    fit(data, model, FitOptions(head="nn"))
    add_class(data, 3, "added")
    words = ["fit", data, "--head", "nn", "--backbone", tiny_network(tmp_path / "other", seed=1)]
    run(*words, "--out", tmp_path / "unbroken")
    old, new = answers(model), answers(tmp_path / "unbroken")
    rounds = killed_at_random([*words, "--out", model], MODULES, moments=150, rounds=8)
    found = [answers(model) for _ in rounds]
    assert found == [old] * found.count(old) + [new] * found.count(new) and old in found
    assert run(*words, "--out", model).exit_code == 0
    assert answers(model) == new and len(parts_in(model)) == 4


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


def test_a_refit_that_fills_the_disk_keeps_the_old_model(copies, answers, tmp_path):
    data, model = copies
    expected = answers(model)
    add_class(data, 3, "added")
    other = ["--backbone", tiny_network(tmp_path / "other", seed=1)]
    for extra, room in (([], 0), ([], 3000), (other, 100_000)):
        status, output = forked(["fit", data, *extra, "--out", model], MODULES, largest_file=room)
        assert status == 1 and "File too large" in output and "Traceback" not in output
        assert answers(model) == expected
    assert "20 photos" in fit(data, model)


def test_a_refit_that_fails_at_its_last_write_keeps_its_embeddings(copies, answers, monkeypatch):
    data, model = copies
    expected = answers(model)
    add_class(data, 3, "added")

    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("headlab.models.folder.write_json", full)
        fit(data, model)
    assert answers(model) == expected
    assert " 0 of them newly embedded" in fit(data, model)


def test_predict_keeps_its_last_file_through_kills_and_a_full_disk(shared, command, run, tmp_path):
    out = tmp_path / "out.csv"
    run("predict", shared / "model", shared / "data", "--out", out)
    old, words = out.read_bytes(), command("predict", shared / "model", out)
    status, output = forked(words, MODULES, largest_file=100)
    assert status == 1 and "File too large" in output and contents(tmp_path) == {out: old}
    found = {out.read_bytes() for _ in killed_at_random(words, MODULES, moments=12, rounds=12)}
    assert run(*words).exit_code == 0 and len(table(out)) == 6
    assert found == {old, out.read_bytes()} and list(tmp_path.iterdir()) == [out]


@NO_ONNX
def test_export_keeps_the_last_file_through_a_kill_and_a_full_disk(shared, command, tmp_path):
    out = tmp_path / "out.onnx"
    out.write_bytes(b"old")
    words = command("export", shared / "model", out, "--overwrite")
    assert forked(words, MODULES, largest_file=100)[0] == 1 and contents(tmp_path) == {out: b"old"}
    found = {out.read_bytes() for _ in killed_at_random(words, MODULES, moments=12, rounds=12)}
    assert found == {b"old", b"new" * 1000} and list(tmp_path.iterdir()) == [out]


def test_a_read_only_model_predicts_and_refuses_a_fit(copies, tmp_path):
    data, model = copies
    as_a_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    if as_a_user and not shutil.which("setpriv"):
        pytest.skip("root writes anywhere")
    fit(data, model, FitOptions(head="nn"))
    subprocess.run(["chmod", "-R", "a-w", model], check=True)
    code = (
        "import sys; from headlab.workflows import fit, predict; data, model, out = sys.argv[1:]; "
        "predict.predict(model, data, out); fit.fit(data, model)"
    )
    line = [*as_a_user, sys.executable, "-c", code, data, model, tmp_path / "out.csv"]
    done = subprocess.run(line, cwd=REPOSITORY, capture_output=True, text=True)
    assert f"HeadlabError: Cannot write to {model}: Permission denied" in done.stderr
    assert len(table(tmp_path / "out.csv")) == 15


def test_a_second_writer_is_refused(copies, command, run, tmp_path):
    data, model = copies
    out = tmp_path / "out"
    with fitting_into(model), owning_file(out, "predict", bool, False, []):
        files = [command(name, model, out) for name in ["predict"] + ["export"] * HAS_ONNX]
        for words in (["fit", data, "--out", model], *files):
            assert "Another headlab process" in run(*words).output
        assert run(*command("predict", model, tmp_path / "other")).exit_code == 0


def test_a_model_that_is_refitted_while_it_is_opened_is_opened_again(copies, tmp_path, monkeypatch):
    add_class(copies[0], 3, "added")

    def refit_first(folder):
        monkeypatch.undo()
        fit(*copies, FitOptions(backbone=tiny_network(tmp_path / "other", seed=1)))
        return read_backbone(folder)

    monkeypatch.setattr("headlab.workflows.predictor.read_backbone", refit_first)
    assert "added" in Predictor(copies[1]).model.class_names


@pytest.mark.parametrize("head", ["lda", "nn"])
def test_damage_to_any_file_changes_no_answer_unnoticed(head, copies, answers):
    data, model = copies
    fit(data, model, FitOptions(head=head))
    expected, chance, noticed = answers(model), random.Random(0), set()
    for path, content in contents(model).items():
        if (head == "nn") != (".zarr" in str(path)):  # a linear head never opens the store
            continue
        flips = [flipped(content, chance) for _ in range(2 if head == "nn" else 12)]
        for damaged in (None, content[: len(content) // 2], *flips):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            try:
                assert answers(model) == expected, path
            except HeadlabError:
                noticed.add(path)
        path.write_bytes(content)
    needed = ["*/test/embeddings/c/0/0/0"] if head == "nn" else ["*.json", "head-*", "network-*/*"]
    assert noticed >= {path for pattern in needed for path in model.glob(pattern)} != set()


@pytest.mark.parametrize(
    ("pattern", "advice"),
    [
        ("head-*", ""),
        ("photos-*/zarr.json", ""),
        ("photos-*/test/embeddings/c/0/0/0", ""),
        ("network-*/weights.safetensors", "--backbone"),
        ("model.json", "--overwrite"),
    ],
)
def test_fit_repairs_a_damaged_model(pattern, advice, copies, shared, answers, run):
    data, model = copies
    next(model.glob(pattern)).write_bytes(b"{")
    done = run("fit", data, "--out", model)
    assert done.exit_code == bool(advice) and advice in done.output
    if advice:
        fit(data, model, FitOptions(backbone=str(shared / "network"), overwrite=True))
    assert answers(model) == answers(shared / "model")


def test_an_unfinished_newer_or_edited_model_is_refused(copies, tmp_path):
    data, model = copies
    with fitting_into(tmp_path / "begun"), pytest.raises(HeadlabError, match="unfinished"):
        Predictor(tmp_path / "begun")
    saved = json.loads((model / "model.json").read_bytes())
    for change, cause in (
        ({"format_version": 2}, "Upgrade"),
        ({"class_names": saved["class_names"][::-1]}, "checksum"),
        ({"parts": saved["parts"] | {"network": "../network"}}, "damaged"),
    ):
        write_json(model / "model.json", saved | change)
        before = contents(model)
        for attempt in (lambda: Predictor(model), lambda: fit(data, model)):
            with pytest.raises(HeadlabError, match=cause):
                attempt()
        assert contents(model) == before


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_opening_a_model_runs_no_code_that_it_names(copies, tmp_path, monkeypatch):
    data, model = copies
    fit(data, model, FitOptions(head="nn"))
    saved, ran = read_description(model), tmp_path / "ran"
    (model / "trap.py").write_text(f"open({str(ran)!r}, 'w')")
    monkeypatch.syspath_prepend(model)
    network = model / saved.parts.network

    def with_head(spec):
        return HEADER | dataclasses.asdict(dataclasses.replace(saved, head=spec).sealed())

    def with_architecture(name):
        described = json.loads((network / "network.json").read_bytes())
        return described | {"blueprint": described["blueprint"] | {"architecture": name}}

    for path, content, cause in (
        (model / "model.json", with_head(f"{model / 'trap.py'}:head"), "holds no code"),
        (model / "model.json", with_head("trap:head"), "holds no code"),
        (network / "network.json", with_architecture(f"timm:local-dir:{model}"), "timm|belong"),
        (network / "network.json", with_architecture("trap.Network"), "architecture|belong"),
        (network / "weights.safetensors", Trap(ran), "damaged"),
        (model / saved.parts.head, Trap(ran), "damaged"),
    ):
        sound = path.read_bytes()
        path.write_bytes(pickle.dumps(content)) if path.suffix != ".json" else write_json(
            path, content
        )
        with pytest.raises(HeadlabError, match=cause):
            Predictor(model)
        path.write_bytes(sound)
    assert not ran.exists()


@pytest.mark.parametrize("name", FILE_COMMANDS)
def test_an_output_file_never_replaces_an_input_nor_unasked_a_strangers(
    name, copies, run, tmp_path
):
    data, model = copies
    inputs, mine = [model, data] if name == "predict" else [model], tmp_path / "labels.csv"
    mine.write_text("path,label,confidence\na.jpg,cat,sure\n")
    (tmp_path / "link").symlink_to(model)
    before = contents(tmp_path)
    for out, flags, cause in (
        (mine, [], "left alone"),
        (tmp_path, ["--overwrite"], "not a file"),
        (tmp_path / "link" / "model.json", ["--overwrite"], "among the inputs"),
        (next(inputs[-1].glob("*/*.*")), ["--overwrite"], "among the inputs"),
        (mine / "below.csv", [], "Cannot write"),
    ):
        done = run(name, *inputs, "--out", out, *flags)
        assert done.exit_code == 1 and cause in done.output
    assert contents(tmp_path) == before


def test_fit_never_writes_over_its_inputs(copies, shared, run, tmp_path):
    data, _ = copies
    network = shutil.copytree(shared / "network", tmp_path / "network")
    before = contents(tmp_path)
    for out in (data, data / "plain", data / "plain" / "0.png", network, tmp_path):
        assert run("fit", data, "--backbone", network, "--out", out, "--overwrite").exit_code == 1
    assert contents(tmp_path) == before
