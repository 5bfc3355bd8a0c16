"""The numba functions: one that lays out a matmul's work, and two that torch's threads run."""

import numba
import numpy as np

from lowvram.cpu_kernels.activations import RECORD_BYTES, SPAN
from lowvram.cpu_kernels.intrinsics import allocate, call_with, clear, fetch_add, free, parallel_for, pointer
from lowvram.cpu_kernels.jobs import DONE, NO_EXPERT, NO_MEMORY
from lowvram.cpu_kernels.jobs.matmul import (
    ALL_BLOCKS,
    BATCH_TABLE,
    BATCHES,
    BITS,
    BLOCKS,
    CODES,
    EXPERTS,
    FIELDS,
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
from lowvram.cpu_kernels.panel import LEAST_ROWS, MOST_ROWS, ROWS_AT_ONCE
from lowvram.cpu_kernels.rounding import REMAINDER_BYTES, add_remainders, round_row
from lowvram.cpu_kernels.tile import ENTRIES, LINE
from lowvram.cpu_kernels.vectors import WORDS

SERIAL_SPANS = 1024  # fewer spans of activations than this are rounded sooner than threads are woken

_RECORD4, _RECORD8 = RECORD_BYTES[4], RECORD_BYTES[8]


def round_rows(begin: int, end: int, address: int) -> None:
    """Shares `begin` to `end`, of as many as there are threads."""
    job = numba.carray(pointer((address,)), FIELDS, np.int64)
    places = numba.carray(pointer((job[PLACES],)), job[ROWS], np.int64)
    for row in range(job[ROWS] * begin // job[THREADS], job[ROWS] * end // job[THREADS]):
        round_row(job, row, job[X] + places[row] // job[REPEATS] * job[SPANS] * SPAN * 4)


def multiply(thread: int, _end: int, address: int) -> None:
    """Takes tasks, each a batch of rows times a block: those of its own share, and then what is left of the others'.

    A share is one run of memory, so that all which a thread fetches ahead is for itself.
    """
    job = numba.carray(pointer((address,)), FIELDS, np.int64)
    batches = numba.carray(pointer((job[BATCH_TABLE],)), (job[BATCHES], 3), np.int64)
    destinations = numba.carray(pointer((job[PLACES],)), job[ROWS], np.int64)
    bits, spans, tasks, threads = job[BITS], job[SPANS], job[BATCHES] * job[ALL_BLOCKS], job[THREADS]
    groups, record_bytes = (2, _RECORD4) if bits < 8 else (1, _RECORD8)
    for turn in range(threads):
        share = (thread + turn) % threads
        first, end, taken = (
            tasks * share // threads,
            tasks * (share + 1) // threads,
            address + 8 * FIELDS + LINE * share,
        )
        while True:
            task = first + fetch_add((taken, 1))
            if task >= end:
                break
            (batch, column), part = divmod(task, job[ALL_BLOCKS]), PARTS
            while column >= job[part + BLOCKS]:
                column, part = column - job[part + BLOCKS], part + PART
            block, row, stop = batches[batch, 0] * job[part + BLOCKS] + column, batches[batch, 1], batches[batch, 2]
            codes = job[part + CODES] + block * spans * 2 * bits * WORDS
            scales = job[part + SCALES] + block * spans * groups * ENTRIES
            steps, records = job[part + STEPS] + block * groups * WORDS, job[RECORDS] + row * spans * record_bytes
            out, places, stride = job[part + OUT] + column * WORDS, job[PLACES] + 8 * row, job[part + BLOCKS] * WORDS
            call_with((job[TILE], stop - row, codes, scales, steps, records, spans, out, places, stride))
            for one in range(row, stop if bits < 8 else row):
                add_remainders(job, one, codes, scales, steps, out + destinations[one] * stride)


def run(address: int) -> int:
    given = numba.carray(pointer((address,)), RECORDS, np.int64)
    rows, experts, ids = given[ROWS], given[EXPERTS], numba.carray(pointer((given[IDS],)), given[ROWS], np.int64)
    places_at = FIELDS + given[THREADS] * LINE // 8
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

    # A counting sort brings each expert's rows together, and cuts them into batches.
    for row in range(rows):
        work[starts_at + work[chosen_at + row] + 1] += 1
    for expert in range(experts):
        first = work[starts_at + expert]
        work[starts_at + expert + 1] += first
        for start in range(first, work[starts_at + expert + 1], MOST_ROWS):
            line, stop = table_at + 3 * work[BATCHES], min(start + MOST_ROWS, work[starts_at + expert + 1])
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
