"""Commands that write a store from features, under kills and a full disk."""

import resource

import numpy as np
import pytest

from cache.errors import HeadlabError
from cache.store import Store
from tests.faults.harness import killed_at_random, limited
from tests.helpers import clusters, write_store


@pytest.fixture
def commands(tmp_path):
    raw, labels = clusters(each=450, dim=8, views=2)
    np.savez(tmp_path / "features.npz", features=raw, labels=labels)
    shape = {"classes": {"test": 5}, "each": 500, "dim": 4, "views": 2}
    parts = [write_store(tmp_path / f"{seed}.zarr", seed=seed, **shape) for seed in (0, 1)]
    return {
        "import-features": ["import-features", tmp_path / "features.npz"],
        "join": ["join", *parts],
    }


def numbers(path):
    store = Store(path)
    return [store.embeddings("test", view) for view in range(store.views)], store.norms("test")


@pytest.mark.parametrize("name", ["import-features", "join"])
def test_a_killed_writer_leaves_the_right_store_or_one_that_is_refused(
    commands, run, tmp_path, name
):
    run(*commands[name], "--out", tmp_path / "unbroken.zarr")
    expected, words = (
        numbers(tmp_path / "unbroken.zarr"),
        [*commands[name], "--out", tmp_path / "out.zarr"],
    )
    for _ in killed_at_random(
        words, "cache.importing.importer, cache.joining", moments=130, rounds=20
    ):
        try:
            found = numbers(tmp_path / "out.zarr")
        except HeadlabError:
            continue
        np.testing.assert_equal(found, expected)
    assert run(*words).exit_code == 0
    np.testing.assert_equal(numbers(tmp_path / "out.zarr"), expected)


def test_a_disk_that_takes_no_more_gives_a_message_and_the_command_resumes(
    commands, run, run_process, tmp_path
):
    words = [*commands["import-features"], "--out", tmp_path / "out.zarr"]
    done = run_process(*words, preexec_fn=limited(resource.RLIMIT_FSIZE, 50_000))
    assert (
        done.returncode == 1 and "File too large" in done.stderr and "Traceback" not in done.stderr
    )
    with pytest.raises(HeadlabError, match="unfinished"):
        Store(tmp_path / "out.zarr")
    assert run(*words).exit_code == 0
    Store(tmp_path / "out.zarr").verify()
