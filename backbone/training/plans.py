"""Presets, and the plan that a preset, the options and the data come to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from backbone.options import TrainOptions
from cache.errors import HeadlabError, listing, unknown
from cache.layout import Items

EPISODIC = ("shot-free", "episodic")
DROPBLOCK_RAMP, PLATEAU_PATIENCE = 40_000, 1000  # steps, in a run of the preset's full length
WARM_UP = 0.15


@dataclass(frozen=True)
class Plan:
    """A schedule. A preset gives `epochs` or `steps`; a resolved plan always has `steps`."""

    optimizer: str = "sgd"
    learning_rate: float = 0.05
    weight_decay: float = 5e-4
    schedule: str = "steps"
    drops: tuple[float, ...] = (0.6, 0.8)  # shares of the run, after each of which the rate falls
    drop_factor: float = 0.1
    epochs: float = 0
    steps: int = 0
    batch_size: int = 64
    ways: int = 5
    shots: int = 1
    queries: int = 15
    head_rate: float = 1  # the learning rate beside the network, over the network's
    colour_jitter: bool = True
    validations: int = 20
    stretch: float = 1  # this run's length over the preset's

    def rate(self, step: int, curve: Sequence[dict[str, Any]]) -> float:
        """The learning rate of a step, counted from 0, given the validations so far."""
        done = (step + 0.5) / self.steps
        if self.schedule == "one-cycle":
            return self.learning_rate * min(done / WARM_UP, (1 - done) / (1 - WARM_UP))
        if self.schedule == "plateau":
            return self.learning_rate * 0.5 ** self._plateaus(curve)
        return self.learning_rate * self.drop_factor ** sum(done > drop for drop in self.drops)

    def dropblock_strength(self, step: int) -> float:
        return min(1, (step + 1) / (DROPBLOCK_RAMP * min(self.stretch, 1)))

    def validates_after(self, steps: int) -> bool:
        """True at evenly spaced steps, the last among them."""
        return steps * self.validations // self.steps > (steps - 1) * self.validations // self.steps

    def _plateaus(self, curve: Sequence[dict[str, Any]]) -> int:
        best, since, count = -math.inf, 0, 0
        for point in curve:
            if point["val_accuracy"] > best:
                best, since = point["val_accuracy"], point["step"]
            elif point["step"] - since >= PLATEAU_PATIENCE * min(self.stretch, 1):
                count, since = count + 1, point["step"]
        return count


def _halving(every: int, steps: int, **settings: Any) -> Plan:
    drops = tuple(step / steps for step in range(every, steps, every))
    return Plan(steps=steps, drops=drops, drop_factor=0.5, **settings)


_ADAM = _halving(
    2000, 20_000, optimizer="adam", learning_rate=1e-3, weight_decay=0, colour_jitter=False
)
_65_EPOCHS = Plan(epochs=65, drops=(60 / 65,))

_CLASSIFYING = {
    "cifar-fs": _65_EPOCHS,
    "fc100": _65_EPOCHS,
    "mini-imagenet": _65_EPOCHS,
    "tiered-imagenet": Plan(epochs=60, drops=(30 / 60, 40 / 60, 50 / 60)),
    "quick": Plan(epochs=20, schedule="one-cycle", learning_rate=0.1, colour_jitter=False),
}
# For each recipe; the first is the default, unless the data or the network names another.
PRESETS: dict[str, dict[str, Plan]] = {
    "supervised": _CLASSIFYING,
    "rotation": _CLASSIFYING,
    "distill": _CLASSIFYING,
    "skd": {"skd": Plan(epochs=8, learning_rate=1e-3, drops=())},
    "shot-free": {
        "shot-free-sgd": Plan(
            learning_rate=0.1,
            schedule="plateau",
            steps=30_000,
            batch_size=8,
            colour_jitter=False,
            validations=120,
        ),
        "shot-free-adam": replace(_ADAM, batch_size=8),
        "quick": replace(_CLASSIFYING["quick"], epochs=0, steps=9000, batch_size=4),
    },
    "episodic": {
        "protonet": replace(_ADAM, batch_size=1, ways=20, shots=5),
        "omniglot": replace(_ADAM, batch_size=1, ways=60, queries=5),
        "feat": _halving(4000, 20_000, learning_rate=2e-4, batch_size=1, head_rate=10),
        "quick": replace(
            _CLASSIFYING["quick"], epochs=0, steps=3000, batch_size=1, ways=60, shots=2, queries=4
        ),
    },
}


def check_schedule(options: TrainOptions) -> None:
    if options.epochs and options.steps:
        raise HeadlabError("Give --epochs or --steps, not both.")
    if options.preset not in (None, *PRESETS[options.recipe]):
        raise unknown(f"{options.recipe} preset", str(options.preset), PRESETS[options.recipe])


def make_plan(
    options: TrainOptions, base: Items, benchmark: str | None, architecture: str | None
) -> Plan:
    """The preset with the user's changes, scaled to the length that was asked for."""
    check_schedule(options)
    preset = _preset(options, benchmark, architecture)
    named = ("optimizer", "schedule", "learning_rate", "weight_decay", "batch_size", "validations")
    changes = {name: getattr(options, name) for name in named}
    changes |= {name: getattr(options, f"train_{name}") for name in ("ways", "shots", "queries")}
    if options.optimizer not in (None, preset.optimizer) and options.learning_rate is None:
        changes["learning_rate"] = {"sgd": 0.05, "adam": 1e-3}[options.optimizer]
    plan = replace(preset, **{name: value for name, value in changes.items() if value is not None})
    if options.recipe in EPISODIC:
        plan = _fit_episodes(plan, options, base)
        images = plan.batch_size * plan.ways * (plan.shots + plan.queries)
        steps_an_epoch = len(base) / images
    else:
        plan = replace(plan, batch_size=min(plan.batch_size, len(base)))
        steps_an_epoch = len(base) // plan.batch_size
    full = preset.steps or preset.epochs * steps_an_epoch
    steps = options.steps or max(
        1, round(options.epochs * steps_an_epoch if options.epochs else full)
    )
    epochs = round(steps / steps_an_epoch, 3)
    # A short run would otherwise spend its time validating.
    affordable = max(1, steps // 50, min(int(epochs), steps))
    validations = options.validations or min(plan.validations, affordable)
    return replace(plan, steps=steps, epochs=epochs, stretch=steps / full, validations=validations)


def _preset(options: TrainOptions, benchmark: str | None, architecture: str | None) -> Plan:
    presets = PRESETS[options.recipe]
    if options.preset is not None:
        return presets[options.preset]
    hints = options.train_head, benchmark, "shot-free-adam" if architecture == "conv4" else None
    return presets[next(name for name in (*hints, *presets) if name and name in presets)]


def _fit_episodes(plan: Plan, options: TrainOptions, base: Items) -> Plan:
    """Shrink the preset's episodes to the data. What the user asked for must fit as it is."""
    sizes = np.bincount(base.labels)
    fewest = int(sizes.min())
    ways = options.train_ways or min(plan.ways, len(sizes))
    shots = options.train_shots or max(1, min(plan.shots, fewest // 2))
    queries = options.train_queries or max(1, min(plan.queries, fewest - shots))
    if ways > len(sizes):
        raise HeadlabError(f"--train-ways is {ways}, but there are {len(sizes)} base classes.")
    if shots + queries > fewest:
        short = np.asarray(base.class_names)[sizes < shots + queries]
        raise HeadlabError(
            f"A training episode takes {shots} + {queries} images a class, but {fewest} would fit. "
            f"These classes have too few: {listing(short)}."
        )
    return replace(plan, ways=ways, shots=shots, queries=queries)
