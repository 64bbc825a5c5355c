"""Messages and progress bars. Both go to standard error, so that tables can be piped."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def say(message: str) -> None:
    """Tell the user something, without breaking a running bar."""
    tqdm.write(message, file=sys.stderr)


def progress(
    things: Iterable[Any] | None = None, *, what: str, unit: str, **settings: Any
) -> "tqdm[Any]":
    """A bar with the time remaining. Short work shows none, and a log file gets few updates."""
    on_terminal = sys.stderr.isatty()
    return tqdm(
        things,
        desc=what,
        unit=f" {unit}",
        delay=1 if on_terminal else 5,
        mininterval=0.2 if on_terminal else 15,
        maxinterval=60,
        leave=False,
        dynamic_ncols=True,
        **settings,
    )
