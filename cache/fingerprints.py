"""Short digests that bind what is saved to what it came from."""

import json
from typing import Any

import numpy as np
import xxhash


def fingerprint(*parts: Any) -> str:
    """32 hex digits for any nesting of JSON values, bytes and NumPy arrays."""
    text = json.dumps(parts, sort_keys=True, default=_plain)
    return xxhash.xxh3_128_hexdigest(text.encode())


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        return [value.dtype.str, value.shape, xxhash.xxh3_128_hexdigest(content.data)]
    if isinstance(value, bytes):
        return xxhash.xxh3_128_hexdigest(value)
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"Cannot fingerprint a {type(value).__name__}.")
