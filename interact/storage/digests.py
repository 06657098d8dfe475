"""Content hashes, and the random seeds that are derived from them."""

import hashlib
import json
from typing import Any

import numpy as np


def compute_digest(*parts: Any) -> str:
    """Return a 128-bit hex digest of JSON-serialisable `parts`, which may contain NumPy arrays."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=_serialize_array).encode()).hexdigest()[:32]


def derive_seed(*parts: Any) -> int:
    """Derive a seed from `parts` alone, so that a resumed run draws the same numbers as an uninterrupted one."""
    return int(compute_digest(*parts)[:15], 16)


def _serialize_array(array: np.ndarray | np.generic) -> Any:
    if array.ndim == 0:
        return array.item()
    return [array.shape, array.dtype.str, hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()]
