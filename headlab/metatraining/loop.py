"""The one meta-training loop: step, validate, keep the best, checkpoint."""

import math
import time
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import torch
from torch import Tensor, nn

from cache.devices import choose_device
from cache.errors import HeadlabError
from cache.fingerprints import fingerprint
from cache.progress import progress
from cache.tensors import Tensors, prefixed, read_tensors, snapshot, under, write_tensors
from headlab.metatraining.planning import Plan
from headlab.metatraining.seeding import reseed, seeded
from headlab.metatraining.tasks import Tasks, TaskSource
from headlab.version import code_version

if TYPE_CHECKING:
    from headlab.metatraining.head import LearnedHead

FORMAT_VERSION = 1
CHECKPOINT_SECONDS = 20
STEPS_UNWATCHED = 20  # looking at a loss makes the host wait for a GPU
DIVERGED_AT = 100  # times the first loss
VALIDATION_SEED = 2**40
VALIDATION_ROWS = 4000  # in one batch
LARGE_EPISODE = 500  # images; a larger one counts as several in validation
HALVINGS = 5  # the hypernetwork paper halves the rate every 2,000 of 10,000 steps


@dataclass
class Log:
    """How far a run has come."""

    format_version: int = FORMAT_VERSION
    key: str = ""  # of the training that it belongs to
    step: int = 0
    best_step: int = 0
    finished: bool = False
    first_loss: float | None = None
    losses: list[float] = field(default_factory=list)  # since the last validation
    curve: list[dict[str, Any]] = field(default_factory=list)


