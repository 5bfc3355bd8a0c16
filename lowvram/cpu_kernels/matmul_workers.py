"""The numba functions: one that lays out a matmul's work, and two that torch's threads run."""

from typing import Any

import numba
import numpy as np

from lowvram.cpu_kernels.activations import RECORD_BYTES, SPAN
from lowvram.cpu_kernels.intrinsics import (
    allocate,
    call_with,
    clear,
    fetch_add,
    free,
    on_stack,
    parallel_for,
    pointer,
    rotates,
)
from lowvram.cpu_kernels.jobs import DONE, NO_EXPERT, NO_MEMORY, WIDTH
from lowvram.cpu_kernels.jobs.matmul import (
    ALL_BLOCKS,
    BATCH_TABLE,
    BATCHES,
    BITS,
    BLOCKS,
    CODES,
    EXPERT_BLOCKS,
    EXPERTS,
    FIELDS,
    GATE,
    GATES,
    IDS,
    MULTIPLIER,
    OUT,
    PART,
    PARTS,
    PLACES,
    POOL,
    RECORDS,
    REMAINDERS,
    REPEATS,
    ROUNDER,
    ROWS,
    SCALES,
    SPANS,
    STEPS,
    THREADS,
    TILE,
    X,
)  # fmt: skip
from lowvram.cpu_kernels.lanes import gelu, inlined, load, silu, store
from lowvram.cpu_kernels.panel import LEAST_ROWS, MOST_ROWS
from lowvram.cpu_kernels.rotated_rows import rotate_row
from lowvram.cpu_kernels.rotation import ROWS_AT_ONCE
from lowvram.cpu_kernels.rounding import REMAINDER_BYTES, add_remainders, round_row
from lowvram.cpu_kernels.tile import ENTRIES, LINE
from lowvram.cpu_kernels.vectors import WORDS

SERIAL_SPANS = 1024  # fewer spans of activations than this are rounded sooner than threads are woken
APART = 2 * LINE  # bytes around a share's counter: in a line that other threads read, it costs a tenth of the speed

_RECORD4, _RECORD8, _GELU = RECORD_BYTES[4], RECORD_BYTES[8], GATES.index("gelu")
_products_on_stack, _rows_on_stack = on_stack(MOST_ROWS * 2 * WORDS), on_stack(MOST_ROWS * 8)


@inlined
def _rotated(job: Any, rows: int) -> bool:
    return job[BITS] < 8 and rotates((rows, job[SPANS]))


def round_rows(begin: int, end: int, address: int) -> None:
    """Shares `begin` to `end`, of as many as there are threads."""
    job = numba.carray(pointer((address,)), FIELDS, np.int64)
    places = numba.carray(pointer((job[PLACES],)), job[ROWS], np.int64)
    first, last, spans = job[ROWS] * begin // job[THREADS], job[ROWS] * end // job[THREADS], job[SPANS]
    for batch in numba.carray(pointer((job[BATCH_TABLE],)), (job[BATCHES], 3), np.int64):
        for row in range(max(first, batch[1]), min(last, batch[2])):
            x = job[X] + places[row] // job[REPEATS] * spans * SPAN * 4
            if _rotated(job, batch[2] - batch[1]):
                rotate_row(x, spans, job[RECORDS] + row * spans * _RECORD4)
            else:
                round_row(job, row, x)


@inlined
def _block(job: Any, batch: Any, part: int, column: int, out: int, places: int, stride: int) -> None:
    """A batch's rows times one block. `places` is the address of their rows in `out`."""
    bits, spans, block = job[BITS], job[SPANS], batch[0] * job[part + EXPERT_BLOCKS] + column
    row, count = batch[1], batch[2] - batch[1]
    groups, record_bytes = (2, _RECORD4) if bits < 8 else (1, _RECORD8)
    codes = job[part + CODES] + block * spans * 2 * bits * WORDS
    scales = job[part + SCALES] + block * spans * groups * ENTRIES
    steps, records = job[part + STEPS] + block * groups * WORDS, job[RECORDS] + row * spans * record_bytes
    call_with((job[TILE], count, codes, scales, steps, records, spans, out, places, stride))
    rows = numba.carray(pointer((places,)), count, np.int64)
    for index in range(count if bits < 8 and not _rotated(job, count) else 0):
        add_remainders(job, row + index, codes, scales, steps, out + rows[index] * stride)


@inlined
def part_of(job: Any, column: int) -> tuple[int, int]:
    """For one of all parts' blocks: where its part's fields start, and which of that part's it is."""
    part = PARTS
    while column >= job[part + BLOCKS]:
        column, part = column - job[part + BLOCKS], part + PART
    return part, column


