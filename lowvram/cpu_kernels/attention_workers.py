"""Attention of a few queries over a cache, in numba. The layout is that of `generation/store.py`.

A task is one head's keys over one span of tokens. It leaves, for each query row, a weighted sum of values with its
highest score and its total weight, and `run` merges the spans in order: no result depends on the number of threads.
"""

from typing import Any

import numba
import numpy as np

from lowvram.cpu_kernels import lanes
from lowvram.cpu_kernels.intrinsics import allocate, clear, fetch_add, free, parallel_for, pointer
from lowvram.cpu_kernels.jobs import DONE, NO_MEMORY, WIDTH
from lowvram.cpu_kernels.jobs.attention import (
    BATCH,
    BFLOAT16,
    CAP,
    EXTENTS,
    FIELDS,
    FLOAT16,
    FLOAT32,
    GROUP,
    INT8,
    KEY_WIDTH,
    KIND,
    KV_HEADS,
    NEXT_TASK,
    OUT,
    PARTS,
    POOL,
    QUERIES,
    QUERY,
    SCALE,
    SINKS,
    SPANS,
    THREADS,
    VALUE_WIDTH,
    WORKER,
)
from lowvram.cpu_kernels.lanes import exp, fold, inlined, load, prefetch, read, splat, store, total, write
from lowvram.generation.extents import CODE_ROWS, COUNT, FIRST, FLOAT_ROWS, KEYS, LINE, SEALED, SEEN, VALUES

BLOCK, SPAN = 64, 256  # tokens
_SCORE_BYTES = 4 * (BLOCK + WIDTH)  # of a row
_LOWEST = np.float32(-1e30)


