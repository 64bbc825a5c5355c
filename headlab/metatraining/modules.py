"""A user's `nn.Module` as a head that our loop meta-trains."""

import copy
import inspect
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cache.errors import HeadlabError, unknown
from cache.options import build, option_as_in, options_of
from headlab.contract.head import Head
from headlab.episodes.features import Features
from headlab.metatraining.head import LearnedHead, Precision
from headlab.metatraining.saving import read_head
from headlab.metatraining.seeding import seeded
from headlab.metatraining.tasks import Tasks

SAVED_OPTIONS = ("weights", "transfer")


class ModuleHead(LearnedHead):
    """A module that maps (support [B, S, d], labels [B, S], query [B, Q, d]) to logits."""

    module: Any  # a class, or an instance that is copied and never changed
    keywords: dict[str, Any]
    steps: int = option_as_in(LearnedHead, "steps", 500)
    precision: Precision = option_as_in(LearnedHead, "precision", "float32")

    def new_network(self, dim: int, classes: int) -> nn.Module:
        if not isinstance(self.module, type):
            network = copy.deepcopy(self.module).cpu()
        else:
            told = {"dim": dim} if "dim" in inspect.signature(self.module).parameters else {}
            network = self.module(**told | self.keywords)
        if any(map(nn.parameter.is_lazy, network.parameters())):
            ways = self.training_shape().ways
            rows = nn.functional.normalize(torch.randn(2, ways, dim), dim=2)
            network.eval()(rows, torch.arange(ways).repeat(2, 1), rows)
        return network

    def trains(self, base: Features | None, dim: int, extras: Container[str]) -> bool:
        try:
            with seeded(torch.device("cpu"), self.seed):
                return any(p.requires_grad for p in self.new_network(dim, 0).parameters())
        except Exception as cause:
            raise HeadlabError(
                f"{self.label} cannot be made for {dim} dimensions: {type(cause).__name__}: {cause}"
            ) from cause

    def prepare(self, base: Features | None, validation: Features | None) -> None:
        if self.trains(base, self.setting.dim, ()):
            super().prepare(base, validation)
        else:
            self.build_network(self.setting.dim, 0)

    def loss(self, network: nn.Module, tasks: Tasks) -> Tensor:
        loss, auxiliary = super().loss(network, tasks), getattr(network, "auxiliary_loss", None)
        return loss + auxiliary(*tasks[:4]) if auxiliary else loss

    def logits(self, network: nn.Module, tasks: Tasks) -> Tensor:
        expected = [*tasks.query_labels.shape, tasks.classes.shape[1]]
        logits = super().logits(network, tasks)
        got = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        if got != expected:
            raise HeadlabError(f"expected logits [B, Q, ways] = {expected}, but got {got}.")
        return logits


def module_head(thing: Any, options: Mapping[str, Any]) -> Head:
    """Each option goes to the constructor if that names it, and else to the loop.

    `weights` is a folder that meta-train wrote for this module, which is then trained no more.
    """
    name = thing.__name__ if isinstance(thing, type) else type(thing).__name__
    given = {key.replace("-", "_"): value for key, value in options.items()}
    named, open_ended = _constructor_options(thing)
    ours = {key for key, known in options_of(ModuleHead).items() if known.help} | {*SAVED_OPTIONS}
    for key in () if open_ended else given.keys() - named - ours:
        raise unknown(f"{name} option", key, named | ours)
    keywords = {key: given.pop(key) for key in list(given) if key in named or key not in ours}
    if "weights" not in given and "transfer" not in given:
        return build(ModuleHead, given | {"module": thing, "keywords": keywords}, name)
    if "weights" not in given:
        raise HeadlabError("transfer goes with weights=FOLDER, a head that meta-train saved.")
    saved = read_head(Path(str(given.pop("weights"))))
    if saved.description.name:
        raise HeadlabError(f"{saved.folder} holds {saved.description.name}, and not a {name}.")
    keywords = saved.description.keywords | keywords
    return saved.revive(ModuleHead, given, module=thing, keywords=keywords)


def _constructor_options(thing: Any) -> tuple[set[str], bool]:
    """The names that the constructor takes, and whether it takes any others too."""
    if not isinstance(thing, type) or thing.__init__ is nn.Module.__init__:  # type: ignore[misc]
        return set(), False
    parameters = inspect.signature(thing).parameters.values()
    named = {
        one.name for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)
    }
    return named, any(one.kind is one.VAR_KEYWORD for one in parameters)
