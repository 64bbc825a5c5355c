"""A training run and its folder: starting, resuming, and leaving the best network there."""

import copy
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

from backbone.augmentation import AUGMENTATION_RULES
from backbone.data.benchmarks import BENCHMARKS
from backbone.data.imageset import ImageSet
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
from backbone.training.batches import WEIGHTS, Batches
from backbone.training.folder import CHECKPOINT, claim
from backbone.training.loop import Diverged, Log, Loop
from backbone.training.plans import EPISODIC
from backbone.training.preparing import (
    RECIPES_OF_OPTION,
    gather_ingredients,
    make_recipe,
    training_viewer,
)
from backbone.training.stepping import Stepper
from backbone.training.validating import Scoring, Validator, describe_scores
from cache.errors import HeadlabError
from cache.files import owning
from cache.fingerprints import fingerprint
from cache.progress import say
from cache.tensors import fingerprint_tensors, snapshot, under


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
        self.from_scratch, self.hardware = is_architecture(source), Hardware.shared(run)
        with self.hardware.seeded(WEIGHTS, run.seed):
            given = gather_ingredients(data, source, run, options, self.hardware, make_head)
            self.recipe = make_recipe(given, data)
        self.plan, self.options, self.teacher = given.plan, options, given.teacher
        self.start = copy.deepcopy(given.backbone)  # stays on the CPU
        self.viewer = training_viewer(given, data, run)
        own = (name for name, recipes in RECIPES_OF_OPTION.items() if options.recipe in recipes)
        self.settings = asdict(self.plan) | {
            "recipe": options.recipe,
            **{name: getattr(options, name) for name in own},
            "freeze_batch_norm": options.freeze_batch_norm,
            "augmentation": self.viewer.augmentation,
            "precision": self.hardware.precision,
            "seed": run.seed,
        }
        self.fingerprint = self._fingerprint(source, custom_head=make_head is not None)

    def run(self, out: Path, score: Scoring | None = None) -> Backbone:
        """Train into the folder `out`, unless it is up to date, and return the best network."""
        hardware, processes = self.hardware, self.hardware.processes
        if self.plan.schedule == "plateau" and score is None:
            raise HeadlabError(
                "The plateau schedule needs validation classes. Give another --schedule."
            )
        if any(out.resolve() == (path.parent if path.is_file() else path) for path in self.origins):
            raise HeadlabError(
                f"{out} holds the network that this run starts from. Give another --out."
            )
        untrained = self._described(Log(self.fingerprint))
        processes.require_alike(self.fingerprint)
        with ExitStack() as held:
            processes.by_leader(lambda: held.enter_context(owning(out, MARKER, FORMAT)))
            if not processes.by_leader(lambda: claim(out, untrained, self.overwrite)):
                with hardware.working(), hardware.seeded(self.seed):
                    self._train(out, score)
            processes.wait_for_all()
            saved = read_description(out)
            trained = read_weights(out, saved, self.start.network)
            processes.wait_for_all()
        return trained

    def batches(self) -> Batches:
        """Decodes the base images."""
        base, episodic = self.data.splits["train"], self.options.recipe in EPISODIC
        pixels, labels = base.pixels(self.viewer.source), base.items.labels
        return Batches(pixels, labels, self.plan, episodic, self.seed, self.hardware)

    def _fingerprint(self, source: Source, custom_head: bool) -> str:
        start, teacher = self.start, self.teacher
        # Fresh weights follow from the seed, though their last bits differ between machines.
        origin: list[object] = [source]
        if not self.from_scratch:
            origin = [start.fingerprint, fingerprint_tensors(start.beside)]
        if teacher:
            origin += [teacher.fingerprint, fingerprint_tensors(teacher.beside)]
        if custom_head and (head := getattr(self.recipe, "head", None)) is not None:
            origin += [repr(head), fingerprint_tensors(head.state_dict())]
        splits = [split.fingerprint for name, split in self.data.splits.items() if name != "test"]
        settings = self.settings | {"teacher": None}  # its path does not matter
        return fingerprint(
            origin, splits, settings, asdict(start.preprocessing), AUGMENTATION_RULES
        )

    def _train(self, out: Path, score: Scoring | None) -> None:
        plan, hardware, processes = self.plan, self.hardware, self.hardware.processes
        loop = Loop(Stepper(self.recipe, self.viewer), out / CHECKPOINT, self.fingerprint)
        if loop.checkpoint.exists():
            loop.resume()
            say(f"Resuming {out} at step {loop.log.step:,} of {plan.steps:,}.")
        say(
            f"Training {self._name} on {hardware.device} in {hardware.precision}: "
            f"{plan.steps:,} steps, {plan.epochs:g} epochs."
        )
        validate = None
        if score and processes.leads:
            validate = Validator(self.data, self.recipe, self.start, score)
            if not self.from_scratch and not loop.log.step:
                say(f"Before training: {describe_scores(validate())}")
        try:
            loop.run(self.batches(), self.seed, validate or dict)
        except Diverged as cause:
            advice = processes.by_leader(lambda: self._salvage(loop, out))
            raise HeadlabError(f"Training diverged: {cause}. {advice}") from None
        finally:
            self.data.splits["train"].release()
        if processes.leads:
            self._publish(loop, out, "finished")
            loop.checkpoint.unlink(missing_ok=True)
        say(f"Kept the network of step {loop.log.best_step:,} in {out}.")

    def _salvage(self, loop: Loop, out: Path) -> str:
        if not loop.fall_back():
            return "It had no checkpoint yet. Try a lower --learning-rate."
        self._publish(loop, out, "diverged")
        return (
            f"{out} keeps the last good checkpoint, of step {loop.log.best_step:,}. Try a lower "
            "--learning-rate, with another --out or --overwrite."
        )

    def _publish(self, loop: Loop, out: Path, state: State) -> None:
        self.recipe.load_state_dict(loop.best)
        self.start.network.load_state_dict(under("network.", loop.best))
        beside = {name: t for name, t in loop.best.items() if not name.startswith("network.")}
        best = replace(
            self._described(loop.log), beside=beside, extras=snapshot(self.recipe.extras())
        )
        save_backbone(best, out, state)

    @property
    def _name(self) -> str:
        return f"{self.start.name} + {self.options.recipe}"

    def _described(self, log: Log) -> Backbone:
        classes = list(self.data.splits["train"].items.class_names)
        earlier = [each.history for each in (self.start, self.teacher) if each]
        corpora = [history.pretraining for history in earlier if history.pretraining != "none"]
        benchmark = BENCHMARKS.get(self.data.benchmark or "")
        corpora.append(
            f"{len(classes):,} base classes" + (f" of {benchmark.title}" if benchmark else "")
        )
        # skd keeps the teacher's classifier, whatever the classes here.
        relabelled = self.options.recipe != "skd"
        picked = sum(point.get("val_accuracy") is not None for point in log.curve) > 1
        validated = self.data.splits["val"].items.class_names if picked else ()
        history = History(
            ", then ".join(dict.fromkeys(corpora)),
            sorted(set(classes).union(*(history.trained_classes for history in earlier))),
            classes if relabelled else earlier[-1].base_classes,
            self.fingerprint,
            self.settings | {"best_step": log.best_step},
            log.curve,
            sorted(set(validated).union(*(history.validation_classes for history in earlier))),
        )
        return replace(self.start, name=self._name, history=history)
