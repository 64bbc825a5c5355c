"""Options are typed dataclass fields, from which the command line, SPECs and TOML all follow."""

import dataclasses
import math
import os
import typing
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, TypeVar

import msgspec

from cache.errors import HeadlabError, unknown

T = TypeVar("T")


def option(default: T, help: str, *, least: float | None = None, most: float | None = None) -> T:
    """A dataclass field with its help text and its inclusive range."""
    return dataclasses.field(default=default, metadata={"help": help, "least": least, "most": most})


def option_as_in(owner: type, name: str, default: Any = dataclasses.MISSING) -> Any:
    """The field `name` of another dataclass, with its own default or a new one."""
    known = options_of(owner)[name]
    default = known.default if default is dataclasses.MISSING else default
    return option(default, known.help, least=known.least, most=known.most)


@dataclasses.dataclass(frozen=True)
class Option:
    """What a dataclass declares about one of its fields."""

    name: str
    type: Any
    default: Any
    help: str = ""
    least: float | None = None
    most: float | None = None

    @property
    def is_list(self) -> bool:
        return typing.get_args(self.type)[1:] == (...,)

    def convert(self, value: Any) -> Any:
        """`value`, which may be text as typed, as this option's type and within its range."""
        if self.is_list:
            entry = dataclasses.replace(self, type=typing.get_args(self.type)[0])
            return tuple(map(entry.convert, _entries(value)))
        for reading in _readings(value):
            try:
                return self._within_range(msgspec.convert(reading, self.type, strict=False))
            except msgspec.ValidationError:
                continue
        raise HeadlabError(f"Option {self.name} takes {_describe(self.type)}, but got {value!r}.")

    def _within_range(self, value: Any) -> Any:
        if not isinstance(value, int | float):
            return value
        if isinstance(value, float) and not math.isfinite(value):
            raise HeadlabError(f"Option {self.name} must be finite, but got {value}.")
        if self.least is not None and value < self.least:
            raise HeadlabError(f"Option {self.name} is at least {self.least}, but got {value}.")
        if self.most is not None and value > self.most:
            raise HeadlabError(f"Option {self.name} is at most {self.most}, but got {value}.")
        return value


def _entries(value: Any) -> Iterable[Any]:
    """A list may be text with commas, a table of key=value, any sequence, or its one entry."""
    if isinstance(value, str):
        return [entry.strip() for entry in value.split(",")]
    if isinstance(value, Mapping):
        return [f"{key}={entry}" for key, entry in value.items()]
    return value if isinstance(value, Iterable) else [value]


def _readings(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [value, parse_scalar(value)]
    if isinstance(value, os.PathLike):
        return [os.fspath(value)]
    return [value.item() if hasattr(value, "dtype") and not value.shape else value]


def _describe(kind: Any) -> str:
    plain = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
    members = typing.get_args(kind)
    if typing.get_origin(kind) is typing.Literal:
        return ("one of " if members[1:] else "") + ", ".join(map(str, members))
    if members:
        return " or ".join(map(_describe, members))
    return "none" if kind is type(None) else plain.get(kind, getattr(kind, "__name__", str(kind)))


def parse_scalar(text: str) -> Any:
    """The number, truth value or None that `text` spells, or else the text."""
    words = {"none": None, "true": True, "false": False}
    if text.lower() in words:
        return words[text.lower()]
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    return text


def options_of(owner: type) -> dict[str, Option]:
    """The fields of a dataclass that its constructor takes."""
    return _options_of(owner)


@cache
def _options_of(owner: Any) -> dict[str, Option]:
    hints = typing.get_type_hints(owner)
    return {
        field.name: Option(field.name, hints[field.name], field.default, **field.metadata)
        for field in dataclasses.fields(owner)
        if field.init
    }


def converted(owner: type, values: Mapping[str, Any], label: str = "") -> dict[str, Any]:
    """Loosely typed values for some fields of the dataclass `owner`. Keys may use - for _."""
    known, fields = options_of(owner), {}
    for key, value in values.items():
        name = key.replace("-", "_")
        if name not in known:
            raise unknown(f"{label} option".strip(), key, known)
        if name in fields:
            raise HeadlabError(f"Option {name} is given twice.")
        fields[name] = known[name].convert(value) if known[name].help else value
    return fields


def build(owner: type[T], values: Mapping[str, Any], label: str = "") -> T:
    """An instance of the dataclass `owner` from loosely typed values."""
    return owner(**converted(owner, values, label))


class Checked:
    """A base for option dataclasses: fields made by `option` are checked on construction."""

    def __post_init__(self) -> None:
        for name, declared in options_of(type(self)).items():
            if declared.help:
                object.__setattr__(self, name, declared.convert(getattr(self, name)))
