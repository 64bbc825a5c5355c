"""Fetching a benchmark. Its folder appears only once all of it has arrived and been checked."""

import hashlib
import http.client
import tarfile
import zipfile
import zlib
from pathlib import Path
from urllib.request import urlopen

from filelock import FileLock

from backbone.data.benchmarks import Benchmark
from backbone.data.options import DataOptions
from cache.errors import HeadlabError
from cache.pickles import refuse_web_page
from cache.progress import progress, say


def local_copy(benchmark: Benchmark, options: DataOptions) -> Path:
    """The folder that holds the benchmark, downloading it first if need be and if allowed."""
    download = benchmark.download
    folder = Path(options.download_dir).expanduser() / download.folder
    if folder.is_dir():
        return folder
    if not options.download:
        raise HeadlabError(
            f"There is no copy of {benchmark.title} here or in {folder}. Give --download to fetch "
            "it, or the path of your own copy."
        )
    staging = folder.with_name(f".{folder.name}.partial")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f".{folder.name}.lock")):  # others wait, then find it here
        if not folder.is_dir():
            staging.mkdir(exist_ok=True)
            host = (options.mirror or download.url).rstrip("/")
            for name, md5 in download.files.items():
                if not (staging / name).exists():
                    _fetch(f"{host}/{name}", staging / name, md5)
            for name in download.files:
                _unpack(staging / name)
            staging.rename(folder)
    return folder


def _fetch(url: str, path: Path, md5: str | None) -> None:
    say(f"Downloading {url}")
    arriving, digest = path.with_name("arriving"), hashlib.md5(usedforsecurity=False)
    try:
        with urlopen(url, timeout=60) as response, arriving.open("wb") as file:
            size = int(response.headers.get("Content-Length", 0))
            with progress(what=path.name, unit="B", total=size or None, unit_scale=True) as bar:
                while piece := response.read(1 << 20):
                    digest.update(piece)
                    bar.update(file.write(piece))
            if file.tell() < size:
                raise OSError(f"only {file.tell():,} of {size:,} bytes arrived")
        refuse_web_page(arriving, url)
        if md5 and digest.hexdigest() != md5:
            raise HeadlabError(f"{url} is not the published file: its MD5 is not {md5}.")
        arriving.replace(path)
    except HeadlabError:
        raise
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise HeadlabError(
            f"Cannot download {url}: {error}. Run the command again, or give --mirror."
        ) from None
    finally:
        arriving.unlink(missing_ok=True)


def _unpack(path: Path) -> None:
    """zipfile drops `..` from names and makes no links; tarfile refuses both with its filter."""
    try:
        if path.suffix == ".zip":
            with zipfile.ZipFile(path) as zipped:
                zipped.extractall(path.parent)
        elif path.name.endswith(".tar.gz"):
            with tarfile.open(path) as archive:
                archive.extractall(path.parent, filter="data")
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        path.unlink()
        raise HeadlabError(f"The archive {path.name} is refused: {error}.") from None
