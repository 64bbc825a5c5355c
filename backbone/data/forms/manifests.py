"""CSV files of paths and labels, with optional splits and groups."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from backbone.data.catalogue import Catalogue, Entry, portable
from backbone.data.options import DataOptions
from cache.errors import HeadlabError, listing
from cache.progress import say
from cache.splits import require_split
from cache.tables import read_csv


def read_manifests(manifests: Mapping[Path, str | None], options: DataOptions) -> Catalogue:
    """The images that the files list. Each file maps to the split that its name gives, if any."""
    by_path: dict[str, Entry] = {}
    repeated = []
    for manifest, split in manifests.items():
        for entry in _entries(manifest, split):
            if entry.id in by_path:
                repeated.append(entry.id)
            if by_path.setdefault(entry.id, entry) != entry:
                raise HeadlabError(
                    f"{manifest} lists {entry.id} again, with another label, split or group."
                )
    if not by_path:
        raise HeadlabError(f"{listing(manifests)} lists no images.")
    if not any(map(os.path.isfile, by_path)):
        raise HeadlabError(
            f"None of the files that {listing(manifests)} lists is there, such as "
            f"{next(iter(by_path))}. Paths start at the CSV's folder, unless they are absolute."
        )
    if repeated:
        say(f"Left out {len(repeated):,} rows that repeat another: {listing(repeated, 4)}.")
    if not options.characters:
        _refuse_lookalikes({entry.label for entry in by_path.values()})
    # Ids start below the folder that all the images share, so that they survive a move.
    shared = Path(os.path.commonpath({Path(path).parent for path in by_path}))
    ids = (portable(Path(path).relative_to(shared).as_posix()) for path in by_path)
    return Catalogue(
        [entry._replace(id=id) for id, entry in zip(ids, by_path.values(), strict=True)]
    )


def _entries(manifest: Path, split: str | None) -> Iterator[Entry]:
    table = read_csv(manifest, ("path", "label"))
    for line, cells in table.rows:
        row = {name: cells[at] for name, at in table.columns.items()}
        where = f"Line {line} of {manifest}"
        for needed in ("path", "label"):
            if not row[needed]:
                raise HeadlabError(f"{where} has no {needed}: {listing(filter(None, cells))}.")
        path = _locate(row["path"], manifest.parent)
        own = require_split(row["split"], where) if "split" in row else split
        yield Entry(path, row["label"], path, own, row.get("group") or None)


def _locate(written: str, folder: Path) -> str:
    """Paths start at the CSV's folder, or at `images` beside it, and may be Windows' or macOS's."""
    slashed = written.replace("\\", "/")
    spellings = (slashed, written, unicodedata.normalize("NFD", slashed))
    places = (base / spelling for spelling in spellings for base in (folder, folder / "images"))
    return os.path.abspath(next(filter(os.path.isfile, places), folder / slashed))  # noqa: PTH100


def _refuse_lookalikes(labels: set[str]) -> None:
    spellings = defaultdict(list)
    for label in sorted(labels):
        spellings[" ".join(label.casefold().split())].append(label)
    for alike in spellings.values():
        if len(alike) > 1:
            raise HeadlabError(
                f"The labels {listing(map(repr, alike))} differ only in case or spacing. Spell "
                "them alike, or give --characters if they are different letters."
            )
