"""train, extract, lifelong and demo under kills, a full disk, a second writer and damage."""

import argparse
import csv
import json
import os
import pickle
import resource
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from backbone.data.sources import open_data
from backbone.networks.architectures import ARCHITECTURES
from backbone.networks.loading import load_backbone
from backbone.training.stepping import Stepper
from cache.errors import HeadlabError
from cache.files import owning
from cache.store import Store
from cache.writer import BlockWriter
from headlab.workflows import demo
from headlab.workflows.stage_one import extract
from tests.backbone.toys import toy_network, write_toy_folders
from tests.faults.harness import damage, forked, killed_at_random, limited
from tests.helpers import REPOSITORY

IMPORTS = "tests.faults.small_stage_one"
TRAINING = "--backbone conv4 --device cpu --steps 3 --validations 3 --batch-size 4".split()  # noqa: SIM905
GROWING = "--device cpu --arriving 3 --shots 1 --queries 2 --steps 1 --replay 0".split()  # noqa: SIM905


def network_in(folder):
    network = load_backbone(folder)
    return network.fingerprint, network.history


def store_in(folder):
    store = Store(folder)
    views = [store.embeddings(split, view) for split in store.splits for view in range(store.views)]
    return store.description, np.concatenate(views).tobytes()


def growth_in(folder):
    return (folder / "lifelong.csv").read_text(), network_in(folder / "run-0" / "classes-5")


def accuracies_in(folder):
    with (folder / "results" / "results.csv").open(encoding="utf-8-sig") as file:
        return [row["accuracy"] for row in csv.DictReader(file)]


RESULT_OF = {
    "train": network_in,
    "extract": store_in,
    "lifelong": growth_in,
    "demo": accuracies_in,
}


class Commands:
    """Each command's words, and what it gives when nothing goes wrong."""

    def __init__(self, folder):
        self.folder, self.data = folder, write_toy_folders(folder / "data", each=6)
        self.network = folder / "train"
        self.options = {
            "train": [self.data, *TRAINING],
            "extract": [self.data, "--backbone", self.network, "--device", "cpu", "--views", 1],
            "lifelong": [self.data, "--backbone", self.network, *GROWING],
            "demo": [],
        }
        self.finished("train")

    def words(self, name, out):
        return [name, *self.options[name], "--out", out]

    def finished(self, name):
        if not (out := self.folder / name).exists():
            self.finish(name, out)
        return out

    def finish(self, name, out):
        status, output = forked(self.words(name, out), IMPORTS)
        assert status == 0, output

    def is_right(self, name, out):
        """False if what `out` holds is refused or absent. A wrong result fails the test."""
        try:
            found = RESULT_OF[name](out)
        except (HeadlabError, FileNotFoundError):
            return False
        assert found == RESULT_OF[name](self.finished(name))
        return True


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    return Commands(tmp_path_factory.mktemp("commands"))


@pytest.mark.parametrize(
    ("name", "moments"),
    [
        ("train", {"moments": 34, "rounds": 6}),
        ("extract", {"moments": 280, "rounds": 6}),
        ("lifelong", {"moments": 68, "rounds": 4}),
        ("demo", {"first": 450, "moments": 960, "rounds": 4}),  # it first writes 500 images
    ],
)
def test_a_killed_command_leaves_the_right_result_or_none_and_resumes(
    commands, name, moments, tmp_path
):
    words = commands.words(name, tmp_path)
    right = [commands.is_right(name, tmp_path) for _ in killed_at_random(words, IMPORTS, **moments)]
    assert right == sorted(right)  # once it is finished, it stays so
    commands.finish(name, tmp_path)
    assert commands.is_right(name, tmp_path)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("train", (100, 500_000)),
        ("extract", (100, 7000)),
        ("lifelong", (100, 500_000)),
        ("demo", (100, 500_000)),
    ],
)
def test_a_full_disk_gives_a_message_and_the_command_resumes(commands, name, sizes, tmp_path):
    for size in sizes:
        status, output = forked(commands.words(name, tmp_path), IMPORTS, largest_file=size)
        assert status == 1 and "File too large" in output and "Traceback" not in output
        assert not commands.is_right(name, tmp_path)
    commands.finish(name, tmp_path)
    assert commands.is_right(name, tmp_path)


@pytest.mark.parametrize("name", ["train", "extract", "lifelong", "demo"])
def test_a_full_disk_costs_nothing_that_was_finished(commands, name, tmp_path):
    out = shutil.copytree(commands.finished(name), tmp_path / "out")
    status, output = forked(commands.words(name, out), IMPORTS, largest_file=0)
    assert status == 0 or ("File too large" in output and "Traceback" not in output)
    assert commands.is_right(name, out)


@pytest.mark.parametrize(
    ("name", "owner", "method"),
    [("train", Stepper, "step"), ("extract", BlockWriter, "write"), ("lifelong", Stepper, "step")],
)
def test_a_second_writer_is_turned_away_and_the_first_finishes(
    commands, name, owner, method, run, tmp_path, monkeypatch
):
    words, work, refusals = commands.words(name, tmp_path), getattr(owner, method), []

    def meanwhile(*arguments):
        if not refusals:
            refusals.append(forked([*words, "--seed", 1, "--overwrite"], IMPORTS))
        return work(*arguments)

    monkeypatch.setattr(owner, method, meanwhile)
    assert run(*words).exit_code == 0
    ((status, output),) = refusals
    assert status == 1 and "Another headlab process" in output
    assert commands.is_right(name, tmp_path)


