"""Causal attention of many queries over a cache, in numba.

The queries lie as the results do, token by token. A task is some groups of queries of one head. A lane is a query, so
that the softmax never crosses lanes: a group's scratch is lines of one number for each of its queries.
"""

from typing import Any

import numba
import numpy as np

from lowvram.cpu_kernels import lanes
from lowvram.cpu_kernels.attention_workers import BLOCK, extents_of, find
from lowvram.cpu_kernels.intrinsics import ISA, allocate, clear, fetch_add, free, parallel_for, pointer
from lowvram.cpu_kernels.jobs import DONE, NO_MEMORY, WIDTH
from lowvram.cpu_kernels.jobs import attention as at
from lowvram.cpu_kernels.lanes import inlined, load, read, splat, store, write
from lowvram.generation.extents import COUNT, FIRST, KEYS, VALUES

STEP = 2 * WIDTH if ISA.lanes == WIDTH else WIDTH  # queries in a group, for eight registers of sums
ROWS = 128  # in a task, which widens each key once for all of them
LINE, VECTOR = 4 * STEP, 4 * WIDTH  # bytes
LAST, TOP, WEIGHT, FADE, STATE = range(0, 5 * LINE, LINE)  # a group's first lines; its queries and sums follow


@inlined
def _product(left: int, across: int, along: int, right: int, depth: int, out: int, fade: int) -> None:
    """Four lines of `out` become themselves times `fade`, if that is not 0, plus left [4, depth] times right."""
    a = b = c = d = e = f = g = h = splat(0.0)
    for k in range(depth):
        x, here = load(right + k * LINE), left + k * along
        p, q, r, s = read(here), read(here + across), read(here + 2 * across), read(here + 3 * across)
        a, b, c, d = a + x * p, b + x * q, c + x * r, d + x * s
        if STEP > WIDTH:
            x = load(right + k * LINE + VECTOR)
            e, f, g, h = e + x * p, f + x * q, g + x * r, h + x * s
    for offset in range(0, 4 * STEP, VECTOR):
        for line in range(out + offset, out + offset + 4 * LINE, LINE):
            store(line, a + load(line) * load(fade + offset) if fade else a)
            a, b, c, d, e, f, g = b, c, d, e, f, g, h


@inlined
def _widen(job: Any, line: Any, field: int, width: int, head: int, start: int, count: int, out: int) -> None:
    """Some tokens of one block as float32."""
    source, ranges = find(job, line, field, width, head, start)
    if ranges:
        for channel in range(0, width, WIDTH):
            centre = lanes.load_bfloat16(ranges + 2 * channel)
            scale = lanes.load_bfloat16(ranges + 2 * (width + channel))
            for index in range(channel, count * width, width):
                store(out + 4 * index, lanes.load_int8(source + index) * scale + centre)
        return
    kind = job[at.KIND]
    for index in range(0, count * width, WIDTH):
        if kind == at.FLOAT16:
            store(out + 4 * index, lanes.load_float16(source + 2 * index))
        else:
            store(
                out + 4 * index,
                load(source + 4 * index) if kind == at.FLOAT32 else lanes.load_bfloat16(source + 2 * index),
            )


@inlined
def _soften(scores: int, count: int, start: int, seen_by_all: int, state: int) -> None:
    """Scores, which are logarithms to base 2, become weights."""
    last, before = load(state + LAST) - start, load(state + TOP)
    for token in range(max(0, seen_by_all), count):
        line = scores + token * LINE
        store(line, lanes.where_less(last, splat(token), splat(-np.inf), load(line)))
    top, weight = before, splat(0.0)
    for line in range(scores, scores + count * LINE, LINE):
        top = lanes.maximum(top, load(line))
    for line in range(scores, scores + count * LINE, LINE):
        x = lanes.small_power_of_two(load(line) - top)
        store(line, x)
        weight += x
    fade = lanes.small_power_of_two(before - top)
    store(state + TOP, top)
    store(state + WEIGHT, load(state + WEIGHT) * fade + weight)
    store(state + FADE, fade)


@inlined
def _group_bytes(job: Any) -> int:
    return STATE + (job[at.KEY_WIDTH] + job[at.VALUE_WIDTH]) * LINE


@inlined
def _scratch_bytes(job: Any) -> int:
    """Of one thread: a block's scores, keys and values, and the groups."""
    return BLOCK * (LINE + 4 * (job[at.KEY_WIDTH] + job[at.VALUE_WIDTH])) + ROWS // STEP * _group_bytes(job) + VECTOR