@inlined
def _task(job: Any, batch: Any, column: int, products: int, in_order: int) -> None:
    """A gate's two products stay in the cache, at `products`. `in_order` is the address of 0, 1, 2 and so on."""
    (part, column), places = part_of(job, column), job[PLACES] + 8 * batch[1]
    out, stride = job[part + OUT] + column * WORDS, job[part + BLOCKS] * WORDS
    for half in range(2 if job[GATE] else 1):
        where = (products + half * WORDS, in_order, 2 * WORDS) if job[GATE] else (out, places, stride)
        _block(job, batch, part + half * PART, column, where[0], where[1], where[2])
    rows = numba.carray(pointer((places,)), batch[2] - batch[1], np.int64)
    for index in range(len(rows) if job[GATE] else 0):
        for offset in range(0, WORDS, 4 * WIDTH):
            here = products + 2 * WORDS * index + offset
            gate = gelu(load(here)) if job[GATE] == _GELU else silu(load(here))
            store(out + rows[index] * stride + offset, gate * load(here + WORDS))


def multiply(thread: int, _end: int, address: int) -> None:
    """Takes tasks, each a batch of rows times a block: those of its own share, and then what is left of the others'.

    A share is one run of memory, so that all which a thread fetches ahead is for itself.
    """
    job = numba.carray(pointer((address,)), FIELDS, np.int64)
    products, in_order = _products_on_stack(()), _rows_on_stack(())
    batches = numba.carray(pointer((job[BATCH_TABLE],)), (job[BATCHES], 3), np.int64)
    tasks, threads = job[BATCHES] * job[ALL_BLOCKS], job[THREADS]
    for row in range(min(job[ROWS], MOST_ROWS)):
        numba.carray(pointer((in_order,)), MOST_ROWS, np.int64)[row] = row
    for turn in range(threads):
        share = (thread + turn) % threads
        first, end = tasks * share // threads, tasks * (share + 1) // threads
        while True:
            task = first + fetch_add((address + 8 * FIELDS + APART * (1 + share), 1))
            if task >= end:
                break
            _task(job, batches[task // job[ALL_BLOCKS]], task % job[ALL_BLOCKS], products, in_order)


def run(address: int) -> int:
    given = numba.carray(pointer((address,)), RECORDS, np.int64)
    rows, experts, ids = given[ROWS], given[EXPERTS], numba.carray(pointer((given[IDS],)), given[ROWS], np.int64)
    places_at = FIELDS + (1 + given[THREADS]) * APART // 8
    chosen_at, starts_at = places_at + rows, places_at + 2 * rows
    remainders_at = starts_at + experts + 1
    table_at = remainders_at + rows * REMAINDER_BYTES // 8
    for row in range(rows if given[IDS] else 0):
        if not 0 <= ids[row] < experts:
            return NO_EXPERT
    length, row_bytes = (
        table_at + 3 * (rows // MOST_ROWS + experts),
        given[SPANS] * (_RECORD4 if given[BITS] < 8 else _RECORD8),
    )
    spare = (ROWS_AT_ONCE - 1) * (rows >= LEAST_ROWS) * row_bytes
    job = allocate((8 * length + rows * row_bytes + spare,))
    if not job:
        return NO_MEMORY
    clear((job, 8 * length))
    clear((job + 8 * length + rows * row_bytes, spare))
    work = numba.carray(pointer((job,)), length, np.int64)
    for field in range(RECORDS):
        work[field] = given[field]
    for row in range(rows if given[IDS] else 0):
        work[chosen_at + row] = ids[row]

    # A counting sort brings each expert's rows together, and cuts them into even batches.
    for row in range(rows):
        work[starts_at + work[chosen_at + row] + 1] += 1
    for expert in range(experts):
        first, count = work[starts_at + expert], work[starts_at + expert + 1]
        work[starts_at + expert + 1] += first
        batches = -(-count // MOST_ROWS)
        for batch in range(batches):
            start, stop = first + count * batch // batches, first + count * (batch + 1) // batches
            line = table_at + 3 * work[BATCHES]
            work[line], work[line + 1], work[line + 2] = expert, start, stop
            work[BATCHES] += 1
    for row in range(rows):
        work[places_at + work[starts_at + work[chosen_at + row]]] = row
        work[starts_at + work[chosen_at + row]] += 1

    work[RECORDS], work[PLACES], work[BATCH_TABLE] = job + 8 * length, job + 8 * places_at, job + 8 * table_at
    work[REMAINDERS] = job + 8 * remainders_at
    work[THREADS] = 1 if rows * work[SPANS] < SERIAL_SPANS else given[THREADS]
    parallel_for((work[POOL], work[THREADS], work[ROUNDER], job))
    work[THREADS] = min(given[THREADS], work[BATCHES] * work[ALL_BLOCKS])
    parallel_for((work[POOL], work[THREADS], work[MULTIPLIER], job))
    free((job,))
    return DONE
