"""Matmul of one to four rows without tensor cores: for fp32, and for cards before sm_80."""

import triton
import triton.language as tl

from .layout import (
    GROUPED,
    find_channels,
    find_rows,
    group_size,
    load_planes,
    per_word,
    row_offsets,
    scale_and_offset,
    store_tile,
)
from .singles import UNIT, unpack_one


@triton.jit
def _load_four(at: tl.tensor, live: tl.tensor) -> tuple:
    """Four inputs a thread in one load, as four tensors [threads, 1]."""
    x = tl.load(at, mask=live, other=0.0).to(tl.float32)
    even, odd = x.reshape(at.shape[0], 1, 2, 2).split()
    x0, x2 = even.split()
    x1, x3 = odd.split()
    return x0, x1, x2, x3


@triton.jit
def gemv(
    X: tl.tensor,
    CODES: tl.tensor,
    SCALES: tl.tensor,
    STEPS: tl.tensor,
    BIAS: tl.tensor,
    Y: tl.tensor,
    ROUTE: tl.tensor,
    ENDS: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    x_stride: tl.tensor,
    repeats: tl.tensor,
    BITS: tl.constexpr,
    TABLE: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    ROUTING: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Y [ROWS, CHANNELS] of X [M, K] times the weight.

    Tensors are [threads, 4]. In each step of DEPTH k, a thread takes four channels (16 bytes at once) and a run of 32 k
    (one scale). The threads' sums are added at the end, in a fixed order.
    """
    PER_WORD: tl.constexpr = per_word(BITS)
    ACROSS: tl.constexpr = CHANNELS // 4
    RUNS: tl.constexpr = DEPTH // 32
    expert, first, stop = find_rows(ROUTE, ENDS, M, ROUTING, EXPERTS, ROWS)
    if ROUTING == GROUPED and first >= stop:
        return
    thread, four = tl.arange(0, RUNS * ACROSS)[:, None], tl.arange(0, 4)[None, :]
    run = thread // ACROSS * 32
    codes, scales, _, ratio = find_channels(
        CODES, SCALES, STEPS, expert, thread % ACROSS * 4 + four, N, K, BITS, CHANNELS
    )
    words_at, entries_at = codes + run // 32 * BITS * 64, scales + run // group_size(BITS) * 64

    x_at, totals = (), ()  # type: tuple, tuple
    for r in tl.static_range(ROWS):
        x_row, _ = row_offsets(ROUTE, tl.minimum(first + r, stop - 1), N, x_stride, repeats, ROUTING)
        x_at += (X + x_row + run + four,)
        totals += (tl.zeros([RUNS * ACROSS, 4], tl.float32),)

    for k in range(0, K, DEPTH):
        live = run + k < K
        scale, offset = scale_and_offset(
            tl.load(entries_at + k // group_size(BITS) * 64, mask=live, other=0), ratio, BITS + TABLE
        )
        planes = load_planes(words_at + k // 32 * BITS * 64, live, BITS)
        for word in tl.static_range(32 // PER_WORD):
            words = tl.load(words_at + (k // 32 * BITS + word) * 64, mask=live, other=0)
            for start in tl.static_range(0, PER_WORD, 4):
                weights, sums = (), ()  # type: tuple, tuple
                for i in tl.static_range(4):
                    weights += (unpack_one(words, planes, word, start + i, scale, offset, BITS + TABLE),)
                for r in tl.static_range(ROWS):
                    x, total = _load_four(x_at[r] + (k + word * PER_WORD + start), live), totals[r]
                    for i in tl.static_range(4):
                        total += weights[i] * x[i]
                    sums += (total,)
                totals = sums

    _, _, a, _ = find_channels(CODES, SCALES, STEPS, expert, tl.arange(0, CHANNELS), N, K, BITS, CHANNELS)
    for r in tl.static_range(ROWS):
        slot = first + r + tl.arange(0, 1)
        _, y_row = row_offsets(ROUTE, tl.minimum(slot, stop - 1), N, x_stride, repeats, ROUTING)
        y = tl.sum(totals[r].reshape(RUNS, CHANNELS), 0) * UNIT * a
        store_tile(Y, BIAS, y[:, None], y_row, slot < stop, N, HAS_BIAS)
