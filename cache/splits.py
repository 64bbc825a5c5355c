"""The many spellings of train, val and test."""

import re

from cache.errors import HeadlabError

SPELLINGS = {
    "train": ("train", "training", "base"),
    "val": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing", "novel"),
}


def split_named(text: str) -> str | None:
    """The split that a name such as `Train`, `meta-val` or `novel_set` stands for, if any."""
    word = re.sub(r"^meta|(set|split|classes)$", "", re.sub(r"[\W_]", "", text.casefold()))
    return next((split for split, spellings in SPELLINGS.items() if word in spellings), None)


def require_split(text: str, where: str) -> str:
    if split := split_named(text):
        return split
    raise HeadlabError(f"{where} names the split {text!r}. Use train, val or test.")
