"""Group ids as numbers that mean the same in every store."""

from collections.abc import Sequence

import numpy as np
from xxhash import xxh3_64_intdigest


def group_numbers(groups: Sequence[str | None], ids: Sequence[str]) -> np.ndarray | None:
    """A digest of each item's group. An item in no group is on its own.

    Numbering them in turn would hide that a support store and a query store hold the same group.
    """
    if not any(groups):
        return None
    names = (group or f"\0{item}" for group, item in zip(groups, ids, strict=True))
    digests = (xxh3_64_intdigest(name.encode(errors="surrogatepass")) >> 1 for name in names)
    return np.fromiter(digests, np.int64, len(ids))
