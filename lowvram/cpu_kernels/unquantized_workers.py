"""Multiplying a few rows by unquantized weights. torch's libraries reach only a third of the memory's speed there."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from lowvram.cpu_kernels import lanes
from lowvram.cpu_kernels.intrinsics import parallel_for, pointer
from lowvram.cpu_kernels.jobs import DONE, WIDTH
from lowvram.cpu_kernels.jobs import unquantized as at
from lowvram.cpu_kernels.jobs.attention import FLOAT16, FLOAT32
from lowvram.cpu_kernels.lanes import inlined, load, splat, total, write

AHEAD = 2048  # bytes


def _multiplier(widened: Any, size: int) -> Callable[..., None]:
    @inlined
    def one_row(x: int, weights: int, k: int, out: int) -> None:
        even = odd = splat(0.0)
        for index in range(0, k, 2 * WIDTH):
            here = weights + size * index
            for line in range(here, here + 2 * WIDTH * size, 64):
                lanes.prefetch(line + AHEAD)
            even += widened(here) * load(x + 4 * index)
            odd += widened(here + size * WIDTH) * load(x + 4 * (index + WIDTH))
        write(out, total(even + odd))

    @inlined
    def four_rows(x: int, weights: int, k: int, out: int, n: int) -> None:
        a = b = c = d = splat(0.0)
        for index in range(0, k, WIDTH):
            w, here = widened(weights + size * index), x + 4 * index
            lanes.prefetch(weights + size * index + AHEAD)
            a, b = a + w * load(here), b + w * load(here + 4 * k)
            c, d = c + w * load(here + 8 * k), d + w * load(here + 12 * k)
        for row in range(4):
            write(out + 4 * n * row, total(a))
            a, b, c = b, c, d

    @inlined
    def multiply(job: Any, first: int, end: int) -> None:
        rows, n, k = job[at.ROWS], job[at.N], job[at.K]
        for channel in range(first, end):
            weights, out = job[at.WEIGHTS] + size * k * channel, job[at.OUT] + 4 * channel
            for row in range(0, rows - 3, 4):
                four_rows(job[at.X] + 4 * k * row, weights, k, out + 4 * n * row, n)
            for row in range(rows - rows % 4, rows):
                one_row(job[at.X] + 4 * k * row, weights, k, out + 4 * n * row)

    return multiply


_float32, _float16 = _multiplier(load, 4), _multiplier(lanes.load_float16, 2)
_bfloat16 = _multiplier(lanes.load_bfloat16, 2)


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
