"""Where a cache lies and how full it is, as a table that the kernels read: one line for each sequence.

So a launch that was prepared once follows a cache as it grows or moves, and its sequences may lie in different caches.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

# A line's fields. Tokens are counted from the stores' first. KEYS and VALUES each start three addresses, of codes,
# ranges and floats. SEEN is 0, or where token 0 would be in a mask of bytes [queries, tokens from FIRST on].
FIRST, SEALED, COUNT, CODE_ROWS, FLOAT_ROWS, KEYS = range(6)
VALUES, SEEN, LINE = KEYS + 3, KEYS + 6, KEYS + 7


def table(layers: Sequence[tuple[Any, Any, int, int]], rows: int, seen_stride: int = 0) -> np.ndarray:
    """int64 [layers, rows, LINE], from each layer's store of keys, store of values, FIRST and SEEN."""
    lines, steps = [], []
    for keys, values, first, seen in layers:
        parts = keys.codes, keys.ranges, keys.floats, values.codes, values.ranges, values.floats
        sizes = first, keys.sealed, keys.count, keys.codes.shape[2], keys.floats.shape[2]
        lines.append((*sizes, *[part.data_ptr() for part in parts], seen))
        if rows > 1:
            steps.append((*[0] * KEYS, *[part.stride(0) * part.itemsize for part in parts], seen_stride))
    found = np.array(lines, np.int64)[:, None]
    return found + np.array(steps, np.int64)[:, None] * np.arange(rows)[:, None] if steps else found
