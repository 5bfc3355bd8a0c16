"""Rotating and rounding a row of activations, into the layout of `rotation.py`."""

import numba
import numpy as np

from lowvram.cpu_kernels import intrinsics, lanes
from lowvram.cpu_kernels.activations import SPAN
from lowvram.cpu_kernels.intrinsics import next_chunk, pointer
from lowvram.cpu_kernels.jobs import WIDTH
from lowvram.cpu_kernels.lanes import Lanes, inlined, load, magnitude, maximum, read, splat, store, where_less, write
from lowvram.cpu_kernels.rotation import CHUNK, HEADER, NEGATED, SPAN_BYTES

# An outlier holds more than this share of its row's sum of squares, or of what is left without the first outliers.
# The fit serves such inputs' weights far better than the others, which a rotation would undo.
SHARE, SEARCHES, MOST_OUTLIERS = 1 / 7.5, 2, 15

VECTOR = 4 * WIDTH  # bytes
_chunk_on_stack = intrinsics.on_stack(4 * SPAN * CHUNK)


@inlined
def _within(x: Lanes, limit: np.float32) -> Lanes:
    return where_less(splat(limit), magnitude(x), splat(0.0), x)


@inlined
def _limit(x: int, size: int) -> np.float32:
    """Above which a value is an outlier; infinite if none is."""
    limit = np.float32(np.inf)
    for _ in range(SEARCHES):
        top = even = odd = splat(0.0)
        for here in range(x, x + size, 2 * VECTOR):
            a, b = _within(load(here), limit), _within(load(here + VECTOR), limit)
            top, even, odd = maximum(top, maximum(a * a, b * b)), even + a * a, odd + b * b
        least = np.float32(SHARE) * lanes.total(even + odd)
        if not lanes.peak(top) > least:
            break
        limit = np.sqrt(least)
    return limit


@inlined
def _set_apart(x: int, size: int, limit: np.float32, outliers: int) -> np.float32:
    """Gives the limit, or infinity if they are too many, which takes squares that underflow."""
    entries, count = numba.carray(pointer((outliers,)), 1 + 2 * MOST_OUTLIERS, np.int32), 0
    entries[0] = 0
    for here in range(x, x + size * (limit < np.inf), VECTOR):
        for one in range(here, here + VECTOR * lanes.any_above(magnitude(load(here)), splat(limit)), 4):
            if abs(read(one)) > limit:
                if count == MOST_OUTLIERS:
                    return np.float32(np.inf)
                entries[1 + 2 * count] = (one - x) // 4
                write(outliers + 8 + 8 * count, read(one))
                count += 1
    entries[0] = count
    return limit


@inlined
def _rotate(x: int, spans: int, limit: np.float32, out: int) -> None:
    """Each value is divided by how many it is mixed with, so no sum overflows and products stay as they are."""
    share, size = np.float32(1) / np.float32(spans * SPAN // 2), 4 * SPAN * spans
    for span in range(spans):
        here, there = x + 4 * SPAN * span, out + 4 * SPAN * span
        first = -share if NEGATED >> 2 * span & 1 else share
        second = -share if NEGATED >> 2 * span & 2 else share
        a, b = _within(load(here), limit) * first, _within(load(here + VECTOR), limit) * first
        c, d = _within(load(here + 2 * VECTOR), limit) * second, _within(load(here + 3 * VECTOR), limit) * second
        a, b, c, d = a + b, a - b, c + d, c - d
        store(there, lanes.mixed(a + c))
        store(there + VECTOR, lanes.mixed(b + d))
        store(there + 2 * VECTOR, lanes.mixed(a - c))
        store(there + 3 * VECTOR, lanes.mixed(b - d))
    distance = 4 * SPAN
    while distance < size:
        for start in range(out, out + size, 2 * distance):
            for here in range(start, start + distance, VECTOR):
                a, b = load(here), load(here + distance)
                store(here, a + b)
                store(here + distance, a - b)
        distance *= 2


@inlined
def _round(values: int, count: int, record: int) -> None:
    top, total = splat(1e-33), splat(0.0)
    for here in range(values, values + 4 * count, VECTOR):
        top = maximum(top, magnitude(load(here)))
    peak = lanes.peak(top) + lanes.total(load(values) * 0.0)  # whatever is not finite has reached the first values
    for index in range(0, count, WIDTH):
        whole = lanes.nearest(load(values + 4 * index) * (np.float32(127) / peak))
        lanes.store_int8(record + HEADER + index, whole)
        total += whole
    write(record, peak / np.float32(127))
    numba.carray(pointer((record,)), 2, np.int32)[1] = -128 * np.int32(lanes.total(total))


@inlined
def rotate_row(x: int, spans: int, record: int) -> None:
    size, first, values = 4 * SPAN * spans, 0, _chunk_on_stack(())
    limit = _set_apart(x, size, _limit(x, size), record + spans * SPAN_BYTES)
    while first < spans:
        count = next_chunk((spans - first,))
        _rotate(x + 4 * SPAN * first, count, limit, values)
        _round(values, SPAN * count, record + first * SPAN_BYTES)
        first += count
