"""Multiplying a few rows by unquantized weights. torch's libraries reach only a third of the memory's speed there."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from lowvram.cpu_kernels import lanes
from lowvram.cpu_kernels.intrinsics import on_stack, parallel_for, pointer
from lowvram.cpu_kernels.jobs import DONE, WIDTH
from lowvram.cpu_kernels.jobs import unquantized as at
from lowvram.cpu_kernels.jobs.attention import FLOAT16, FLOAT32
from lowvram.cpu_kernels.lanes import Lanes, inlined, load, splat, store

AHEAD = 2048  # bytes

_vector_on_stack = on_stack(4 * WIDTH)


def _multiplier(widened: Any, narrow: Any, element: Any) -> Callable[..., None]:
    """A row is summed in the same order alone as among four."""
    size = np.dtype(element).itemsize

    @inlined
    def move(source: int, target: int) -> None:
        numba.carray(pointer((target,)), 1, element)[0] = numba.carray(pointer((source,)), 1, element)[0]

    @inlined
    def put(job: Any, row: int, channel: int, sums: Lanes, spare: int) -> None:
        result = splat(lanes.total(sums))
        if job[at.BIAS]:
            move(job[at.BIAS] + size * channel, spare)
            result += widened(spare)
        narrow(spare, result)
        move(spare, job[at.OUT] + size * (row * job[at.N] + channel))

    @inlined
    def multiply(job: Any, first: int, end: int) -> None:
        rows, k, spare = job[at.ROWS], job[at.K], _vector_on_stack(())
        store(spare, splat(0.0))
        for channel in range(first, end):
            weights, row = job[at.WEIGHTS] + size * k * channel, 0
            while row < rows:
                x, count = job[at.X] + 4 * k * row, 4 if row + 4 <= rows else 1
                a = b = c = d = splat(0.0)
                for index in range(0, k, WIDTH):
                    w, here = widened(weights + size * index), x + 4 * index
                    lanes.prefetch(weights + size * index + AHEAD)
                    a += w * load(here)
                    if count > 1:
                        b, c, d = b + w * load(here + 4 * k), c + w * load(here + 8 * k), d + w * load(here + 12 * k)
                for _ in range(count):
                    put(job, row, channel, a, spare)
                    a, b, c, row = b, c, d, row + 1

    return multiply


_float32 = _multiplier(load, store, np.uint32)
_float16 = _multiplier(lanes.load_float16, lanes.store_float16, np.uint16)
_bfloat16 = _multiplier(lanes.load_bfloat16, lanes.store_bfloat16, np.uint16)


def work(begin: int, end: int, address: int) -> None:
    job = numba.carray(pointer((address,)), at.FIELDS, np.int64)
    first, last = job[at.N] * begin // job[at.THREADS], job[at.N] * end // job[at.THREADS]
    if job[at.KIND] == FLOAT32:
        _float32(job, first, last)
    elif job[at.KIND] == FLOAT16:
        _float16(job, first, last)
    else:
        _bfloat16(job, first, last)


def run(address: int) -> int:
    job = numba.carray(pointer((address,)), at.FIELDS, np.int64)
    parallel_for((job[at.POOL], job[at.THREADS], job[at.WORKER], address))
    return DONE
