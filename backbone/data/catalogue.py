"""What every form of data set is first read into: a list of labelled pictures."""

import unicodedata
from dataclasses import dataclass
from typing import NamedTuple

from backbone.data.benchmarks import Benchmark
from backbone.data.decoding import Picture


class Entry(NamedTuple):
    id: str
    label: str
    picture: Picture
    split: str | None = None  # as the data itself has it
    group: str | None = None


@dataclass(frozen=True)
class Catalogue:
    entries: list[Entry]
    benchmark: Benchmark | None = None  # where the files' form tells it


def portable(name: str) -> str:
    """A file's name as text that is the same on every system: macOS stores accents apart."""
    if name.isascii():
        return name
    readable = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", readable)
