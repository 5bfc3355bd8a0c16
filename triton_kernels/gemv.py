"""Matmul of one to four rows without tensor cores: for fp32, and for cards before sm_80."""

import triton
import triton.language as tl

from .layout import (
    find_channels,
    gained,
    group_size,
    in_fours,
    load_planes,
    per_word,
    scale_and_offset,
    source_of,
    summed_runs,
)
from .singles import UNIT, unpack_one


@triton.jit
def gemv(
    inputs: tl.tuple, rows: tl.tuple, weight: tl.tuple, BITS: tl.constexpr, TABLE: tl.constexpr, GAIN: tl.constexpr,
    ROUTING: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Tensors are [threads, 4].

    In each step of DEPTH k, a thread takes four channels (16 bytes at once) and a run of 32 k (one scale).
    """
    PER_WORD: tl.constexpr = per_word(BITS)
    ACROSS: tl.constexpr = CHANNELS // 4
    RUNS: tl.constexpr = DEPTH // 32
    X, x_stride, GAINS = inputs
    first, K = rows[1], weight[6]
    thread, four = tl.arange(0, RUNS * ACROSS)[:, None], tl.arange(0, 4)[None, :]
    run = thread // ACROSS * 32
    codes, scales, _, ratio = find_channels(weight, thread % ACROSS * 4 + four, BITS, CHANNELS)
    words_at, entries_at = codes + run // 32 * BITS * 64, scales + run // group_size(BITS) * 64

    x_at, totals = (), ()  # type: tuple, tuple
    for r in tl.static_range(ROWS):
        x_at += (X + source_of(rows, first + r, ROUTING) * x_stride + run + four,)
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
                    at = k + word * PER_WORD + start
                    given = tl.load(x_at[r] + at, mask=live, other=0.0).to(tl.float32)
                    x, total = in_fours(gained(given, GAINS + run + four + at, live, GAIN)), totals[r]
                    for i in tl.static_range(4):
                        total += weights[i] * x[i]
                    sums += (total,)
                totals = sums

    _, _, a, _ = find_channels(weight, tl.arange(0, CHANNELS), BITS, CHANNELS)
    return summed_runs(totals, CHANNELS) * UNIT * a[:, None]
