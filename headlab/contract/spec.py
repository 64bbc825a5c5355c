"""SPECs: the text that names a head and its options, or a grid of them."""

import copy
import importlib
import itertools
import math
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from cache.errors import HeadlabError, unknown
from cache.fingerprints import fingerprint
from headlab.contract.adapters import adapt
from headlab.contract.head import Head
from headlab.contract.registry import built_in_head, find_head

MAX_GRID = 10_000


@dataclass(frozen=True)
class Spec:
    """One cell of a grid: what to load, and its options as typed."""

    target: str  # name, file.py:Object, package.module:Object, or a saved head's folder
    options: tuple[tuple[str, str], ...] = ()

    def __str__(self) -> str:
        return ":".join([self.target, *(f"{key}={value}" for key, value in self.options)])

    @property
    def is_folder(self) -> bool:
        """A folder with a built-in head's name does not hide that head; it is `./name`."""
        marker = Path(self.target, "head.json")
        return os.path.isfile(marker) and not built_in_head(self.target)  # noqa: PTH113 - Path raises on long text

    def build(self) -> Head:
        if self.is_folder:
            from headlab.metatraining.saving import load_head

            head = load_head(Path(self.target), dict(self.options))
        else:
            head = copy.copy(adapt(_load(self.target), dict(self.options)))
        head.spec = str(self)
        return head


def expand(text: str) -> list[Spec]:
    """The cells of `target:key=a,b:other=x,y`, with the last option varying fastest."""
    parts = [part.strip() for part in text.split(":")]
    first_option = next((at for at in range(1, len(parts)) if "=" in parts[at]), len(parts))
    if Spec(text).is_folder:
        return [Spec(text)]
    target = ":".join(parts[:first_option])
    if not all(parts):
        raise HeadlabError(f"The SPEC {text!r} has an empty part. Write name or name:key=value.")
    grid: dict[str, list[str]] = {}
    for part in parts[first_option:]:
        key, _, listed = (piece.strip() for piece in part.partition("="))
        values = [value.strip() for value in listed.split(",")]
        if not key or not all(values):
            raise HeadlabError(f"In the SPEC {text!r}, {part!r} is not key=value or key=a,b,c.")
        keys = {known.replace("-", "_") for known in (*grid, key)}
        if len(keys) == len(grid) or len(set(values)) < len(values):
            raise HeadlabError(f"The SPEC {text!r} gives {key}, or one of its values, twice.")
        grid[key] = values
    if (cells := math.prod(map(len, grid.values()))) > MAX_GRID:
        raise HeadlabError(
            f"The grid of {target} has {cells:,} cells, and the limit is {MAX_GRID:,}."
        )
    choices = itertools.product(*grid.values())
    return [Spec(target, tuple(zip(grid, values, strict=True))) for values in choices]


def as_heads(thing: Any) -> list[Head]:
    """A SPEC's cells, or the one head that anything else makes."""
    if isinstance(thing, str | os.PathLike):
        return [spec.build() for spec in expand(_as_text(thing))]
    return [adapt(thing, {})]


def as_head(thing: Any, **options: Any) -> Head:
    """A head from a SPEC, a function, a scikit-learn classifier or a torch module, with options."""
    if not isinstance(thing, str | os.PathLike):
        return adapt(thing, options)
    cells = expand(
        ":".join([_as_text(thing), *(f"{key}={value}" for key, value in options.items())])
    )
    if len(cells) > 1:
        raise HeadlabError(
            f"{thing} is a grid of {len(cells)} heads, and one is needed here. "
            "sweep-heads and headlab.compare take grids."
        )
    return cells[0].build()


def _as_text(spec: str | os.PathLike[str]) -> str:
    text = os.fspath(spec)
    return f".{os.sep}{text}" if isinstance(spec, os.PathLike) and built_in_head(text) else text


def _load(target: str) -> Any:
    source, _, name = target.rpartition(":")
    if not source:
        if target.endswith(".py"):
            raise HeadlabError(f"Say which object of {target} is the head: {target}:Name.")
        if os.sep in target:
            raise HeadlabError(f"{target} is not a folder written by meta-train.")
        if "," in target:
            raise HeadlabError(f"A SPEC names one head, so give those of {target!r} one by one.")
        return find_head(target)
    try:
        module = (
            _import_file(Path(source))
            if source.endswith(".py")
            else importlib.import_module(source)
        )
    except HeadlabError:
        raise
    except SystemExit:
        raise HeadlabError(
            f'{source} exits when it is loaded. Put its script under `if __name__ == "__main__":`.'
        ) from None
    except Exception as error:
        raise HeadlabError(
            f"Cannot load {source} for the head {target}: {type(error).__name__}: {error}."
            + " An option is written key=value." * (not source.endswith(".py"))
        ) from error
    if not hasattr(module, name):
        raise unknown(f"object in {source}", name, (key for key in vars(module) if key[0] != "_"))
    return getattr(module, name)


def _import_file(path: Path) -> ModuleType:
    """Run a user's file once for each version of its text. It may import its neighbours."""
    import cloudpickle

    text = path.read_bytes()
    name = f"headlab_user_{fingerprint(str(path.resolve()), text)}"
    if name not in sys.modules:
        module = ModuleType(name)
        module.__file__ = str(path)
        if (folder := str(path.resolve().parent)) not in sys.path:
            sys.path.append(folder)
        sys.modules[name] = module
        try:
            exec(compile(text, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
        cloudpickle.register_pickle_by_value(module)  # worker processes cannot import it by name
    return sys.modules[name]
