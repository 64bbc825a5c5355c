"""Options are typed dataclass fields, from which the command line, SPECs and TOML all follow."""

import dataclasses
import math
import typing
from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar

import msgspec

from cache.errors import HeadlabError, unknown

T = TypeVar("T")


def option(default: T, help: str, *, least: float | None = None, most: float | None = None) -> T:
    """A dataclass field with its help text and its inclusive range."""
    return dataclasses.field(default=default, metadata={"help": help, "least": least, "most": most})


@dataclasses.dataclass(frozen=True)
class Option:
    """What a dataclass declares about one of its fields."""

    name: str
    type: Any
    default: Any
    help: str = ""
    least: float | None = None
    most: float | None = None

    def convert(self, value: Any) -> Any:
        """`value`, which may be text as typed, as this option's type and within its range."""
        readings = [value.item() if hasattr(value, "dtype") and not value.shape else value]
        if isinstance(value, str):
            readings.append(parse_scalar(value))
        for reading in readings:
            try:
                return self._within_range(msgspec.convert(reading, self.type, strict=False))
            except msgspec.ValidationError:
                continue
        raise HeadlabError(f"Option {self.name} takes {self.expected}, but got {value!r}.")

    @property
    def expected(self) -> str:
        return _describe(self.type)

    def _within_range(self, value: Any) -> Any:
        for number in value if isinstance(value, tuple) else [value]:
            if not isinstance(number, int | float):
                continue
            if isinstance(number, float) and not math.isfinite(number):
                raise HeadlabError(f"Option {self.name} must be finite, but got {number}.")
            if self.least is not None and number < self.least:
                raise HeadlabError(
                    f"Option {self.name} is at least {self.least}, but got {number}."
                )
            if self.most is not None and number > self.most:
                raise HeadlabError(f"Option {self.name} is at most {self.most}, but got {number}.")
        return value


def _describe(kind: Any) -> str:
    plain = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
    members = typing.get_args(kind)
    if typing.get_origin(kind) is typing.Literal:
        return "one of " + ", ".join(map(str, members))
    if typing.get_origin(kind) is tuple:
        return f"a list, each entry {_describe(members[0])}"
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


def build(owner: type[T], values: Mapping[str, Any], label: str = "") -> T:
    """An instance of the dataclass `owner` from loosely typed values. Keys may use - for _."""
    known = options_of(owner)
    converted = {}
    for key, value in values.items():
        name = key.replace("-", "_")
        if name not in known:
            raise unknown(f"{label} option".strip(), key, known)
        converted[name] = known[name].convert(value) if known[name].help else value
    return owner(**converted)


class Checked:
    """A base for option dataclasses: fields made by `option` are checked on construction."""

    def __post_init__(self) -> None:
        for name, declared in options_of(type(self)).items():
            if declared.help:
                object.__setattr__(self, name, declared.convert(getattr(self, name)))
