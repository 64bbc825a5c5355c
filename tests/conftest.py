"""Fixtures that all the tests share."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import REPOSITORY, write_store


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """A small store with three splits and two augmented views. Read it; do not change it."""
    return write_store(tmp_path_factory.mktemp("stores") / "clusters.zarr")


@pytest.fixture(scope="session")
def real_data():
    """The folder that holds cifar-fs, omniglot and caltech20 as image folders."""
    folder = os.environ.get("HEADLAB_DATA")
    if not folder or not Path(folder, "cifar-fs").is_dir():
        pytest.skip("HEADLAB_DATA does not name a folder with the real images")
    return Path(folder)


@pytest.fixture
def run():
    """Run a command in this process, and return click's result."""
    from click.testing import CliRunner

    import cli

    return lambda *words: CliRunner().invoke(cli.main, [*map(str, words)], catch_exceptions=False)


@pytest.fixture
def run_process():
    """Run a command as a process of its own."""

    def launch(*words, **settings):
        command = [sys.executable, REPOSITORY / "cli.py", *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, **settings)

    return launch


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA GPU")
