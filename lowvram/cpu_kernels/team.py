"""torch's threads as one team for a whole table, so that no kernel has to wake them, and idle ones can read ahead.

The first leads, and offers each of the others its share of a kernel. It does itself what is not taken, so it
never waits for a thread that has not begun. Beside another busy program, such a wait would last a whole time slice.
"""

from typing import Any

import numba
import numpy as np

from lowvram.cpu_kernels.intrinsics import (
    call_worker,
    give_way,
    pause,
    pointer,
    prefetch_far,
    publish,
    replace_if,
    watch,
)
from lowvram.cpu_kernels.jobs import matmul
from lowvram.cpu_kernels.lanes import inlined
from lowvram.cpu_kernels.matmul_workers import part_of
from lowvram.cpu_kernels.tile import LINE
from lowvram.cpu_kernels.vectors import WORDS

# A team is a line of these, and then one for each thread. AHEAD is 0, or the job of the next matmul.
FUNCTION, SIZE, ENDED, AHEAD = range(0, 32, 8)  # bytes
STATE, WORKER, JOB = range(0, 24, 8)
IDLE, OFFERED, TAKEN = range(3)
AHEAD_BYTES, LINES_AT_ONCE = 384 * 1024, 8
SPINS = 2000  # some tens of microseconds, which most waits are shorter than


@inlined
def _wait(waits: int) -> int:
    if waits < SPINS:
        pause(())
    else:
        give_way(())
    return waits + 1


def share_out(team: int, count: int, _grain: int, worker: int, job: int) -> int:
    """In place of `torch_parallel_for`."""
    shares = min(count, watch((team + SIZE,)))
    for share in range(1, shares):
        line = team + LINE * (1 + share)
        publish((line + WORKER, worker))
        publish((line + JOB, job))
        publish((line + STATE, np.int64(OFFERED)))
    for share in range(count):
        line = team + LINE * (1 + share)
        if not 0 < share < shares or replace_if((line + STATE, np.int64(OFFERED), np.int64(IDLE))):
            call_worker((worker, share, share + 1, job))
    for share in range(1, shares):
        waits = 0
        while watch((team + LINE * (1 + share) + STATE,)) != IDLE:
            waits = _wait(waits)
    return 0


@inlined
def _first_codes(job: Any, share: int) -> tuple[int, int, int]:
    """Where a share starts, how far from that a gate's other half lies, and the bytes that are worth reading."""
    threads = min(job[matmul.THREADS], job[matmul.ALL_BLOCKS])
    if job[matmul.IDS] or share >= threads:  # the experts are yet to be chosen
        return 0, 0, 0
    part, column = part_of(job, job[matmul.ALL_BLOCKS] * share // threads)
    block, first = job[matmul.SPANS] * 2 * job[matmul.BITS] * WORDS, job[part + matmul.CODES]
    apart = job[part + matmul.PART + matmul.CODES] - first if job[matmul.GATE] else 0
    blocks = min(job[part + matmul.BLOCKS] - column, -(-job[matmul.ALL_BLOCKS] // threads))
    size = min(AHEAD_BYTES // (2 if apart else 1), blocks * block)
    return first + column * block, apart, size


@inlined
def follow(team: int, share: int) -> None:
    """Until the table ends. Between offers, it asks for the first weights of its share of the next matmul."""
    line, seen, waits, here, apart, end = team + LINE * (1 + share), 0, 0, 0, 0, 0
    while not watch((team + ENDED,)):
        if watch((line + STATE,)) == OFFERED and replace_if((line + STATE, np.int64(OFFERED), np.int64(TAKEN))):
            ahead, waits = watch((team + AHEAD,)), 0
            call_worker((watch((line + WORKER,)), share, share + 1, watch((line + JOB,))))
            publish((line + STATE, np.int64(IDLE)))
            if ahead != seen:
                here, apart, size = _first_codes(numba.carray(pointer((ahead,)), matmul.RECORDS, np.int64), share)
                seen, end = ahead, here + size
        if here >= end:
            waits = _wait(waits)
        for _ in range(LINES_AT_ONCE if here < end else 0):
            prefetch_far((here,))
            prefetch_far((here + apart,))
            here += LINE
