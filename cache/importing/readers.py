"""Each file format, read as named columns: features, and any of labels, split, ids and groups."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from cache.errors import HeadlabError, listing
from cache.pickles import as_text, load_pickle, load_torch, read_pickle, refuse_web_page, text_keys
from cache.progress import say
from cache.tables import read_csv, read_text

Columns = dict[str, Any]
KEYS = {
    "features": (
        "features",
        "embeddings",
        "embedding",
        "concat_features",
        "all_feats",
        "feats",
        "x",
    ),
    "labels": ("class_name", "labels", "label", "concat_labels", "all_labels", "targets", "y"),
    "split": ("split", "splits"),
    "ids": ("ids", "id"),
    "groups": ("groups", "group"),
    "class_names": ("class_names",),
}


def read_features(path: Path) -> Columns:
    reader = READERS.get(path.suffix.lower())
    if not path.is_file():
        raise HeadlabError(f"There is no file {path}.")
    if reader is None:
        raise HeadlabError(f"Cannot import {path}. The known endings are {listing(READERS, 20)}.")
    refuse_web_page(path)
    try:
        return _columns(reader(path), path)
    except HeadlabError:
        raise
    except Exception as error:  # each format's library has errors of its own
        raise HeadlabError(f"{path} is damaged, or not a file of features: {error}") from None


def read_labels(path: Path) -> Any:
    """An array of labels, or a text file with one on each line."""
    if path.suffix.lower() in (".txt", ".csv"):
        lines = [line.strip() for line in read_text(path).strip().splitlines()]
        return lines[1:] if lines and lines[0].lower() in KEYS["labels"] else lines
    columns = read_features(path)
    return columns.get("labels", columns["features"])


def _columns(content: Any, path: Path) -> Columns:
    if isinstance(content, list | tuple) and len(content) == 4 and isinstance(content[2], dict):
        content = content[2]  # SimpleShot
    if isinstance(content, tuple) and len(content) == 2 and _array(content[1]).ndim == 1:
        content = dict(zip(("features", "labels"), content, strict=True))
    if not isinstance(content, dict):
        return {"features": _array(content)}
    keyed = {as_text(key).lower(): value for key, value in content.items()}
    found = {
        name: _array(keyed[key])
        for name, keys in KEYS.items()
        for key in keys[::-1]
        if key in keyed
    }
    if "features" in found:
        return found
    classes = text_keys(content)
    if len(classes) == 1:
        return {"features": _array(*classes.values())}
    vectors = {label: _array(rows) for label, rows in classes.items() if len(rows)}
    if not vectors or any(rows.ndim != 2 for rows in vectors.values()):
        raise HeadlabError(f"{path} has no `features`, only {listing(classes) or 'nothing'}.")
    labels = [label for label, rows in vectors.items() for _ in rows]
    return {"features": np.concatenate(list(vectors.values())), "labels": labels}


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
    from safetensors.torch import load_file

    return load_file(path)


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
    for name in set(columns) & set(KEYS["features"]):
        columns[name] = np.stack(columns[name])
    return columns


def _read_table(path: Path) -> Columns:
    """Every named column that is not a label, split, id, path or group is a dimension."""
    table = read_csv(path, ("label",))
    dims = [at for at, name in enumerate(table.header) if name and at not in table.columns.values()]
    texts: Columns = {name: [] for name in table.columns}
    vectors = []
    for line, cells in table.rows:
        try:
            vectors.append(np.array([cells[at].replace(",", ".") for at in dims], np.float64))
        except ValueError as error:
            raise HeadlabError(
                f"Line {line} of {path} has a feature that is no number: {error}"
            ) from None
        for name, at in table.columns.items():
            texts[name].append(cells[at])
    if len(vectors) > 2 and np.allclose(vectors[-1], sum(vectors[:-1]), atol=0):
        raise HeadlabError(f"Line {line} of {path} is the total of the rows above it. Remove it.")
    features = np.array(vectors).reshape(len(vectors), len(dims))
    if odd := _bookkeeping(features, texts["label"]):
        names = listing(table.header[dims[at]] for at in odd)
        say(f"These columns of {path} number its rows or classes, and are left out: {names}.")
    paths = {"id": texts.pop("path")} if "path" in texts else {}
    return paths | texts | {"features": np.delete(features, odd, axis=1)}


def _bookkeeping(features: np.ndarray, labels: list[str]) -> list[int]:
    """Among mostly fractional columns, the whole numbers that name each row or each class."""
    whole = np.flatnonzero((features == features.round()).all(0)).tolist()
    if 2 * len(whole) >= features.shape[1]:
        return []
    classes, found = len(set(labels)), []
    for at in whole:
        column = features[:, at].tolist()
        pairs, distinct = len(set(zip(column, labels, strict=True))), len(set(column))
        if distinct == len(labels) > 1 or distinct == pairs == classes > 1:
            found.append(at)
    return found


READERS: dict[str, Any] = {
    ".npz": _read_npz,
    ".npy": _read_npy,
    ".safetensors": _read_safetensors,
    ".parquet": _read_parquet,
    **dict.fromkeys((".csv", ".tsv"), _read_table),
    **dict.fromkeys((".pt", ".pth", ".pt1", ".pt5", ".pt11", ".pt55"), load_torch),
    **dict.fromkeys((".plk", ".pkl", ".pickle"), load_pickle),
    **dict.fromkeys((".hdf5", ".h5"), _read_hdf5),
}
