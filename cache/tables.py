"""CSV files: read as spreadsheets save them, and written so that text cannot become a formula."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import eq
from pathlib import Path
from typing import Any

from cache.errors import HeadlabError, listing
from cache.files import replacing

DELIMITERS = "\t;,|"  # a tie goes to the earlier, as commas are also decimal marks
END = "\0"  # a last row of our own, which a quote that is left open swallows with all the rest
FORMULA = re.compile(r"'*\s*[=+\-@]|[\t\r]")
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
HEADINGS = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image", "photo"),
    "label": ("label", "classname", "class", "category", "target"),
    "split": ("split", "set", "subset", "partition"),
    "group": ("group", "groupid"),
    "id": ("id", "itemid", "imageid"),
}

Row = tuple[int, list[str]]  # a line number, and that line's cells


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Write UTF-8 in one step. Text that a spreadsheet would run gets a leading apostrophe."""
    with (
        replacing(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_inert, header))
        writer.writerows(map(_inert, row) for row in rows)


def _inert(cell: object) -> object:
    text = "" if cell is None else str(cell)
    is_text = not hasattr(cell, "__float__") and not NUMBER.fullmatch(text)
    return f"'{text}" if is_text and FORMULA.match(text) else text


def read_text(path: Path) -> str:
    """A file that a person saved: UTF-8, UTF-16 or Windows' own encoding."""
    from bs4 import UnicodeDammit

    try:
        content = path.read_bytes()
    except OSError as error:
        raise HeadlabError(f"Cannot read {path}: {error.strerror}.") from None
    text = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    if "\0" in text:
        raise HeadlabError(f"{path} is not a text file. Save it as CSV UTF-8.")
    return text


def _rows(path: Path) -> Iterator[Row]:
    """The rows that hold anything."""
    text = read_text(path)
    line = 0
    try:
        delimiter = max(DELIMITERS, key=lambda delimiter: _regularity(text, delimiter))
        reader = _reader(f"{text}\n{END}", delimiter)
        for cells in reader:
            if cells == [END]:
                return
            if cells and cells[-1].endswith(END):
                raise csv.Error("a quotation mark is never closed")
            line = reader.line_num
            if any(map(_plain, cells)):
                yield line, cells
    except csv.Error as error:
        raise HeadlabError(f"{path} is not a CSV file from line {line + 1}: {error}.") from None


def _reader(text: str, delimiter: str) -> Any:
    # StringIO would take four bytes a character, which tells for a table of features.
    lines = io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8", newline="")
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _regularity(text: str, delimiter: str) -> int:
    """How many of the first rows have one and the same number of cells, two or more."""
    widths = Counter(len(row) for row in islice(_reader(text[:100_000], delimiter), 50))
    return max((count for width, count in widths.items() if width > 1), default=0)


def _plain(cell: str) -> str:
    cell = cell.strip().strip("\u200b\ufeff")
    if cell.startswith("'") and FORMULA.match(cell, 1):
        cell = cell[1:]
    return unicodedata.normalize("NFC", cell)


@dataclass(frozen=True)
class Table:
    header: list[str]
    columns: dict[str, int]  # the position of each of the HEADINGS that the header has
    rows: Iterator[Row]  # each as wide as the header, with the cells of those columns trimmed


def read_csv(path: Path, required: Sequence[str]) -> Table:
    """The table under the first row that names the `required` HEADINGS; a title may precede it."""
    rows = _rows(path)
    seen = []
    for _, cells in islice(rows, 20):
        header = [_plain(cell) for cell in cells]
        columns = _columns(header, path)
        if set(required) <= set(columns):
            return Table(header, columns, _body(rows, header, columns, path))
        seen.append(header)
    raise HeadlabError(
        f"{path} needs a header row that names the columns {listing(required)}. "
        + (f"Its first row is: {listing(seen[0])}." if seen else "It is empty.")
    )


def read_column(path: Path, heading: str) -> Table:
    """A table with that one of the HEADINGS, or else a bare list of its values."""
    rows = [(line, [_plain(cell) for cell in cells]) for line, cells in _rows(path)]
    if any(heading in _columns(cells, path) for _, cells in rows[:1]) or any(
        any(cells[1:]) for _, cells in rows
    ):
        return read_csv(path, (heading,))
    return Table([heading], {heading: 0}, iter(rows))


def _columns(header: list[str], path: Path) -> dict[str, int]:
    keys = [re.sub(r"[\W_]", "", cell.casefold()).removesuffix("s") for cell in header]
    columns = {}
    for name, spellings in HEADINGS.items():
        for key in (spelling.removesuffix("s") for spelling in spellings):
            if keys.count(key) > 1:
                raise HeadlabError(f"{path} has two columns named {header[keys.index(key)]!r}.")
            if key in keys:
                columns[name] = keys.index(key)
                break
    return columns


def _body(
    rows: Iterator[Row], header: list[str], columns: dict[str, int], path: Path
) -> Iterator[Row]:
    width = len(header)
    for line, cells in rows:
        if any(map(_plain, cells[width:])):
            raise HeadlabError(
                f"Line {line} of {path} has {len(cells)} cells, but its header has {width}. "
                "Put quotes around any text that holds a comma."
            )
        cells = cells[:width] + [""] * (width - len(cells))
        if width > 1 and all(map(eq, map(_plain, cells), header)):
            continue  # files that were joined repeat the header
        for at in columns.values():
            cells[at] = _plain(cells[at])
        yield line, cells
