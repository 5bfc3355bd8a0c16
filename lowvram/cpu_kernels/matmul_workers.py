"""The numba functions: one that lays out a matmul's work, and two that torch's threads run.

They share a job, which is an int64 array with the fields below. A plain matmul is a stack of one expert.
"""

import numba
import numpy as np

from lowvram.cpu_kernels import intrinsics
from lowvram.cpu_kernels.activations import RECORD_BYTES, SPAN
from lowvram.cpu_kernels.intrinsics import fetch_add, parallel_for, pointer
from lowvram.cpu_kernels.panel import LEAST_ROWS, MOST_ROWS
from lowvram.cpu_kernels.tile import ENTRIES, WORDS

THREADS, BITS, ROWS, SPANS, BLOCKS, BATCHES = range(6)
X, CODES, SCALES, STEPS, OUT, RECORDS, X_OFFSETS, OUT_OFFSETS, BATCH_TABLE, TILE = range(6, 16)  # addresses
NEXT_TASK = 24  # a cache line away from what is only read
FIELDS = 32

SERIAL_SPANS = 1024  # fewer spans of activations than this are rounded sooner than threads are woken

_record4, _record8 = intrinsics.record(4), intrinsics.record(8)
_call_tile = intrinsics.caller(8)
_RECORD4, _RECORD8 = RECORD_BYTES[4], RECORD_BYTES[8]


def round_rows(begin: int, end: int, address: int) -> None:
    """Shares `begin` to `end`, of as many as there are threads."""
    job = numba.carray(pointer((address,)), FIELDS, np.int64)
    x_offsets = numba.carray(pointer((job[X_OFFSETS],)), job[ROWS], np.int64)
    spans = job[SPANS]
    for row in range(job[ROWS] * begin // job[THREADS], job[ROWS] * end // job[THREADS]):
        for span in range(spans):
            source, index = job[X] + x_offsets[row] + span * SPAN * 4, row * spans + span
            if job[BITS] < 8:
                _record4((source, job[RECORDS] + index * _RECORD4))
            else:
                _record8((source, job[RECORDS] + index * _RECORD8))


def multiply(_begin: int, _end: int, address: int) -> None:
    """Takes tasks, each a batch of rows times a block, until none is left.

    A thread takes a run of them, so that it reads the weights in order. The runs shrink, so that threads of unequal
    speed end together.
    """
    job = numba.carray(pointer((address,)), FIELDS, np.int64)
    batches = numba.carray(pointer((job[BATCH_TABLE],)), (job[BATCHES], 3), np.int64)
    bits, spans, blocks = job[BITS], job[SPANS], job[BLOCKS]
    tasks, task = job[BATCHES] * blocks, 0
    parts, record_bytes = (2, _RECORD4) if bits < 8 else (1, _RECORD8)
    while task < tasks:
        count = max(1, (tasks - task) // (3 * job[THREADS]))
        start = fetch_add((address + 8 * NEXT_TASK, count))
        for task in range(start, min(start + count, tasks)):
            batch, column = divmod(task, blocks)
            block, row, stop = batches[batch, 0] * blocks + column, batches[batch, 1], batches[batch, 2]
            while row < stop:
                rows = 4 if stop - row >= 4 else 2 if stop - row >= 2 else 1
                rows = (stop - row) // 4 * 4 if bits < 8 and stop - row >= LEAST_ROWS else rows
                codes = job[CODES] + block * spans * 2 * bits * WORDS
                scales, steps = job[SCALES] + block * spans * parts * ENTRIES, job[STEPS] + block * parts * WORDS
                records = job[RECORDS] + row * spans * record_bytes
                out, offsets = job[OUT] + column * WORDS, job[OUT_OFFSETS] + 8 * row
                _call_tile((job[TILE], rows, codes, scales, steps, records, spans, out, offsets))
                row += rows
        task = start + count


def run(
    pool: int, rounder: int, multiplier: int, tile: int, threads: int,
    x: int, x_stride: int, rows: int, spans: int,
    codes: int, scales: int, steps: int, bits: int, blocks: int, out: int,
    ids: int, experts: int, repeats: int,
) -> int:  # fmt: skip
    """Row i of `out` becomes row i // repeats of x times expert ids[i]. 0 means that an id is out of range."""
    work = np.zeros(FIELDS + 3 * rows + experts + 1 + 3 * (rows // MOST_ROWS + experts), np.int64)
    x_at, out_at, chosen_at, starts_at = FIELDS, FIELDS + rows, FIELDS + 2 * rows, FIELDS + 3 * rows
    table_at = starts_at + experts + 1
    given = numba.carray(pointer((ids,)), rows, np.int64)
    for row in range(rows if ids else 0):
        if not 0 <= given[row] < experts:
            return 0
        work[chosen_at + row] = given[row]

    # A counting sort brings each expert's rows together, and cuts them into batches.
    for row in range(rows):
        work[starts_at + work[chosen_at + row] + 1] += 1
    batches = 0
    for expert in range(experts):
        first = work[starts_at + expert]
        work[starts_at + expert + 1] += first
        for start in range(first, work[starts_at + expert + 1], MOST_ROWS):
            at = table_at + 3 * batches
            work[at], work[at + 1], work[at + 2] = expert, start, min(start + MOST_ROWS, work[starts_at + expert + 1])
            batches += 1
    for row in range(rows):
        slot = work[starts_at + work[chosen_at + row]]
        work[starts_at + work[chosen_at + row]] += 1
        work[x_at + slot], work[out_at + slot] = row // repeats * x_stride * 4, row * blocks * WORDS

    records = np.empty(rows * spans * (_RECORD4 if bits < 8 else _RECORD8), np.uint8)
    job = np.int64(work.ctypes.data)
    work[ROWS], work[SPANS], work[BLOCKS], work[BATCHES], work[BITS] = rows, spans, blocks, batches, bits
    work[X], work[CODES], work[SCALES], work[STEPS], work[OUT] = x, codes, scales, steps, out
    work[X_OFFSETS], work[OUT_OFFSETS], work[BATCH_TABLE] = job + 8 * x_at, job + 8 * out_at, job + 8 * table_at
    work[RECORDS], work[TILE] = records.ctypes.data, tile
    work[THREADS] = 1 if rows * spans < SERIAL_SPANS else threads
    parallel_for((pool, work[THREADS], rounder, job))
    work[THREADS] = threads
    parallel_for((pool, min(threads, batches * blocks), multiplier, job))
    return int(work[RECORDS] == np.int64(records.ctypes.data))  # always 1; numba frees an array after its last use
