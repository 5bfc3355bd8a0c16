"""What the rows of a table do between two kernels: elementwise loops, reductions, look-ups and cache writes."""

from typing import Any

import numba
import numpy as np

from lowvram.cpu_kernels import lanes
from lowvram.cpu_kernels.attention_workers import extents_of, find
from lowvram.cpu_kernels.intrinsics import pointer
from lowvram.cpu_kernels.jobs import WIDTH
from lowvram.cpu_kernels.jobs import attention as job_fields
from lowvram.cpu_kernels.jobs.program import (
    ADD,
    COPY,
    COS,
    DIVIDE,
    DOT,
    ERF_GELU,
    EXP,
    FROM_INT64,
    GELU,
    MAXIMUM,
    MULTIPLY,
    RELU,
    RSQRT,
    SIGMOID,
    SILU,
    SIN,
    SUBTRACT,
    TANH,
)
from lowvram.cpu_kernels.lanes import Lanes, exp, inlined, load, read, splat, store, write
from lowvram.generation.extents import COUNT


@inlined
def _fetch(at: int, stride: int, count: int, spare: int, filling: float) -> Lanes:
    if stride == 4 and count >= WIDTH:
        return load(at)
    if stride == 0 and count >= WIDTH:
        return splat(read(at))
    store(spare, splat(filling))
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
    if kind == EXP:
        return exp(a)
    if kind == RELU:
        return lanes.maximum(splat(0.0), a)
    if kind == ERF_GELU:
        return lanes.erf_gelu(a)
    if kind == SIGMOID:
        return one / (exp(a * -1.0) + 1.0)
    return lanes.gelu(a) if kind == GELU else lanes.silu(a)


@inlined
def _whole_vectors(kind: int, row: Any, out: int, a: int, b: int) -> None:
    """It is compiled once for each kind that it is called with."""
    lines, size, out_step, a_step, b_step, b_stride = row[6], 4 * row[7], row[10], row[14], row[18], row[19]
    for _ in range(lines):
        for at in range(0, size, 4 * WIDTH):
            store(out + at, _apply(kind, load(a + at), load(b + at) if b_stride else splat(read(b))))
        out, a, b = out + out_step, a + a_step, b + b_step


@inlined
def _line(row: Any, out: int, a: int, b: int, spare: int) -> None:
    """The innermost loop, of any kind and strides."""
    kind, count, out_stride, a_stride, b_stride = row[0], row[7], row[11], row[15], row[19]
    if kind == DOT:
        sums = splat(0.0)
        for start in range(0, count, WIDTH):
            x = _fetch(a + start * a_stride, a_stride, count - start, spare, 0.0)
            sums += x * _fetch(b + start * b_stride, b_stride, count - start, spare, 0.0)
        write(out, lanes.total(sums))
    elif kind == MAXIMUM:
        most = splat(-np.inf)
        for start in range(0, count, WIDTH):
            most = lanes.maximum(_fetch(a + start * a_stride, a_stride, count - start, spare, -np.inf), most)
        write(out, lanes.peak(most))
    elif kind == FROM_INT64:
        for index in range(count):
            write(out + index * out_stride, numba.carray(pointer((a + index * a_stride,)), 1, np.int64)[0])
    elif kind in (COS, SIN):
        for index in range(count):
            angle = read(a + index * a_stride)
            write(out + index * out_stride, np.cos(angle) if kind == COS else np.sin(angle))
    else:
        for start in range(0, count, WIDTH):
            left = count - start
            x = _fetch(a + start * a_stride, a_stride, left, spare, 0.0)
            y = _apply(kind, x, _fetch(b + start * b_stride, b_stride, left, spare, 0.0))
            if out_stride == 4 and left >= WIDTH:
                store(out + 4 * start, y)
            else:
                store(spare, y)
                for lane in range(min(left, WIDTH)):
                    write(out + (start + lane) * out_stride, read(spare + 4 * lane))


@inlined
def lines(row: Any, out: int, a: int, b: int, spare: int) -> None:
    """The two innermost loops."""
    kind, usual = row[0], row[7] % WIDTH == 0 and row[11] == row[15] == 4 and (row[19] == 0 or row[19] == 4)
    if usual and kind == MULTIPLY:
        _whole_vectors(MULTIPLY, row, out, a, b)
    elif usual and kind == ADD:
        _whole_vectors(ADD, row, out, a, b)
    elif usual and kind == COPY:
        _whole_vectors(COPY, row, out, a, b)
    elif usual and kind == SILU:
        _whole_vectors(SILU, row, out, a, b)
    else:
        for k in range(row[6]):
            _line(row, out + k * row[10], a + k * row[14], b + k * row[18], spare)


@inlined
def look_up(out: int, ids: int, count: int, codes: int, scales: int, steps: int, rows: int, width: int) -> bool:
    """Whether all rows are in the embedding, which is in int8 with no padding, or in float32 if it has no scales."""
    given, found = (
        numba.carray(pointer((ids,)), count, np.int64),
        numba.carray(pointer((out,)), (count, width), np.float32),
    )
    blocks = -(-rows // 64)
    code = numba.carray(pointer((codes,)), (blocks, width // 4, 64, 4), np.int8)
    scale = numba.carray(pointer((scales,)), (blocks, width // 64, 64), np.uint16)
    for row in range(count):
        if not 0 <= given[row] < rows:
            return False
        if not scales:
            for k in range(width):
                found[row, k] = read(codes + 4 * (given[row] * width + k))
            continue
        block, lane = divmod(given[row], 64)
        step = read(steps + 4 * given[row])
        for group in range(width // 64):
            size = step * np.uint32(scale[block, group, lane] << 16).view(np.float32)
            for k in range(64 * group, 64 * group + 64):
                found[row, k] = code[block, k >> 2, lane, k & 3] * size
    return True


@inlined
def top(values: int, indices: int, source: int, rows: int, width: int, count: int) -> None:
    """Each row's `count` largest, in order. Of equal ones, the first comes first."""
    given = numba.carray(pointer((source,)), (rows, width), np.float32)
    best, where = (
        numba.carray(pointer((values,)), (rows, count), np.float32),
        numba.carray(pointer((indices,)), (rows, count), np.int64),
    )
    for row in range(rows):
        for index in range(width):
            x, place = given[row, index], min(index, count)
            while place and (x > best[row, place - 1] or x != x):
                if place < count:
                    best[row, place], where[row, place] = best[row, place - 1], where[row, place - 1]
                place -= 1
            if place < count:
                best[row, place], where[row, place] = x, index


@inlined
def append(job: Any, field: int, source: int, width: int) -> None:
    """Writes each head's new token to the last place of a store's floats."""
    heads, lines = job[job_fields.KV_HEADS], extents_of(job)
    for head in range(len(lines) * heads):
        line, single = lines[head // heads], job[job_fields.KIND] == job_fields.FLOAT32
        place = find(job, line, field, width, head % heads, line[COUNT] - 1)[0]
        for channel in range(0, width, WIDTH):
            at, x = place + channel * (4 if single else 2), load(source + 4 * (head * width + channel))
            if single:
                store(at, x)
            elif job[job_fields.KIND] == job_fields.FLOAT16:
                lanes.store_float16(at, x)
            else:
                lanes.store_bfloat16(at, x)