def test_a_second_demo_is_turned_away_and_changes_nothing(commands, tmp_path):
    out = shutil.copytree(commands.finished("demo"), tmp_path / "out")
    with owning(out, demo.MARKER, demo.FORMAT):
        status, output = forked(commands.words("demo", out), IMPORTS)
    assert status == 1 and "Another headlab process" in output and commands.is_right("demo", out)


@pytest.mark.parametrize("changed", ["images", "weights"])
def test_a_store_is_not_reused_once_its_files_have_changed(commands, changed, run, tmp_path):
    data = shutil.copytree(commands.data, tmp_path / "data")
    network = shutil.copytree(commands.network, tmp_path / "network")
    out = shutil.copytree(commands.finished("extract"), tmp_path / "out")
    words = ["extract", data, "--backbone", network, "--device", "cpu", "--views", 1, "--out", out]
    assert "up to date" in run(*words).stderr
    if changed == "images":
        Image.new("RGB", (16, 16)).save(next(data.glob("test/*/*.png")))
    else:
        run("train", data, *TRAINING, "--seed", 1, "--overwrite", "--out", network)
    assert f"different {changed}" in run(*words).stderr
    assert commands.is_right("extract", out)


@pytest.mark.parametrize("how", ["deleted", "cut", "replaced"])
def test_an_image_that_changes_during_a_command_is_not_embedded(commands, how, tmp_path):
    data = open_data(shutil.copytree(commands.data, tmp_path / "data"))
    path = next(tmp_path.glob("data/test/*/*.png"))
    Image.new("RGB", (16, 16)).save(path) if how == "replaced" else damage(path, how)
    with pytest.raises(HeadlabError, match=f"(?s)Images changed.*{path.name}"):
        extract(data, toy_network(), tmp_path / "out")
    with pytest.raises(HeadlabError, match="unfinished"):
        Store(tmp_path / "out")


@pytest.mark.parametrize("how", ["deleted", "cut", "flipped"])
@pytest.mark.parametrize("file", ["weights.safetensors", "network.json"])
def test_a_damaged_network_is_refused(commands, file, how, tmp_path):
    damage(shutil.copytree(commands.network, tmp_path / "out") / file, how)
    with pytest.raises(HeadlabError, match="damaged|has no network.json"):
        load_backbone(tmp_path / "out")


@pytest.mark.parametrize("how", ["deleted", "cut", "flipped"])
@pytest.mark.parametrize("file", ["weights.safetensors", "training.safetensors"])
def test_training_again_mends_damaged_weights_or_a_damaged_checkpoint(
    commands, file, how, run, tmp_path, monkeypatch
):
    words, step = commands.words("train", tmp_path), Stepper.step
    if file == "weights.safetensors":
        shutil.copytree(commands.network, tmp_path, dirs_exist_ok=True)
    else:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(Stepper, "step", lambda *a: step(*a) if a[1] < 1 else 1 / 0)
            run(*words)
    damage(tmp_path / file, how)
    assert run(*words).exit_code == 0 and commands.is_right("train", tmp_path)


@pytest.mark.parametrize("how", ["cut", "flipped"])
def test_a_damaged_checkpoint_from_elsewhere_is_refused(how, tmp_path):
    weights = ARCHITECTURES["resnet12-narrow"](32).state_dict()
    torch.save({"model": weights, "opt": argparse.Namespace()}, tmp_path / "rfs.pth")
    damage(tmp_path / "rfs.pth", how)
    with pytest.raises(HeadlabError, match="damaged"):
        load_backbone(tmp_path / "rfs.pth")


@pytest.mark.parametrize(
    ("name", "marker"),
    [
        ("train", "network.json"),
        ("extract", "zarr.json"),
        ("lifelong", "lifelong.json"),
        ("demo", "demo.json"),
    ],
)
def test_an_output_of_a_newer_format_is_left_as_it_is(commands, name, marker, run, tmp_path):
    out = shutil.copytree(commands.finished(name), tmp_path / "out")
    content = json.loads((out / marker).read_text())
    content.get("attributes", content)["format_version"] += 1
    (out / marker).write_text(json.dumps(content))
    assert "Upgrade headlab" in run(*commands.words(name, out)).stderr
    assert json.loads((out / marker).read_text()) == content


@pytest.mark.parametrize("file", ["rfs.pth", "test.pickle"])
def test_a_checkpoint_or_data_set_that_names_code_is_refused_without_running_it(
    commands, file, run, tmp_path
):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = tmp_path / file
    if file == "rfs.pth":
        torch.save({"model": MakesAFolder()}, path)
        given = [commands.data, "--backbone", path]
    else:
        path.write_bytes(pickle.dumps({"data": MakesAFolder()}))
        given = [path, "--backbone", commands.network]
    assert "names the code" in run("extract", *given, "--out", tmp_path / "out").stderr
    assert list(tmp_path.iterdir()) == [path]


def test_a_huge_image_is_refused_under_a_memory_cap(tmp_path):
    Image.new("1", (30_000, 30_000)).save(tmp_path / "huge.png")
    code = "import sys; from backbone.data.decoding import *; decode(sys.argv[1], Geometry(32))"
    done = subprocess.run(
        [sys.executable, "-c", code, tmp_path / "huge.png"],
        cwd=REPOSITORY,
        preexec_fn=limited(resource.RLIMIT_DATA, 2**29),
        capture_output=True,
        text=True,
    )
    assert "pixels" in done.stderr.splitlines()[-1] and "MemoryError" not in done.stderr
