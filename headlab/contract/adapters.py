"""Making a head of what users bring: a function, a scikit-learn classifier or a torch module."""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import numpy as np

from cache.draws.sampler import Shape
from cache.errors import HeadlabError, unknown
from cache.options import build, options_of, parse_scalar
from headlab.contract.head import Head
from headlab.episodes.batch import Batch

T = TypeVar("T")
TRAITS = ("transductive", "class_order_dependent", "fixed_ways", "scores_are", "threadsafe")
CALLING = ("batched", "torch")


def declare(**traits: Any) -> Callable[[T], T]:
    """Say what a head of any kind is: any of `Head`'s traits that apply to it.

    For a function, `batched=True` asks for [B, ...] arrays, and `torch=True` for tensors.
    """
    for trait in traits:
        if trait not in TRAITS + CALLING:
            raise unknown("trait", trait, TRAITS + CALLING)

    def mark(thing: T) -> T:
        if not issubclass(thing if isinstance(thing, type) else type(thing), Head):
            thing.headlab_traits = _traits_of(thing) | traits  # type: ignore[attr-defined]
            return thing
        if traits.keys() & set(CALLING):
            raise HeadlabError(
                "batched and torch are for functions. A Head is always given a batch."
            )
        for trait, value in traits.items():
            setattr(thing, trait, value)
        return thing

    return mark


def _traits_of(thing: Any) -> dict[str, Any]:
    inherited = _traits_of(thing.func) if isinstance(thing, partial) else {}
    return inherited | getattr(thing, "headlab_traits", {})


class FunctionHead(Head):
    """A function of (support, labels, query)."""

    function: Callable[..., Any]
    keywords: dict[str, Any]
    batched: bool = False
    torch: bool = False

    def scores(self, batch: Batch) -> np.ndarray:
        if self.batched:
            return self._call(batch.support, batch.support_labels, batch.query)
        # Each answer is copied, since a function may fill the same array every time.
        return np.array([np.asarray(self._call(*episode)).copy() for episode in batch.episodes()])

    def block_size(self, shape: Shape, dim: int) -> int:
        if self.batched:
            return super().block_size(shape, dim)
        return min(128, 2**18 // (shape.max_ways * shape.query_rows))  # only scores pile up

    def _call(self, *arrays: np.ndarray) -> Any:
        if not self.torch:
            return self.function(*arrays, **self.keywords)
        import torch

        from cache.devices import choose_device

        device = choose_device(self.setting.device)
        tensors = [torch.from_numpy(array).to(device) for array in arrays]
        return self.function(*tensors, **self.keywords).detach().float().cpu().numpy()


def adapt(thing: Any, options: Mapping[str, Any]) -> Head:
    """`thing` as a head. `options` may be text, as typed in a SPEC."""
    kind = thing if isinstance(thing, type) else type(thing)
    if issubclass(kind, Head):
        if thing is kind or options:
            return _subclass(kind, {} if thing is kind else thing.options, options)
        return thing
    values = {key: parse_scalar(v) if isinstance(v, str) else v for key, v in options.items()}
    traits = _traits_of(thing)
    calling = {key: traits.pop(key) for key in CALLING if key in traits}
    head: Head
    if "torch" in sys.modules and issubclass(kind, sys.modules["torch"].nn.Module):
        from headlab.metatraining.modules import module_head

        head = module_head(thing, values)
    elif hasattr(thing, "fit") and hasattr(thing, "predict"):
        from headlab.contract.estimators import GivenEstimator

        head = GivenEstimator.of(thing, values)
    elif callable(thing) and thing is not kind:
        _check_call(thing, values)
        head = FunctionHead(function=thing, keywords=values, **calling)
    else:
        raise HeadlabError(
            f"{thing!r} is not a head. Give a SPEC, a headlab.Head, a function of "
            "(support, labels, query), a scikit-learn classifier or a torch module."
        )
    vars(head).update(traits)
    typed = (f"{key}={value}" for key, value in options.items())
    head.spec = head.spec or ":".join([getattr(thing, "__name__", kind.__name__), *typed])
    return head


def _subclass(kind: type[Head], kept: Mapping[str, Any], options: Mapping[str, Any]) -> Head:
    """Text is read as its field's type, also where the field was not made by `option`."""
    known, name, values = options_of(kind), kind.name or kind.__name__, dict(kept)
    for key, value in options.items():
        key = key.replace("-", "_")
        if isinstance(value, str) and key in known:
            value = parse_scalar(value) if known[key].type is Any else known[key].convert(value)
        values[key] = value
    try:
        return build(kind, values, name)
    except TypeError as error:
        raise HeadlabError(f"{name} cannot be made with these options: {error}.") from error


def _check_call(function: Callable[..., Any], keywords: Mapping[str, Any]) -> None:
    try:
        inspect.signature(function).bind("support", "labels", "query", **keywords)
    except TypeError as error:
        name = getattr(function, "__name__", function)
        raise HeadlabError(
            f"{name} cannot be called with (support, labels, query) and its options: {error}."
        ) from None
