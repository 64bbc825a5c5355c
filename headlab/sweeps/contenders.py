"""The heads of a sweep: one contender for each row of its table."""

import copy
import os
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from cache.errors import HeadlabError, unknown
from cache.fingerprints import fingerprint
from headlab.contract.head import Head
from headlab.contract.spec import Spec, as_head, expand
from headlab.evaluation.result import Result
from headlab.sweeps.options import SweepOptions


@dataclass(eq=False)
class Contender:
    head: Head
    name: str  # as it was asked for, before any changed defaults
    source: str  # stands for its code and weights; unique where we cannot vouch for those
    grid: str | None = None
    point: dict[str, str] = field(default_factory=dict)  # the options that its grid varies
    optional: bool = False
    result: Result | None = None
    seeds: int = 1

    def runs(self) -> Iterator[tuple[Head, str]]:
        """The head for each training seed, with a digest of all that decides its answers."""
        for step in range(self.seeds):
            head = copy.copy(self.head)
            if step:
                vars(head)["seed"] += step
            yield head, fingerprint(self.source, _plain_options(head))


def listed(heads: Any) -> list[Any]:
    """Several heads, or one on its own. A pipeline or a torch module iterates, but is one."""
    if isinstance(heads, Mapping):  # its keys would be scored, and its values not
        raise HeadlabError("Give the heads as a list, and not a dictionary. Each names itself.")
    alone = isinstance(heads, str) or callable(heads) or hasattr(heads, "fit")
    return list(heads) if isinstance(heads, Iterable) and not alone else [heads]


def contenders_of(
    things: Sequence[Any], options: SweepOptions, optional: Sequence[str] = ()
) -> list[Contender]:
    """From SPECs, grids, finished results and all else that makes a head."""
    defaults = _defaults(options.head_defaults)
    found: dict[object, Contender] = {}
    for thing in things:
        if isinstance(thing, str | os.PathLike):
            for contender in _from_spec(os.fspath(thing), defaults):
                contender.optional = thing in optional
                found.setdefault((contender.head.label, contender.grid), contender)
        else:
            result = thing if isinstance(thing, Result) else None
            head = copy.copy(result.head if result else as_head(thing))
            found[len(found)] = Contender(head, head.label, uuid.uuid4().hex, result=result)
    contenders = list(found.values())
    if not contenders:
        raise HeadlabError("There are no heads to compare. Give at least one.")
    offered = {key for contender in contenders for key in contender.head.options}
    for key in defaults.keys() - offered:
        raise unknown("option of these heads", key, offered)
    _tell_apart(contenders)
    _repeat_training(contenders, options.training_seeds)
    names = {name for one in contenders for name in (one.name, one.head.label, one.grid) if name}
    if options.baseline is not None and options.baseline not in names:
        raise unknown("baseline", options.baseline, names)
    return contenders


def _defaults(pairs: Sequence[str]) -> dict[str, str]:
    defaults = {}
    for pair in pairs:
        key, _, value = (part.strip() for part in pair.partition("="))
        if not key or not value:
            raise HeadlabError(f"Head defaults are written key=value, but got {pair!r}.")
        defaults[key.replace("-", "_")] = value
    return defaults


def _from_spec(text: str, defaults: dict[str, str]) -> Iterator[Contender]:
    specs = expand(text)
    varied = [key for key, first in specs[0].options if dict(specs[-1].options)[key] != first]
    for spec in specs:
        head, given = spec.build(), {key.replace("-", "_") for key, _ in spec.options}
        unset = head.options.keys() - given if head.origin is None else set()
        if added := tuple(pair for pair in defaults.items() if pair[0] in unset):
            head = replace(spec, options=spec.options + added).build()
        point = {key: value for key, value in spec.options if key in varied}
        yield Contender(head, str(spec), _source(spec, head), text if varied else None, point)


def _source(spec: Spec, head: Head) -> str:
    """A user's code may import anything or read any file, so only ours can be known by name."""
    kind = type(head)
    if _is_ours(head) and spec.is_folder:  # its description holds the digest of its weights
        return fingerprint(Path(spec.target, "head.json").read_bytes(), spec.options)
    if _is_ours(head) and kind.name == spec.target:
        return f"{kind.__module__}.{kind.__qualname__}"
    return uuid.uuid4().hex


def _is_ours(head: Head) -> bool:
    return type(head).__module__.startswith("headlab.heads.")


def _plain_options(head: Head) -> dict[str, str]:
    return {
        key: repr(value) for key, value in head.options.items() if _is_ours(head) or key == "seed"
    }


def _tell_apart(contenders: Sequence[Contender]) -> None:
    """Number the heads that share a label, as two lambdas do."""
    seen: Counter[object] = Counter()
    for contender in contenders:
        label = contender.head.label
        seen[label, contender.grid] += 1
        if (count := seen[label, contender.grid]) > 1:
            contender.name = contender.head.spec = f"{label} ({count})"


def _repeat_training(contenders: Sequence[Contender], seeds: int) -> None:
    seeded = [
        contender
        for contender in contenders
        if type(contender.head.options.get("seed")) is int and contender.head.origin is None
    ]
    if seeds > 1 and not seeded:
        raise HeadlabError(
            f"{seeds} training seeds were asked for, but no head here has a seed option to vary."
        )
    for contender in seeded:
        contender.seeds = seeds
