"""Gathering what the report shows, and filling its template."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cache.files import write_text
from headlab.report import figures
from headlab.report.scene import Scene
from headlab.report.svg import COLOURS, Figure, colour
from headlab.stats.results import Comparison, Results
from headlab.stats.rows import Entry, Row
from headlab.stats.summary import Summary
from headlab.stats.tables import table_of

MAX_CLASSES = 20
MAX_FINALISTS = 2 * COLOURS  # in solid lines, then in dashed ones


def write_report(
    path: Path,
    results: Results,
    scenes: Mapping[Comparison, Scene],
    config: str,
    record: Mapping[str, Any],
) -> None:
    """`record` is the content of sweep.json, and `scenes` has the comparisons to picture."""
    import jinja2

    comparisons = [one for one in results.comparisons if one.entries]
    finalists = [row for one in comparisons for _, row in _finalists(one)]
    families = sorted(set(map(figures.family, finalists)))

    def style(row: Row) -> str:
        number = families.index(figures.family(row))
        return colour(number) + " dashed" * (number >= COLOURS)

    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    page = templates.get_template("page.html.jinja").render(
        results=results,
        sections=[_section(one, scenes.get(one), style) for one in comparisons],
        trends=list(figures.trends(finalists, style)),
        stores={name: _provenance(store) for name, store in record["stores"].items()},
        backbone_curves=list(_backbone_curves(record["stores"])),
        config=config,
        record=record,
    )
    write_text(path, page)


def _lost(row: Row) -> bool:
    return row["val_accuracy"] is not None and not row["selected"]


def _finalists(comparison: Comparison) -> list[tuple[Entry, Row]]:
    """The heads that get pictures, best first: all but a grid's losers."""
    pairs = zip(comparison.entries, comparison.rows, strict=True)
    standing = [(entry, row) for entry, row in pairs if not _lost(row)]
    return sorted(standing, key=lambda pair: -pair[1]["accuracy"])[:MAX_FINALISTS]


def _section(comparison: Comparison, scene: Scene | None, style: figures.Styles) -> dict[str, Any]:
    ranked = sorted(comparison.rows, key=lambda row: -row["accuracy"])
    runs, curves = [], list[Figure]()
    for entry, row in _finalists(comparison):
        seeds = entry.runs()
        curves += figures.training(row["head"], [run.training_curve for run in seeds])
        runs.append((row, replace(seeds[0], accuracy=np.empty(0))))  # long runs would add up
    # The best two beside the baseline, or beside the third where the baseline is one of them.
    pictured = runs[:2] + sorted(runs[2:], key=lambda pair: pair[0]["difference"] is not None)[:1]
    answers = [(row["head"], run.first_predictions) for row, run in pictured]
    names = comparison.class_names
    return {
        "heading": comparison.heading,
        "table": table_of("", ranked),
        "losers": list(map(_lost, ranked)),
        "differences": figures.differences(ranked),
        "options": list(figures.swept_options(comparison)),
        "curves": curves,
        "scene": list(scene.figures(answers)) if scene else [],
        "heads": [row["head"] for row, _ in runs[:COLOURS]],
        "classes": _by_class(names, [run for _, run in runs[:COLOURS]]),
        "class_count": len(names),
        "confusions": runs[0][1].mistakes(names),
        "calibration": figures.calibration(runs, style),
    }


def _by_class(names: Sequence[str], runs: Sequence[Summary]) -> list[tuple[str, list[float]]]:
    """The classes that are hardest for the first head, with each head's accuracy on them."""
    asked = runs[0].by_class[1]
    met = np.flatnonzero(asked)
    accuracy = np.array([100 * run.by_class[0, met] / asked[met] for run in runs]).T
    hardest = np.argsort(accuracy[:, 0], kind="stable")[:MAX_CLASSES]
    return [(names[met[place]], accuracy[place].tolist()) for place in hardest]


def _provenance(store: Mapping[str, Any]) -> dict[str, Any]:
    origin = store["provenance"]
    sizes = (
        f"{name}: {split['items']:,} images in {split['classes']:,} classes"
        for name, split in store["splits"].items()
    )
    notes = {key: value for key, value in origin["notes"].items() if key != "training_curve"}
    return {
        "backbone": origin["backbone"],
        "pre-trained on": origin["pretraining"],
        "splits": "; ".join(sizes),
        "features": f"{store['dim']} dimensions, {store['views'] - 1} augmented views",
        **{key: _in_words(value) for key, value in (origin["settings"] | notes).items()},
        "store fingerprint": store["fingerprint"],
        "backbone fingerprint": origin["backbone_fingerprint"],
        "content fingerprint": origin["content_fingerprint"],
    }


def _in_words(value: Any) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{key}: {entry}" for key, entry in value.items())
    return str(value)


def _backbone_curves(stores: Mapping[str, Any]) -> Iterator[Figure]:
    for name, store in stores.items():
        curve = store["provenance"]["notes"].get("training_curve")
        yield from figures.training(name, [curve or []])
