"""A store's root attributes, which say what it holds, where that came from, and its state."""

import json
from dataclasses import asdict
from typing import Any

import numpy as np

from cache.errors import HeadlabError
from cache.files import check_format
from cache.fingerprints import fingerprint
from cache.layout import FORMAT, FORMAT_VERSION, Items, Provenance
from cache.location import Location

ROOT_FILE = "zarr.json"


def store_fingerprint(description: dict[str, Any]) -> str:
    """The digest of all that decides a store's numbers."""
    provenance = {key: value for key, value in description["provenance"].items() if key != "notes"}
    return fingerprint(
        provenance, *(description[key] for key in ("views", "dim", "splits", "extras"))
    )


def labels_checksum(labels: Any, class_names: Any, groups: Any) -> str:
    return Items((), labels, class_names, groups).fingerprint()


def describe(
    splits: dict[str, Items],
    views: int,
    dim: int,
    provenance: Provenance,
    extras: dict[str, np.ndarray],
) -> dict[str, Any]:
    """The root attributes of a store that has not been filled yet."""
    description = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "state": "new",
        "views": views,
        "dim": dim,
        "splits": {
            name: {
                "items": len(items),
                "classes": len(items.class_names),
                "grouped": items.groups is not None,
                "fingerprint": items.fingerprint(),
            }
            for name, items in splits.items()
        },
        # So that labels can be read and checked without Zarr, and without the ids.
        "classes": {
            name: {
                "names": list(items.class_names),
                "checksum": labels_checksum(items.labels, items.class_names, items.groups),
            }
            for name, items in splits.items()
        },
        "extras": {name: fingerprint(values) for name, values in extras.items()},
        "provenance": asdict(provenance),
    }
    return description | {"fingerprint": store_fingerprint(description)}


def read_description(name: str) -> dict[str, Any]:
    """The root attributes of the store at a path or URL, whether it is finished or not."""
    location = Location(name)
    if location.is_local and not location.source.exists():
        raise HeadlabError(f"There is no store at {name}. Make one with `extract`.")
    if location.is_local and not (location.source / ROOT_FILE).exists():
        raise HeadlabError(
            f"{name} is not a {FORMAT}: it has no {ROOT_FILE}. `extract` makes a store from "
            "images, and `import-features` from a file of features."
        )
    try:
        attributes = json.loads(location.read(ROOT_FILE)).get("attributes")
    except Exception as error:  # each kind of URL has errors of its own
        raise HeadlabError(f"{name} is not a readable {FORMAT} ({error}).") from None
    check_format(attributes, name, FORMAT, FORMAT_VERSION)
    return attributes
