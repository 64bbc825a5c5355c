"""Finished cells: one head on one set of episodes, under a key of all that decides its numbers."""

import json
from pathlib import Path

import numpy as np

from cache import files
from cache.errors import HeadlabError
from cache.fingerprints import fingerprint
from cache.progress import say
from headlab.evaluation.scoring import HeadError
from headlab.stats.summary import Summary

FORMAT = "headlab sweep cell"
FORMAT_VERSION = 1


class Cells:
    """Cells in memory, with the failures that stand in place of some."""

    def __init__(self) -> None:
        self.failures: dict[str, HeadError] = {}
        self._summaries: dict[str, Summary] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._summaries

    def __getitem__(self, key: str) -> Summary:
        return self._summaries[key]

    def keep(self, key: str, summary: Summary) -> None:
        self._summaries[key] = summary

    def name(self, key: str) -> str:
        """Where the cell is, within its sweep's folder."""
        return ""


class KeptCells(Cells):
    """Cells as files, which are written in one step and never removed."""

    def __init__(self, out: Path) -> None:
        super().__init__()
        self.out = out.resolve()
        (self.out / "cells").mkdir(exist_ok=True)

    def __contains__(self, key: str) -> bool:
        if not (self.out / self.name(key)).exists():
            return False
        try:
            self[key]
        except HeadlabError as error:
            say(f"{error} It is scored again.")
            return False
        return True

    def __getitem__(self, key: str) -> Summary:
        path = self.out / self.name(key)
        try:
            with path.open("rb") as file:
                arrays = dict(np.load(file))
            header = json.loads(arrays.pop("header").item())
            files.check_format(header, path, FORMAT, FORMAT_VERSION)
            if header["checksum"] != fingerprint(key, header["facts"], arrays):
                raise ValueError("it does not match its checksum")
        except Exception as error:  # a flipped bit can make zipfile raise almost anything
            raise HeadlabError(f"The kept cell {path} is damaged ({error}).") from None
        return Summary(**arrays, **header["facts"])

    def keep(self, key: str, summary: Summary) -> None:
        fields = vars(summary).items()
        facts = {name: value for name, value in fields if not isinstance(value, np.ndarray)}
        arrays = {name: value for name, value in fields if name not in facts}
        header = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "facts": facts,
            "checksum": fingerprint(key, facts, arrays),
        }
        with files.replacing(self.out / self.name(key)) as scratch:
            np.savez(scratch, header=json.dumps(header), **arrays)

    def name(self, key: str) -> str:
        return f"cells/{key}.npz"
