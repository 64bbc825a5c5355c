"""From the runs of several heads on the same episodes to a row of figures for each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from headlab.evaluation.result import ci95
from headlab.stats.intervals import (
    Spread,
    between_seeds,
    holm,
    over_classes,
    over_draws,
    over_images,
)
from headlab.stats.summary import Summary

Row = dict[str, Any]
COVERS = ("episodes", "images", "classes", "seeds")
COLUMNS = (
    *("store", "split", "head", "ways", "shots", "queries", "episodes", "seed"),
    *("accuracy", "ci95", "seconds", "ci95_images", "ci95_classes", "ci95_seeds", "baseline"),
    *("difference", "difference_ci95", *(f"difference_ci95_{kind}" for kind in COVERS[1:])),
    *(f"p_{kind}" for kind in COVERS),
    *("wins", "ties", "losses", "grid", "val_accuracy", "val_ways", "selected", "transductive"),
    *("unbalanced_accuracy", "unbalanced_ci95", "unbalanced_queries"),
    *("support_accuracy", "support_ci95", "auroc", "auroc_ci95", "calibration_error"),
    *("views", "training_seeds", "seed_accuracies", "prepare_seconds", "choices"),
    *("max_ways", "max_shots", "dirichlet", "open_ways", "disjoint", "query_store", "query_split"),
    *("backbone", "pretraining", "store_fingerprint", "cells"),
)


def interval_column(kind: str, of_difference: bool = False) -> str:
    return "difference_" * of_difference + ("ci95" if kind == "episodes" else f"ci95_{kind}")


@dataclass
class Entry:
    """A head that finished. Its runs are fetched when needed, so that few are in memory at once."""

    facts: Row  # the columns that do not follow from `runs`
    runs: Callable[[], list[Summary]]  # one for each training seed
    name: str  # as it was asked for, before any changed defaults
    point: dict[str, str] = field(default_factory=dict)  # the options that its grid varies


class _Pooled:
    """A head's runs, averaged over its training seeds."""

    def __init__(self, entry: Entry) -> None:
        self.runs = entry.runs()
        self.values, self.sums = self.mean("accuracy"), self.mean("class_sums")
        self.by_seed = np.array([run.accuracy.mean() for run in self.runs])

    def mean(self, name: str) -> Any:
        return sum(getattr(run, name) for run in self.runs) / len(self.runs)


def measure(entries: Sequence[Entry], baseline: Entry, disjoint: np.ndarray | None) -> list[Row]:
    """A row for each entry. `disjoint` gives the episodes' classes, if they share no image."""
    reference = _Pooled(baseline)
    counts = reference.runs[0].class_counts

    def spreads(values: np.ndarray, sums: np.ndarray, seeds: Spread) -> dict[str, Spread]:
        return {
            "episodes": over_draws(values),
            "images": Spread() if disjoint is None else over_images(values, disjoint),
            "classes": over_classes(values, sums, counts),
            "seeds": seeds,
        }

    rows = []
    for entry in entries:
        ours = reference if entry is baseline else _Pooled(entry)
        row: Row = dict.fromkeys(COLUMNS) | entry.facts | {"baseline": baseline.facts["head"]}
        for kind, spread in spreads(ours.values, ours.sums, over_draws(ours.by_seed)).items():
            row[interval_column(kind)] = spread.ci95
        row |= _own_figures(ours)
        if entry is not baseline:
            gaps = (ours.values - reference.values).round(9)  # averaging seeds must not split ties
            shares = (100 * np.mean(outcome) for outcome in (gaps > 0, gaps == 0, gaps < 0))
            row |= dict(zip(("wins", "ties", "losses"), shares, strict=True))
            row["difference"] = gaps.mean()
            seeds = between_seeds(ours.by_seed, reference.by_seed)
            for kind, spread in spreads(gaps, (ours.sums - reference.sums).round(6), seeds).items():
                row[interval_column(kind, of_difference=True)] = spread.ci95
                row[f"p_{kind}"] = spread.p_value(row["difference"])
        rows.append(row)
    for column in (f"p_{kind}" for kind in COVERS):
        for row, adjusted in zip(rows, holm([row[column] for row in rows]), strict=True):
            row[column] = adjusted
    return [{column: _plain(value) for column, value in row.items()} for row in rows]


def _own_figures(pooled: _Pooled) -> Row:
    means = ("seconds", "prepare_seconds", "calibration_error")
    figures = {name: round(pooled.mean(name), 4) for name in means}
    figures |= {"accuracy": pooled.values.mean(), "ci95": ci95(pooled.values)}
    figures["choices"] = pooled.runs[0].choices
    if len(auroc := pooled.mean("auroc")):
        figures |= {"auroc": auroc.mean(), "auroc_ci95": ci95(auroc)}
    if len(pooled.runs) > 1:
        each = " ".join(f"{accuracy:.4f}" for accuracy in pooled.by_seed)
        figures |= {"training_seeds": len(pooled.runs), "seed_accuracies": each}
    return figures


def _plain(value: Any) -> Any:
    """A Python value, and None for a figure that does not exist."""
    return None if value != value else value.item() if isinstance(value, np.generic) else value
