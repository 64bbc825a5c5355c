"""A training run and its folder: starting, resuming, and leaving the best network there."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np
from torch import nn

from backbone.augmentation import AUGMENTATION_RULES, Viewer
from backbone.data.benchmarks import BENCHMARKS
from backbone.data.imageset import ImageSet
from backbone.embedding import Embedder
from backbone.hardware import Hardware
from backbone.networks.loading import Source, is_architecture
from backbone.networks.model import Backbone, History
from backbone.networks.saving import (
    FORMAT,
    MARKER,
    State,
    read_description,
    read_weights,
    save_backbone,
)
from backbone.options import RunOptions, TrainOptions
from backbone.recipes.base import HeadMaker
from backbone.training import batches
from backbone.training.folder import CHECKPOINT, claim
from backbone.training.loop import Diverged, Log, Loop, Scores, read_checkpoint
from backbone.training.plans import EPISODIC
from backbone.training.preparing import READ_BY, gather_ingredients, make_recipe, training_viewer
from backbone.training.stepping import Stepper
from cache.errors import HeadlabError
from cache.files import owning
from cache.fingerprints import fingerprint
from cache.tensors import fingerprint_tensors, snapshot, under

VALIDATION_IMAGES = 10_000

# From raw validation embeddings [n, d], their rows in the split, and any head in training.
Validation = Callable[[np.ndarray, np.ndarray, nn.Module | None], Scores]


class Training:
    """Making one checks the request and does no long work. `run` it once."""

    def __init__(
        self,
        data: ImageSet,
        source: Source,
        run: RunOptions,
        options: TrainOptions,
        make_head: HeadMaker | None = None,
    ) -> None:
        self.data, self.seed, self.overwrite = data, run.seed, run.overwrite
        named = [each for each in (source, options.teacher) if isinstance(each, str | Path)]
        self.origins = [
            Path(each).expanduser().resolve() for each in named if not is_architecture(each)
        ]
        self.hardware = Hardware.shared(run)
        with self.hardware.seeded(batches.WEIGHTS, run.seed):
            self.given = gather_ingredients(data, source, run, options, self.hardware, make_head)
            self.recipe = make_recipe(self.given, data)
        self.start = copy.deepcopy(self.given.backbone)  # stays on the CPU
        self.viewer = training_viewer(self.given, data, run)
        self.settings = asdict(self.given.plan) | {
            "recipe": options.recipe,
            **{name: getattr(options, name) for name in READ_BY if options.recipe in READ_BY[name]},
            "freeze_batch_norm": options.freeze_batch_norm,
            "augmentation": self.viewer.augmentation,
            "precision": self.hardware.precision,
            "seed": run.seed,
        }
        self.fingerprint = self._fingerprint(source, custom_head=make_head is not None)

    def run(self, out: Path, validate: Validation | None = None) -> Backbone:
        """Train into the folder `out`, unless it is up to date, and return the best network."""
        hardware = self.hardware
        if self.given.plan.schedule == "plateau" and validate is None:
            raise HeadlabError(
                "The plateau schedule needs validation classes. Give another --schedule."
            )
        if any(out.resolve() == (path.parent if path.is_file() else path) for path in self.origins):
            raise HeadlabError(
                f"{out} holds the network that this run starts from. Give another --out."
            )
        untrained = self._described(Log(self.fingerprint))
        hardware.require_alike(self.fingerprint)
        with ExitStack() as held:
            hardware.by_leader(lambda: held.enter_context(owning(out, MARKER, FORMAT)))
            if not hardware.by_leader(lambda: claim(out, untrained, self.overwrite)):
                with hardware.working(), hardware.seeded(self.seed):
                    self._train(out, validate)
            hardware.wait_for_all()
            saved = read_description(out)
            trained = read_weights(out, saved, self.start.network)
            hardware.wait_for_all()
        return trained

    def _fingerprint(self, source: Source, custom_head: bool) -> str:
        start, teacher = self.start, self.given.teacher
        # Fresh weights follow from the seed, though their last bits differ between machines.
        origin = (
            [source]
            if is_architecture(source)
            else [start.fingerprint, fingerprint_tensors(start.beside)]
        )
        if teacher:
            origin += [teacher.fingerprint, fingerprint_tensors(teacher.beside)]
        if custom_head and (head := getattr(self.recipe, "head", None)) is not None:
            origin += [repr(head), fingerprint_tensors(head.state_dict())]
        splits = [split.fingerprint for name, split in self.data.splits.items() if name != "test"]
        settings = self.settings | {"teacher": None}  # its path does not matter
        return fingerprint(
            origin, splits, settings, asdict(start.preprocessing), AUGMENTATION_RULES
        )

    def _train(self, out: Path, validate: Validation | None) -> None:
        plan, hardware, base = self.given.plan, self.hardware, self.data.splits["train"]
        loop = Loop(Stepper(self.recipe, self.viewer), out / CHECKPOINT, self.fingerprint)
        if loop.checkpoint.exists():
            loop.resume(read_checkpoint(loop.checkpoint, self.fingerprint))
            hardware.say(f"Resuming {out} at step {loop.log.step:,} of {plan.steps:,}.")
        hardware.say(
            f"Training {self._name} on {hardware.device} in {hardware.precision}: "
            f"{plan.steps:,} steps, {plan.epochs:g} epochs."
        )
        episodic = self.given.options.recipe in EPISODIC
        pixels = base.pixels(self.viewer.source)
        source = batches.Batches(pixels, base.items.labels, plan, episodic, self.seed, hardware)
        try:
            loop.run(source, self.seed, self._validation(validate))
        except Diverged as cause:
            advice = hardware.by_leader(lambda: self._salvage(loop, out))
            raise HeadlabError(f"Training diverged: {cause}. {advice}") from None
        finally:
            base.release()
        self._publish(loop, out, "finished")
        if hardware.leads:
            loop.checkpoint.unlink(missing_ok=True)
        hardware.say(f"Kept the network of step {loop.log.best_step:,} in {out}.")

    def _salvage(self, loop: Loop, out: Path) -> str:
        if not loop.fall_back():
            return "It had no checkpoint yet. Try a lower --learning-rate."
        self._publish(loop, out, "diverged")
        return (
            f"{out} keeps the last good checkpoint, of step {loop.log.best_step:,}. Try a lower "
            "--learning-rate, with another --out or --overwrite."
        )

    def _validation(self, validate: Validation | None) -> Callable[[], Scores]:
        split = self.data.splits.get("val")
        if validate is None or split is None or not self.hardware.leads:
            return dict
        labels = split.items.labels
        most = max(20, VALIDATION_IMAGES // len(split.items.class_names))
        members = (np.flatnonzero(labels == label) for label in np.unique(labels))
        rows = np.concatenate([each[:: max(1, len(each) // most)][:most] for each in members])
        viewer = Viewer(self.start.preprocessing, side=self.data.side)
        return partial(self._validate, validate, viewer, split.pixels(viewer.source, rows), rows)

    def _validate(
        self, validate: Validation, viewer: Viewer, pixels: np.ndarray, rows: np.ndarray
    ) -> Scores:
        self.start.network.load_state_dict(self.recipe.network.state_dict())
        raw = Embedder(self.start, self.hardware, viewer).embed_pixels(pixels)
        if not (np.isfinite(raw).all() and raw.any(axis=1).all()):
            return {"embeddings": np.nan}
        return validate(raw, rows, getattr(self.recipe, "head", None))

    def _publish(self, loop: Loop, out: Path, state: State) -> None:
        if not self.hardware.leads:
            return
        self.recipe.load_state_dict(loop.best)
        self.start.network.load_state_dict(under("network.", loop.best))
        beside = {name: t for name, t in loop.best.items() if not name.startswith("network.")}
        best = replace(
            self._described(loop.log), beside=beside, extras=snapshot(self.recipe.extras())
        )
        save_backbone(best, out, state)

    @property
    def _name(self) -> str:
        return f"{self.start.name} + {self.given.options.recipe}"

    def _described(self, log: Log) -> Backbone:
        classes = list(self.data.splits["train"].items.class_names)
        earlier = [each.history for each in (self.start, self.given.teacher) if each]
        corpora = [history.pretraining for history in earlier if history.pretraining != "none"]
        benchmark = BENCHMARKS.get(self.data.benchmark or "")
        corpora.append(
            f"{len(classes):,} base classes" + (f" of {benchmark.title}" if benchmark else "")
        )
        # skd keeps the teacher's classifier, whatever the classes here.
        relabelled = self.given.options.recipe != "skd"
        history = History(
            ", then ".join(dict.fromkeys(corpora)),
            sorted(set(classes).union(*(history.trained_classes for history in earlier))),
            classes if relabelled else earlier[-1].base_classes,
            self.fingerprint,
            self.settings | {"best_step": log.best_step},
            log.curve,
        )
        return replace(self.start, name=self._name, history=history)
