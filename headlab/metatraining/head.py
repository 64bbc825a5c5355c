"""What the heads that are meta-trained have in common: options, loss and preparation."""

import copy
from collections.abc import Container, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cache.devices import choose_device, has_fast_bfloat16
from cache.draws.sampler import Shape
from cache.errors import HeadlabError
from cache.options import option
from cache.progress import say
from cache.tensors import Tensors
from headlab.contract.head import Head
from headlab.episodes.batch import Batch
from headlab.episodes.features import Features
from headlab.episodes.sampling import Episodes
from headlab.metatraining.keeping import run_in
from headlab.metatraining.loop import Loop
from headlab.metatraining.planning import Plan, make_plan
from headlab.metatraining.seeding import seeded
from headlab.metatraining.tasks import Tasks

Optimizer = Literal["sgd", "adamw"]
Schedule = Literal["cosine", "halving", "constant"]
Precision = Literal["auto", "float32"]
USUAL_TASKS = 8


class LearnedHead(Head):
    """A head whose `network` is meta-trained on the base classes.

    A subclass defines `new_network`, whose module maps (support [B, S, d], labels [B, S],
    query [B, Q, d]) to logits [B, Q, ways].
    """

    needs_base = True
    scores_are = "logits"
    scoring_options: ClassVar[tuple[str, ...]] = ()  # those that training never reads

    seed: int = option(0, "Seed of the weights and the tasks.", least=0, most=2**63 - 1)
    steps: int = option(1000, "Training steps.", least=0, most=10**8)
    tasks: int | None = option(
        None, f"Tasks a step, which share no class [{USUAL_TASKS}, or what fits].", least=1
    )
    train_ways: int | None = option(None, "Ways in training [as in testing].", least=2)
    train_max_ways: int | None = option(None, "Mix the ways, up to this.", least=2)
    train_shots: int | None = option(None, "Shots in training [as in testing].", least=1)
    train_max_shots: int | None = option(None, "Mix the shots, up to this.", least=1)
    train_queries: int = option(15, "Queries a class, where classes have that many.", least=1)
    augment: bool = option(True, "Train on a random stored view of each image.")
    optimizer: Optimizer = option("adamw", "adamw, or sgd with Nesterov momentum 0.9.")
    learning_rate: float = option(1e-3, "The first learning rate.", least=0)
    schedule: Schedule = option("cosine", "cosine, constant, or halving after each fifth.")
    weight_decay: float = option(0.0, "Weight decay.", least=0)
    validations: int = option(10, "How often to validate, beside step 0.", least=1, most=10**5)
    val_episodes: int = option(
        1000, "Episodes of each validation; fewer, if they are large.", least=1, most=10**6
    )
    patience: int | None = option(None, "Stop after this many validations with no gain.", least=1)
    precision: Precision = option("auto", "auto is bfloat16 where the hardware has it.")

    if TYPE_CHECKING:  # these are set by preparing, and are no options
        network: nn.Module = nn.Module()
        dim: int = 0  # 0 if it serves any width
        classes: int = 0
        training_curve: Sequence[dict[str, Any]] = ()

    def new_network(self, dim: int, classes: int) -> nn.Module:
        """An untrained network for features of width `dim` in that many base classes."""
        raise NotImplementedError(f"{type(self).__name__} does not define new_network")

    def trains(self, base: Features | None, dim: int, extras: Container[str]) -> bool:
        """Whether there is anything to learn, given what was learned with the backbone."""
        return True

    def logits(self, network: nn.Module, tasks: Tasks) -> Tensor:
        return network(tasks.support, tasks.labels, tasks.query)

    def loss(self, network: nn.Module, tasks: Tasks) -> Tensor:
        logits = self.logits(network, tasks).float()
        return functional.cross_entropy(logits.flatten(0, 1), tasks.query_labels.flatten())

    def check(self, episodes: Episodes) -> None:
        features, probe = episodes.features, copy.copy(self)
        if self.origin is not None and self.dim not in (0, features.dim):
            raise HeadlabError(
                f"{self.label} was trained on {self.dim} dimensions, but {features.name} has "
                f"{features.dim}."
            )
        extras = features.store.description["extras"] if features.store else ()
        training = self.origin is None and self.trains(features.base, features.dim, extras)
        vars(probe)["needs_base"] = training
        Head.check(probe, episodes)
        if training and features.base:
            self.plan(features.base, features.validation, self.training_shape(episodes.shape))

    def prepare(self, base: Features | None, validation: Features | None) -> None:
        if base is None:
            raise HeadlabError(f"{self.label} needs base classes.")
        self.build_network(base.dim, len(base.class_names))
        self.train(base, validation)

    def build_network(self, dim: int, classes: int) -> None:
        """Give this head its untrained network."""
        vars(self).pop("runner", None)
        with seeded(torch.device("cpu"), self.seed):
            self.network = self.new_network(dim, classes).eval()
        self.dim, self.classes, self.training_curve = dim, classes, []

    def train(self, base: Features, validation: Features | None) -> None:
        plan = self.plan(base, validation, self.training_shape())
        for remark in plan.remarks:
            say(f"{self.label}: {remark}")
        loop = Loop(self, self.network.train(), plan)
        # Only for our own heads does our version vouch for the code.
        if self.setting.folder and type(self).__module__.startswith("headlab.heads."):
            run_in(self.setting.folder, loop)
        else:
            loop.run()
        self.training_curve = loop.log.curve

    def scores(self, batch: Batch) -> np.ndarray:
        with torch.no_grad():
            logits = self.runner(*self.upload(batch.support, batch.support_labels, batch.query))
        return logits.float().cpu().numpy()

    @cached_property
    def runner(self) -> Any:
        """What scores episodes: the network, on the setting's device."""
        return copy.deepcopy(self.network).to(choose_device(self.setting.device))

    @property
    def dtype(self) -> torch.dtype:
        """What the large products are done in."""
        fast = self.precision == "auto" and has_fast_bfloat16(choose_device(self.setting.device))
        return torch.bfloat16 if fast else torch.float32

    @property
    def extras(self) -> Tensors:
        """What a recipe learned beside the backbone."""
        return {name: torch.tensor(values) for name, values in self.setting.extras.items()}

    def upload(self, *arrays: np.ndarray) -> list[Tensor]:
        device = choose_device(self.setting.device)
        return [torch.from_numpy(array).to(device) for array in arrays]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "runner"}

    @property
    def tasks_a_step(self) -> int:
        return self.tasks or USUAL_TASKS

    def training_shape(self, tested: Shape | None = None) -> Shape:
        """The tasks that the options ask for. What they leave open follows the test episodes."""
        if tested is None:
            protocol = self.setting.protocol
            ways, shots = int(protocol.ways), protocol.shots
            tested = Shape(ways, protocol.max_ways or ways, shots, protocol.max_shots or shots, 0)
        ways_range = self.train_ways, self.train_max_ways, tested.ways, tested.max_ways
        shots_range = self.train_shots, self.train_max_shots, tested.shots, tested.max_shots
        return Shape(*_span("ways", *ways_range), *_span("shots", *shots_range), self.train_queries)

    def plan(self, base: Features, validation: Features | None, shape: Shape) -> Plan:
        """Raises, before any long work, if the base classes cannot give such tasks."""
        if self.fixed_ways and (self.train_ways or shape.ways < shape.max_ways):
            raise HeadlabError(f"{self.label} has fixed ways, so it trains on those of the test.")
        asked = self.train_max_ways or self.train_ways or (shape.ways if self.fixed_ways else 2)
        plan = make_plan(base, validation, shape, asked, self.fixed_ways)
        fitting = len(plan.training.classes) // plan.training.shape.max_ways
        if self.tasks and self.tasks > fitting:
            raise HeadlabError(
                f"{self.label} asks for {self.tasks} tasks that share no class, but the "
                f"{len(plan.training.classes)} training classes give {fitting} of "
                f"{plan.training.shape.max_ways} ways."
            )
        return plan


def _span(what: str, least: int | None, most: int | None, low: int, high: int) -> tuple[int, int]:
    low, high = least or low, most or least or high
    if high < low:
        raise HeadlabError(
            f"train_max_{what} is {high}, which is under the {low} {what} to train on."
        )
    return low, high
