"""Finding the image files under a folder."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from backbone.data.decoding import FORMATS
from backbone.data.png import PNG_START
from cache.errors import HeadlabError, listing
from cache.progress import say

LITTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
JPEG_START = b"\xff\xd8\xff"
SUFFIXES = tuple(suffix for suffix, kind in Image.EXTENSION.items() if kind in FORMATS)

Folder = tuple[str, ...]  # the names that lead to it from the root


@dataclass
class Tree:
    root: Path
    images: dict[Folder, list[str]] = field(default_factory=dict)  # only folders that hold some
    others: list[Path] = field(default_factory=list)  # visible files that are not images
    hidden: list[Path] = field(default_factory=list)

    def report_passed_over(self) -> None:
        if passed := [path.relative_to(self.root) for path in self.others + self.hidden]:
            say(f"Passed over {len(passed):,} entries that are not images: {listing(passed, 4)}.")


def walk(root: Path) -> Tree:
    """All that lies under `root`, in order, following links but never in a circle."""
    tree = Tree(root)

    def visit(folder: Folder, above: frozenset[str]) -> None:
        path = root.joinpath(*folder)
        if (real := os.path.realpath(path)) in above:
            return
        try:
            entries = sorted(os.scandir(path), key=lambda entry: entry.name)
        except OSError as error:
            raise HeadlabError(f"Cannot read the folder {path}: {error.strerror}.") from None
        for entry in entries:
            if entry.name.startswith(".") or entry.name in LITTER:
                tree.hidden.append(Path(entry))
            elif entry.is_dir():
                visit((*folder, entry.name), above | {real})
            elif _is_image(entry):
                tree.images.setdefault(folder, []).append(entry.name)
            else:
                tree.others.append(Path(entry))

    visit((), frozenset())
    return tree


def list_images(sources: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """The files given, whatever they are, and the images under the folders given, each once."""
    paths: list[Path] = []
    for source in map(Path, sources):
        if source.is_dir():
            tree = walk(source)
            tree.report_passed_over()
            paths += (source.joinpath(*at, name) for at in tree.images for name in tree.images[at])
        else:
            paths.append(source)
    return list(dict.fromkeys(paths))


def _is_image(entry: os.DirEntry[str]) -> bool:
    """A file named as an image counts even if it is damaged, so that it gets reported."""
    if not entry.is_file() and not entry.is_symlink():
        return False
    if entry.name.lower().endswith(SUFFIXES):
        return True
    try:
        with Path(entry).open("rb") as file:
            if not file.read(8).startswith((PNG_START, JPEG_START)):
                Image.open(file, formats=FORMATS)
    except Exception as error:  # image libraries raise all kinds on other files
        return isinstance(error, Image.DecompressionBombError)
    return True
