"""Runs a table of operations, one after the other, without returning to Python.

A row is a kind and its arguments. An elementwise row has the addresses of the result and of two operands, the counts of
four nested loops, and then each tensor's four strides in bytes.
"""

from typing import Any

import numba
import numpy as np

from lowvram.cpu_kernels import attention_workers as job_fields
from lowvram.cpu_kernels import lanes
from lowvram.cpu_kernels.intrinsics import caller, pointer
from lowvram.cpu_kernels.lanes import WIDTH, Lanes, exp, inlined, load, read, splat, store, write
from lowvram.generation.extents import COUNT, KEYS, VALUES

COPY, ADD, SUBTRACT, MULTIPLY, DIVIDE, RSQRT, SIGMOID, SILU, TANH, GELU, MEAN, MATMUL, ATTEND, APPEND = range(14)
LOOPS, ROW = 4, 20

_call_one, _call_matmul = caller(1), caller(ROW - 2)


@inlined
def _fetch(at: int, stride: int, count: int, spare: int) -> Lanes:
    if stride == 4 and count >= WIDTH:
        return load(at)
    if stride == 0:
        return splat(read(at))
    store(spare, splat(0.0))
    for lane in range(min(count, WIDTH)):
        write(spare + 4 * lane, read(at + lane * stride))
    return load(spare)


@inlined
def _apply(kind: int, a: Lanes, b: Lanes) -> Lanes:
    one = splat(1.0)
    if kind == MULTIPLY:
        return a * b
    if kind == ADD:
        return a + b
    if kind == COPY:
        return a
    if kind == SUBTRACT:
        return a - b
    if kind == DIVIDE:
        return a / b
    if kind == RSQRT:
        return one / lanes.sqrt(a)
    if kind == TANH:
        return lanes.tanh(a)
    gate = a * (a * a * 0.07135481627260025 + 1.5957691216057308) if kind == GELU else a  # twice GELU's cubic
    return (one if kind == SIGMOID else a) / (exp(gate * -1.0) + 1.0)


@inlined
def _line(row: Any, out: int, a: int, b: int, spare: int) -> None:
    """The innermost loop."""
    kind, count, out_stride, a_stride, b_stride, sums = row[0], row[7], row[11], row[15], row[19], splat(0.0)
    for start in range(0, count, WIDTH):
        left = count - start
        x = _fetch(a + start * a_stride, a_stride, left, spare)
        if kind == MEAN:
            sums += x
            continue
        y = _apply(kind, x, _fetch(b + start * b_stride, b_stride, left, spare))
        if out_stride == 4 and left >= WIDTH:
            store(out + 4 * start, y)
        else:
            store(spare, y)
            for lane in range(min(left, WIDTH)):
                write(out + (start + lane) * out_stride, read(spare + 4 * lane))
    if kind == MEAN:
        write(out, lanes.total(sums) / count)


@inlined
def _append(job: Any, field: int, source: int, width: int) -> None:
    """Writes each head's new token to the last place of a store's floats."""
    heads, lines = job[job_fields.KV_HEADS], job_fields.extents_of(job)
    for head in range(len(lines) * heads):
        line, single = lines[head // heads], job[job_fields.KIND] == job_fields.FLOAT32
        place = job_fields.find(job, line, field, width, head % heads, line[COUNT] - 1)[0]
        for channel in range(0, width, WIDTH):
            at, x = place + channel * (4 if single else 2), load(source + 4 * (head * width + channel))
            if single:
                store(at, x)
            else:
                lanes.store_float16(at, x)


def run(address: int, count: int) -> int:
    table, room = numba.carray(pointer((address,)), (count, ROW), np.int64), np.zeros(WIDTH, np.float32)
    spare = np.int64(room.ctypes.data)
    for index in range(count):
        r = table[index]
        if r[0] == MATMUL:
            _call_matmul(
                (
                    r[1],
                    r[2],
                    r[3],
                    r[4],
                    r[5],
                    r[6],
                    r[7],
                    r[8],
                    r[9],
                    r[10],
                    r[11],
                    r[12],
                    r[13],
                    r[14],
                    r[15],
                    r[16],
                    r[17],
                    r[18],
                    r[19],
                )
            )
        elif r[0] == ATTEND:
            _call_one((r[1], r[2]))
        elif r[0] == APPEND:
            job = numba.carray(pointer((r[1],)), job_fields.FIELDS, np.int64)
            _append(job, KEYS, r[2], job[job_fields.KEY_WIDTH])
            _append(job, VALUES, r[3], job[job_fields.VALUE_WIDTH])
        else:
            for i in range(r[4]):
                for j in range(r[5]):
                    for k in range(r[6]):
                        out, a = r[1] + i * r[8] + j * r[9] + k * r[10], r[2] + i * r[12] + j * r[13] + k * r[14]
                        _line(r, out, a, r[3] + i * r[16] + j * r[17] + k * r[18], spare)
    return int(room[0] > 0)  # numba frees an array after its last use
