"""Writing files so that a crash, a second writer or a wrong path loses nothing."""

import json
import os
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from filelock import FileLock, Timeout

from cache.errors import HeadlabError

T = TypeVar("T")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path`, in one step, if the block succeeds."""
    scratch = path.with_name(f"{_tag(path)}-{uuid.uuid4().hex[:8]}.partial{path.suffix}")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def _tag(path: Path) -> str:
    """How the names of a file's scratch files start. Its own name might be too long for that."""
    return f".{zlib.crc32(os.fsencode(path.name)):08x}"


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False) + "\n")


def read_versioned(path: Path, kind: str, version: int) -> dict[str, Any]:
    """Read one of our JSON files, which starts with `"format": kind, "format_version": n`."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise HeadlabError(f"{path.parent} is not a {kind}: it has no {path.name}.") from None
    except ValueError as error:
        raise HeadlabError(f"{path} is damaged: {error}") from None
    check_format(content, path.parent, kind, version)
    return content


def read_typed(path: Path, kind: str, version: int, shape: type[T]) -> T:
    """`read_versioned`, as the dataclass `shape`."""
    try:
        return msgspec.convert(read_versioned(path, kind, version), shape)
    except msgspec.ValidationError as error:
        raise HeadlabError(f"{path} is damaged: {error}.") from None


def claimable(marker: Path, read: Callable[[Path], T], overwrite: bool) -> T | None:
    """What `read` finds in the marker's folder. With `overwrite`, damage counts as none."""
    try:
        return read(marker.parent) if marker.exists() else None
    except HeadlabError:
        if overwrite:
            return None
        raise


def check_format(content: Any, where: object, kind: str, version: int) -> None:
    if not isinstance(content, dict) or content.get("format") != kind:
        raise HeadlabError(f"{where} is not a {kind}.")
    if content.get("format_version") not in range(1, version + 1):
        raise HeadlabError(
            f"{where} has format version {content.get('format_version')}, and this headlab reads "
            f"up to {version}. Upgrade headlab to open it."
        )


def visible_entries(folder: Path) -> list[Path]:
    """What a folder holds, less our lock and scratch files and the desktop's own litter."""
    litter = (".lock", ".DS_Store", "Thumbs.db")
    return [
        entry
        for entry in folder.iterdir()
        if entry.name not in litter and not entry.match(".*.partial*")
    ]


def _is_ours(path: Path) -> bool:
    """Whether it is our marker, or a damaged one, and not another program's file of that name."""
    try:
        match json.loads(path.read_bytes()):
            case {"format": found} | {"attributes": {"format": found}}:
                return str(found).startswith("headlab ")
    except (FileNotFoundError, IsADirectoryError, ValueError):
        return path.is_file()
    return False


@contextmanager
def owning(folder: Path, marker: str, kind: str) -> Iterator[None]:
    """Be the only writer of an output folder, which is new, empty, or ours: it holds `marker`.

    Write the marker before any other file, so that a killed run is recognised.
    """
    if folder.exists() and not folder.is_dir():
        raise HeadlabError(f"{folder} is a file. Give a folder for the {kind}.")
    if folder.exists() and visible_entries(folder) and not _is_ours(folder / marker):
        raise HeadlabError(
            f"{folder} holds other files and is not a {kind}, so it is left alone. "
            "Give a new or empty folder."
        )
    with _alone(folder, folder / ".lock", scratch_files="**/.*.partial*"):
        yield


@contextmanager
def owning_file(
    path: Path, command: str, is_ours: Callable[[Path], bool], overwrite: bool, read: Iterable[Path]
) -> Iterator[None]:
    """Be the only writer of an output file, which is new, empty, or an earlier one of `command`.

    `overwrite` admits any other, unless it is among the files and folders that the command reads.
    """
    if path.exists() and not path.is_file():
        raise HeadlabError(f"{path} is not a file. Give a file's name as --out.")
    if path.exists() and path.stat().st_size and not is_ours(path):
        target = path.resolve()
        if any(target.is_relative_to(os.path.realpath(source)) for source in read):
            raise HeadlabError(f"{path} is among the inputs of {command}. Give another --out.")
        if not overwrite:
            raise HeadlabError(
                f"{path} was not written by {command}, so it is left alone. "
                "Give another --out, or --overwrite to replace it."
            )
    with _alone(path, path.with_name(f"{_tag(path)}.partial.lock"), f"{_tag(path)}-*.partial*"):
        yield


@contextmanager
def _alone(output: Path, lock_file: Path, scratch_files: str) -> Iterator[None]:
    """Hold the lock on `output`, and clear away the scratch files that a killed run left there."""
    lock = FileLock(lock_file)
    try:
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        raise HeadlabError(f"Another headlab process is writing to {output}.") from None
    except OSError as error:
        raise HeadlabError(f"Cannot write to {output}: {error.strerror}.") from None
    try:
        for abandoned in lock_file.parent.glob(scratch_files):
            abandoned.unlink()
        yield
    finally:
        with suppress(OSError):  # Zarr warns about stray files; Windows removes it on release
            lock_file.unlink()
        lock.release()
