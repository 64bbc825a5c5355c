"""A sweep's folder: what it holds, and how a later sweep into it loses nothing."""

import itertools
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cache.files import owning, read_versioned, replacing, write_json, write_text
from headlab.stats.results import Results

FORMAT = "headlab sweep"
FORMAT_VERSION = 1
MARKER = "sweep.json"
OUTPUTS = ("results.md", "results.tex", "report.html", "config.toml", MARKER, "results.csv")
HEADER = {"format": FORMAT, "format_version": FORMAT_VERSION}


@contextmanager
def opening(out: Path) -> Iterator[None]:
    """Be the only writer of a new or an earlier sweep's folder."""
    with owning(out, MARKER, FORMAT):
        if (out / MARKER).exists():
            read_versioned(out / MARKER, FORMAT, FORMAT_VERSION)
        else:
            write_json(out / MARKER, HEADER)
        yield


def write_results(out: Path, results: Results, config: str, record: dict[str, Any]) -> None:
    """Write all but the report. The last sweep's tables are set aside if they hold other cells."""
    _set_aside(out, [row["cells"] for row in results.rows])
    results.to_csv(out / "results.csv")
    (out / "report.html").unlink(missing_ok=True)  # it would show other numbers than the tables
    write_text(out / "results.md", results.to_markdown())
    write_text(out / "results.tex", results.to_latex())
    write_text(out / "config.toml", config)
    write_json(out / MARKER, HEADER | record)


def _set_aside(out: Path, cells: Sequence[str]) -> None:
    if not (out / "results.csv").exists():
        return
    before = re.findall(rb"cells/\w+\.npz", (out / "results.csv").read_bytes())
    if set(before) <= set(" ".join(cells).encode().split()):
        return
    folders = (out / "earlier" / str(number) for number in itertools.count(1))
    aside = next(folder for folder in folders if not (folder / "results.csv").exists())
    aside.mkdir(parents=True, exist_ok=True)
    for name in OUTPUTS:
        if (out / name).exists():
            with replacing(aside / name) as scratch:
                shutil.copyfile(out / name, scratch)
