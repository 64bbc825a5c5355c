"""Shot-Free's lifelong setting: classes arrive over time, and all that have come are told apart.

Only classes that the backbone never met arrive, and only their other images are scored. Base
classes are not scored, since the backbone or the metric has been trained on all their images.
"""

import re
import shutil
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, get_args

import numpy as np
import torch
from scipy.special import stdtrit

from backbone.data.options import DataOptions
from cache.devices import choose_device
from cache.draws.sampler import Draw
from cache.errors import HeadlabError
from cache.files import claimable, owning, read_versioned, write_json
from cache.fingerprints import fingerprint
from cache.progress import progress
from cache.tables import write_csv
from headlab.contract.head import Setting
from headlab.contract.spec import as_head
from headlab.episodes.features import Features, load
from headlab.episodes.sampling import Episodes, sample_episodes
from headlab.evaluation.preparing import check, prepare
from headlab.evaluation.result import ci95
from headlab.heads.shot_free import ShotFree
from headlab.metatraining.options import LifelongOptions
from headlab.shotfree.solving import Fit, learn_classes, span
from headlab.stats.tables import Table

if TYPE_CHECKING:
    from headlab.workflows.growing import GrowingBackbone

FORMAT, FORMAT_VERSION, MARKER = "headlab lifelong run", 1, "lifelong.json"
RESULTS = "lifelong.csv"
RUNS_ON_A_STORE, USUAL_CLASSES = 100, 40
NUMBERS_AT_ONCE = 2**24
GROUPS = ("old", "new", "all")
BACKBONE_OPTIONS = ("image_size", "steps", "learning_rate", "replay")
READING = DataOptions()

# For some runs: what has learned, how many classes there are, and [runs, queries] answers.
Answers = tuple[str, int, np.ndarray]


def lifelong(
    source: str, out: Path, options: LifelongOptions, reading: DataOptions = READING
) -> str:
    """Run it on a store, or on image data with `options.backbone`, and return the table."""
    device, head = choose_device(options.device), as_head(options.head)
    if not isinstance(head, ShotFree):
        raise HeadlabError(f"lifelong runs shot-free, with any options, and not {head.label}.")
    if options.backbone and head.origin:
        raise HeadlabError("A saved head's metric does not fit a backbone that goes on training.")
    features, growing = _open(source, options, reading)
    runs = options.runs or (1 if growing else RUNS_ON_A_STORE)
    classes = options.classes or max(2, min(len(features.class_names), USUAL_CLASSES))
    episodes = sample_episodes(
        features, classes, options.shots, options.queries, runs, options.seed
    )
    check(head, episodes)
    settings = {k: v for k, v in asdict(options).items() if k not in ("device", "overwrite")}
    made_from = growing.fingerprint if growing else features.fingerprint
    record = {"format": FORMAT, "format_version": FORMAT_VERSION, "source": source}
    record |= {"options": settings, "fingerprint": fingerprint(made_from, settings)}
    with owning(out, MARKER, FORMAT):
        _claim(out, record, options)
        if growing:
            head.setting = Setting(extras={k: v.numpy() for k, v in growing.start.extras.items()})
            head.prepare(None, None)
        else:
            head = cast(ShotFree, prepare(head, episodes, options.device, out / "trained"))
        scores: dict[tuple[int, str], list[np.ndarray]] = {}
        counts = _class_counts(classes, options.arriving)
        for first, draw in _blocks(episodes, growing is not None):
            if growing:
                answers = _on_images(head, growing, draw, counts, out / f"run-{first}", device)
            else:
                support, query = (
                    head.embed(features.embeddings[rows]) for rows in (draw.support, draw.query)
                )
                answers = _on_features(head, support, query, draw, counts, device)
            for learner, count, chosen in answers:
                old = max((earlier for earlier in counts if earlier < count), default=0)
                found = _accuracies(chosen, draw.query_labels, old, count)
                scores.setdefault((count, learner), []).append(found)
        rows = [_row(*key, np.hstack(scores[key])) for key in sorted(scores, key=lambda k: k[0])]
        write_csv(out / RESULTS, list(rows[0]), (row.values() for row in rows))
    return _table(rows, runs, options)


def _open(
    source: str, options: LifelongOptions, reading: DataOptions
) -> tuple[Features, "GrowingBackbone | None"]:
    if options.backbone is None:
        if Path(source).exists() and not Path(source, "zarr.json").exists():
            raise HeadlabError(f"{source} is no store. For image data, give --backbone too.")
        given = [n for n in BACKBONE_OPTIONS if getattr(options, n) != getattr(LifelongOptions, n)]
        given += [n for n, value in asdict(reading).items() if value != getattr(READING, n)]
        if given:
            raise HeadlabError(f"--{given[0].replace('_', '-')} needs image data and --backbone.")
        return load(source, options.split), None
    from headlab.workflows.growing import GrowingBackbone

    growing = GrowingBackbone(source, options, reading)
    return growing.labelled(), growing


