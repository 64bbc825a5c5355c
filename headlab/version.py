"""Which headlab this is, for the keys of all that is kept and reused."""

from functools import cache
from pathlib import Path

import headlab
from cache import files
from cache.fingerprints import fingerprint


@cache
def code_version() -> str:
    """Our version and our source text, which an edit changes even where the version stays."""
    ours, ground = Path(headlab.__file__).parent, Path(files.__file__).parent
    sources = [
        path
        for folder in (ours, ground / "draws")
        for path in sorted(folder.rglob("*.py"))
        if path.parent not in (ours / "report", ours / "workflows")
    ]
    return fingerprint(headlab.__version__, [path.read_bytes() for path in sources])
