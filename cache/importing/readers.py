"""Each file format, read as named columns: features, and any of labels, split, ids and groups."""

import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cache.errors import HeadlabError, listing
from cache.importing.text import read_feature_table, read_label_lines, read_label_table
from cache.pickles import as_text, load_pickle, load_torch, read_pickle, refuse_web_page, text_keys
from cache.splits import split_named

Columns = dict[str, Any]
FEATURE_KEYS = ("features", "embeddings", "embedding", "concat_features", "all_feats", "feats", "x")
KEYS = {  # each column's names, with the one that wins first
    "features": FEATURE_KEYS,
    "labels": ("class_name", "labels", "label", "concat_labels", "all_labels", "targets", "y"),
    "split": ("split", "splits"),
    "ids": ("ids", "id", "path"),
    "groups": ("groups", "group"),
    "class_names": ("class_names",),
    "dimension_names": ("dimension_names",),
}


def read_features(path: Path, labelled: bool = True) -> Columns:
    tables = dict.fromkeys((".csv", ".tsv"), partial(read_feature_table, labelled=labelled))
    return _read(path, READERS | tables, lambda content: _columns(content, path))


def read_labels(path: Path) -> Columns:
    """The labels in a file, with any splits, ids, groups and class names beside them."""

    def without_features(content: Any) -> Columns:
        named = _named(content) if isinstance(content, dict) else {}
        columns = named if "labels" in named else _columns(content, path)
        features = columns.pop("features", None)
        return {"labels": features} | columns

    return _read(path, READERS | LABEL_READERS, without_features)


def _read(path: Path, readers: dict[str, Any], arrange: Callable[[Any], Columns]) -> Columns:
    if not path.is_file():
        raise HeadlabError(f"There is no file {path}.")
    if path.suffix.lower() not in readers:
        raise HeadlabError(f"Cannot import {path}. The known endings are {listing(readers, 20)}.")
    refuse_web_page(path)
    try:
        return arrange(readers[path.suffix.lower()](path))
    except (HeadlabError, MemoryError):
        raise
    except Exception as error:  # each format's library has errors of its own
        raise HeadlabError(f"{path} is damaged, or not a file of features: {error}") from None


def _named(content: dict[Any, Any]) -> Columns:
    keyed = {as_text(key).lower(): value for key, value in content.items()}
    return {
        name: _array(keyed[key])
        for name, keys in KEYS.items()
        for key in keys[::-1]
        if key in keyed
    }


def _columns(content: Any, path: Path) -> Columns:
    if isinstance(content, list | tuple) and len(content) == 4 and isinstance(content[2], dict):
        content = content[2]  # SimpleShot
    if isinstance(content, dict) and list(content) == ["arr_0", "arr_1"]:
        content = list(content.values())  # np.savez(file, features, labels)
    if isinstance(content, list | tuple) and len(content) == 2:
        features, labels = map(_array, content)
        if features.ndim > labels.ndim == 1:
            return {"features": features, "labels": labels}
    if not isinstance(content, dict):
        return {"features": _array(content)}
    if "features" in (found := _named(content)):
        return found
    classes = text_keys(content)
    if len(classes) == 1:
        return {"features": _array(*classes.values())}
    vectors = {label: _array(rows) for label, rows in classes.items() if len(rows)}
    are_splits = all(split_named(str(label)) for label in vectors)
    if are_splits or any(rows.ndim != 2 for rows in vectors.values()):
        raise HeadlabError(f"{path} has no `features`, only {listing(classes) or 'nothing'}.")
    names = [label for label, rows in vectors.items() for _ in rows]
    return {"features": np.concatenate(list(vectors.values())), "labels": names}


def _array(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):
        tensor = values.detach()
        return (tensor.float() if "bfloat16" in str(tensor.dtype) else tensor).numpy()
    if isinstance(values, list | tuple) and values and hasattr(values[0], "detach"):
        return np.stack([_array(row) for row in values])
    return np.asarray(values)


def _npy(file: Any, name: str) -> Any:
    """pandas leaves text as an array of objects, which NumPy pickles."""
    if (
        np.lib.format.read_magic(file) == (1, 0)
        and np.lib.format.read_array_header_1_0(file)[2].hasobject
    ):
        values = np.asarray(read_pickle(file, name))
        return values if values.ndim else values.item()
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)


def _read_npy(path: Path) -> Any:
    with path.open("rb") as file:
        return _npy(file, str(path))


def _read_npz(path: Path) -> Columns:
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        return {name.removesuffix(".npy"): _npy(archive.open(name), str(path)) for name in names}


def _read_safetensors(path: Path) -> Columns:
    from safetensors import safe_open

    with safe_open(path, "numpy") as file:
        names = file.keys()
        needs_torch = any(file.get_slice(name).get_dtype() == "BF16" for name in names)
    with safe_open(path, "pt" if needs_torch else "numpy") as file:
        return {name: file.get_tensor(name) for name in names}


def _read_hdf5(path: Path) -> Columns:
    import h5py

    with h5py.File(path) as file:
        arrays = {name: node[()] for name, node in file.items() if isinstance(node, h5py.Dataset)}
    if "count" in arrays:  # CloserLookFewShot pads past it
        count = int(np.ravel(arrays.pop("count"))[0])
        arrays = {name: values[:count] for name, values in arrays.items()}
    if "all_feats" in arrays:
        arrays["all_feats"] = arrays["all_feats"].reshape(len(arrays["all_feats"]), -1)
    return arrays


def _read_parquet(path: Path) -> Columns:
    from pyarrow import parquet

    table = parquet.read_table(path)
    columns = {name: table[name].to_numpy() for name in table.column_names}
    for name in set(columns) & set(FEATURE_KEYS):
        columns[name] = np.stack(columns[name])
    return columns


READERS: dict[str, Any] = {
    ".npz": _read_npz,
    ".npy": _read_npy,
    ".safetensors": _read_safetensors,
    ".parquet": _read_parquet,
    **dict.fromkeys((".pt", ".pth", ".pt1", ".pt5", ".pt11", ".pt55"), load_torch),
    **dict.fromkeys((".plk", ".pkl", ".pickle"), load_pickle),
    **dict.fromkeys((".hdf5", ".h5"), _read_hdf5),
}
LABEL_READERS = {".txt": read_label_lines, ".csv": read_label_table, ".tsv": read_label_table}
