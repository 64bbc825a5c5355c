"""The benchmarks' pickles. A file's keys tell its form, and its name tells its split."""

import pickletools
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from backbone.data.benchmarks import (
    BENCHMARKS,
    CIFAR_FS,
    FC100,
    MINI,
    TIERED,
    Benchmark,
    benchmark_named,
)
from backbone.data.catalogue import Catalogue, Entry
from backbone.data.options import DataOptions
from backbone.data.png import PNG_START
from cache.errors import HeadlabError, listing
from cache.pickles import as_text, load_pickle, refuse_web_page, text_keys
from cache.spilling import gather, spill
from cache.splits import split_named

CIFAR_100_FILES = ("train", "test", "meta")
TIERED_IMAGES = re.compile(r"_images(_png\.pkl|\.npz)$")
BASE_CLASS_HOLDOUTS = re.compile(r"train_phase_(val|test)")
DAMAGE = ValueError, TypeError, LookupError, EOFError, zipfile.BadZipFile, zlib.error


def read_pickled(files: Sequence[Path], options: DataOptions) -> Catalogue | None:
    """The benchmark that some of `files` hold, if they hold one."""
    for meta in (path for path in files if path.name == "meta"):
        if all(meta.with_name(name) in files for name in CIFAR_100_FILES):
            return _read_cifar_100(meta.parent)
    chosen = _one_file_a_split(files, BENCHMARKS.get(options.benchmark))
    if not chosen:
        return None
    entries, benchmark = [], None
    for split, path in chosen.items():
        try:
            pictures, labels, names, benchmark = _read_split(path, split)
            benchmark = benchmark or _benchmark_of(path) or BENCHMARKS.get(options.benchmark)
            entries += _entries(split, pictures, labels, names or _names(labels, split, benchmark))
        except HeadlabError:
            raise
        except DAMAGE as error:
            raise HeadlabError(f"{path} is damaged, or not a benchmark's file ({error}).") from None
    return Catalogue(entries, benchmark or _benchmark_by_shape(entries))


def _split_of(path: Path) -> str | None:
    if path.suffix not in (".pkl", ".pickle") and not TIERED_IMAGES.search(path.name):
        return None
    if BASE_CLASS_HOLDOUTS.search(path.name) or re.search("label|bookkeeping", path.name):
        return None
    return next(filter(None, map(split_named, reversed(re.split(r"[\W_]", path.stem)))), None)


def _benchmark_of(path: Path) -> Benchmark | None:
    return benchmark_named(path.name) or benchmark_named(path.absolute().parent.name)


def _one_file_a_split(files: Sequence[Path], wanted: Benchmark | None) -> dict[str, Path]:
    found = [(split, path) for path in files if (split := _split_of(path))]
    found = [pair for pair in found if wanted and _benchmark_of(pair[1]) is wanted] or found
    # Loaders leave an .npz beside the PNG pickle that they unpacked into it.
    names = {str(path) for _, path in found}
    found = [
        (split, path)
        for split, path in found
        if path.suffix != ".npz" or str(path).removesuffix(".npz") + "_png.pkl" not in names
    ]
    if len(dict(found)) < len(found) or len({_benchmark_of(path) for _, path in found}) > 1:
        raise HeadlabError(
            f"There is more than one data set here: {listing(path for _, path in found)}. "
            "Choose with --benchmark, or give a folder that holds only one."
        )
    return dict(found)


def _read_split(path: Path, split: str) -> tuple[Any, list[int], dict[int, str], Benchmark | None]:
    """Pictures, their labels, the labels' names if the file has them, and its benchmark."""
    if TIERED_IMAGES.search(path.name):
        beside = path.with_name(TIERED_IMAGES.sub("_labels.pkl", path.name))
        if not beside.is_file():
            raise HeadlabError(f"{path} needs its labels, {beside.name}, beside it.")
        content = text_keys(load_pickle(beside))
        labels = content["label_specific" if "label_specific" in content else "labels"]
        refuse_web_page(path)
        pictures = _stream_npz(path) if path.suffix == ".npz" else _stream_pngs(path)
        return pictures, [int(label) for label in labels], {}, TIERED
    content = text_keys(load_pickle(path))
    if {"image_data", "class_dict"} <= set(content):
        pixels, classes = _as_pixels(content["image_data"]), text_keys(content["class_dict"])
        label_of = {int(row): label for label, rows in enumerate(classes.values()) for row in rows}
        labels = [label_of[row] for row in range(len(pixels))]
        names = dict(enumerate(map(as_text, classes)))
        return pixels, labels, names, _benchmark_of(path) or MINI
    if {"data", "labels"} <= set(content):
        names = {
            int(label): as_text(name)
            for name, label in text_keys(content.get("catname2label")).items()
        }
        return _as_pixels(content["data"]), [int(label) for label in content["labels"]], names, None
    raise HeadlabError(
        f"{path} holds neither `data` and `labels` nor `image_data` and `class_dict`, so it is "
        f"not a benchmark's {split} split. For features, use `import-features`."
    )