@inlined
def _fold_block(group: int, scores: int, count: int, start: int, seen_by_all: int, key_width: int, width: int) -> None:
    keys, sums = scores + BLOCK * LINE, group + STATE + key_width * LINE
    for token in range(0, count, 4):
        _product(keys + 4 * key_width * token, 4 * key_width, 4, group + STATE, key_width, scores + token * LINE, 0)
    for offset in range(0, LINE, VECTOR):
        _soften(scores + offset, count, start, seen_by_all, group + offset)
    for channel in range(0, width, 4):
        values = keys + 4 * (BLOCK * key_width + channel)
        _product(values, 4, 4 * width, scores, count, sums + channel * LINE, group + FADE)


@inlined
def _place(row: int, group_bytes: int) -> int:
    return row // STEP * group_bytes + 4 * (row % STEP)


@inlined
def _begin(source: int, stride: int, rows: int, width: int, scale: float, state: int, spare: int) -> None:
    """Turns a vector's worth of queries into lanes. Past the last row, that is taken again."""
    for row in range(WIDTH):
        for offset in range(0, 4 * width, VECTOR):
            store(spare + 4 * width * row + offset, load(source + min(row, rows - 1) * stride + offset) * scale)
    for channel in range(0, width, WIDTH):
        lanes.transpose(spare + 4 * channel, 4 * width, state + STATE + channel * LINE, LINE)
    store(state + TOP, splat(-1e30))


@inlined
def _finish(state: int, sums: int, rows: int, width: int, out: int, stride: int, spare: int) -> None:
    for channel in range(0, width, WIDTH):
        lanes.transpose(sums + channel * LINE, LINE, spare + 4 * channel, 4 * width)
    for row in range(rows):
        share = np.float32(1) / read(state + WEIGHT + 4 * row)
        for offset in range(0, 4 * width, VECTOR):
            store(out + row * stride + offset, load(spare + 4 * width * row + offset) * share)


def work(thread: int, _end: int, address: int) -> None:
    job = numba.carray(pointer((address,)), at.FIELDS, np.int64)
    queries, key_width, width = job[at.QUERIES], job[at.KEY_WIDTH], job[at.VALUE_WIDTH]
    heads, tiles, size = job[at.KV_HEADS] * job[at.GROUP], -(-queries // ROWS), _group_bytes(job)
    scale = np.float32(job.view(np.float64)[at.SCALE] / np.log(2))
    clear((job[at.PARTS] + thread * _scratch_bytes(job), _scratch_bytes(job)))
    scores = (job[at.PARTS] + thread * _scratch_bytes(job) + 63) // 64 * 64
    keys = scores + BLOCK * LINE
    values, groups = keys + 4 * BLOCK * key_width, keys + 4 * BLOCK * (key_width + width)
    while True:
        task = fetch_add((address + 8 * at.NEXT_TASK, 1))
        if task >= job[at.BATCH] * heads * tiles:
            return
        sequence, head = divmod(task // tiles, heads)
        first, line = (tiles - 1 - task % tiles) * ROWS, extents_of(job)[sequence]
        rows, position = min(ROWS, queries - first), line[COUNT] - queries + first
        token = (sequence * queries + first) * heads + head
        clear((groups, -(-rows // STEP) * size))
        for row in range(0, rows, WIDTH):
            source, state = job[at.QUERY] + 4 * key_width * (token + row * heads), groups + _place(row, size)
            _begin(source, 4 * key_width * heads, min(WIDTH, rows - row), key_width, scale, state, keys)
            for lane in range(WIDTH):
                write(state + LAST + 4 * lane, position + row + lane)
        for block in range(line[FIRST] // BLOCK * BLOCK, position + rows, BLOCK):
            start = max(block, line[FIRST])
            held = min(block + BLOCK, position + rows) - start
            _widen(job, line, KEYS, key_width, head // job[at.GROUP], start, held, keys)
            _widen(job, line, VALUES, width, head // job[at.GROUP], start, held, values)
            for row in range(0, rows, STEP):
                before = position + row - start
                if before + STEP > 0:
                    group = groups + row // STEP * size
                    _fold_block(group, scores, min(held, before + STEP), start, before + 1, key_width, width)
        for row in range(0, rows, WIDTH):
            out, state = job[at.OUT] + 4 * width * (token + row * heads), groups + _place(row, size)
            _finish(
                state, state + STATE + key_width * LINE, min(WIDTH, rows - row), width, out, 4 * width * heads, values
            )


def run(address: int) -> int:
    job = numba.carray(pointer((address,)), at.FIELDS, np.int64)
    job[at.PARTS] = allocate((job[at.THREADS] * _scratch_bytes(job),))
    if not job[at.PARTS]:
        return NO_MEMORY
    parallel_for((job[at.POOL], job[at.THREADS], job[at.WORKER], address))
    free((job[at.PARTS],))
    return DONE
