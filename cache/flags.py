"""Command-line flags from the fields of an options dataclass."""

import typing
from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from cache.options import Option, build, options_of

Command = Callable[..., None]
Decorator = Callable[[Command], Command]


def takes(keyword: str, owner: type, as_typed: bool = False) -> Decorator:
    """Give a command a flag for each field of `owner`, and pass it an instance as `keyword`.

    With `as_typed` it gets only what was typed, as a dictionary.
    """
    fields = options_of(owner)

    def decorate(command: Command) -> Command:
        @wraps(command)
        def gather(**values: Any) -> None:
            typed = {name: value for name in fields if (value := values.pop(name)) is not None}
            command(**values, **{keyword: typed if as_typed else build(owner, typed)})

        decorated: Command = gather
        for known in reversed(fields.values()):
            decorated = _flag(known)(decorated)
        return decorated

    return decorate


def _flag(known: Option) -> Decorator:
    name = known.name.replace("_", "-")
    if known.type is bool:
        names = f"--{name}/--no-{name}" if known.default else f"--{name}"
        return click.option(names, is_flag=True, default=None, help=known.help)
    shown = ",".join(map(str, known.default)) if known.is_list else known.default
    text = known.help + ("" if shown in (None, "") else f"  [default: {shown}]")
    choices = "|".join(word for word in typing.get_args(known.type) if isinstance(word, str))
    if known.is_list:  # of a repeated flag, click would keep only the last
        return click.option(f"--{name}", help=text, metavar="A,B", multiple=True, callback=_joined)
    return click.option(f"--{name}", help=text, metavar=choices or "VALUE")


def _joined(context: click.Context, _: click.Parameter, texts: tuple[str, ...]) -> str | None:
    return ",".join(texts) if texts else None
