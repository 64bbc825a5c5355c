"""Class folders, with or without split folders above them."""

import re
from collections.abc import Collection

from backbone.data.catalogue import Catalogue, Entry, portable
from backbone.data.options import DataOptions
from backbone.data.walking import Folder, Tree
from cache.errors import HeadlabError, listing
from cache.progress import say
from cache.splits import split_named

OMNIGLOT_HALVES = {"images_background", "images_evaluation"}
CONTAINERS = {"images", "image", "imgs", "img", "photos", "pictures", "jpegimages"}


def read_folders(tree: Tree, options: DataOptions) -> Catalogue:
    top, folders = _unwrap(tree)
    heads = {folder[0] for folder in folders}
    nested = any(len(folder) > 1 for folder in folders)
    if not folders or (not nested and not options.class_depth and all(map(_names_no_class, heads))):
        raise HeadlabError(
            f"{tree.root} has images but no class folders. Put each class in a folder of its own, "
            "or give a CSV file of paths and labels."
        )
    if nested and heads & OMNIGLOT_HALVES:  # its authors keep subsets of these two beside them
        folders, start = [folder for folder in folders if folder[0] in OMNIGLOT_HALVES], 1
    elif all(map(split_named, heads)) and nested:
        start = 1
    else:
        _refuse_partial_splits(tree, folders, options)
        start = 0
    inner = [folder[start:] for folder in folders if folder[start:]]
    depth = options.class_depth or _class_depth(tree, inner, options)
    entries, used = [], set()
    for folder in (folder for folder in folders if len(folder) >= start + depth):
        label = portable("/".join(folder[start : start + depth]))
        split = split_named(folder[0]) if start else None
        within, path = portable("/".join(folder)), tree.root.joinpath(*top, *folder)
        group = _group(folder, start + depth) if options.group_by_folder else None
        entries += [
            Entry(f"{within}/{portable(name)}", label, f"{path}/{name}", split, group)
            for name in tree.images[(*top, *folder)]
        ]
        used.add((*top, *folder))
    loose = [
        "/".join((*at, name)) for at in tree.images if at not in used for name in tree.images[at]
    ]
    if not entries:
        raise HeadlabError(f"{tree.root} has no images {depth} folders deep. Lower --class-depth.")
    if loose:
        say(f"Passed over {len(loose):,} images that are in no class folder: {listing(loose, 4)}.")
    tree.report_passed_over()
    return Catalogue(entries)


def _names_no_class(name: str) -> bool:
    return name.lower() in CONTAINERS or split_named(name) is not None


def _group(folder: Folder, class_levels: int) -> str | None:
    """The outermost folder inside the class that is more than a container, with all below it."""
    levels = range(class_levels, len(folder))
    own = next((at for at in levels if folder[at].lower() not in CONTAINERS), len(folder))
    return portable("/".join(folder[: own + 1])) if levels else None


def _unwrap(tree: Tree) -> tuple[Folder, list[Folder]]:
    """Step into folders that only wrap the data, as unpacking an archive leaves them."""
    top: Folder = ()
    folders = [folder for folder in tree.images if folder]
    while len(heads := {folder[0] for folder in folders}) == 1:
        head = heads.pop()
        below = [folder[1:] for folder in folders if folder[1:]]
        if not below or split_named(head) or head in OMNIGLOT_HALVES or _is_alphabet(folders):
            break
        top, folders = (*top, head), below
    return top, folders


def _is_alphabet(folders: Collection[Folder]) -> bool:
    return all(len(folder) == 2 and re.fullmatch(r"character\d+", folder[1]) for folder in folders)


def _refuse_partial_splits(tree: Tree, folders: list[Folder], options: DataOptions) -> None:
    splits = {folder[0] for folder in folders if folder[1:] and split_named(folder[0])}
    if len(splits) > 1 and not options.class_depth:
        others = sorted({folder[0] for folder in folders} - splits)
        raise HeadlabError(
            f"{tree.root} has the split folders {listing(sorted(splits))}, but also images under "
            f"{listing(others)}. Move those out, or give --class-depth 1 if all are classes."
        )


def _class_depth(tree: Tree, folders: list[Folder], options: DataOptions) -> int:
    deep = [folder for folder in folders if {name.lower() for name in folder[1:]} - CONTAINERS]
    if not deep or options.group_by_folder:
        return 1
    if _is_alphabet(folders):
        return 2
    example = deep[0]
    raise HeadlabError(
        f"{tree.root} has folders inside folders, so its classes are not clear. Give "
        f"--class-depth 1 if {example[0]!r} is a class, or --class-depth {len(example)} if "
        f"{'/'.join(example)!r} is. With --group-by-folder, a class's inner folders are groups."
    )
