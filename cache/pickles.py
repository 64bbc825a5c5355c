"""Reading other people's pickles. Only data is rebuilt: no code that a file names is run."""

import argparse
import io
import math
import pickle
import re
import zipfile
from collections import OrderedDict, defaultdict
from pathlib import Path
from typing import IO, Any

import numpy as np

from cache.errors import HeadlabError


def load_pickle(path: Path) -> Any:
    """Containers, text, numbers, arrays and tensors. Python 2's strings are read as Latin-1."""
    refuse_web_page(path)
    with path.open("rb") as file:
        return read_pickle(file, str(path))


def read_pickle(file: IO[bytes], name: str) -> Any:
    try:
        return _DataUnpickler(file, encoding="latin1").load()
    except HeadlabError as error:
        raise HeadlabError(f"{name} is refused: {error}") from None
    except Exception as error:  # a damaged pickle can raise anything
        raise HeadlabError(f"{name} is cut short, or not a pickle ({error!r}).") from None


def load_torch(file: Path | IO[bytes]) -> Any:
    """What `torch.save` wrote, on the CPU, through torch's own allow-list and NumPy's arrays."""
    import torch

    rebuilders = [np.empty(0).__reduce__()[0], np.float32().__reduce__()[0]]
    old_names = [(each, f"numpy.core.multiarray.{each.__name__}") for each in rebuilders]  # type: ignore[union-attr]
    kinds = [type(np.dtype(code)) for code in "?bBhHiIlLqQefdSU"]
    allowed: Any = [*rebuilders, *old_names, *kinds, np.ndarray, np.dtype]
    if isinstance(file, Path):
        refuse_web_page(file)
    try:
        if isinstance(file, Path) and zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:  # torch writes checksums, but reads none
                if member := archive.testzip():
                    raise zipfile.BadZipFile(member)
        with torch.serialization.safe_globals([*allowed, argparse.Namespace, defaultdict, list]):
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        named = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"names the code {named[1]}" if named else "is damaged, or torch did not save it"
        raise HeadlabError(f"{file} is refused: it {cause}.") from None


def refuse_web_page(path: Path, name: object = None) -> None:
    """File hosts answer a download with a warning page, which then gets saved as the data."""
    with path.open("rb") as file:
        start = file.read(512).lower()
    if re.match(rb"\W*<(!doctype|html|head|body|\?xml)", start):
        raise HeadlabError(
            f"{name or path} is a web page and not the data: probably a file host's warning or "
            "sign-in page. Download the file in a browser."
        )


def text_keys(content: Any) -> dict[Any, Any]:
    """A pickled dictionary with its keys of bytes as text; empty for anything else."""
    items = content.items() if isinstance(content, dict) else ()
    return {as_text(key) if isinstance(key, bytes) else key: value for key, value in items}


def as_text(value: object) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


class _Dtype:
    """Stands in for a dtype, whose pickled state could pass off raw bytes as object pointers."""

    def __init__(self, code: str, *_: Any) -> None:
        self.real = np.dtype(code)
        if self.real.kind not in "biufSUO":
            raise HeadlabError(f"it holds an array of {self.real}.")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.real = self.real.newbyteorder(state[1])


class _Array(np.ndarray):
    def __setstate__(self, state: Any) -> None:
        *_, shape, dtype, fortran, values = state
        if dtype.real.hasobject and len(values) != math.prod(shape):
            raise ValueError("an array lacks values")
        super().__setstate__((1, shape, dtype.real, fortran, values))


def _from_bytes(content: Any, dtype: _Dtype, shape: Any = (), order: Any = "C") -> Any:
    content = content.encode("latin1") if isinstance(content, str) else content
    return np.frombuffer(content, dtype.real).reshape(shape, order=order)[()]


def _tensor(storage: Any, offset: int, size: Any, stride: Any, *_: Any) -> Any:
    import torch

    return (
        torch.empty(0, dtype=storage.dtype)
        .set_(storage._untyped_storage)
        .as_strided(size, stride, offset)
    )


_ALLOWED: dict[str, Any] = {
    "builtins.list": list,
    "builtins.dict": dict,
    "builtins.set": set,
    "builtins.bytes": lambda: b"",
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": lambda *_: {},
    "_codecs.encode": lambda text, _: text.encode("latin1"),
    "numpy.dtype": _Dtype,
    "numpy.ndarray": None,  # only ever an argument of the next
    "numpy.core.multiarray._reconstruct": lambda *_: _Array(0),
    "numpy.core.multiarray.scalar": lambda dtype, content: _from_bytes(content, dtype),
    "numpy.core.numeric._frombuffer": _from_bytes,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch.storage._load_from_bytes": lambda content: load_torch(io.BytesIO(content)),
}


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        known = module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        if f"{known}.{name}" not in _ALLOWED:
            raise HeadlabError(f"it names the code {module}.{name}, and only data is read.")
        return _ALLOWED[f"{known}.{name}"]
