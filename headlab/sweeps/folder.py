"""A sweep's folder: what it holds, and how a later sweep into it loses nothing."""

import itertools
import json
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from cache.errors import HeadlabError
from cache.files import check_format, owning, replacing, write_json, write_text
from cache.progress import say
from headlab.stats.results import Results

FORMAT = "headlab sweep"
FORMAT_VERSION = 1
HEADER = {"format": FORMAT, "format_version": FORMAT_VERSION}
MARKER, TABLE, REPORT = "sweep.json", "results.csv", "report.html"
BESIDE_TABLE = ("results.md", "results.tex", "config.toml", REPORT)


@contextmanager
def opening(out: Path) -> Iterator[None]:
    """Be the only writer of a new or an earlier sweep's folder."""
    with owning(out, MARKER, FORMAT):
        if not _has_marker(out):
            write_json(out / MARKER, HEADER)
        yield


def _has_marker(out: Path) -> bool:
    """A damaged one must not lock away the cells, which have their own version and checksum."""
    try:
        content = json.loads((out / MARKER).read_bytes())
    except FileNotFoundError:
        return False
    except ValueError as error:
        if not (out / "cells").is_dir():
            raise HeadlabError(f"{out / MARKER} is damaged: {error}.") from None
        say(f"{out / MARKER} is damaged, and is written again.")
        return False
    check_format(content, out, FORMAT, FORMAT_VERSION)
    return True


def write_results(out: Path, results: Results, config: str, record: dict[str, Any]) -> None:
    """Write all but the report. Wherever this stops, the folder does not mix two sweeps' files."""
    _set_aside(out, [row["cells"] for row in results.rows])
    with ExitStack() as stack:  # all are written before any is replaced, and the table goes last

        def scratch(name: str) -> Path:
            return stack.enter_context(replacing(out / name))

        results.to_csv(scratch(TABLE))
        write_text(scratch("results.md"), results.to_markdown())
        write_text(scratch("results.tex"), results.to_latex())
        write_text(scratch("config.toml"), config)
        write_json(scratch(MARKER), HEADER | record)
        for name in (*BESIDE_TABLE, TABLE):
            (out / name).unlink(missing_ok=True)


def _set_aside(out: Path, cells: Sequence[str]) -> None:
    """Copy the last sweep's files, if its table has cells that the new one lacks."""
    if not (out / TABLE).exists():
        return
    before = re.findall(rb"cells/\w+\.npz", (out / TABLE).read_bytes())
    if set(before) <= set(" ".join(cells).encode().split()):
        return
    folders = (out / "earlier" / str(number) for number in itertools.count(1))
    aside = next(folder for folder in folders if not (folder / TABLE).exists())
    aside.mkdir(parents=True, exist_ok=True)
    for name in (*BESIDE_TABLE, MARKER, TABLE):
        if (out / name).exists():
            with replacing(aside / name) as scratch:
                shutil.copyfile(out / name, scratch)
    say(f"The tables and report of the last sweep here are now in {aside}.")
