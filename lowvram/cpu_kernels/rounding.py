"""Rounding a row of activations, and giving its outliers a second term.

A span whose peak is many times the geometric mean of its row's gets a second record, for what rounding left. Such spans
are one in some hundreds, a first token's huge activations among them, and cause a third of all that rounding loses.
"""

from typing import Any

import numba
import numpy as np

from lowvram.cpu_kernels import intrinsics
from lowvram.cpu_kernels.activations import RECORD_BYTES, SCALE_AT, SPAN
from lowvram.cpu_kernels.intrinsics import call_with, pointer
from lowvram.cpu_kernels.jobs import WIDTH
from lowvram.cpu_kernels.jobs.matmul import BITS, PLACES, RECORDS, REMAINDERS, SPANS, TILE
from lowvram.cpu_kernels.lanes import inlined, load, load_int8, read, store
from lowvram.cpu_kernels.tile import ENTRIES
from lowvram.cpu_kernels.vectors import WORDS

OUTLIER, MOST_OUTLIERS = 10, 2  # times that mean; in a row

_record4, _record5, _record8 = map(intrinsics.record, (4, 5, 8))
_RECORD4, _RECORD8 = RECORD_BYTES[4], RECORD_BYTES[8]
_SCALE_AT, _OUTLIER_BITS = SCALE_AT[4], int(np.log2(OUTLIER) * 2**23)  # a float's bits are about its logarithm
_REMAINDER = 8 + _RECORD4  # bytes: its span or -1, and its record
REMAINDER_BYTES = MOST_OUTLIERS * _REMAINDER  # of a row
_span_on_stack = intrinsics.on_stack(4 * SPAN)


@inlined
def _round(bits: int, x: int, record: int) -> None:
    if bits == 8:
        _record8((x, record))
    elif bits == 5:
        _record5((x, record))
    else:
        _record4((x, record))


@inlined
def _span_of(remainder: int) -> Any:
    return numba.carray(pointer((remainder,)), 1, np.int64)


@inlined
def _round_outliers(bits: int, x: int, records: int, spans: int, remainders: int) -> None:
    """Of one row, the largest first."""
    scales, total = numba.carray(pointer((records,)), (spans, _RECORD4 // 4), np.int32)[:, _SCALE_AT // 4], 0
    for scale in scales:
        total += scale
    least, taken, left = (total // spans + _OUTLIER_BITS + 1) * spans, 2**62, _span_on_stack(())
    for remainder in range(remainders, remainders + REMAINDER_BYTES, _REMAINDER):
        rank = -1
        for span in range(spans):
            if max(rank, least) <= scales[span] * spans + span < taken:
                rank = scales[span] * spans + span
        _span_of(remainder)[0] = found = rank % spans if rank >= 0 else -1
        taken = rank
        if rank < 0:
            return
        record = records + found * _RECORD4
        for k in range(0, SPAN, WIDTH):
            store(left + 4 * k, load(x + 4 * (found * SPAN + k)) - load_int8(record + k) * read(record + _SCALE_AT))
        _round(bits, left, remainder + 8)


@inlined
def round_row(job: Any, row: int, x: int) -> None:
    spans, bits = job[SPANS], job[BITS]
    record_bytes = _RECORD4 if bits < 8 else _RECORD8
    records = job[RECORDS] + row * spans * record_bytes
    for span in range(spans):
        _round(bits, x + span * SPAN * 4, records + span * record_bytes)
    if bits < 8:
        _round_outliers(bits, x, records, spans, job[REMAINDERS] + row * REMAINDER_BYTES)


@inlined
def add_remainders(job: Any, row: int, codes: int, scales: int, steps: int, out: int) -> None:
    """To one row of one block's results."""
    first, product = job[REMAINDERS] + row * REMAINDER_BYTES, _span_on_stack(())
    for remainder in range(first, first + REMAINDER_BYTES, _REMAINDER):
        span = _span_of(remainder)[0]
        if span < 0:
            return
        at, entries = codes + span * 2 * job[BITS] * WORDS, scales + span * 2 * ENTRIES
        one, stride = np.int64(1), np.int64(0)
        call_with((job[TILE], one, at, entries, steps, remainder + 8, one, product, job[PLACES], stride))
        for offset in range(0, WORDS, 4 * WIDTH):
            store(out + offset, load(out + offset) + load(product + offset))
