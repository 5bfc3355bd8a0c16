"""Causal attention of many queries over a cache, in numba.

The queries lie as the results do, token by token. A task is 64 queries of one head. A lane is a query, so that the
softmax never crosses lanes; every scratch array but the keys and values is [something][64 queries].
"""

from typing import Any

import numba
import numpy as np

from lowvram.cpu_kernels import lanes
from lowvram.cpu_kernels.attention_workers import BLOCK, extents_of, find
from lowvram.cpu_kernels.intrinsics import ISA, allocate, clear, fetch_add, free, parallel_for, pointer
from lowvram.cpu_kernels.jobs import DONE, NO_MEMORY, WIDTH
from lowvram.cpu_kernels.jobs import attention as at
from lowvram.cpu_kernels.lanes import exp, inlined, load, read, splat, store, write
from lowvram.generation.extents import COUNT, FIRST, KEYS, VALUES

ROWS = 64
LINE, VECTOR = 4 * ROWS, 4 * WIDTH  # bytes
STEP = 2 * WIDTH if ISA.lanes == WIDTH else WIDTH  # queries in one product: eight registers of sums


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
    for token in range(count):
        for channel in range(0, width, WIDTH):
            index = token * width + channel
            if ranges:
                x = lanes.load_int8(source + index) * lanes.load_bfloat16(ranges + 2 * (width + channel))
                x += lanes.load_bfloat16(ranges + 2 * channel)
            elif job[at.KIND] == at.FLOAT32:
                x = load(source + 4 * index)
            elif job[at.KIND] == at.FLOAT16:
                x = lanes.load_float16(source + 2 * index)
            else:
                x = lanes.load_bfloat16(source + 2 * index)
            store(out + 4 * index, x)


@inlined
def _soften(scores: int, count: int, start: int, state: int) -> None:
    """Scores become weights. The state's lines: the last token seen, the top score, the total weight, the fade."""
    last, before = load(state) - start, load(state + LINE)
    top, weight = before, splat(0.0)
    for token in range(count):
        x = lanes.where_less(last, splat(token), splat(-np.inf), load(scores + token * LINE))
        store(scores + token * LINE, x)
        top = lanes.maximum(top, x)
    for line in range(scores, scores + count * LINE, LINE):
        x = exp(load(line) - top)
        store(line, x)
        weight += x
    fade = exp(before - top)
    store(state + LINE, top)
    store(state + 2 * LINE, load(state + 2 * LINE) * fade + weight)
    store(state + 3 * LINE, fade)


@inlined
def _scratch_bytes(job: Any) -> int:
    """Of one thread."""
    return (2 * job[at.KEY_WIDTH] + 2 * job[at.VALUE_WIDTH] + BLOCK + 5) * LINE


def work(thread: int, _end: int, address: int) -> None:
    job = numba.carray(pointer((address,)), at.FIELDS, np.int64)
    queries, key_width, width = job[at.QUERIES], job[at.KEY_WIDTH], job[at.VALUE_WIDTH]
    heads, tiles, scale = job[at.KV_HEADS] * job[at.GROUP], -(-queries // ROWS), job.view(np.float64)[at.SCALE]
    clear((job[at.PARTS] + thread * _scratch_bytes(job), _scratch_bytes(job)))
    q = (job[at.PARTS] + thread * _scratch_bytes(job) + 63) // 64 * 64
    keys, values = q + key_width * LINE, q + 2 * key_width * LINE
    sums, scores, state = values + width * LINE, values + 2 * width * LINE, values + (2 * width + BLOCK) * LINE
    while True:
        task = fetch_add((address + 8 * at.NEXT_TASK, 1))
        if task >= job[at.BATCH] * heads * tiles:
            return
        sequence, head = divmod(task // tiles, heads)
        first, line = (tiles - 1 - task % tiles) * ROWS, extents_of(job)[sequence]
        rows, position = min(ROWS, queries - first), line[COUNT] - queries + first
        for row in range(ROWS):
            source = job[at.QUERY] + 4 * key_width * ((sequence * queries + first + min(row, rows - 1)) * heads + head)
            for channel in range(key_width):
                write(q + channel * LINE + 4 * row, read(source + 4 * channel) * scale)
            write(state + 4 * row, position + row)
            write(state + LINE + 4 * row, -1e30)
            write(state + 2 * LINE + 4 * row, 0.0)
        for place in range(sums, scores, VECTOR):
            store(place, splat(0.0))
        for block in range(line[FIRST] // BLOCK * BLOCK, position + rows, BLOCK):
            start = max(block, line[FIRST])
            held = min(block + BLOCK, position + rows) - start
            _widen(job, line, KEYS, key_width, head // job[at.GROUP], start, held, keys)
            _widen(job, line, VALUES, width, head // job[at.GROUP], start, held, values)
            for row in range(0, rows, STEP):
                count, lane = min(held, position + row + STEP - start), 4 * row
                for token in range(0, count, 4):
                    left = keys + 4 * key_width * token
                    _product(left, 4 * key_width, 4, q + lane, key_width, scores + token * LINE + lane, 0)
                for offset in range(lane, lane + 4 * STEP, VECTOR):
                    _soften(scores + offset, count, start, state + offset)
                for channel in range(0, width if count > 0 else 0, 4):
                    out = sums + channel * LINE + lane
                    _product(values + 4 * channel, 4, 4 * width, scores + lane, count, out, state + 3 * LINE + lane)
        for row in range(rows):
            out = job[at.OUT] + 4 * width * ((sequence * queries + first + row) * heads + head)
            share = np.float32(1) / read(state + 2 * LINE + 4 * row)
            for channel in range(width):
                write(out + 4 * channel, read(sums + channel * LINE + 4 * row) * share)


def run(address: int) -> int:
    job = numba.carray(pointer((address,)), at.FIELDS, np.int64)
    job[at.PARTS] = allocate((job[at.THREADS] * _scratch_bytes(job),))
    if not job[at.PARTS]:
        return NO_MEMORY
    parallel_for((job[at.POOL], job[at.THREADS], job[at.WORKER], address))
    free((job[at.PARTS],))
    return DONE
