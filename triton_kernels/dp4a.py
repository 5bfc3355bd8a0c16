"""Matmul on `dp4a`, which multiplies and adds four bytes at once: for several rows on cards without tensor cores.

`round_rows` first turns each run of 32 inputs into a record of words: 8 of int8 values, then their scale and their sum
as floats, and two spare. Beside int8 weights, 8 more words hold what the first rounding left, in 254ths.
"""

import triton
import triton.language as tl

from .halves import PLAIN
from .layout import (
    INT8_SIGNS,
    ROUNDER,
    find_channels,
    gained,
    group_size,
    in_fours,
    load_planes,
    scale_and_offset,
    source_of,
    summed_runs,
    widen,
)

ROUNDER_BITS = tl.constexpr(0x4B400000)  # a sum that starts from these is a float: ROUNDER more than it is worth


@triton.constexpr_function
def record_words(bits: int) -> int:
    return 20 if bits == 8 else 12


@triton.jit
def _as_words(q: tl.tensor) -> tl.tensor:
    """Floats [runs, 8, 4] that have had ROUNDER added."""
    return tl.sum((q.to(tl.int32, bitcast=True) & 255) << (8 * tl.arange(0, 4))[None, None, :], 2)


@triton.jit
def round_rows(
    X: tl.tensor, GAINS: tl.tensor, RECORDS: tl.tensor, K: tl.tensor, x_stride: tl.tensor,
    BITS: tl.constexpr, GAIN: tl.constexpr, RUNS: tl.constexpr,
) -> None:  # fmt: skip
    row, run = tl.program_id(0).to(tl.int64), tl.program_id(1) * RUNS + tl.arange(0, RUNS)[:, None]
    k, live = run * 32 + tl.arange(0, 32)[None, :], run * 32 < K
    x = gained(tl.load(X + row * x_stride + k, mask=live, other=0.0).to(tl.float32), GAINS + k, live, GAIN)
    scale = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), 1e-33) / 127
    exact = x * (1 / scale)
    first = exact + ROUNDER
    record, word, kept = (
        RECORDS + (row * (K // 32) + run) * record_words(BITS),
        tl.arange(0, 8)[None, :],
        first - ROUNDER,
    )
    tl.store(record + word, _as_words(first.reshape(RUNS, 8, 4)), mask=live)
    if BITS == 8:
        second = (exact - kept) * 254 + ROUNDER
        tl.store(record + 12 + word, _as_words(second.reshape(RUNS, 8, 4)), mask=live)
        kept += (second - ROUNDER) / 254
    tl.store(record + 8, scale.to(tl.int32, bitcast=True), mask=live)
    tl.store(record + 9, (tl.sum(kept, 1, keep_dims=True) * scale).to(tl.int32, bitcast=True), mask=live)  # keeps NaN


@triton.jit
def _dot(codes: tl.tensor, x: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Adds the products of four unsigned codes and four signed inputs."""
    if PLAIN:
        shifts = tl.arange(0, 4)[None, None, :] * 8
        return total + tl.sum(((codes[:, :, None] >> shifts) & 255) * ((x[:, :, None] << (24 - shifts)) >> 24), 2)
    else:
        return tl.inline_asm_elementwise(
            "dp4a.u32.s32 $0, $1, $2, $3;", "=r,r,r,r", [codes, x, total], tl.int32, True, 1
        )


@triton.jit
def _run_sum(codes: tl.tuple, words_at: tl.tensor, live: tl.tensor) -> tl.tensor:
    total = tl.full(codes[0].shape, ROUNDER_BITS, tl.int32)
    for half in tl.static_range(2):
        x = in_fours(tl.load(words_at + 4 * half, mask=live, other=0))
        for i in tl.static_range(4):
            total = _dot(codes[4 * half + i], x[i], total)
    return total.to(tl.float32, bitcast=True) - ROUNDER


@triton.jit
def dp4a(
    inputs: tl.tuple, rows: tl.tuple, weight: tl.tuple, BITS: tl.constexpr, TABLE: tl.constexpr, GAIN: tl.constexpr,
    ROUTING: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The inputs are records, with any gains already in them. Threads share out the work as in `gemv`."""
    ACROSS: tl.constexpr = CHANNELS // 4
    RECORD: tl.constexpr = record_words(BITS)
    K, thread, four = weight[6], tl.arange(0, DEPTH // 32 * ACROSS)[:, None], tl.arange(0, 4)[None, :]
    run = thread // ACROSS * 32
    words_at, entries_at, _, ratio = find_channels(weight, thread % ACROSS * 4 + four, BITS, CHANNELS)
    words_at, entries_at = words_at + run // 32 * BITS * 64, entries_at + run // group_size(BITS) * 64
    x_at, totals = (), ()  # type: tuple, tuple
    for r in tl.static_range(ROWS):
        x_at += (inputs[0] + (source_of(rows, rows[1] + r, ROUTING) * (K // 32) + run // 32) * RECORD + four,)
        totals += (tl.zeros([DEPTH // 32 * ACROSS, 4], tl.float32),)

    for k in range(0, K, DEPTH):
        live, at = run + k < K, words_at + k // 32 * BITS * 64
        entries = tl.load(entries_at + k // group_size(BITS) * 64, mask=live, other=0)
        scale, offset = scale_and_offset(entries, ratio, BITS + TABLE)
        planes, codes, sums = load_planes(at, live, BITS), (), ()  # type: tuple, tuple, tuple
        for word in tl.static_range(8 if BITS == 8 else 4):
            words = tl.load(at + word * 64, mask=live, other=0)
            if BITS == 8:
                codes += (words ^ INT8_SIGNS,)
            else:
                codes += (widen(words, planes, word, 0, BITS + TABLE), widen(words, planes, word, 1, BITS + TABLE))
        for r in tl.static_range(ROWS):
            record = x_at[r] + k // 32 * RECORD
            x_scale, x_sum = in_fours(tl.load(record + 8, mask=live, other=0).to(tl.float32, bitcast=True))[:2]
            dot = _run_sum(codes, record, live)
            if BITS == 8:
                dot += _run_sum(codes, record + 12, live) * (1 / 254)
            sums += (totals[r] + dot * scale * x_scale + offset * x_sum,)
        totals = sums

    return summed_runs(totals, CHANNELS) * find_channels(weight, tl.arange(0, CHANNELS), BITS, CHANNELS)[2][:, None]
