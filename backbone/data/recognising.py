"""Telling from its content which form a data set has, and reading it."""

from dataclasses import replace
from pathlib import Path

from backbone.data.benchmarks import BENCHMARKS, benchmark_named
from backbone.data.catalogue import Catalogue
from backbone.data.downloading import local_copy
from backbone.data.forms.folders import read_folders
from backbone.data.forms.manifests import read_manifests
from backbone.data.forms.pickled import read_pickled
from backbone.data.options import DataOptions
from backbone.data.splitting import read_class_lists
from backbone.data.walking import Tree, walk
from cache.errors import HeadlabError, listing
from cache.pickles import refuse_web_page
from cache.splits import split_named


def locate(source: str, options: DataOptions) -> tuple[Path, DataOptions]:
    """The path that DATA stands for, and the options with the benchmark that it names, if any."""
    path = Path(source).expanduser()
    if source and path.exists():
        return path, options
    benchmark = benchmark_named(source)
    if not benchmark or sum(map(str.isalnum, source)) != sum(map(str.isalnum, benchmark.name)):
        raise HeadlabError(
            f"There is no file or folder {source!r}, and it is not a benchmark's name: "
            f"{listing(BENCHMARKS)}."
        )
    return local_copy(benchmark, options), replace(options, benchmark=benchmark.name)  # type: ignore[arg-type]


def read_catalogue(path: Path, options: DataOptions) -> Catalogue:
    if not path.is_dir():
        return _read_file(path, options)
    if (path / "zarr.json").exists():
        raise HeadlabError(f"{path} is a store of embeddings. Give the images that it came from.")
    tree = walk(path)
    if manifests := _manifests_beside_images(tree):
        return read_manifests(manifests, options)
    # A pickle or two that a loader left among many images is no data set.
    few_images = sum(map(len, tree.images.values())) <= len(tree.others)
    if few_images and (catalogue := read_pickled(tree.others, options)):
        return catalogue
    if not tree.images:
        found = listing(other.relative_to(path) for other in tree.others)
        hint = f", only {found}. Unpack any archive first" if found else ""
        raise HeadlabError(f"{path} holds no images and no benchmark's files{hint}.")
    return _with_bertinettos_lists(read_folders(tree, options), tree)


def _read_file(path: Path, options: DataOptions) -> Catalogue:
    refuse_web_page(path)
    if path.suffix.lower() in (".csv", ".tsv", ".txt"):
        return read_manifests({path: split_named(path.stem)}, options)
    if catalogue := read_pickled([path], options):
        return catalogue
    raise HeadlabError(
        f"{path} is not a data set. Give a folder of images (unpack any archive first), a CSV "
        "file of paths and labels, or a benchmark's pickles with their published names."
    )


def _manifests_beside_images(tree: Tree) -> dict[Path, str | None]:
    """train.csv and its like beside `images`, as miniImageNet is often kept."""
    return {
        path: split
        for path in tree.others
        if path.suffix.lower() == ".csv"
        and (split := split_named(path.stem))
        and (*path.parent.relative_to(tree.root).parts, "images") in tree.images
    }


def _with_bertinettos_lists(catalogue: Catalogue, tree: Tree) -> Catalogue:
    """CIFAR-FS as its authors publish it: class folders, with the split in three text files."""
    lists = {path.parent for path in tree.others if path.match("splits/bertinetto/*.txt")}
    if len(lists) != 1:
        return catalogue
    split_of = {
        name: split for split, names in read_class_lists(lists.pop()).items() for name in names
    }
    if unlisted := sorted({entry.label for entry in catalogue.entries} - set(split_of)):
        raise HeadlabError(f"The lists in splits/bertinetto do not name {listing(unlisted)}.")
    return Catalogue([entry._replace(split=split_of[entry.label]) for entry in catalogue.entries])
