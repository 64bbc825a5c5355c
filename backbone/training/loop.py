"""The training loop that all recipes share: step, validate, keep the best, checkpoint."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from backbone.training.batches import DROPOUT, Batches
from backbone.training.stepping import Stepper
from backbone.training.validating import Scores, describe_scores
from cache.errors import HeadlabError
from cache.progress import progress, say
from cache.tensors import Tensors, prefixed, read_tensors, snapshot, under, write_tensors

CHECKPOINT_SECONDS = 30
GPU_STEPS_UNWATCHED = 100  # looking at a loss makes the host wait for the GPU
DIVERGED_AT = 100  # times the first loss


class Diverged(Exception):
    """The loss or the weights have left the range from which training recovers."""


@dataclass
class Log:
    """How far a run has come."""

    training: str  # the run's fingerprint
    step: int = 0
    first_loss: float | None = None
    loss_sum: float = 0.0  # since the last validation
    best_step: int = 0
    curve: list[dict[str, Any]] = field(default_factory=list)

    def add_losses(self, losses: list[float]) -> None:
        for loss in losses:
            self.first_loss = loss if self.first_loss is None else self.first_loss
            if not math.isfinite(loss) or loss > DIVERGED_AT * max(self.first_loss, 1):
                raise Diverged(f"the loss reached {loss:.3g} at step {self.step + 1:,}")
            self.step, self.loss_sum = self.step + 1, self.loss_sum + loss

    def add_validation(self, scores: Scores) -> None:
        """With no scores to go by, the latest weights count as the best."""
        steps = self.step - (self.curve[-1]["step"] if self.curve else 0)
        accuracy = sum(scores.values()) / len(scores) if scores else None
        if accuracy is None or all(accuracy >= point["val_accuracy"] for point in self.curve):
            self.best_step = self.step
        point = {"step": self.step, "loss": self.loss_sum / steps, "val_accuracy": accuracy}
        self.curve.append(point | {f"val_{name}": score for name, score in scores.items()})
        self.loss_sum = 0.0


class Loop:
    """Only the leading process validates and writes `checkpoint`, which is one file."""

    def __init__(self, stepper: Stepper, checkpoint: Path, training: str) -> None:
        self.stepper, self.checkpoint = stepper, checkpoint
        self.log = Log(training)
        self.best: Tensors = {}

    def resume(self) -> None:
        tensors, self.log = read_checkpoint(self.checkpoint, self.log.training)
        self.stepper.restore(tensors)
        self.best = under("best.", tensors)

    def run(self, batches: Batches, seed: int, validate: Callable[[], Scores]) -> None:
        stepper, log = self.stepper, self.log
        plan, hardware = stepper.plan, stepper.hardware
        unwatched = GPU_STEPS_UNWATCHED if hardware.on_gpu else 1
        losses: list[Tensor] = []
        saved_at = time.monotonic()
        steps = range(log.step, plan.steps)
        for step in progress(
            steps, what="Training", unit="steps", initial=log.step, total=plan.steps
        ):
            hardware.reseed(DROPOUT, step, hardware.processes.rank, seed)
            losses.append(stepper.step(step, batches.at(step), plan.rate(step, log.curve)))
            validating = plan.validates_after(step + 1)
            if len(losses) < unwatched and not validating:
                continue
            log.add_losses(torch.stack(losses).tolist())
            losses.clear()
            if validating:
                self._validate(validate)
            due = validating or time.monotonic() - saved_at > CHECKPOINT_SECONDS
            if hardware.processes.leads and due and self._finite():
                tensors = stepper.state() | prefixed("best.", self.best)
                write_tensors(self.checkpoint, tensors, msgspec.json.encode(log).decode())
                saved_at = time.monotonic()

    def fall_back(self) -> bool:
        """Before any validation, let the last checkpoint be the best. False if there is neither."""
        if not self.best and self.checkpoint.exists():
            tensors, log = read_checkpoint(self.checkpoint, self.log.training)
            self.best, self.log.best_step = under("recipe.", tensors), log.step
        return bool(self.best)

    def _validate(self, validate: Callable[[], Scores]) -> None:
        log, processes = self.log, self.stepper.hardware.processes
        scores = processes.by_leader(lambda: validate() if self._finite() else None)
        if scores is None or not all(map(math.isfinite, scores.values())):
            raise Diverged(f"the weights or embeddings were no longer usable at step {log.step:,}")
        log.add_validation(scores)
        if log.best_step == log.step:
            self.best = snapshot(self.stepper.recipe.state_dict())
        steps, loss = self.stepper.plan.steps, log.curve[-1]["loss"]
        validation = f"; {describe_scores(scores)}" if scores else ""
        say(f"Step {log.step:,} of {steps:,}: loss {loss:.3f}{validation}")

    def _finite(self) -> bool:
        tensors = self.stepper.recipe.state_dict().values()
        return bool(torch.stack([tensor.isfinite().all() for tensor in tensors]).all())


def read_checkpoint(path: Path, training: str) -> tuple[Tensors, Log]:
    tensors, note = read_tensors(path)
    log = msgspec.json.decode(note, type=Log)
    if log.training != training:
        raise HeadlabError(f"{path} belongs to another run.")
    return tensors, log
