"""The main job in small, on real CIFAR-FS images through a real network."""

import csv
import shutil

import numpy as np
import pytest

import headlab
from benchmarks.references import agreement

pytestmark = [
    pytest.mark.real_data,
    pytest.mark.filterwarnings("ignore:::sklearn", "ignore:::scipy"),
]


@pytest.fixture(scope="module")
def real_store(real_data, tmp_path_factory):
    from click.testing import CliRunner

    import cli

    folder = tmp_path_factory.mktemp("real")
    for source in (real_data / "cifar-fs").glob("*/*"):
        target = folder / "images" / source.parent.name / source.name
        target.mkdir(parents=True)
        for image in sorted(source.iterdir())[: 40 if source.parent.name == "test" else 20]:
            shutil.copy(image, target)
    words = f"extract {folder}/images --backbone timm:resnet18.a1_in1k --image-size 112 --views 1"
    done = CliRunner().invoke(cli.main, [*words.split(), "--out", f"{folder}/cifar.zarr"])
    assert done.exit_code == 0, done.output
    return folder / "cifar.zarr"


@pytest.mark.parametrize("head", ["lr", "svm"])
@pytest.mark.parametrize("c", [0.01, 1, 30, 1000])
def test_solvers_give_scikit_learn_s_labels(real_store, head, c):
    features = headlab.load(real_store)
    shapes = [(2, 1, 30), (2, 20, 20), (5, 1, 15), (5, 5, 15), (20, 1, 4), (20, 20, 2)]
    draws = [
        headlab.sample_episodes(features, ways, shots, 20, count) for ways, shots, count in shapes
    ]
    assert np.concatenate([agreement(head, c, episodes) for episodes in draws]).mean() >= 0.999


def test_the_default_sweep_gives_table_1_and_learning_helps(real_store, run, tmp_path):
    done = run(
        "sweep-heads",
        real_store,
        "--out",
        tmp_path,
        "--shots",
        1,
        "--episodes",
        2000,
        "--head-defaults",
        "steps=100",
    )
    assert done.exit_code == 0, done.output
    with (tmp_path / "results.csv").open() as file:
        accuracy = {
            row["head"].split(":")[0]: float(row["accuracy"]) for row in csv.DictReader(file)
        }
    assert set(accuracy) == {"lr", "lr-aug", "svm", "svm-aug", "nn", "proto", "cosine", "hypernet"}
    assert accuracy["nn"] == pytest.approx(accuracy["cosine"], abs=0.01)
    assert accuracy["hypernet"] > accuracy["cosine"] > 60
    episodes = headlab.sample_episodes(headlab.load(real_store), episodes=2000)
    assert headlab.evaluate("auto", episodes).accuracy > accuracy["lr"]
