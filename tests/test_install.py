"""The built wheel, used from outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.helpers import REPOSITORY

PACKAGES = ("backbone", "cache", "headlab")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder with the wheel's content, as an installer would leave it."""
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for name in PACKAGES:
        shutil.copytree(
            REPOSITORY / name, source / name, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("cli.py", "setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / name, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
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