def _passes(widen: Any, size: int) -> tuple[Any, Any]:
    """The two passes over a block, for elements of one type. Each of `rows` asks for its share of what is read next."""

    @inlined
    def score(q: int, keys: int, width: int, count: int, scores: int, upcoming: int, rows: int) -> None:
        """Four tokens at a time, so that they share the adding up of lanes. It writes past the last."""
        stride, last = width * size, keys + (count - 1) * width * size
        lines = -(-stride // (16 * rows))
        for token in range(0, count, 4):
            a = b = c = d = splat(0.0)
            at = keys + token * stride
            second, third, fourth = min(at + stride, last), min(at + 2 * stride, last), min(at + 3 * stride, last)
            for _ in range(lines):
                prefetch(upcoming)
                upcoming += 64
            for channel in range(0, width, WIDTH):
                x, offset = load(q + 4 * channel), channel * size
                a, b = a + x * widen(at + offset), b + x * widen(second + offset)
                c, d = c + x * widen(third + offset), d + x * widen(fourth + offset)
            a = fold(fold(a, b), fold(c, d))
            a = fold(a, a)
            store(scores + 4 * token, fold(a, a))

    @inlined
    def mix(weights: int, values: int, width: int, count: int, sums: int, upcoming: int, rows: int) -> None:
        """Four vectors of channels at a time. Past the width, the last is done again."""
        last, pace = width - WIDTH, 4 * WIDTH * size // rows
        for first in range(0, width, 4 * WIDTH):
            a = b = c = d = splat(0.0)
            second, third, fourth = min(first + WIDTH, last), min(first + 2 * WIDTH, last), min(first + 3 * WIDTH, last)
            for token in range(count):
                prefetch(upcoming)
                if pace > 64:
                    for line in range(64, pace, 64):
                        prefetch(upcoming + line)
                upcoming += pace
                at, weight = values + token * width * size, splat(read(weights + 4 * token))
                a, b = a + widen(at + first * size) * weight, b + widen(at + second * size) * weight
                c, d = c + widen(at + third * size) * weight, d + widen(at + fourth * size) * weight
            store(sums + 4 * first, a)
            store(sums + 4 * second, b)
            store(sums + 4 * third, c)
            store(sums + 4 * fourth, d)

    return score, mix


_score32, _mix32 = _passes(load, 4)
_score16, _mix16 = _passes(lanes.load_float16, 2)
_score_b16, _mix_b16 = _passes(lanes.load_bfloat16, 2)
_score8, _mix8 = _passes(lanes.load_int8, 1)


@inlined
def _exp(x: float) -> float:
    return lanes.peak(exp(splat(x)))


@inlined
def extents_of(job: Any) -> Any:
    return numba.carray(pointer((job[EXTENTS],)), (job[BATCH], LINE), np.int64)


@inlined
def find(job: Any, line: Any, store: int, width: int, head: int, token: int) -> tuple[int, int]:
    """The address of a token's channels, and of its block's centres if it is sealed."""
    if token < line[SEALED]:
        block = (head * line[CODE_ROWS] + token) // BLOCK
        return line[store] + (head * line[CODE_ROWS] + token) * width, line[store + 1] + block * 4 * width
    size = 4 if job[KIND] == FLOAT32 else 2
    return line[store + 2] + (head * line[FLOAT_ROWS] + token - line[SEALED]) * width * size, 0


@inlined
def _kind(job: Any, ranges: int) -> tuple[int, int]:
    """Of a block, and the bytes of its elements."""
    return (INT8, 1) if ranges else (job[KIND], 4 if job[KIND] == FLOAT32 else 2)


@inlined
def _weigh(
    job: Any, line: Any, head: int, row: int, start: int, count: int, part: int, scores: int, spare: int
) -> None:
    """A row's weights for `count` tokens of one block, then their total, then the factor for all earlier ones."""
    numbers, key_width, value_width = job.view(np.float64), job[KEY_WIDTH], job[VALUE_WIDTH]
    keys, key_ranges = find(job, line, KEYS, key_width, head % job[KV_HEADS], start)
    values = find(job, line, VALUES, value_width, head % job[KV_HEADS], start)[0]
    (kind, size), rows, shift = _kind(job, key_ranges), job[GROUP] * job[QUERIES], splat(0.0)
    q, ahead = job[QUERY] + (head * rows + row) * key_width * 4, values + row * count * value_width * size // rows
    if kind == INT8:  # q . (centre + scale * code) = q . centre + (q * scale) . code
        for channel in range(0, key_width, WIDTH):
            x = load(q + 4 * channel)
            shift += x * lanes.load_bfloat16(key_ranges + 2 * channel)
            store(spare + 4 * channel, x * lanes.load_bfloat16(key_ranges + 2 * (key_width + channel)))
        _score8(spare, keys, key_width, count, scores, ahead, rows)
    elif kind == FLOAT16:
        _score16(q, keys, key_width, count, scores, ahead, rows)
    elif kind == BFLOAT16:
        _score_b16(q, keys, key_width, count, scores, ahead, rows)
    else:
        _score32(q, keys, key_width, count, scores, ahead, rows)

    for at in range(scores, scores + 4 * BLOCK, 4 * WIDTH):
        x = (load(at) + total(shift)) * numbers[SCALE]
        store(at, lanes.tanh(x / numbers[CAP]) * numbers[CAP] if numbers[CAP] else x)
    seen = line[SEEN] + row % job[QUERIES] * (line[COUNT] - line[FIRST]) + start
    for token in range(0 if line[SEEN] else count, BLOCK):
        if token >= count or not lanes.read_byte(seen + token):
            write(scores + 4 * token, -np.inf)
    state = part + 4 * value_width
    highest = splat(read(state))
    for at in range(scores, scores + 4 * BLOCK, 4 * WIDTH):
        highest = lanes.maximum(highest, load(at))
    top, weights = lanes.peak(highest), splat(0.0)
    for at in range(scores, scores + 4 * BLOCK, 4 * WIDTH):
        x = exp(load(at) - top)
        store(at, x)
        weights += x
    weight, fade = total(weights), _exp(read(state) - top)
    write(state, top)
    write(state + 4, read(state + 4) * fade + weight)
    write(scores + 4 * BLOCK, weight)
    write(scores + 4 * BLOCK + 4, fade)


@inlined
def _add(
    job: Any, line: Any, head: int, row: int, start: int, count: int, part: int, scores: int, spare: int, later: int
) -> None:
    """Folds those tokens' values into the row's running part. The keys at `later` are read next."""
    value_width, weight, fade = job[VALUE_WIDTH], read(scores + 4 * BLOCK), read(scores + 4 * BLOCK + 4)
    values, value_ranges = find(job, line, VALUES, value_width, head % job[KV_HEADS], start)
    (kind, size), rows = _kind(job, value_ranges), job[GROUP] * job[QUERIES]
    ahead = later + row * BLOCK * job[KEY_WIDTH] * size // rows
    if kind == INT8:
        _mix8(scores, values, value_width, count, spare, ahead, rows)
    elif kind == FLOAT16:
        _mix16(scores, values, value_width, count, spare, ahead, rows)
    elif kind == BFLOAT16:
        _mix_b16(scores, values, value_width, count, spare, ahead, rows)
    else:
        _mix32(scores, values, value_width, count, spare, ahead, rows)
    for channel in range(0, value_width, WIDTH):
        x = load(spare + 4 * channel)
        if kind == INT8:
            x *= lanes.load_bfloat16(value_ranges + 2 * (value_width + channel))
            x += lanes.load_bfloat16(value_ranges + 2 * channel) * weight
        store(part + 4 * channel, load(part + 4 * channel) * fade + x)


@inlined
def _task(job: Any, task: int) -> tuple[int, int, Any, int]:
    """Its head over all sequences, its span, its sequence's extents, and its first token."""
    place, sequence = divmod(task, job[BATCH])  # drafted tokens are sequences that read the same keys
    span, line = place % job[SPANS], extents_of(job)[sequence]
    return sequence * job[KV_HEADS] + place // job[SPANS], span, line, (line[FIRST] // SPAN + span) * SPAN


@inlined
def _scratch_bytes(job: Any) -> int:
    """Of a thread."""
    return job[GROUP] * job[QUERIES] * _SCORE_BYTES + 4 * (job[KEY_WIDTH] + job[VALUE_WIDTH])


def work(thread: int, _end: int, address: int) -> None:
    job = numba.carray(pointer((address,)), FIELDS, np.int64)
    rows, part_bytes = job[GROUP] * job[QUERIES], 4 * (job[VALUE_WIDTH] + WIDTH)
    tasks = job[BATCH] * job[KV_HEADS] * job[SPANS]
    scores = job[PARTS] + tasks * rows * part_bytes + thread * _scratch_bytes(job)
    spare = scores + rows * _SCORE_BYTES
    following = fetch_add((address + 8 * NEXT_TASK, 1))
    while following < tasks:
        task, early = following, following + 2 * job[THREADS] < tasks
        if early:  # so that its keys can be asked for; near the end, another thread may be free sooner
            following = fetch_add((address + 8 * NEXT_TASK, 1))
        head, span, line, begin = _task(job, task)
        parts = job[PARTS] + (head * job[SPANS] + span) * rows * part_bytes
        for row in range(rows):
            write(parts + row * part_bytes + 4 * job[VALUE_WIDTH], _LOWEST)
        end = min(begin + SPAN, line[COUNT])
        for block in range(begin, end, BLOCK):
            start = max(block, line[FIRST])
            count, where = min(block + BLOCK, end) - start, (head, span, line, block + BLOCK)
            if block + BLOCK >= end:
                where = _task(job, min(following, tasks - 1))
            later = find(job, where[2], KEYS, job[KEY_WIDTH], where[0] % job[KV_HEADS], where[3])[0]
            for row in range(rows if count > 0 else 0):  # all of them, while the keys are in the nearest cache
                _weigh(job, line, head, row, start, count, parts + row * part_bytes, scores + row * _SCORE_BYTES, spare)
            for row in range(rows if count > 0 else 0):
                _add(
                    job,
                    line,
                    head,
                    row,
                    start,
                    count,
                    parts + row * part_bytes,
                    scores + row * _SCORE_BYTES,
                    spare,
                    later,
                )
        if not early:
            following = fetch_add((address + 8 * NEXT_TASK, 1))


def run(address: int) -> int:
    job = numba.carray(pointer((address,)), FIELDS, np.int64)
    heads, rows, width = job[BATCH] * job[KV_HEADS], job[GROUP] * job[QUERIES], job[VALUE_WIDTH]
    spans = 1
    for line in extents_of(job):
        spans = max(spans, (line[COUNT] - 1) // SPAN - line[FIRST] // SPAN + 1)
    job[SPANS] = spans
    size = 4 * heads * spans * rows * (width + WIDTH) + job[THREADS] * _scratch_bytes(job)
    job[PARTS], job[NEXT_TASK] = allocate((size,)), 0
    if not job[PARTS]:
        return NO_MEMORY
    clear((job[PARTS], size))
    parallel_for((job[POOL], min(job[THREADS], heads * spans), job[WORKER], address))

    stride = 4 * rows * (width + WIDTH)
    for head in range(heads):
        for row in range(rows):
            first = job[PARTS] + head * spans * stride + 4 * row * (width + WIDTH)
            query_head = head % job[KV_HEADS] * job[GROUP] + row // job[QUERIES]
            top = sink = read(job[SINKS] + 4 * query_head) if job[SINKS] else _LOWEST
            for span in range(spans):
                top = max(top, read(first + span * stride + 4 * width))
            weight = _exp(sink - top) if job[SINKS] else np.float32(1e-30)  # a row of padding sees nothing
            for state in range(first + 4 * width, first + 4 * width + spans * stride, stride):
                write(state, _exp(read(state) - top))
                weight += read(state) * read(state + 4)
            position = head // job[KV_HEADS] * job[QUERIES] + row % job[QUERIES]
            out = job[OUT] + 4 * width * (position * job[KV_HEADS] * job[GROUP] + query_head)
            for channel in range(0, 4 * width, 4 * WIDTH):
                sums = splat(0.0)
                for part in range(first, first + spans * stride, stride):
                    sums += load(part + channel) * read(part + 4 * width)
                store(out + channel, sums / weight)
    free((job[PARTS],))
    return DONE