def _claim(out: Path, record: dict[str, Any], options: LifelongOptions) -> None:
    """Make the folder this run's. Another run's results and networks go, if that was asked for."""
    found = claimable(
        out / MARKER,
        lambda folder: read_versioned(folder / MARKER, FORMAT, FORMAT_VERSION),
        options.overwrite,
    )
    if not found or found.get("fingerprint") != record["fingerprint"]:
        runs = [path for path in out.iterdir() if re.fullmatch(r"run-\d+", path.name)]
        if (runs or (out / RESULTS).exists()) and not options.overwrite:
            raise HeadlabError(
                f"{out} holds results for other data or options. Give another --out, or "
                "--overwrite to replace them."
            )
        start = Path(options.backbone or "").expanduser().resolve()
        if any(start.is_relative_to(run.resolve()) for run in runs):
            raise HeadlabError(
                f"{out} holds the network that this run starts from. Give another --out."
            )
        (out / RESULTS).unlink(missing_ok=True)
        for run in runs:
            shutil.rmtree(run)
    write_json(out / MARKER, record)


def _class_counts(classes: int, arriving: int) -> list[int]:
    """How many classes there are after each arrival. One alone would leave nothing to decide."""
    return [count for count in (*range(arriving, classes, arriving), classes) if count > 1]


def _blocks(episodes: Episodes, one_by_one: bool) -> Iterator[tuple[int, Draw]]:
    """A run is an episode of all the classes, which arrive in the order of their labels."""
    shape = episodes.shape
    numbers = (shape.supports + shape.query_rows) * episodes.features.dim
    size = 1 if one_by_one else max(1, NUMBERS_AT_ONCE // numbers)
    for first in progress(range(0, len(episodes), size), what="Lifelong runs", unit="blocks"):
        yield first, episodes.draw(first, first + size)


def _on_features(
    head: ShotFree,
    support: np.ndarray,
    query: np.ndarray,
    draw: Draw,
    counts: list[int],
    device: torch.device,
) -> Iterator[Answers]:
    """Equations 12, 11 and 10 side by side. The last carries its metric from arrival to arrival."""
    basis, known = span(torch.from_numpy(support).to(device))
    asked = torch.from_numpy(query).to(device) @ basis
    labels = torch.from_numpy(draw.support_labels).to(device, torch.int64)
    for fit in get_args(Fit):
        metric = None
        for count in counts:
            come = labels[0] < count
            settings = fit, head.learned_scale, head.adaptation, metric
            classes = learn_classes(known[:, come], labels[:, come], *settings)
            metric = classes.metric
            yield fit, count, classes.cosines(asked).argmax(2).cpu().numpy()


def _on_images(
    head: ShotFree,
    growing: "GrowingBackbone",
    draw: Draw,
    counts: list[int],
    folder: Path,
    device: torch.device,
) -> Iterator[Answers]:
    """The frozen backbone's answers, and then those of one that trains at each arrival."""
    backbone = growing.start
    support, query = (growing.embed(backbone, rows[0])[None] for rows in (draw.support, draw.query))
    yield from _on_features(head, support, query, draw, counts, device)
    for count in counts:
        come = draw.support_labels[0] < count
        rows, labels = draw.support[0, come], draw.support_labels[0, come]
        backbone = growing.train(backbone, rows, labels, folder / f"classes-{count}")
        means = growing.identities(backbone, rows, labels)
        yield "backbone", count, (growing.embed(backbone, draw.query[0]) @ means.T).argmax(1)[None]


def _accuracies(chosen: np.ndarray, truth: np.ndarray, old: int, count: int) -> np.ndarray:
    """Percent, [GROUPS, runs], among all `count` classes; NaN where a group has none yet."""
    groups = np.stack([truth < old, (old <= truth) & (truth < count), truth < count])
    with np.errstate(invalid="ignore"):
        return 100 * (groups & (chosen == truth)).sum(2) / groups.sum(2)


def _row(count: int, learner: str, accuracies: np.ndarray) -> dict[str, Any]:
    row: dict[str, Any] = {"classes": count, "learns": learner}
    for group, values in zip(GROUPS, accuracies, strict=True):
        # Runs may be few, so the usual 1.96 gives way to Student's t.
        margin = ci95(values) / 1.96 * stdtrit(len(values) - 1, 0.975)
        for name, figure in ((group, values.mean()), (f"{group}_ci95", margin)):
            row[name] = None if np.isnan(figure) else round(float(figure), 4)
    return row


def _table(rows: list[dict[str, Any]], runs: int, options: LifelongOptions) -> str:
    def cell(row: dict[str, Any], group: str) -> str:
        figures = row[group], row[f"{group}_ci95"]
        return " ± ".join(f"{figure:.2f}" for figure in figures if figure is not None)

    body = [[row["learns"], str(row["classes"]), *(cell(row, g) for g in GROUPS)] for row in rows]
    title = f"Accuracy (%) as {options.split} classes arrive with {options.shots} shots each; "
    title += f"95% intervals over {runs:,} runs" if runs > 1 else "one run"
    return Table(title, ["learns", "classes", *GROUPS], body, []).text()