def _as_pixels(values: Any) -> np.ndarray:
    pixels = np.asarray(values)
    if pixels.dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[3] != 3:
        raise ValueError(f"expected uint8 [n, height, width, 3], got {pixels.dtype} {pixels.shape}")
    return pixels


def _stream_npz(path: Path) -> np.ndarray:
    """tieredImageNet's pixels, which OpenCV left in the order blue, green, red."""
    with zipfile.ZipFile(path) as archive, archive.open("images.npy") as file:
        np.lib.format.read_magic(file)
        shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
        if fortran:
            raise ValueError("its pixels are in Fortran order")
        piece = 1024 * int(np.prod(shape[1:]))
        pieces = (
            _as_pixels(np.frombuffer(content, dtype).reshape(-1, *shape[1:]))[..., ::-1]
            for content in iter(lambda: file.read(piece), b"")
        )
        return gather(pieces, shape, np.uint8)


def _stream_pngs(path: Path) -> list[np.ndarray]:
    """The PNG files in a pickle, taken from its opcodes, as loading it needs many gigabytes."""
    ends = [0]

    def pngs() -> Iterator[bytes]:
        with path.open("rb") as file:
            for _, argument, _ in pickletools.genops(file):
                content = argument.encode("latin1") if isinstance(argument, str) else argument
                if isinstance(content, bytes | bytearray) and content.startswith(PNG_START):
                    ends.append(ends[-1] + len(content))
                    yield bytes(content)

    return np.split(spill(pngs()), ends[1:])[:-1]


def _names(labels: list[int], split: str, benchmark: Benchmark | None) -> dict[int, str]:
    """CIFAR-100's names if the labels are its own numbers for this split; else the numbers."""
    cifar_100 = dict(enumerate(sorted(CIFAR_FS.classes)))
    named = {cifar_100.get(label) for label in labels}
    if any(named == cifar.splits[split] for cifar in (CIFAR_FS, FC100)):
        return cifar_100
    prefix = f"{benchmark.name} " if benchmark else ""
    return {label: f"{prefix}{split} {label:03}" for label in set(labels)}


def _benchmark_by_shape(entries: list[Entry]) -> Benchmark | None:
    classes = len({entry.label for entry in entries if entry.split == "train"})
    shapes = [np.shape(entry.picture) for entry in entries[:1]]  # type: ignore[arg-type]
    for known in (CIFAR_FS, FC100, MINI):
        if shapes == [(known.size, known.size, 3)] and classes == len(known.splits["train"]):
            return known
    return None


def _entries(part: str, pictures: Any, labels: Sequence[int], names: Any) -> list[Entry]:
    if len(pictures) != len(labels):
        raise ValueError(f"it has {len(pictures):,} images for {len(labels):,} labels")
    return [
        Entry(f"{part}/{row:06}", names[label], pictures[row], part)
        for row, label in enumerate(labels)
    ]


def _read_cifar_100(folder: Path) -> Catalogue:
    """Its train and test files hold the same classes, so they are pooled."""
    train, test, meta = (text_keys(load_pickle(folder / name)) for name in CIFAR_100_FILES)
    entries = []
    try:
        names = [as_text(name) for name in meta["fine_label_names"]]
        for part, content in (("train", train), ("test", test)):
            planes = np.asarray(content["data"]).reshape(-1, 3, 32, 32)
            pixels = _as_pixels(np.ascontiguousarray(planes.transpose(0, 2, 3, 1)))
            entries += _entries(part, pixels, content["fine_labels"], names)
    except (ValueError, TypeError, LookupError) as error:
        raise HeadlabError(f"{folder} is not CIFAR-100 as published ({error!r}).") from None
    return Catalogue([entry._replace(split=None) for entry in entries])
