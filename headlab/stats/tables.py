"""Rows of figures as tables for people: plain text, Markdown, LaTeX and HTML."""

import html
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tabulate import LATEX_ESCAPE_RULES, tabulate

from headlab.stats.rows import Row, interval_column

MEANINGS = {
    "episodes": "this store's mean, with these images and this training",
    "images": "the mean over new images of these classes",
    "classes": "the mean over new classes like these",
    "seeds": "the mean over trainings, on these episodes",
}
PAIRED = "vs: the paired difference. * marks p < 0.05 after Holm's correction for the other heads."
LATEX = LATEX_ESCAPE_RULES | {"±": r"$\pm$", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    body: list[list[str]]
    legend: list[str]

    def text(self) -> str:
        return f"{self.title}\n{self._grid('simple', str)}"

    def markdown(self) -> str:
        return f"**{escape_markdown(self.title)}**\n\n{self._grid('pipe', escape_markdown)}"

    def latex(self) -> str:
        """A `tabular` for the booktabs package, under comments that say what it shows."""
        comments = "".join(f"% {_one_line(line)}\n" for line in [self.title, *self.legend])
        grid = self._grid("latex_raw", _escape_latex)  # tabulate's own escaping misses some
        for rule in (r"\toprule", r"\midrule", r"\bottomrule"):
            grid = grid.replace(r"\hline", rule, 1)
        return comments + grid

    def html(self) -> str:
        return f"<p><b>{html.escape(self.title)}</b></p>{self._grid('html', str)}"

    def _grid(self, style: str, escape: Callable[[str], str]) -> str:
        cells = [[escape(_one_line(cell)) for cell in row] for row in [self.header, *self.body]]
        aligned = ["left"] + ["right"] * (len(self.header) - 1)
        return tabulate(cells[1:], cells[0], style, disable_numparse=True, colalign=aligned)


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", _one_line(text))


def _escape_latex(text: str) -> str:
    return re.sub(r"(?<!\S)-(?=\d)", "$-$", "".join(LATEX.get(letter, letter) for letter in text))


def _one_line(text: str) -> str:
    return " ".join(text.splitlines())


def covered(rows: Sequence[Row], of_difference: bool = False) -> list[str]:
    """The kinds of interval to show: over episodes or images, and the others that rows have."""
    columns = {kind: interval_column(kind, of_difference) for kind in ("classes", "seeds")}
    had = [kind for kind, name in columns.items() if any(row[name] is not None for row in rows)]
    return ["images" if rows[0]["disjoint"] else "episodes", *had]


def is_found(row: Row, kind: str) -> bool:
    """Whether a difference stands, after the correction for many comparisons."""
    return row[f"p_{kind}"] is not None and row[f"p_{kind}"] < 0.05


def table_of(title: str, rows: Sequence[Row]) -> Table:
    """The columns that these rows have figures for."""
    columns: list[tuple[str, list[str], str]] = []

    def add(heading: str, cell: Callable[[Row], str], legend: str = "") -> None:
        if any(cells := [cell(row) for row in rows]):
            columns.append((heading, cells, legend))

    def add_estimate(heading: str, column: str) -> None:
        """The first interval stands beside the figure, and each other in a column of its own."""
        for place, kind in enumerate(covered(rows, column == "difference")):
            cells = [_estimate(row, column, kind, with_mean=not place) for row in rows]
            meaning = f"± {kind}: 95% interval for {MEANINGS[kind]}."
            columns.append((f"± {kind}" if place else f"{heading} ± {kind}", cells, meaning))

    add("head", lambda row: row["head"] + " (transductive)" * row["transductive"])
    add_estimate("accuracy", "accuracy")
    if len(rows) > 1:
        baseline = rows[0]["baseline"]
        add_estimate(f"vs {baseline if len(baseline) <= 12 else 'baseline'}", "difference")
    add(
        "won/lost",
        lambda row: "" if row["wins"] is None else f"{row['wins']:.0f}/{row['losses']:.0f}",
        "won/lost: percent of episodes, against the baseline; the rest are ties.",
    )
    add(
        "validation",
        lambda row: "selected " * row["selected"] + _number(row["val_accuracy"]),
        "validation: accuracy on the validation classes, which alone selects a grid's winner.",
    )
    add(
        "unbalanced",
        lambda row: _with_interval(row["unbalanced_accuracy"], row["unbalanced_ci95"]),
        "unbalanced: accuracy when the queries' classes come in Dirichlet(2) proportions.",
    )
    add(
        "support",
        lambda row: _with_interval(row["support_accuracy"], row["support_ci95"]),
        "support: accuracy on the support images themselves.",
    )
    add(
        "AUROC",
        lambda row: _with_interval(row["auroc"], row["auroc_ci95"]),
        "AUROC: how well the top score tells known classes from open-set ones.",
    )
    add("seconds", lambda row: _number(row["seconds"]))
    header, cells, legend = zip(*columns, strict=True)
    body = [list(row) for row in zip(*cells, strict=True)]
    lines = dict.fromkeys(filter(None, [*legend, PAIRED * (len(rows) > 1)]))
    return Table(title, list(header), body, list(lines))


def _number(value: float | None, form: str = ".2f") -> str:
    return "" if value is None else format(value, form)


def _with_interval(mean: float | None, half_width: float | None) -> str:
    return " ± ".join(filter(None, map(_number, (mean, half_width))))


def _estimate(row: Row, column: str, kind: str, with_mean: bool) -> str:
    paired = column == "difference"
    if row[column] is None:
        return "baseline" * with_mean
    mean = _number(row[column], "+.2f" if paired else ".2f") * with_mean
    half_width = _number(row[interval_column(kind, paired)])
    return "* " * (paired and is_found(row, kind)) + " ± ".join(filter(None, [mean, half_width]))
