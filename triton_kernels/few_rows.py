"""Matmul of a few rows on tensor cores, in fp16 or bf16. It is bound by memory: decoding runs on this kernel.

Weights go from memory straight into the registers in which `mma` wants them, and never through shared memory. That
works since a dot product does not mind the order of k, nor the result the order of channels. In `mma`, lane
4 * g + t of a warp holds channels g, g + 8, ... of the left operand and row g of the right one, at a quarter of the k.
So here that lane loads neighbouring channels (16 bytes at once), and the t-th run of 32 k (whole words, one scale).
Loads are flat, in order of thread; the reshapes that follow only rename what each thread already holds.
"""

import triton
import triton.language as tl

from .halves import low_half, restore, unpack_pairs
from .layout import (
    GROUPED,
    find_channels,
    find_rows,
    group_size,
    load_planes,
    per_word,
    plane_count,
    row_offsets,
    store_tile,
)


@triton.jit
def _threads(WARPS: tl.constexpr, WIDTH: tl.constexpr) -> tuple:
    """For a flat load of WIDTH elements a thread: each element's place in its thread, its g, and its first k."""
    flat = tl.arange(0, WARPS * 32 * WIDTH)[None, :]
    thread = flat // WIDTH
    return flat % WIDTH, thread // 4 % 8, (thread // 32 * 4 + thread % 4) * 32


@triton.jit
def few_rows(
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

    A few rows make too few tiles to fill a card, so each warp takes 128 of a step's DEPTH k, and the warps' sums are
    added at the end, in a fixed order.
    """
    DTYPE: tl.constexpr = X.dtype.element_ty
    WARPS: tl.constexpr = DEPTH // 128
    PER_WORD: tl.constexpr = per_word(BITS)
    WORDS: tl.constexpr = 32 // PER_WORD  # in a run of 32 k, without its planes
    WIDTH: tl.constexpr = min(CHANNELS // 8, 4)  # channels in one load
    BANDS: tl.constexpr = CHANNELS // (8 * WIDTH)  # loads side by side
    expert, first, stop = find_rows(ROUTE, ENDS, M, ROUTING, EXPERTS, ROWS)
    if ROUTING == GROUPED and first >= stop:
        return

    place, g, run = _threads(WARPS, WIDTH)
    band = tl.arange(0, BANDS)[:, None] * 32
    run_at, entries_at, _, ratio = find_channels(
        CODES, SCALES, STEPS, expert, band + g * WIDTH + place, N, K, BITS, CHANNELS
    )
    run_at += run // 32 * BITS * 64
    entries_at += run // group_size(BITS) * 64
    load = tl.arange(0, BANDS * WORDS)[:, None]
    words_at, _, _, _ = find_channels(
        CODES, SCALES, STEPS, expert, load // WORDS * 32 + g * WIDTH + place, N, K, BITS, CHANNELS
    )
    words_at += (run // 32 * BITS + load % WORDS) * 64
    words = tl.load(words_at, mask=run < K, other=0)
    entries, planes = tl.load(entries_at, mask=run < K, other=0), load_planes(run_at, run < K, BITS)

    x_place, x_g, x_run = _threads(WARPS, 8)
    x_load = tl.arange(0, ROWS // 8 * 4)[:, None]
    x_slot = first + x_load // 4 * 8 + x_g
    x_row, _ = row_offsets(ROUTE, tl.minimum(x_slot, stop - 1), N, x_stride, repeats, ROUTING)
    x_at = X + tl.max_contiguous(tl.multiple_of(x_row + x_run + x_load % 4 * 8 + x_place, [1, 8]), [1, 8])

    pair = tl.arange(0, PER_WORD // 2)[None, None, None, :]
    ratio = ratio.reshape(BANDS, 1, WARPS * 32 * WIDTH, 1)
    total = tl.zeros([WARPS, CHANNELS, ROWS], tl.float32)
    for k in range(0, K, DEPTH):
        x = tl.load(x_at + k, mask=(x_slot < stop) & (x_run + k < K), other=0.0)
        ahead = k + DEPTH  # the next step's weights are on their way while this one computes
        next_words = tl.load(words_at + ahead // 32 * BITS * 64, mask=run + ahead < K, other=0)
        next_entries = tl.load(entries_at + ahead // group_size(BITS) * 64, mask=run + ahead < K, other=0)
        next_planes = load_planes(run_at + ahead // 32 * BITS * 64, run + ahead < K, BITS)
        spread = ()  # type: tuple
        for plane in tl.static_range(plane_count(BITS)):
            spread += (planes[plane].reshape(BANDS, 1, WARPS * 32 * WIDTH, 1),)
        pairs = unpack_pairs(
            words.reshape(BANDS, WORDS, WARPS * 32 * WIDTH, 1),
            spread,
            tl.arange(0, WORDS)[None, :, None, None],
            pair,
            entries.reshape(BANDS, 1, WARPS * 32 * WIDTH, 1),
            ratio,
            BITS + TABLE,
            DTYPE,
        )
        weights = low_half(
            pairs.reshape(BANDS, WORDS, WARPS * 32 * WIDTH, PER_WORD // 2, 1) >> tl.arange(0, 2) * 16, DTYPE
        )
        # A thread's k go into the operands two at a time: [warp, (band, place, g), (word, pair, t, 2)].
        weights = weights.reshape(BANDS, WORDS, WARPS, 8, 4, WIDTH, PER_WORD // 2, 2).permute(2, 0, 5, 3, 1, 6, 4, 7)
        x = x.reshape(ROWS // 8, 4, WARPS, 8, 4, 4, 2).permute(2, 1, 5, 4, 6, 0, 3)
        total = tl.dot(weights.reshape(WARPS, CHANNELS, 128), x.reshape(WARPS, 128, ROWS), total)
        words, entries, planes = next_words, next_entries, next_planes

    y = tl.sum(total, 0).reshape(BANDS, WIDTH, 8, ROWS).permute(0, 2, 1, 3).reshape(CHANNELS, ROWS)
    _, _, a, _ = find_channels(CODES, SCALES, STEPS, expert, tl.arange(0, CHANNELS), N, K, BITS, CHANNELS)
    slot = first + tl.arange(0, ROWS)
    _, y_row = row_offsets(ROUTE, tl.minimum(slot, stop - 1), N, x_stride, repeats, ROUTING)
    store_tile(Y, BIAS, restore(y, a, BITS, DTYPE), y_row, slot < stop, N, HAS_BIAS)
