"""One setting of a sweep: which cells it needs, and the comparison that they make."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from cache.errors import HeadlabError
from cache.fingerprints import fingerprint
from headlab.contract.head import Head, Setting
from headlab.episodes.sampling import Episodes
from headlab.evaluation.preparing import check, learns
from headlab.evaluation.result import ci95
from headlab.stats.results import Comparison, Heading
from headlab.stats.rows import Entry, Row
from headlab.sweeps.cells import Cells
from headlab.sweeps.contenders import Contender
from headlab.sweeps.options import SweepOptions
from headlab.sweeps.trials import OnSupport, on_validation, unbalanced
from headlab.version import code_version


@dataclass
class Job:
    """A head to prepare for `episodes`, and to score on each of `trials`, which are by cell key."""

    head: Head
    episodes: Episodes
    trials: dict[str, Episodes]


class Contest:
    """Making one checks all of it, and does no long work."""

    def __init__(
        self, episodes: Episodes, contenders: Sequence[Contender], options: SweepOptions
    ) -> None:
        self.episodes, self.baseline = episodes, options.baseline
        self.notes: list[str] = []
        self.contenders = [contender for contender in contenders if self._admits(contender)]
        if not self.contenders:
            raise HeadlabError(" ".join(["No head can run.", *self.notes]))
        self.trials = {"test": episodes}
        if options.score_support:
            self.trials["support"] = OnSupport(episodes)
        if any(one.head.transductive for one in self.contenders) and not episodes.shape.dirichlet:
            self._add_unbalanced()
        if any(contender.grid for contender in self.contenders):
            self._add_validation(options.val_episodes)
        self.notes += self._caveats()

    def jobs(self) -> Iterator[Job]:
        for contender in self.contenders:
            for head, identity in contender.runs():
                trials = (self.trials[kind] for kind in self._kinds(contender))
                yield Job(head, self.episodes, {self._key(identity, one): one for one in trials})

    def keys(self, contender: Contender, kind: str) -> list[str]:
        """The cells of one trial, for each training seed."""
        return [self._key(identity, self.trials[kind]) for _, identity in contender.runs()]

    def comparison(self, cells: Cells) -> Comparison:
        """Call when every cell is finished or has failed."""
        entries, failed = [], []
        for contender in self.contenders:
            keys = {kind: self.keys(contender, kind) for kind in self._kinds(contender)}
            for kind in list(keys):
                if errors := [cells.failures[key] for key in keys[kind] if key in cells.failures]:
                    trial = "" if kind == "test" else f", {kind}"
                    if "test" in keys:
                        failed.append(
                            f"{self._place}, {self.episodes.protocol}{trial}: {errors[0]}"
                        )
                    del keys[kind]
            if "test" in keys:
                entries.append(self._entry(contender, keys, cells))
        _select(entries)
        baseline = self.baseline
        if all(baseline not in (one.name, one.facts["head"], one.facts["grid"]) for one in entries):
            baseline = None  # it failed or was left out, and each row names the one in its place
        episodes = self.episodes
        disjoint = episodes.classes if episodes.protocol.disjoint else None
        names = episodes.features.class_names
        return Comparison(self.heading, entries, names, baseline, disjoint, self.notes, failed)

    @property
    def heading(self) -> Heading:
        episodes, protocol = self.episodes, self.episodes.protocol
        other = episodes.query_features is not episodes.features
        parts = [
            f"{protocol.queries} queries a class" + f" from {episodes.query_features.name}" * other,
            f"in Dirichlet({protocol.dirichlet or 0:g}) proportions" * bool(protocol.dirichlet),
            f"{protocol.open_ways} open-set classes" * bool(protocol.open_ways),
            f"{len(episodes):,} {'disjoint ' * protocol.disjoint}episodes",
            f"seed {episodes.seed}",
        ]
        return Heading(self._place, str(protocol), ", ".join(filter(None, parts)))

    @property
    def _place(self) -> str:
        features = self.episodes.features
        return f"{features.store.name} ({features.split})" if features.store else "Given features"

    def _admits(self, contender: Contender) -> bool:
        try:
            check(contender.head, self.episodes)
        except HeadlabError as error:
            if not contender.optional:
                raise
            self.notes.append(f"Left out: {error}")
            return False
        return True

    def _caveats(self) -> Iterator[str]:
        """Figures that are right, and easily taken for something else."""
        split, shape = self.episodes.features.split, self.episodes.shape
        for contender in self.contenders:
            head, made_for = contender.head, contender.head.setting.protocol
            saved = head.origin is not None and bool(head.origin.base_classes)
            tuned = saved or learns(head)
            if (split == "train" and tuned) or (split == "val" and (tuned or contender.grid)):
                yield f"Heads trained or chosen on the {split} classes look too good on them."
            most = made_for.max_shots or made_for.shots
            if saved and not made_for.shots <= shape.shots <= shape.max_shots <= most:
                yield f"{head.label} was made for {made_for} episodes, and is scored on others too."

    def _add_unbalanced(self) -> None:
        try:
            self.trials["unbalanced"] = uneven = unbalanced(self.episodes)
        except HeadlabError as error:
            self.notes.append(f"Unbalanced queries cannot be drawn: {error}")
            return
        if uneven.shape.queries < self.episodes.shape.queries:
            self.notes.append(
                f"Unbalanced {uneven.protocol} episodes have {uneven.shape.queries} queries a "
                f"class on average, since {uneven.query_features.name} has too few images for more."
            )

    def _add_validation(self, count: int | None) -> None:
        try:
            validation = on_validation(self.episodes, count)
            fewer = validation.shape.max_ways < self.episodes.shape.max_ways
            if fewer and any(one.grid and one.head.fixed_ways for one in self.contenders):
                raise HeadlabError(f"too few validation classes for {self.episodes.protocol}.")
        except HeadlabError as error:
            self.notes.append(f"No winner of a grid is named for {self._place}: {error}")
            return
        self.trials["validation"] = validation
        if fewer:
            self.notes.append(
                f"Grids for {self.episodes.protocol} are judged on {validation.protocol} episodes, "
                f"since {validation.features.name} has no more classes."
            )

    def _kinds(self, contender: Contender) -> list[str]:
        wanted = {"validation": bool(contender.grid), "unbalanced": contender.head.transductive}
        return [kind for kind in self.trials if wanted.get(kind, True)]

    def _key(self, identity: str, trial: Episodes) -> str:
        prepared_for = asdict(self.episodes.protocol), self.episodes.shape.ways
        return fingerprint(code_version(), identity, prepared_for, trial.fingerprint)

    def _entry(self, contender: Contender, keys: dict[str, list[str]], cells: Cells) -> Entry:
        head = copy.copy(contender.head)
        head.setting = Setting(self.episodes.protocol)  # the views read may follow the shots
        facts = self._setting() | {
            "head": head.label,
            "grid": contender.grid,
            "selected": False,
            "transductive": bool(head.transductive),
            "views": head.views_used(self.episodes.features.views),
            "cells": " ".join(map(cells.name, keys["test"])).strip() or None,
        }
        for kind in keys.keys() - {"test"}:
            values = np.mean([cells[key].accuracy for key in keys[kind]], axis=0)
            shape = self.trials[kind].shape
            if kind == "validation":
                facts |= {"val_accuracy": values.mean(), "val_ways": shape.ways}
            else:
                facts |= {f"{kind}_accuracy": values.mean(), f"{kind}_ci95": ci95(values)}
            if kind == "unbalanced":
                facts["unbalanced_queries"] = shape.queries
        tested = keys["test"]
        return Entry(facts, lambda: [cells[key] for key in tested], contender.name, contender.point)

    def _setting(self) -> Row:
        episodes, queried = self.episodes, self.episodes.query_features
        facts: dict[str, Any] = asdict(episodes.protocol)
        facts |= {"ways": episodes.shape.ways, "episodes": len(episodes), "seed": episodes.seed}
        if store := episodes.features.store:
            facts |= {
                "store": store.name,
                "split": episodes.features.split,
                "backbone": store.provenance.backbone,
                "pretraining": store.provenance.pretraining,
                "store_fingerprint": store.fingerprint,
            }
        if queried is not episodes.features and queried.store:
            facts |= {"query_store": queried.store.name, "query_split": queried.split}
        return facts


def _select(entries: Sequence[Entry]) -> None:
    """Mark each grid's best on validation; a tie goes to the first."""
    judged = [entry.facts for entry in entries if "val_accuracy" in entry.facts]
    for grid in {facts["grid"] for facts in judged}:
        cells = (facts for facts in judged if facts["grid"] == grid)
        max(cells, key=lambda facts: facts["val_accuracy"])["selected"] = True