class Loop:
    """Trains `network` as the options of `head` say, on its `loss`."""

    def __init__(self, head: "LearnedHead", network: nn.Module, plan: Plan) -> None:
        self.head, self.network, self.plan = head, network, plan
        self.device = choose_device(head.setting.device)
        self.bfloat16 = head.dtype == torch.bfloat16
        self.log = Log()
        self.best: Tensors = {}
        self.parameters = {name: p for name, p in network.named_parameters() if p.requires_grad}
        network.to(self.device)
        self.optimizer = self._optimizer()

    @cached_property
    def key(self) -> str:
        """All that decides the weights. The test episodes count only through the tasks' shape."""
        head, hardware = self.head, (self.device.type, self.bfloat16)
        options = {k: value for k, value in head.options.items() if k not in head.scoring_options}
        supplies = [
            supply and [supply.features.fingerprint, supply.classes, supply.shape]
            for supply in (self.plan.training, self.plan.validation)
        ]
        return fingerprint(code_version(), options, head.training_shape(), supplies, hardware)

    def run(self, checkpoint: Path | None = None) -> None:
        """Go on to the end, and leave the network on the CPU with its best weights."""
        if not self.log.finished:
            with seeded(self.device, self.head.seed), torch.enable_grad():
                self._train(checkpoint)
        self.network.cpu().eval().load_state_dict(self.best)
        self.network.zero_grad()

    def step(self, tasks: Tasks, rate: float) -> Tensor:
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.zero_grad()
        with self._autocast():
            loss = self.head.loss(self.network, tasks.to(self.device))
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def save(self, path: Path) -> None:
        tensors = prefixed("best.", self.best)
        if not self.log.finished:
            tensors |= prefixed("network.", self.network.state_dict())
            for name, parameter in self.parameters.items():
                tensors |= prefixed(f"optimizer.{name}:", self.optimizer.state.get(parameter, {}))
        write_tensors(path, tensors, msgspec.json.encode(replace(self.log, key=self.key)).decode())

    def restore(self, path: Path) -> None:
        tensors, note = read_tensors(path)
        log = msgspec.json.decode(note, type=Log)
        if (log.format_version, log.key) != (FORMAT_VERSION, self.key):
            raise HeadlabError(f"{path} belongs to another training.")
        self.log, self.best = log, under("best.", tensors)
        if not self.log.finished:
            self.network.load_state_dict(under("network.", tensors))
            for name, parameter in self.parameters.items():
                saved = under(f"optimizer.{name}:", tensors)
                self.optimizer.state[parameter] = {k: v.to(self.device) for k, v in saved.items()}

    def _train(self, checkpoint: Path | None) -> None:
        head, log, supply = self.head, self.log, self.plan.training
        source = TaskSource(supply.features, supply.classes, supply.shape, head.seed, head.augment)
        if not log.curve:
            self._validate()
        losses: list[Tensor] = []
        saved_at = time.monotonic()
        shown: dict[str, Any] = {"initial": log.step, "total": head.steps}
        with progress(what=f"Meta-training {head.label}", unit="steps", **shown) as bar:
            while not log.finished:
                step = log.step + len(losses)
                reseed(self.device, head.seed, step)
                losses.append(self.step(source.apart(step, head.tasks_a_step), self._rate(step)))
                bar.update()
                validating = self._validations_by(step + 1) > self._validations_by(step)
                if validating or len(losses) == STEPS_UNWATCHED:
                    self._watch(losses)
                    if validating:
                        self._validate()
                    if checkpoint and time.monotonic() - saved_at > CHECKPOINT_SECONDS:
                        self.save(checkpoint)
                        saved_at = time.monotonic()
        if checkpoint:
            self.save(checkpoint)

    def _validations_by(self, step: int) -> int:
        return step * self.head.validations // self.head.steps

    def _rate(self, step: int) -> float:
        done = step / self.head.steps
        shares = {
            "constant": 1,
            "halving": 0.5 ** (HALVINGS * step // self.head.steps),
            "cosine": (1 + math.cos(math.pi * done)) / 2,
        }
        return self.head.learning_rate * shares[self.head.schedule]

    def _watch(self, losses: list[Tensor]) -> None:
        log = self.log
        for loss in torch.stack(losses).tolist():
            log.step += 1
            log.first_loss = loss if log.first_loss is None else log.first_loss
            if not math.isfinite(loss) or loss > DIVERGED_AT * max(abs(log.first_loss), 1):
                raise self._diverged(f"the loss reached {loss:.3g}")
            log.losses.append(loss)
        losses.clear()

    def _validate(self) -> None:
        """Add a point to the curve. With no validation, the latest weights count as the best."""
        log, accuracy = self.log, self._accuracy()
        if accuracy is None or all(accuracy > point["val_accuracy"] for point in log.curve):
            log.best_step, self.best = log.step, snapshot(self.network.state_dict())
        loss = sum(log.losses) / len(log.losses) if log.losses else None
        log.curve.append({"step": log.step, "loss": loss, "val_accuracy": accuracy})
        log.losses.clear()
        stale = sum(point["step"] > log.best_step for point in log.curve)
        log.finished = log.step == self.head.steps or stale == self.head.patience

    def _accuracy(self) -> float | None:
        """On the same episodes each time, and for every seed."""
        if (supply := self.plan.validation) is None:
            return None
        source = TaskSource(supply.features, supply.classes, supply.shape, VALIDATION_SEED, False)
        rows = supply.shape.supports + supply.shape.query_rows
        episodes = math.ceil(self.head.val_episodes * min(1, LARGE_EPISODE / rows))
        rounds = math.ceil(episodes / max(1, VALIDATION_ROWS // rows))
        hits = []
        self.network.eval()
        with torch.no_grad(), self._autocast():
            for number in range(rounds):
                tasks = source.independent(number, math.ceil(episodes / rounds)).to(self.device)
                logits = self.head.logits(self.network, tasks)
                if not logits.isfinite().all():
                    raise self._diverged("the logits hold NaN or infinity")
                hits.append((logits.argmax(2) == tasks.query_labels).float().mean().item())
        self.network.train()
        return 100 * sum(hits) / rounds

    def _diverged(self, sign: str) -> HeadlabError:
        if self.log.step <= 1 and not self.log.losses:
            return HeadlabError(f"Before any training, {sign}.")
        return HeadlabError(
            f"Meta-training diverged: {sign} at step {self.log.step:,}. "
            f"Try a learning_rate under {self.head.learning_rate:g}."
        )

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16)

    def _optimizer(self) -> torch.optim.Optimizer:
        parameters, decay = self.parameters.values(), self.head.weight_decay
        groups = [  # a single number, such as a logit scale, is not decayed
            {"params": [p for p in parameters if p.numel() > 1], "weight_decay": decay},
            {"params": [p for p in parameters if p.numel() == 1], "weight_decay": 0},
        ]
        if self.head.optimizer == "adamw":
            return torch.optim.AdamW(groups, fused=True)
        return torch.optim.SGD(groups, momentum=0.9, nesterov=True, fused=True)
