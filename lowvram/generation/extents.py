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


def _parts(keys: Any, values: Any) -> tuple[Any, ...]:
    return keys.codes, keys.ranges, keys.floats, values.codes, values.ranges, values.floats


def table(layers: Sequence[tuple[Any, Any, int, int]], rows: int, seen_stride: int = 0) -> np.ndarray:
    """int64 [layers, rows, LINE], from each layer's store of keys, store of values, FIRST and SEEN."""
    lines, steps = [], []
    for keys, values, first, seen in layers:
        if keys.int8:
            addresses = [part.data_ptr() for part in _parts(keys, values)]
            lines.append((first, keys.sealed, keys.count, keys.codes.shape[2], keys.floats.shape[2], *addresses, seen))
        else:  # this runs for each layer at each token, so it asks torch as little as it can
            lines.append(
                (
                    first,
                    0,
                    keys.count,
                    0,
                    keys.capacity,
                    0,
                    0,
                    keys.floats.data_ptr(),
                    0,
                    0,
                    values.floats.data_ptr(),
                    seen,
                )
            )
        if rows > 1:
            steps.append((*[0] * KEYS, *[part.stride(0) * part.itemsize for part in _parts(keys, values)], seen_stride))
    found = np.array(lines, np.int64)[:, None]
    return found + np.array(steps, np.int64)[:, None] * np.arange(rows)[:, None] if steps else found
