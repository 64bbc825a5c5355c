"""Commands that write a store from features, and those that are given a spoilt one."""

import json
import shutil
from contextlib import suppress

import numpy as np
import pytest

from cache.errors import HeadlabError
from cache.files import owning
from cache.store import Store
from tests.faults.harness import damage, forked, killed_at_random
from tests.helpers import clusters, write_store

MODULES = "cache.importing.importer, cache.joining"


@pytest.fixture(params=["import-features", "join"])
def command(request, tmp_path):
    if request.param == "join":
        shape = {"classes": {"test": 5}, "each": 500, "dim": 4, "views": 2}
        return ["join", *(write_store(tmp_path / f"{n}.zarr", seed=n, **shape) for n in (0, 1))]
    raw, labels = clusters(each=450, dim=8, views=2)
    np.savez(tmp_path / "features.npz", features=raw, labels=labels)
    return ["import-features", tmp_path / "features.npz"]


def numbers(path):
    store = Store(path)
    return [store.embeddings("test", view) for view in range(store.views)], store.norms("test")


def test_a_killed_writer_leaves_the_right_store_or_one_that_is_refused(command, run, tmp_path):
    run(*command, "--out", tmp_path / "unbroken.zarr")
    expected, out = numbers(tmp_path / "unbroken.zarr"), tmp_path / "out.zarr"
    for _ in killed_at_random([*command, "--out", out], MODULES, moments=130, rounds=20):
        with suppress(HeadlabError):
            np.testing.assert_equal(numbers(out), expected)
    assert run(*command, "--out", out).exit_code == 0
    np.testing.assert_equal(numbers(out), expected)


def test_a_full_disk_gives_a_message_and_the_command_resumes(command, run, tmp_path):
    out = tmp_path / "out.zarr"
    status, output = forked([*command, "--out", out], MODULES, largest_file=50_000)
    assert status == 1 and "File too large" in output and "Traceback" not in output
    with pytest.raises(HeadlabError, match="unfinished"):
        Store(out)
    assert run(*command, "--out", out).exit_code == 0
    Store(out).verify()


def test_a_second_writer_is_refused(command, run, tmp_path):
    with owning(tmp_path / "out.zarr", "zarr.json", "store"):
        assert "Another headlab process" in run(*command, "--out", tmp_path / "out.zarr").output


def test_no_input_is_replaced_and_no_other_store_unasked(command, run, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    other, before = write_store(tmp_path / "other.zarr", {"test": 2}), contents()
    assert "--overwrite" in run(*command, "--out", other).output
    for out in (command[1], command[1] / "test", tmp_path):
        assert run(*command, "--out", out, "--overwrite").exit_code == 1
    assert contents() == before


def test_a_store_is_not_reused_once_its_source_has_changed(command, run, tmp_path):
    out = tmp_path / "out.zarr"
    run(*command, "--out", out)
    before = numbers(out)
    if command[0] == "join":
        write_store(command[2], {"test": 5}, views=2, seed=2, overwrite=True, each=500, dim=4)
    else:
        raw, labels = clusters(each=450, dim=8, views=2, seed=1)
        np.savez(command[1], features=raw, labels=labels)
    assert "different" in run(*command, "--out", out).output
    np.testing.assert_equal(numbers(out), before)


@pytest.mark.parametrize("how", ["deleted", "cut", "flipped", "newer"])
@pytest.mark.parametrize(
    ("words", "split"),
    [
        ("sweep-heads STORE --head cosine --episodes 10", "test"),
        ("sweep-heads STORE --head simpleshot --episodes 10", "train"),
        ("sweep-heads STORE --head lr:C=1,10 --episodes 10", "val"),
        ("meta-train STORE --head feat:steps=2", "train"),
        ("lifelong STORE --head shot-free:steps=2", "test"),
        ("join STORE STORE", "val"),
    ],
)
def test_no_number_comes_from_a_spoilt_store(words, split, how, store, run, tmp_path):
    spoilt = shutil.copytree(store, tmp_path / "spoilt.zarr")
    if how == "newer":
        root = json.loads((spoilt / "zarr.json").read_text())
        root["attributes"]["format_version"] += 1
        (spoilt / "zarr.json").write_text(json.dumps(root))
    else:
        damage(spoilt / split / "embeddings/c/0/0/0", how)
    out = tmp_path / "out"
    done = run(*(spoilt if word == "STORE" else word for word in words.split()), "--out", out)
    # A grid's test accuracies need no validation features, but its winner does.
    assert done.exit_code == 1 and ("selected" if split == "val" else "±") not in done.stdout
    assert ("Upgrade headlab" if how == "newer" else "is damaged") in done.stderr
    assert not [*out.glob("weights-*"), *out.glob("lifelong.csv")]
