"""Small charts as lists of SVG elements. Loading matplotlib would take longer than many sweeps."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

COLOURS = 10  # the style sheet's c0 to c9
Pair = tuple[float, float]


class Element(NamedTuple):
    tag: str
    attributes: dict[str, Any]
    text: str = ""
    tooltip: str = ""


@dataclass
class Figure:
    title: str
    width: int = 440
    height: int = 250
    elements: list[Element] = field(default_factory=list)
    legend: list[tuple[str, str]] = field(default_factory=list)  # a style, and what it stands for

    def add(self, tag: str, style: str, text: str = "", tooltip: str = "", **where: Any) -> None:
        short = {key: round(at, 1) if isinstance(at, float) else at for key, at in where.items()}
        self.elements.append(Element(tag, {"class": style} | short, text, tooltip))


@dataclass(frozen=True)
class Scale:
    """From values to pixels."""

    values: Pair
    pixels: Pair

    @classmethod
    def around(cls, values: Any, pixels: Pair) -> "Scale":
        low, high = min(values), max(values)
        room = 0.06 * (high - low) if high - low > 1e-6 else 1.0
        return cls((low - room, high + room), pixels)

    def __call__(self, value: float) -> float:
        (low, high), (start, end) = self.values, self.pixels
        return float(start + (end - start) * (value - low) / (high - low))

    def ticks(self) -> list[tuple[float, str]]:
        """Round values, at most about seven."""
        low, high = self.values
        least = (high - low) / 7
        unit = 10 ** math.floor(math.log10(least))
        step = next(unit * times for times in (1, 2, 5, 10, 20) if unit * times >= least)
        counts = range(math.ceil(low / step), math.floor(high / step) + 1)
        return [(count * step, f"{count * step:,.8g}") for count in counts]


class Series(NamedTuple):
    name: str
    style: str
    points: Sequence[tuple[float, float, float | None]]  # x, y, and the half-width of y's interval


def colour(number: int) -> str:
    return f"c{number % COLOURS}"


def points_text(points: Iterable[Pair]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)


def shortened(text: str, most: int) -> str:
    """Cut in the middle, since SPECs differ at either end."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - (most + 1) // 2 :]}"


def line_chart(
    title: str, series: Sequence[Series], x_label: str, y_label: str, steps: Sequence[str] = ()
) -> Figure:
    """With `steps`, each x is a position among those names."""
    figure = Figure(title, legend=[(line.style, line.name) for line in series if line.name])
    left, right, top, bottom = 50, figure.width - 14, 10, figure.height - 40
    every = [point for line in series for point in line.points]
    across = Scale.around([x for x, _, _ in every], (left, right))
    ends = [y + side * (half or 0) for _, y, half in every for side in (-1, 1)]
    up = Scale.around(ends, (bottom, top))
    for value, label in up.ticks():
        figure.add("line", "rule", x1=left, x2=right, y1=up(value), y2=up(value))
        figure.add("text", "end", label, x=left - 6, y=up(value) + 4)
    named = list(enumerate(steps))[:: math.ceil(len(steps) / 10) or 1]
    for value, label in named or across.ticks():
        figure.add("text", "middle", shortened(label, 12), x=across(value), y=bottom + 16)
    figure.add("text", "middle", x_label, x=(left + right) / 2, y=bottom + 34)
    figure.add("text", "middle", y_label, transform=f"translate(10 {bottom // 2}) rotate(-90)")
    for name, style, points in series:
        path = points_text((across(x), up(y)) for x, y, _ in points)
        figure.add("polyline", f"line {style}", tooltip=name, points=path)
        for x, y, half in points if len(points) <= 30 else ():
            at = across(x)
            if half:
                low, high = up(y - half), up(y + half)
                figure.add("line", f"whisker {style}", x1=at, x2=at, y1=low, y2=high)
            figure.add("circle", f"dot {style}", tooltip=f"{y:.2f} {name}", cx=at, cy=up(y), r=3)
    return figure
