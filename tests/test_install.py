"""The installed package, used from outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers import REPOSITORY

PACKAGES = ("backbone", "cache", "headlab")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """What pip installs from a git URL, by way of a wheel. The dependencies are this Python's."""
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for name in PACKAGES:
        shutil.copytree(
            REPOSITORY / name, source / name, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("cli.py", "setup.cfg", "pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY / name, source)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-compile"]
    for command in (
        [*git, "init"],
        [*git, "add", "."],
        [*git, "commit", "--no-gpg-sign", "-m", "All"],
        [
            *pip,
            "--no-build-isolation",
            "--no-cache-dir",
            "--target",
            site,
            f"git+{source.as_uri()}",
        ],
    ):
        subprocess.run(command, cwd=source, check=True, capture_output=True)
    return site


def python(code, folder, installed):
    environment = os.environ | {"PYTHONPATH": str(installed)}
    return subprocess.run(
        [sys.executable, "-c", code], cwd=folder, env=environment, capture_output=True, text=True
    )


def test_the_wheel_holds_every_file_and_the_command(installed):
    def files(root):
        paths = (path for name in PACKAGES for path in (root / name).rglob("*"))
        return {
            path.relative_to(root)
            for path in paths
            if path.is_file() and "__pycache__" not in path.parts
        }

    assert files(installed) == files(REPOSITORY)
    assert "headlab = cli:main" in next(installed.glob("*.dist-info/entry_points.txt")).read_text()


def test_the_installed_command_runs_the_demo(installed, tmp_path):
    shutil.copy(REPOSITORY / "tests/faults/small_stage_one.py", tmp_path)
    code = (
        "import runpy, sys, small_stage_one, cli; print(cli.__file__); sys.argv[1:] = ['demo']; "
        f"runpy.run_path({str(installed / 'bin' / 'headlab')!r}, run_name='__main__')"
    )
    done = python(code, tmp_path, installed)
    assert done.returncode == 0 and done.stdout.startswith(str(installed)), done.stderr
    assert "cosine" in (tmp_path / "demo/results/report.html").read_text()


def test_a_sweep_runs_beside_a_user_s_cache_folder_and_backbone_module(installed, store, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "features.bin").touch()
    (tmp_path / "backbone.py").write_text("raise SystemExit('the wrong backbone was imported')")
    sweep = f"headlab.sweep_heads({str(store)!r}, 'out', ['cosine'], episodes=20)"
    code = f"import headlab; {sweep}; print(headlab.__file__)"
    done = python(code, tmp_path, installed)
    assert done.stdout.startswith(str(installed)), done.stderr
    assert (tmp_path / "out" / "results.csv").exists()


@pytest.mark.parametrize("file", ["cache.py", "cache/__init__.py"])
def test_a_user_s_cache_module_is_named_as_the_cause(installed, tmp_path, file):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).touch()
    assert (
        f"{file} hides headlab's own `cache` package"
        in python("import headlab", tmp_path, installed).stderr
    )
