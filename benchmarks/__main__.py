"""Every timing in the docs, each in a process of its own: python -m benchmarks STORE DATA"""

import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import click


@click.command()
@click.argument("store")
@click.argument("data", type=click.Path(exists=True, path_type=Path))
def main(store: str, data: Path) -> None:
    """STORE has five views and base classes. DATA holds the folders cifar-fs and caltech20."""
    with tempfile.TemporaryDirectory() as scratch:
        runs = [
            ("heads", store),
            ("shapes",),
            ("processes",),
            ("overheads", store),
            ("importing",),
            ("hypernet", store),
            ("hypernet", store, "--shapes"),
            ("more_heads", "shapes"),
            *[
                ("more_heads", "shapes", "--dim", dim, "--shape", "2x1,5x5,20x20,100x1")
                for dim in ("64", "2048")
            ],
            *([("more_heads", "easyfsl", store)] if find_spec("easyfsl") else []),
            ("stage_one", "speed", data / "cifar-fs"),
            ("photos", "speed", data / "caltech20", scratch),
            ("photos", "processes", data / "caltech20", scratch),
        ]
        for module, *words in runs:
            click.echo(f"\n## python -m benchmarks.{module} {' '.join(map(str, words))}\n")
            subprocess.run([sys.executable, "-m", f"benchmarks.{module}", *words], check=True)


if __name__ == "__main__":
    main()
