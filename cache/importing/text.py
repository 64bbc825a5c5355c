"""Features and labels that come as text."""

import re
from collections import Counter
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from cache.errors import HeadlabError, listing
from cache.progress import say
from cache.tables import Table, read_column, read_csv, read_text

# 0,125 and 1,25 are fractions, whereas 1,250 may be a whole number.
DECIMAL_COMMA = re.compile(r"(?<!\d)0?,|,(?!\d{3}(?![\de]))", re.IGNORECASE)
NUMERIC = re.compile(r"\W*(\d[\W\de]*|nan|inf)", re.IGNORECASE)  # meant as a number, if not one
PLAIN_SIGNS = str.maketrans(",\N{MINUS SIGN}", ".-")
LABEL_HEADINGS = ("label", "labels", "class_name", "targets", "y")


def read_feature_table(path: Path, labelled: bool = True) -> dict[str, Any]:
    """Each named column of numbers that is not a label, split, id, path or group is a dimension."""
    table = read_csv(path, ("label",)) if labelled else _with_header(read_csv(path, ()))
    numbers = _Numbers(table, path)
    texts: dict[str, Any] = {name: [] for name in table.columns}
    for line, cells in table.rows:
        numbers.add(line, cells)
        for name, at in table.columns.items():
            texts[name].append(cells[at])
    features = numbers.finished()
    if len(features) > 2 and np.allclose(features[-1], features[:-1].sum(0), atol=0):
        raise HeadlabError(f"The last row of {path} is the total of the rows above it. Remove it.")
    headings = [table.header[at] for at in numbers.dims]
    odd = _bookkeeping(features, headings, texts.get("label", [""] * len(features)))
    if left_out := [*numbers.words, *(numbers.dims[at] for at in odd)]:
        names = listing(table.header[at] for at in left_out)
        say(f"These columns of {path} are text or numbering, and are left out: {names}.")
    return texts | {
        "features": np.delete(features, odd, axis=1),
        "dimension_names": np.array(table.header)[np.delete(numbers.dims, odd)],
    }


def _with_header(table: Table) -> Table:
    """np.savetxt writes none, and pandas names the columns 0, 1, 2 and so on."""
    numbered = [str(at) for at in range(len(table.header))]
    if table.header == numbered or not all(map(_is_number, table.header)):
        return table
    return Table([f"column {at}" for at in numbered], {}, chain([(1, table.header)], table.rows))


class _Numbers:
    """A table's numbers, row by row. The first row tells which columns hold words instead."""

    def __init__(self, table: Table, path: Path) -> None:
        self._header, self._path, known = table.header, path, table.columns.values()
        self.dims = [at for at, name in enumerate(table.header) if name and at not in known]
        self.words: list[int] = []
        self._vectors: list[np.ndarray] = []
        self._point = self._comma = self._decimal_comma = False

    def add(self, line: int, cells: list[str]) -> None:
        if not self._vectors:
            self._first = line, cells
            self.words = [at for at in self.dims if not NUMERIC.fullmatch(cells[at])]
            self.dims = sorted(set(self.dims) - set(self.words))
        for at in self.words:
            if _is_number(cells[at]):
                raise self._no_number(*self._first, at)
        numbers = [cells[at] for at in self.dims]
        joined = "\0".join(numbers)
        self._point |= "." in joined
        if "," in joined or not joined.isascii():
            self._comma |= "," in joined
            self._decimal_comma = self._decimal_comma or bool(DECIMAL_COMMA.search(joined))
            numbers = joined.translate(PLAIN_SIGNS).split("\0")
        try:
            self._vectors.append(np.array(numbers, np.float64))
        except ValueError:
            at = next(at for at in self.dims if not _is_number(cells[at]))
            raise self._no_number(line, cells, at) from None

    def finished(self) -> np.ndarray:
        if not self.dims or not self._vectors:
            raise HeadlabError(f"{self._path} has no features: no named column holds numbers.")
        if self._comma and (self._point or not self._decimal_comma):
            raise HeadlabError(
                f"A comma in the numbers of {self._path} may be a decimal mark or set off "
                "thousands. Save them with one kind of decimal mark and no other."
            )
        return np.array(self._vectors)

    def _no_number(self, line: int, cells: list[str], at: int) -> HeadlabError:
        return HeadlabError(
            f"Line {line} of {self._path} has {cells[at]!r} for {self._header[at]!r}, "
            "which is no number."
        )


def _is_number(text: str) -> bool:
    try:
        float(text.translate(PLAIN_SIGNS))
    except ValueError:
        return False
    return True


def _bookkeeping(features: np.ndarray, headings: list[str], labels: list[str]) -> list[int]:
    """Among mostly fractional columns, the whole numbers that name each row or each class.

    Beside a series such as f0, f1, ... that is also any outside it, such as a fold or a width.
    """
    whole = np.flatnonzero((features == features.round()).all(0)).tolist()
    if 2 * len(whole) >= features.shape[1]:
        return []
    stems = [re.sub(r"\d+", "0", heading) for heading in headings]
    series = Counter(stems)
    numbered = sum(series[stem] > 1 for stem in stems) > len(stems) / 2
    classes, found = len(set(labels)), []
    for at in whole:
        column = features[:, at].tolist()
        pairs, distinct = len(set(zip(column, labels, strict=True))), len(set(column))
        stray = numbered and series[stems[at]] == 1
        if stray or distinct == len(labels) > 1 or distinct == pairs == classes > 1:
            found.append(at)
    return found


def read_label_table(path: Path) -> dict[str, Any]:
    table = read_column(path, "label")
    rows = [cells for _, cells in table.rows]
    return {name: [cells[at] for cells in rows] for name, at in table.columns.items()}


def read_label_lines(path: Path) -> dict[str, Any]:
    lines = [line.strip() for line in read_text(path).strip().splitlines()]
    return {"label": lines[1:] if lines and lines[0].lower() in LABEL_HEADINGS else lines}
