"""`sweep-heads` and `meta-train` under kills, full disks, rivals, damage and limits."""

import csv
import json
import os
import random
import resource
import shutil
import subprocess
import sys
import tomllib
from dataclasses import replace

import numpy as np
import pytest

import headlab
from cache.tensors import read_tensors, write_tensors
from headlab.metatraining import loop, saving
from tests.faults.harness import forked, killed_at_random, limited
from tests.helpers import REPOSITORY

# What a fork would spend its time importing; and each validation then writes a checkpoint.
MODULES = (
    "headlab.sweeps.sweep, headlab.metatraining.command, headlab.heads.feat, torch._dynamo, "
    "numba.np.arraymath, headlab.metatraining.loop as loop; loop.CHECKPOINT_SECONDS = -1"
)
FEAT = "feat:steps=12:validations=3:val_episodes=20:learning_rate=0.01"  # it has dropout
SMALL = ("--shots", 1, "--episodes", 30)


def sweeping(store, out, *heads):
    named = [word for head in heads or ("cosine", "lr:C=1,10", FEAT) for word in ("--head", head)]
    return ["sweep-heads", store, "--out", out, *SMALL, *named]


def training(store, out, head=FEAT):
    return ["meta-train", store, "--head", head, "--out", out]


def figures(folder):
    """The table, less its timings."""
    with (folder / "results.csv").open() as file:
        return [row | {"seconds": "", "prepare_seconds": ""} for row in csv.DictReader(file)]


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def finish(words):
    status, output = forked(words, MODULES)
    assert status == 0, output
    return output


def damaged(path):
    """Leave the file deleted, empty, cut short, and with one bit flipped, in turn."""
    whole, chance = path.read_bytes(), random.Random(0)
    path.unlink()
    yield
    flipped = [bytearray(whole) for _ in range(4)]
    for content, reach in zip(flipped, (8, 200, len(whole), len(whole)), strict=True):
        content[chance.randrange(reach)] ^= 1 << chance.randrange(8)
    for content in (b"", whole[:-20], *flipped):
        path.write_bytes(content)
        yield


@pytest.fixture(scope="module")
def whole(store, tmp_path_factory):
    """A sweep and a head that nothing disturbed."""
    folder = tmp_path_factory.mktemp("whole")
    finish(sweeping(store, folder / "sweep"))
    finish(training(store, folder / "head"))
    return folder


@pytest.fixture
def swept(whole, tmp_path):
    return shutil.copytree(whole / "sweep", tmp_path / "sweep")


@pytest.fixture
def head(whole, tmp_path):
    return shutil.copytree(whole / "head", tmp_path / "head")


def test_a_killed_sweep_keeps_what_it_finished_and_ends_on_the_same_table(store, whole, tmp_path):
    expected, cells = figures(whole / "sweep"), {}
    for _ in killed_at_random(sweeping(store, tmp_path), MODULES, moments=40, rounds=8):
        assert not (tmp_path / "results.csv").exists() or figures(tmp_path) == expected
        now = {path: path.stat().st_mtime_ns for path in tmp_path.glob("cells/[!.]*")}
        assert cells.items() <= now.items()
        cells = now
    assert "6 of 6 cells are kept" in finish(sweeping(store, tmp_path))
    assert figures(tmp_path) == expected
    assert contents(tmp_path).keys() == contents(whole / "sweep").keys()


def test_a_killed_sweep_neither_loses_the_last_ones_table_nor_mixes_with_it(store, whole, swept):
    before, words, status = figures(swept), sweeping(store, swept, "cosine"), None
    for moment in range(7, 100, 5):
        shutil.rmtree(swept)
        shutil.copytree(whole / "sweep", swept)
        status, _ = forked(words, MODULES, kill_at=moment)
        assert before in [figures(table.parent) for table in swept.rglob("results.csv")]
        if (swept / "results.csv").exists():
            heads = [row["head"] for row in figures(swept)]
            for beside in ("results.md", "config.toml", "report.html"):
                if (swept / beside).exists():
                    assert ("lr:C" in (swept / beside).read_text()) == ("lr:C=1" in heads)
        if status == 0:
            break
    assert status == 0 and tomllib.loads((swept / "config.toml").read_text())["heads"] == ["cosine"]


