"""The files of a store, at a path or at any URL that fsspec can read."""

import io
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np


class Location:
    def __init__(self, name: str) -> None:
        self.is_local = "://" not in name
        # Zarr and fsspec would read a "::" in a path's text as a chain of URLs.
        self.source: Any = Path(name).resolve() if self.is_local else name.rstrip("/")

    def open(self, key: str) -> BinaryIO:
        if self.is_local:
            return (self.source / key).open("rb")
        import fsspec

        files, root = fsspec.url_to_fs(self.source)
        return io.BytesIO(files.cat_file(f"{root}/{key}"))

    def read(self, key: str) -> bytes:
        with self.open(key) as file:
            return file.read()

    def read_into(self, out: np.ndarray, key: str, rows: int | None = None) -> np.ndarray:
        """Fill `out` from the start of a chunk of `rows` rows, by default as many as it has.

        Our chunks are plain bytes. Zarr would copy them twice, and take a lost one for zeros.
        """
        with self.open(key) as file:
            file.readinto(out.data)  # type: ignore[attr-defined]
            if file.seek(0, io.SEEK_END) != out[0].nbytes * (rows or len(out)):
                raise ValueError(f"{key} has the wrong size")
        return out

    def array(self, key: str) -> Any:
        """An array as Zarr reads it."""
        import zarr

        return zarr.open_array(self.source, path=key, mode="r", zarr_format=3)
