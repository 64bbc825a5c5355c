"""Sweeps under kills, memory caps and read-only folders."""

import csv
import os
import resource
import shutil
import subprocess
import sys

import pytest

from tests.faults.harness import killed_at_random, limited
from tests.helpers import REPOSITORY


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
    for _ in killed_at_random([*words, out], "headlab.sweeps.sweep", moments=36, rounds=9):
        assert not (out / "results.csv").exists() or accuracies(out) == expected
    assert run(*words, out).exit_code == 0
    assert accuracies(out) == expected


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