def test_a_killed_meta_train_resumes_to_the_same_head(store, whole, tmp_path):
    resumed = False
    for _ in killed_at_random(training(store, tmp_path), MODULES, moments=18, rounds=7):
        resumed |= any(tmp_path.glob("training/*/training.safetensors"))
        try:
            found = saving.read_head(tmp_path).description
        except headlab.HeadlabError as refusal:
            assert "unfinished" in str(refusal) or "no head.json" in str(refusal)
        else:
            assert found == saving.read_description(whole / "head")
    finish(training(store, tmp_path))
    assert resumed and contents(tmp_path) == contents(whole / "head")


def test_a_head_stays_usable_while_its_successor_is_killed(store, head):
    words = [*training(store, head, f"{FEAT}:seed=1"), "--overwrite"]
    seeds = [headlab.as_head(head).seed for _ in killed_at_random(words, MODULES, 18, rounds=5)]
    finish(words)
    assert seeds == sorted(seeds) and seeds[0] == 0
    assert headlab.as_head(head).seed == 1 and len(contents(head)) == 2


@pytest.mark.parametrize("largest_file", [1000, 30_000], ids=["cell", "checkpoint"])
def test_a_sweep_on_a_full_disk_loses_nothing(store, whole, swept, largest_file):
    before = contents(swept)
    words = sweeping(store, swept, "cosine", "lr:C=1,10", FEAT, "nn", f"{FEAT}:seed=1")
    status, output = forked(words, MODULES, largest_file=largest_file)
    assert status == 1 and "File too large" in output and "Traceback" not in output
    assert figures(swept)[0] == figures(whole / "sweep")[0]
    now = contents(swept)
    assert all(now[path] == content for path, content in before.items() if path.parent.name)
    assert not any(swept.rglob(".*.partial*"))
    finish(words)
    assert len(figures(swept)) == 6


def test_tables_that_do_not_fit_on_the_disk_leave_the_last_ones_whole(store, swept):
    before = contents(swept)
    words = [*sweeping(store, swept), "--baseline", FEAT]
    assert forked(words, MODULES, largest_file=1000)[0] == 1
    assert contents(swept) == before


def test_meta_train_on_a_full_disk_leaves_the_last_head_whole(store, head):
    before, words = contents(head), [*training(store, head, f"{FEAT}:seed=1"), "--overwrite"]
    status, output = forked(words, MODULES, largest_file=10_000)
    assert status == 1 and "File too large" in output and "Traceback" not in output
    assert contents(head) == before


@pytest.mark.parametrize("command", [sweeping, training])
def test_a_second_writer_is_refused_and_the_first_finishes(
    command, store, tmp_path, run, monkeypatch
):
    words, step, rivals = command(store, tmp_path), loop.Loop.step, []

    def step_with_a_rival(*given):
        if not rivals:
            rivals.append(forked(words, MODULES))
        return step(*given)

    monkeypatch.setattr(loop.Loop, "step", step_with_a_rival)
    assert run(*words).exit_code == 0
    assert rivals[0][0] == 1 and "Another headlab process" in rivals[0][1]


def test_a_damaged_cell_is_scored_again(store, swept, run):
    expected = figures(swept)
    cell, other = (swept / row["cells"] for row in expected[:2])
    for _ in damaged(cell):
        assert run(*sweeping(store, swept)).exit_code == 0 and figures(swept) == expected
    shutil.copy(other, cell)
    assert "5 of 6 cells are kept" in run(*sweeping(store, swept)).output
    assert figures(swept) == expected


