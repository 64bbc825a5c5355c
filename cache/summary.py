"""A store in words, for `info`."""

import numpy as np
from tabulate import tabulate

from cache.errors import listing
from cache.store import Store


def summarise(store: Store) -> str:
    provenance, seen = store.provenance, len(store.provenance.trained_classes)
    facts = {
        "store": store.name,
        "fingerprint": store.fingerprint,
        "backbone": provenance.backbone,
        "pre-training": provenance.pretraining,
        "not novel": f"{seen} named classes" if seen else "",
        "data": provenance.notes.get("data", ""),
        "features": f"{store.dim} dimensions; a clean view and {store.views - 1} augmented",
        "extras": listing(store.description["extras"]),
    } | provenance.settings
    splits = []
    for split in store.splits:
        sizes = np.bincount(store.labels(split)[0])
        span = " to ".join(map(str, np.unique([sizes.min(), sizes.max()])))
        splits.append([split, f"{store.size(split):,}", len(sizes), span])
    lines = [(name, str(fact)) for name, fact in facts.items() if fact != ""]
    return (
        tabulate(lines, tablefmt="plain", disable_numparse=True, maxcolwidths=[None, 84])
        + "\n\n"
        + tabulate(splits, ["split", "images", "classes", "images a class"], stralign="right")
    )
