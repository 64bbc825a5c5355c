"""The report's charts, from comparisons."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from cache.options import parse_scalar
from headlab.report.svg import Figure, Scale, Series, colour, line_chart, shortened
from headlab.stats.results import Comparison
from headlab.stats.rows import Row, interval_column
from headlab.stats.summary import Summary
from headlab.stats.tables import covered, is_found

MAX_DIFFERENCES = 40
MAX_POINTS = 200
LEAST_IN_A_BIN = 30
ROW_HEIGHT, LETTER_WIDTH = 26, 7.3
SCORE = "accuracy, %"
Styles = Callable[[Row], str]


def family(row: Row) -> str:
    """A grid's winner goes by its grid's name, since it may differ from setting to setting."""
    return f"best of {row['grid']}" if row["selected"] else row["head"]


def differences(ranked: Sequence[Row]) -> Figure | None:
    """Each head's lead over the baseline, with a bar for each kind of interval."""
    rows = [row for row in ranked if row["difference"] is not None][:MAX_DIFFERENCES]
    if not rows:
        return None
    kinds, bottom = covered(rows, of_difference=True), ROW_HEIGHT * len(rows) + 8
    figure = Figure(f"Paired difference from {rows[0]['baseline']}", 920, bottom + 40)
    figure.legend = [(f"bar {kind}", f"95% over {kind}") for kind in kinds]
    figure.legend += [("found", "p < 0.05 by every interval shown, after Holm's correction")]
    bars = [
        (place, kind, row["difference"] - half, row["difference"] + half)
        for place, row in enumerate(rows)
        for kind in reversed(kinds)
        if (half := row[interval_column(kind, of_difference=True)]) is not None
    ]
    labels = [shortened(row["head"], 56) for row in rows]
    left = LETTER_WIDTH * max(map(len, labels)) + 20
    ends = [0, *(row["difference"] for row in rows), *(end for bar in bars for end in bar[2:])]
    across = Scale.around(ends, (left, figure.width - 14))
    for value, label in across.ticks():
        at = across(value)
        figure.add("line", "rule" if value else "zero", x1=at, x2=at, y1=0, y2=bottom)
        figure.add("text", "middle", "+" * (value > 0) + label, x=at, y=bottom + 16)
    figure.add("text", "middle", "points of accuracy", x=(left + figure.width) / 2, y=bottom + 34)
    for place, kind, low, high in bars:
        y = ROW_HEIGHT * place + 16 + 8 * (kind == "seeds")
        figure.add("line", f"bar {kind}", x1=across(low), x2=across(high), y1=y, y2=y)
    for place, (row, label) in enumerate(zip(rows, labels, strict=True)):
        y, gap = ROW_HEIGHT * place + 16, row["difference"]
        findings = {is_found(row, kind) for kind in kinds if row[f"p_{kind}"] is not None}
        figure.add("text", "end name", label, row["head"], x=left - 12, y=y + 4)
        style, tooltip = "mean" + " found" * (findings == {True}), f"{row['head']}: {gap:+.2f}"
        figure.add("circle", style, tooltip=tooltip, cx=across(gap), cy=y, r=4)
    return figure


def calibration(runs: Sequence[tuple[Row, Summary]], styles: Styles) -> Figure | None:
    series = [Series("calibrated", "ideal", [(0, 0, None), (100, 100, None)])]
    for row, run in runs:
        bins = [counts for counts in run.calibration.T if counts[0] >= LEAST_IN_A_BIN]
        if points := [(100 * sure / n, 100 * right / n, None) for n, sure, right in bins]:
            name = f"{row['head']} (error {row['calibration_error']:.1f})"
            series.append(Series(name, styles(row), points))
    return line_chart("Calibration", series, "confidence, %", SCORE) if series[1:] else None


def trends(finalists: Sequence[Row], styles: Styles) -> Iterator[Figure]:
    """Accuracy against shots at each number of ways, and the other way round."""
    for varied, held in (("shots", "ways"), ("ways", "shots")):
        panels = defaultdict(list)
        for row in finalists:
            panels[row["store"], row[held]].append(row)
        for (store, level), rows in panels.items():
            steps = sorted({row[varied] for row in rows})
            lines = defaultdict(list)
            for row in sorted(rows, key=lambda row: row[varied]):
                point = steps.index(row[varied]), row["accuracy"], row["ci95"]
                lines[family(row), styles(row)].append(point)
            if len(steps) > 1:
                series = [Series(*named, points) for named, points in lines.items()]
                title = f"By {varied}, {level}-{held[:-1]} · {store}"
                yield line_chart(title, series, varied, SCORE, [*map(str, steps)])


def swept_options(comparison: Comparison) -> Iterator[Figure]:
    """Accuracy against each option of each grid, with the other options as in its winner."""
    grids = defaultdict(list)
    for entry, row in zip(comparison.entries, comparison.rows, strict=True):
        if row["grid"]:
            grids[row["grid"]].append((entry.point, row))
    for grid, cells in grids.items():
        centre = next((point for point, row in cells if row["selected"]), cells[0][0])
        for key in centre:
            line = {at[key]: row for at, row in cells if at | {key: centre[key]} == centre}
            held = "".join(f", at {name}={value}" for name, value in centre.items() if name != key)
            yield from _against_option(grid + held, key, line)


def _against_option(title: str, key: str, line: Mapping[str, Row]) -> Iterator[Figure]:
    """The two splits get a chart each, since their gap would dwarf the option's effect."""
    numeric = all(isinstance(parse_scalar(value), int | float) for value in line)
    steps = sorted(line, key=parse_scalar) if numeric else list(line)
    rows = [line[step] for step in steps]
    judged = [(x, row["val_accuracy"], None) for x, row in enumerate(rows) if row["val_ways"]]
    scored = [(x, row["accuracy"], row["ci95"]) for x, row in enumerate(rows)]
    if judged:
        yield line_chart(f"{title}: validation", [Series("", colour(1), judged)], key, SCORE, steps)
    title += f": {rows[0]['split']}"
    yield line_chart(title, [Series("", colour(0), scored)], key, SCORE, steps)


def training(name: str, curves: Sequence[Sequence[Mapping[str, Any]]]) -> Iterator[Figure]:
    """The loss and the validation accuracy, with a line for each training seed."""
    for measure, label in (("loss", "training loss"), ("val_accuracy", "validation accuracy")):
        series = []
        for number, curve in enumerate(curves):
            points = [
                (point.get("step", place), point[measure], None)
                for place, point in enumerate(curve)
                if isinstance(point.get(measure), int | float) and math.isfinite(point[measure])
            ]
            if points:
                thinned = points[:: math.ceil(len(points) / MAX_POINTS)]
                which = f"training {number + 1}" * (len(curves) > 1)
                series.append(Series(which, colour(number), thinned))
        if series:
            yield line_chart(f"{name}: {label}", series, "step", label)
