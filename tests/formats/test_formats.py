"""What each format version wrote, from made-up data, still opens and gives its answers."""

import csv
import json
import tarfile
from pathlib import Path

import pytest
from torch import nn

import headlab
from backbone.networks.loading import load_backbone
from cache.store import Store
from headlab.sweeps.cells import KeptCells


@pytest.fixture(autouse=True)
def written(tmp_path, monkeypatch):
    for path in Path(__file__).parent.glob("version-*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def rows(path):
    with Path(path).open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("store", ["features.zarr", "with-classes.zarr"])
def test_a_store_its_episodes_and_a_trained_head(store):
    Store(store).verify()
    episodes = headlab.load_episodes("episodes.npz", headlab.load(store))
    for head, accuracy in json.loads(Path("accuracies.json").read_text()).items():
        assert headlab.evaluate(head, episodes).accuracy == pytest.approx(accuracy, abs=0.1)


def test_a_sweep(run):
    (row,) = rows("sweep/results.csv")
    cell = KeptCells(Path("sweep"))[Path(row["cells"]).stem]
    assert cell.accuracy.mean() == pytest.approx(float(row["accuracy"]), abs=1e-3)
    done = run("sweep-heads", "features.zarr", "--config", "sweep/config.toml", "--out", "sweep")
    assert done.exit_code == 0 and rows("sweep/results.csv")[0]["accuracy"] == row["accuracy"]


def test_a_network_and_a_model(run):
    assert load_backbone("network").history.trained_classes == ["a", "b"]
    assert run("predict", "model", "photos", "--out", "again.csv").exit_code == 0
    for now, then in zip(rows("again.csv"), rows("labels.csv"), strict=True):
        assert now["label"] == then["label"]
        assert float(now["confidence"]) == pytest.approx(float(then["confidence"]), abs=0.05)


def test_a_network_of_version_2():
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    assert len(load_backbone("validated.network", module=module).history.validation_classes) == 5
