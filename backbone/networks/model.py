"""A backbone: a network with its preprocessing and its history."""

from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from backbone.data.decoding import Geometry
from backbone.data.imageset import Colour
from backbone.networks.architectures import Blueprint
from backbone.options import AugmentationName
from cache.errors import HeadlabError
from cache.fingerprints import fingerprint
from cache.tensors import Tensors, fingerprint_tensors


@dataclass(frozen=True)
class Preprocessing:
    """The network sees (pixels / 255 - mean) / deviation, after `geometry`."""

    geometry: Geometry
    mean: Colour
    deviation: Colour
    augmentation: AugmentationName = "shift-flip-jitter"  # what suits these weights on photos


@dataclass(frozen=True)
class History:
    """What the weights have seen."""

    pretraining: str = "unknown"
    trained_classes: list[str] = field(default_factory=list)  # in any generation
    base_classes: list[str] = field(default_factory=list)  # the last run's, in its own order
    training: str | None = None  # the fingerprint of that run
    plan: dict[str, Any] = field(default_factory=dict)
    curve: list[dict[str, Any]] = field(default_factory=list)
    validation_classes: list[str] = field(default_factory=list)  # those that picked a checkpoint


@dataclass(eq=False)
class Backbone:
    """`network` is plain float32 on the CPU: normalised images [n, 3, size, size] to [n, dim]."""

    name: str
    network: nn.Module = field(repr=False)
    blueprint: Blueprint
    preprocessing: Preprocessing
    history: History = field(default_factory=History, repr=False)
    beside: Tensors = field(default_factory=dict, repr=False)  # the recipe's classifiers and such
    extras: Tensors = field(default_factory=dict, repr=False)  # what stage two gets of those

    def __post_init__(self) -> None:
        self.network.eval()
        size = self.preprocessing.geometry.size
        try:
            self.dim: int = self._probe().shape[1]
        except (RuntimeError, AssertionError, TypeError, ValueError, AttributeError) as error:
            raise HeadlabError(
                f"{self.name} does not turn images [n, 3, {size}, {size}] into one tensor: {error}"
            ) from None

    @property
    def fingerprint(self) -> str:
        """Of the weights, the architecture and the preprocessing."""
        # No name stands for a user's own code, so its answer to a fixed input does.
        code = [] if self.blueprint.architecture else [repr(self.network), self._probe().numpy()]
        weights = fingerprint_tensors(self.network.state_dict())
        return fingerprint(weights, asdict(self.blueprint), asdict(self.preprocessing), code)

    def layout(self) -> torch.memory_format:
        """Channels-last, which is faster, unless a user's module reshapes in a way that bars it."""
        if not self.blueprint.architecture:
            try:
                self._probe(layout=torch.channels_last)
            except RuntimeError:
                return torch.contiguous_format
        return torch.channels_last

    def agrees_with(self, rewritten: nn.Module) -> bool:
        expected = self._probe()
        return bool((self._probe(rewritten) - expected).norm() <= 1e-3 * expected.norm())

    def _probe(
        self,
        stand_in: nn.Module | None = None,
        layout: torch.memory_format = torch.contiguous_format,
    ) -> Tensor:
        network = self.network if stand_in is None else stand_in
        size, threads = self.preprocessing.geometry.size, torch.get_num_threads()
        images = (torch.arange(3 * size * size) * 37 % 101 / 50 - 1).view(1, 3, size, size)
        torch.set_num_threads(1)  # the last bits must not depend on the number of threads
        try:
            with torch.no_grad():
                return network(images.contiguous(memory_format=layout))
        finally:
            torch.set_num_threads(threads)
