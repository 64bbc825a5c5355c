"""Finished comparisons, and the forms that they can be had in."""

import html
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cache.errors import unknown
from cache.tables import write_csv
from headlab.stats.rows import COLUMNS, Entry, Row, measure
from headlab.stats.tables import Table, escape_markdown, table_of

if TYPE_CHECKING:
    import pandas


class Heading(NamedTuple):
    place: str
    setting: str
    details: str

    def __str__(self) -> str:
        return f"{self.place}: {self.setting}, {self.details}"


class Results:
    """One or more comparisons. Printing it, or ending a notebook's cell on it, shows the tables."""

    comparisons: Sequence["Comparison"]

    @property
    def rows(self) -> list[Row]:
        """A dictionary for each head and setting, with the columns of results.csv."""
        return [row for comparison in self.comparisons for row in comparison.rows]

    @property
    def failures(self) -> list[str]:
        return [text for comparison in self.comparisons for text in comparison.failed]

    def to_frame(self) -> "pandas.DataFrame":
        return _frame(self.rows, columns=COLUMNS)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        write_csv(Path(path), COLUMNS, (row.values() for row in self.rows))

    def to_markdown(self) -> str:
        notes = "".join(f"- {escape_markdown(line)}\n" for line in self.footnotes)
        return "\n\n".join([*(table.markdown() for table in self._tables), notes])

    def to_latex(self) -> str:
        """A `tabular` for each comparison. It needs the booktabs package."""
        return "\n\n".join(table.latex() for table in self._tables) + "\n"

    def text(self, footnotes: Sequence[str]) -> str:
        return "\n\n".join([*(table.text() for table in self._tables), "\n".join(footnotes)])

    def __repr__(self) -> str:
        return self.text(self.footnotes)

    def _repr_html_(self) -> str:
        notes = "<br>".join(map(html.escape, self.footnotes))
        return "".join(table.html() for table in self._tables) + f"<p><small>{notes}</small></p>"

    @property
    def legend(self) -> list[str]:
        """What the columns mean."""
        return list(dict.fromkeys(line for table in self._tables for line in table.legend))

    @property
    def remarks(self) -> list[str]:
        """What was left out, or done otherwise than asked."""
        return list(dict.fromkeys(line for one in self.comparisons for line in one.notes))

    @property
    def footnotes(self) -> list[str]:
        return [*self.legend, *self.remarks, *self.failures]

    @property
    def _tables(self) -> list[Table]:
        return [one.table for one in self.comparisons if one.entries]


@dataclass(repr=False, eq=False)
class Comparison(Results):
    """Several heads on the same episodes, each set against one of them."""

    heading: Heading
    entries: list[Entry]
    class_names: Sequence[str]
    baseline: str | None = None  # a head's or a grid's SPEC; by default the first
    disjoint: np.ndarray | None = None  # the episodes' classes, where they share no image
    notes: Sequence[str] = ()
    failed: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.comparisons = [self]

    @cached_property
    def rows(self) -> list[Row]:
        if not self.entries:
            return []
        first = self.entries[0]
        baseline = self._find(self.baseline or first.facts["grid"] or first.name)
        return measure(self.entries, baseline, self.disjoint)

    @cached_property
    def table(self) -> Table:
        return table_of(str(self.heading), self.rows)

    def against(self, baseline: str) -> "Comparison":
        """The same runs, with differences from another head, or from a grid's winner."""
        self._find(baseline)
        return replace(self, baseline=baseline)

    def __getitem__(self, head: str) -> Row:
        """The row of a head, or of a grid's winner."""
        wanted = self._find(head)
        return next(row for row, one in zip(self.rows, self.entries, strict=True) if one is wanted)

    def per_episode(self, head: str) -> np.ndarray:
        """Each episode's accuracy, averaged over training seeds."""
        return np.mean([run.accuracy for run in self._find(head).runs()], axis=0)

    def by_class(self) -> "pandas.DataFrame":
        """Accuracy in percent, with a row for each class and a column for each head."""
        counts = {one.facts["head"]: one.runs()[0].by_class for one in self.entries}
        right, asked = (
            _frame({head: pair[side] for head, pair in counts.items()}, index=self.class_names)
            for side in (0, 1)
        )
        return 100 * right / asked

    def confusions(self, head: str) -> "pandas.DataFrame":
        """The commonest mistakes. `percent` is of the queries for which that mistake was open."""
        rows = self._find(head).runs()[0].mistakes(self.class_names)
        return _frame(rows, columns=["class", "taken_for", "times", "percent"])

    def calibration(self, head: str) -> "pandas.DataFrame":
        """Mean confidence and accuracy in each bin. Empty where scores are mere ranks."""
        bins = self._find(head).runs()[0].calibration.T
        rows = [(int(n), 100 * sure / n, 100 * right / n) for n, sure, right in bins if n]
        return _frame(rows, columns=["queries", "confidence", "accuracy"])

    def _find(self, name: str) -> Entry:
        named = [one for one in self.entries if name in (one.name, one.facts["head"])]
        grid = [one for one in self.entries if name == one.facts["grid"]]
        winners = [one for one in grid if one.facts["selected"]]
        if not (found := named + winners + grid):
            raise unknown("head", str(name), (one.facts["head"] for one in self.entries))
        return found[0]


def _frame(data: Any, **axes: Any) -> "pandas.DataFrame":
    import pandas

    return pandas.DataFrame(data, **axes)
