"""Commands that write a store from features, under kills, a full disk and wrong paths."""

from contextlib import suppress

import numpy as np
import pytest

from cache.errors import HeadlabError
from cache.files import owning
from cache.store import Store
from tests.faults.harness import forked, killed_at_random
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
