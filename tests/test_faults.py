"""Real processes under kills, full disks, read-only folders and memory caps."""

import csv
import os
import random
import resource
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from cache.errors import HeadlabError
from cache.store import Store
from tests.helpers import REPOSITORY, clusters, write_store

# Runs a command in forks that die by SIGKILL just before their n-th change to the file system.
# One fork follows another on the same output, so each also starts from what the last one left.
KILLER = """
import os, signal, sys
import cli, cache.importing.importer, cache.joining, headlab.sweeps.sweep
from cache.errors import HeadlabError

def die_at(count):
    def hook(event, arguments):
        nonlocal count
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.link"):
            count -= 1
            if count < 0:
                os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(hook)

for line in sys.stdin:
    if not os.fork():
        die_at(int(line))
        try:
            cli.main(sys.argv[1:])
        except SystemExit as leaving:
            os._exit(leaving.code)
    print("status", os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def killed_at_random(words, moments, rounds):
    """Yield after each of `rounds` attempts at the command."""
    command, chance = [sys.executable, "-c", KILLER, *map(str, words)], random.Random(0)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=REPOSITORY, **pipes) as killer:
        statuses = []
        for moment in sorted(chance.sample(range(moments), rounds)):
            print(moment, file=killer.stdin, flush=True)
            statuses.append(
                int(next(line for line in killer.stdout if line.startswith("status "))[7:])
            )
            yield
        killer.stdin.close()
    assert -signal.SIGKILL in statuses and set(statuses) <= {0, -signal.SIGKILL}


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
    for _ in killed_at_random(words, moments=130, rounds=20):
        try:
            found = numbers(tmp_path / "out.zarr")
        except HeadlabError:
            continue
        np.testing.assert_equal(found, expected)
    assert run(*words).exit_code == 0
    np.testing.assert_equal(numbers(tmp_path / "out.zarr"), expected)


def accuracies(folder):
    with (folder / "results.csv").open() as file:
        return [row["accuracy"] for row in csv.DictReader(file)]


def test_a_killed_sweep_leaves_the_right_table_or_none(store, run, tmp_path):
    words = [
        "sweep-heads",
        store,
        "--head",
        "cosine",
        "--head",
        "lr:C=1,10",
        "--episodes",
        50,
        "--out",
    ]
    run(*words, tmp_path / "unbroken")
    expected, out = accuracies(tmp_path / "unbroken"), tmp_path / "out"
    for _ in killed_at_random([*words, out], moments=36, rounds=9):
        assert not (out / "results.csv").exists() or accuracies(out) == expected
    assert run(*words, out).exit_code == 0
    assert accuracies(out) == expected


def limited(kind, size):
    return lambda: resource.setrlimit(kind, (size, size))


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


@pytest.mark.parametrize(
    "words",
    [
        ["--shots", 10**9],
        ["--episodes", 10**12],
        ["--head", "lr" + "".join(f":{key}=0,1,2,3,4,5,6,7,8,9" for key in "abcdefghijkl")],
    ],
    ids=["episode", "episodes", "grid"],
)
def test_a_request_past_a_limit_is_refused_under_a_memory_cap(store, run_process, tmp_path, words):
    cap = limited(resource.RLIMIT_DATA, 2**31)
    done = run_process("sweep-heads", store, "--out", tmp_path / "out", *words, preexec_fn=cap)
    assert done.returncode == 1 and ("limit" in done.stderr or "at most" in done.stderr)


def test_a_huge_image_is_refused_under_a_memory_cap(tmp_path):
    from PIL import Image

    Image.new("1", (30_000, 30_000)).save(tmp_path / "huge.png")
    code = "import sys; from backbone.data.decoding import *; decode(sys.argv[1], Geometry(32))"
    cap = limited(resource.RLIMIT_DATA, 2**29)
    done = subprocess.run(
        [sys.executable, "-c", code, tmp_path / "huge.png"],
        cwd=REPOSITORY,
        preexec_fn=cap,
        capture_output=True,
        text=True,
    )
    assert "pixels" in done.stderr.splitlines()[-1] and "MemoryError" not in done.stderr


def test_a_read_only_install_sweeps_a_read_only_store(store, tmp_path):
    frozen = tmp_path / "frozen"
    for package in ("backbone", "cache", "headlab"):
        shutil.copytree(
            REPOSITORY / package, frozen / package, ignore=shutil.ignore_patterns("__pycache__")
        )
    shutil.copy(REPOSITORY / "cli.py", frozen)
    shutil.copytree(store, frozen / "features.zarr")
    before = sorted(frozen.rglob("*"))
    for path in (frozen, *before):
        path.chmod(path.stat().st_mode & ~0o222)
    # Root writes anywhere, unless it gives up that right.
    unprivileged = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []

    def sweep(out):
        words = [
            "sweep-heads",
            "features.zarr",
            "--head",
            "cosine",
            "--episodes",
            "20",
            "--out",
            out,
        ]
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "home")}
        return subprocess.run(
            [*unprivileged, sys.executable, "cli.py", *words],
            cwd=frozen,
            env=environment,
            capture_output=True,
            text=True,
        )

    assert sweep(tmp_path / "results").returncode == 0
    assert len(accuracies(tmp_path / "results")) == 2
    refused = sweep("results")
    assert (
        refused.returncode == 1
        and "Permission denied" in refused.stderr
        and "Traceback" not in refused.stderr
    )
    assert sorted(frozen.rglob("*")) == before
