"""What import-features and join share: filling a store from numbers at hand, and saying so."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cache.layout import Block, Items
from cache.progress import progress, say

WRITERS = 4


def fill(blocks: Sequence[Block], write: Callable[[Block], None]) -> None:
    with ThreadPoolExecutor(WRITERS) as pool:
        list(progress(pool.map(write, blocks), what="Writing", unit="blocks", total=len(blocks)))


def say_contents(out: Path, dim: int, splits: Mapping[str, Items]) -> None:
    sizes = "; ".join(
        f"{name} {len(items):,} items in {len(items.class_names):,} classes"
        for name, items in splits.items()
    )
    say(f"{out} holds features of {dim:,} dimensions: {sizes}.")
