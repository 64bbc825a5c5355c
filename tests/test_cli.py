import csv

import numpy as np
import pytest

import cli
import headlab
from headlab.contract.registry import built_in_heads
from tests.helpers import clusters


@pytest.mark.parametrize("command", cli.main.commands)
def test_each_command_explains_its_options(run, command):
    done = run(command, "--help")
    assert done.exit_code == 0
    assert all(
        option.help for option in cli.main.commands[command].params if hasattr(option, "prompt")
    )


def test_the_list_has_every_head_with_its_options(run):
    listed = run("sweep-heads", "--list").output
    assert all(f"\n{name}: " in f"\n{listed}" for name in built_in_heads())
    assert "C=1.0" in listed


def test_a_url_is_not_taken_for_a_local_folder(run, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = run("sweep-heads", store, "--head", "nn", "--out", "memory://results")
    assert done.exit_code == 1 and "local path" in done.output and not any(tmp_path.iterdir())


def test_a_tilde_that_the_shell_left_is_the_home_folder(run, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert run("join", store, store, "--out=~/both.zarr").exit_code == 0
    assert [*tmp_path.glob("*/*")] == [tmp_path / "home" / "both.zarr"]


def test_a_repeated_list_option_keeps_all_its_values(run, store, tmp_path):
    words = "--head nn --episodes 10 --shots 1 --shots 2,3".split()  # noqa: SIM905
    run("sweep-heads", store, *words, "--out", tmp_path)
    assert [row["shots"] for row in csv.DictReader((tmp_path / "results.csv").open())] == [*"123"]


def test_features_go_from_a_file_to_a_table(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    views, labels = clusters(views=2)
    for name, features in zip("ab", views, strict=True):
        np.savez(f"{name}.npz", features=features, labels=labels)
        assert run("import-features", f"{name}.npz", "--out", f"{name}.zarr").exit_code == 0
    assert run("join", "a.zarr", "b.zarr", "--out", "both.zarr").exit_code == 0

    described = run("info", "both.zarr", "--verify").output
    assert "64 dimensions" in described and "Every checksum matches" in described

    done = run(
        "sweep-heads",
        "b.zarr",
        "both.zarr",
        "--out",
        "r",
        "--head",
        "lr",
        "--shots",
        1,
        "--episodes",
        200,
    )
    alone, joined = (
        float(row["accuracy"]) for row in csv.DictReader((tmp_path / "r/results.csv").open())
    )
    episodes = headlab.sample_episodes(headlab.Features(views[1], labels), episodes=200)
    assert alone == pytest.approx(headlab.evaluate("lr", episodes).accuracy, abs=1e-3)
    assert joined > alone and f"{joined:.2f}" in done.output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("sweep-heads STORE --ways 50", "at most 10 ways"),
        ("sweep-heads STORE --shots 20", "need 35 images a class"),
        ("sweep-heads STORE --shots one", "whole number"),
        ("sweep-heads STORE --head protonet", "Unknown head 'protonet'"),
        ("sweep-heads STORE --head lr:gamma=1", "Unknown lr option 'gamma'"),
        ("sweep-heads STORE --device cuda:99", "GPUs here"),
        ("sweep-heads STORE --split novel", "test"),
        ("sweep-heads missing.zarr", "no store at missing.zarr"),
        ("sweep-heads .", "`extract` makes a store"),
        ("sweep-heads STORE --shots 1 5", "--shots 1,5"),
        ("sweep-heads STORE --head cosine lr", "its own --head"),
        ("sweep-heads STORE --head cosine,lr", "one by one"),
        ("meta-train STORE --head lr", "lr"),
        ("import-features missing.npz", "missing.npz"),
        ("extract missing --backbone conv4", "missing"),
        ("fit missing", "missing"),
        ("predict missing a.jpg", "missing"),
    ],
)
def test_an_impossible_request_gets_one_message_and_writes_nothing(
    run, store, tmp_path, monkeypatch, words, message
):
    monkeypatch.chdir(tmp_path)
    done = run(*(store if word == "STORE" else word for word in words.split()), "--out", "out")
    assert done.exit_code == 1
    assert done.output.startswith("Error: ") and done.output.count("Error: ") == 1
    assert message in done.output
    assert not list(tmp_path.iterdir())
