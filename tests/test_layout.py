"""Imports run one way, and heavy libraries wait until they are needed."""

import ast
import subprocess
import sys

import pytest

from tests.helpers import REPOSITORY

HEAVY = {"torch", "sklearn", "numpy", "numba", "zarr", "pandas", "matplotlib"}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("package", "barred"),
    [
        ("cache", ("backbone", "headlab", "cli")),
        ("backbone", ("headlab", "cli")),
        ("headlab", ("backbone", "headlab.workflows", "cli")),
    ],
)
def test_imports_run_one_way(package, barred):
    files = [path for path in (REPOSITORY / package).rglob("*.py") if "workflows" not in path.parts]
    wrong = [
        (path.name, name)
        for path in files
        for name in imports_of(path)
        if any(f"{name}.".startswith(f"{other}.") for other in barred)
    ]
    assert files and not wrong


@pytest.mark.parametrize(
    "start", ["import headlab", "import cli; cli.main(['--help'], standalone_mode=False)"]
)
def test_starting_loads_no_heavy_library(start):
    code = f"{start}; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=REPOSITORY, text=True)
    assert not HEAVY & set(loaded.split())


def test_every_public_name_resolves():
    import headlab

    assert all(getattr(headlab, name).__name__ == name for name in headlab.__all__)
