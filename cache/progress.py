"""Messages and progress bars. Both go to standard error, so that tables can be piped."""

import os
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

SECONDS_BETWEEN_LOG_LINES = 20


def say(message: str) -> None:
    """Tell the user something, without breaking a running bar."""
    if not _silent():
        tqdm.write(message, file=sys.stderr)


def progress(
    things: Iterable[Any] | None = None, *, what: str, unit: str, **settings: Any
) -> "tqdm[Any]":
    """A bar with the time remaining. Short work shows none, and a log gets a line now and then."""
    if sys.stderr.isatty():
        settings |= {"delay": 1, "mininterval": 0.2, "dynamic_ncols": True}
    else:
        every = SECONDS_BETWEEN_LOG_LINES
        settings |= {
            "delay": every,
            "mininterval": every,
            "file": _Log(),
            "ncols": 0,
            "position": 0,
        }
    if _silent():
        settings["disable"] = True
    return _Bar(things, desc=what, unit=f" {unit}", miniters=1, leave=False, **settings)


def _silent() -> bool:
    """Under `torchrun` the first process speaks for all."""
    return "LOCAL_RANK" in os.environ and os.environ.get("RANK", "0") != "0"


class _Bar(tqdm):
    def refresh(self, nolock: bool = False, lock_args: Any = None) -> None:
        # After a message tqdm draws even a bar that is not due yet, and then never wipes it.
        if not nolock or self.last_print_t >= self.start_t + self.delay:
            super().refresh(nolock, lock_args)


class _Log:
    """Turns each redrawing of a bar into a whole line."""

    def write(self, text: str) -> None:
        if line := text.strip():
            sys.stderr.write(f"{line}\n")
