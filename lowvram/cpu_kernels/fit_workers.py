"""The search of `weights/fitting.py` in numba. A lane is a row, so no sum crosses lanes."""

import numba
import numpy as np

from lowvram.cpu_kernels import lanes
from lowvram.cpu_kernels.intrinsics import on_stack, parallel_for, pointer
from lowvram.cpu_kernels.jobs import DONE, WIDTH
from lowvram.cpu_kernels.lanes import Lanes, clamp, inlined, load, nearest, read, splat, store, where_less
from lowvram.weights.constants import END_STEP, ENDS, FIRST_END, POLISHES

# A job's fields. W is [rows][groups][32]. For r = rows / 16, S and M are [r][groups][16], A and B are [r][16].
POOL, WORKER, ROW_BLOCKS, GROUPS, BITS, W, IMPORTANCE, S, M, A, B = range(11)
FIELDS, VECTOR = 11, 4 * WIDTH

_group_on_stack = on_stack(32 * VECTOR)


@inlined
def _moments(w: int, importance: int) -> tuple[Lanes, Lanes]:
    """The weighted mean and variance."""
    mean, variance = splat(0.0), splat(0.0)
    for k in range(32):
        mean += load(w + k * VECTOR) * read(importance + 4 * k)
    for k in range(32):
        apart = load(w + k * VECTOR) - mean
        variance += apart * apart * read(importance + 4 * k)
    return mean, variance


@inlined
def _step(
    w: int, importance: int, moments: tuple[Lanes, Lanes], scale: Lanes, centre: Lanes, ratio: Lanes, half: float
) -> tuple[Lanes, ...]:
    """The new s and m, their error, and the error before the step.

    The codes' own mean and variance follow from the weights', which keeps the loop within AVX2's registers.
    """
    inverse, zero = splat(1.0) / scale, splat(0.0)
    offset, rest, product, loss = centre * inverse, zero, zero, zero
    for k in range(32):
        exact, weight = load(w + k * VECTOR) * inverse - offset, splat(read(importance + 4 * k))
        q = clamp(nearest(exact), -half, half - 1)
        left = exact - q
        weighted = left * weight
        rest += weighted
        product += weighted * q
        loss += weighted * left
    code = (moments[0] - centre) * inverse - rest
    together = product - code * rest
    spread = lanes.maximum(moments[1] * inverse * inverse - together * 2.0 - loss + rest * rest, zero)
    square = spread + code * code
    s = clamp(nearest(scale * (together / (spread + 1e-3) + 1.0)), 1.0, 255.0)
    m = nearest(clamp((centre + scale * rest + (scale - s) * code) / ratio, -127.0, 127.0))
    shift, tilt = (centre - m * ratio) * inverse, (scale - s) * inverse
    found = loss + shift * (shift + (rest + tilt * code) * 2.0) + tilt * (tilt * square + product * 2.0)
    return s, m, found * scale * scale, loss * scale * scale


def work(begin: int, end: int, address: int) -> None:
    job = numba.carray(pointer((address,)), FIELDS, np.int64)
    half = np.float32(1 << (job[BITS] - 1))
    w = _group_on_stack(())
    room = numba.carray(pointer((w,)), (32, WIDTH), np.float32)
    rows = numba.carray(pointer((job[W],)), (job[ROW_BLOCKS], WIDTH, job[GROUPS], 32), np.float32)
    for task in range(begin, end):
        block, group = divmod(task, job[GROUPS])
        for lane in range(WIDTH):
            for k in range(32):
                room[k, lane] = rows[block, lane, group, k]
        importance, a = job[IMPORTANCE] + group * 128, load(job[A] + block * VECTOR)
        ratio, low, high = load(job[B] + block * VECTOR) / a, splat(np.inf), splat(-np.inf)
        for at in range(w, w + 32 * VECTOR, VECTOR):
            x = load(at) / a
            store(at, x)
            low, high = lanes.minimum(low, x), lanes.maximum(high, x)
        s, m, step = load(job[S] + task * VECTOR), load(job[M] + task * VECTOR), (high - low) / (2 * half - 1)
        least, moments = splat(np.inf), _moments(w, importance)
        for trial in range(-1, ENDS * ENDS + POLISHES):
            scale, centre = s, m * ratio
            if 0 <= trial < ENDS * ENDS:
                below, above = FIRST_END + END_STEP * (trial // ENDS), FIRST_END + END_STEP * (trial % ENDS)
                scale = lanes.maximum(step * (1 - (below + above) / (2 * half - 1)), splat(1.0))
                centre = low + step * below + scale * half
            new_s, new_m, found, before = _step(w, importance, moments, scale, centre, ratio, half)
            least = before if trial < 0 else least
            s, m = where_less(found, least, new_s, s), where_less(found, least, new_m, m)
            least = lanes.minimum(found, least)
        store(job[S] + task * VECTOR, s)
        store(job[M] + task * VECTOR, m)


def run(address: int) -> int:
    job = numba.carray(pointer((address,)), FIELDS, np.int64)
    parallel_for((job[POOL], job[ROW_BLOCKS] * job[GROUPS], job[WORKER], address))
    return DONE
