"""Finding heads by name, importing only the one asked for."""

import importlib
import pkgutil
from functools import cache
from importlib.metadata import entry_points
from typing import Any

import headlab.heads
from cache.errors import unknown
from cache.options import options_of
from headlab.contract.head import Head

ENTRY_POINT_GROUP = "headlab.heads"


@cache
def _modules() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(headlab.heads.__path__)]


def _heads_in(module_name: str) -> dict[str, type[Head]]:
    members = vars(importlib.import_module(f"headlab.heads.{module_name}")).values()
    classes = [kind for kind in members if isinstance(kind, type) and issubclass(kind, Head)]
    return {kind.name: kind for kind in classes if vars(kind).get("name")}


def built_in_heads() -> dict[str, type[Head]]:
    return dict(sorted(pair for module in _modules() for pair in _heads_in(module).items()))


def built_in_head(name: str) -> type[Head] | None:
    for module in (name.replace("-", "_"), name.split("-")[0]):
        if module in _modules() and name in (found := _heads_in(module)):
            return found[name]
    return None


def find_head(name: str) -> Any:
    """The built-in head of that name, or else what an installed package offers under it."""
    if found := built_in_head(name):
        return found
    offered = entry_points(group=ENTRY_POINT_GROUP)
    if name in offered.names:
        return offered[name].load()
    raise unknown("head", name, [*built_in_heads(), *offered.names])


def describe_heads() -> str:
    """Every head, with what it declares and its options."""
    lines = []
    for name, kind in built_in_heads().items():
        marks = ("transductive", "needs_views", "needs_base", "needs_validation")
        declared = ", ".join(
            mark.replace("_", " ") for mark in marks if getattr(kind, mark) is True
        )
        lines.append(
            f"{name}: {(kind.__doc__ or '').splitlines()[0]}" + f" [{declared}]" * bool(declared)
        )
        for known in options_of(kind).values():
            lines.append(f"    {f'{known.name}={known.default}':<28} {known.help}")
    lines += [
        f"{point.name}: from {point.value}" for point in entry_points(group=ENTRY_POINT_GROUP)
    ]
    return "\n".join(lines)