def test_a_damaged_or_misplaced_training_is_done_afresh(store, tmp_path, run):
    run(*sweeping(store, tmp_path, FEAT, f"{FEAT}:seed=1"))
    expected, (kept, other) = figures(tmp_path), tmp_path.glob("trained/*/*.safetensors")

    def sweep_again():
        shutil.rmtree(tmp_path / "cells")
        output = run(*sweeping(store, tmp_path, FEAT, f"{FEAT}:seed=1")).output
        assert figures(tmp_path) == expected
        return output.count("Reusing")

    assert sweep_again() == 2
    assert {sweep_again() for _ in damaged(kept)} == {1}
    shutil.copy(other, kept)
    assert sweep_again() == 1
    tensors, note = read_tensors(kept)
    write_tensors(kept, tensors, json.dumps(json.loads(note) | {"format_version": 2}))
    assert sweep_again() == 1


def test_a_damaged_sweep_json_does_not_lock_the_cells_away(store, swept, run):
    (swept / "sweep.json").write_text('{"form')
    assert "6 of 6 cells are kept" in run(*sweeping(store, swept)).output
    assert json.loads((swept / "sweep.json").read_text())["settings"]


@pytest.mark.parametrize("name", ["weights-*", "head.json"])
def test_a_damaged_head_is_refused_unless_it_reads_the_same(name, head):
    expected = saving.read_head(head).description
    refusals = 0
    for _ in damaged(*head.glob(name)):
        try:
            assert saving.read_head(head).description == expected
        except headlab.HeadlabError:
            refusals += 1
    assert refusals >= 6


def test_meta_train_repairs_damaged_weights(store, whole, head):
    next(head.glob("weights-*")).write_bytes(b"")
    finish(training(store, head))
    assert contents(head) == contents(whole / "head")


def test_a_newer_format_is_refused_and_left_alone(store, swept, head, run, tmp_path):
    for marker in (swept / "sweep.json", head / "head.json"):
        marker.write_text(json.dumps(json.loads(marker.read_text()) | {"format_version": 2}))
    before = contents(tmp_path)
    for words in (
        sweeping(store, swept),
        training(store, head),
        sweeping(store, tmp_path / "new", head),
    ):
        done = run(*words)
        assert done.exit_code == 1 and "Upgrade headlab" in done.output
    assert contents(tmp_path) == before


@pytest.fixture
def trap(tmp_path):
    """A Python file that leaves a mark if it is run."""
    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'sprung')!r}, 'w')")
    yield tmp_path / "trap.py"
    assert not (tmp_path / "sprung").exists()


def test_sweeping_into_a_folder_runs_no_code_that_it_names(store, swept, run, trap, monkeypatch):
    class Springs:
        def __reduce__(self):
            return exec, (trap.read_text(),)

    expected = figures(swept)
    np.savez(swept / expected[0]["cells"], header=np.array(Springs()))
    (swept / "config.toml").write_text(f'heads = ["{trap}:Head"]')
    (swept / "results.csv").write_text(f"head\n{trap}:Head\n")
    shutil.copy(trap, swept / "cosine.py")
    monkeypatch.chdir(swept)
    assert run(*sweeping(store, ".")).exit_code == 0 and figures(swept) == expected


@pytest.mark.parametrize("field", ["name", "options", "keywords"])
def test_a_head_with_a_matching_checksum_runs_no_code_that_it_names(field, head, trap):
    saved, spec = saving.read_head(head), f"{trap}:Head"
    forged = replace(saved.description, **{field: spec if field == "name" else {"module": spec}})
    write_tensors(head / forged.file, saved.tensors, forged.digest)
    forged.write(head)
    if field == "keywords":  # only a module that the user names gets those
        assert headlab.as_head(head).name == "feat"
    else:
        with pytest.raises(headlab.HeadlabError, match="Unknown"):
            headlab.as_head(head)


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
        words = map(str, sweeping("features.zarr", out, "cosine"))
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "home")}
        return subprocess.run(
            [*unprivileged, sys.executable, "cli.py", *words],
            cwd=frozen,
            env=environment,
            capture_output=True,
            text=True,
        )

    assert sweep(tmp_path / "results").returncode == 0
    assert len(figures(tmp_path / "results")) == 1
    refused = sweep("results")
    assert (
        refused.returncode == 1
        and "Permission denied" in refused.stderr
        and "Traceback" not in refused.stderr
    )
    assert sorted(frozen.rglob("*")) == before
