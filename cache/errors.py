"""The one error that reaches users as a message and not as a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class HeadlabError(ValueError):
    """A request that cannot be met, or an input that cannot be trusted, with the cause."""


def listing(things: Iterable[object], most: int = 8) -> str:
    """Join things for a message, cutting a long list short."""
    texts = [str(thing) for thing in things]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def unknown(kind: str, name: str, known: Iterable[str]) -> HeadlabError:
    """The error for a name that is not among `known`, with the likeliest intended one."""
    choices = sorted(known)
    close = get_close_matches(name, choices, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    offer = f"Choose from: {listing(choices, 40)}." if choices else "There are none."
    return HeadlabError(f"Unknown {kind} {name!r}.{hint} {offer}")
