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
    find_channels,
    gained,
    group_size,
    load_planes,
    per_word,
    plane_count,
    source_of,
)


@triton.jit
def _threads(WARPS: tl.constexpr, WIDTH: tl.constexpr) -> tuple:
    """For a flat load of WIDTH elements a thread: each element's place in its thread, its g, and its first k."""
    flat = tl.arange(0, WARPS * 32 * WIDTH)[None, :]
    thread = flat // WIDTH
    return flat % WIDTH, thread // 4 % 8, (thread // 32 * 4 + thread % 4) * 32


@triton.jit
def few_rows(
    inputs: tl.tuple, rows: tl.tuple, weight: tl.tuple, BITS: tl.constexpr, TABLE: tl.constexpr, GAIN: tl.constexpr,
    ROUTING: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A few rows make too few tiles to fill a card.

    So each warp takes 128 of a step's DEPTH k, and the warps' sums are added at the end, in a fixed order.
    """
    X, x_stride, GAINS = inputs
    DTYPE: tl.constexpr = X.dtype.element_ty
    WARPS: tl.constexpr = DEPTH // 128
    PER_WORD: tl.constexpr = per_word(BITS)
    WORDS: tl.constexpr = 32 // PER_WORD  # in a run of 32 k, without its planes
    WIDTH: tl.constexpr = min(CHANNELS // 8, 4)  # channels in one load
    BANDS: tl.constexpr = CHANNELS // (8 * WIDTH)  # loads side by side
    first, K = rows[1], weight[6]

    place, g, run = _threads(WARPS, WIDTH)
    band = tl.arange(0, BANDS)[:, None] * 32
    run_at, entries_at, _, ratio = find_channels(weight, band + g * WIDTH + place, BITS, CHANNELS)
    run_at += run // 32 * BITS * 64
    entries_at += run // group_size(BITS) * 64
    load = tl.arange(0, BANDS * WORDS)[:, None]
    words_at, _, _, _ = find_channels(weight, load // WORDS * 32 + g * WIDTH + place, BITS, CHANNELS)
    words_at += (run // 32 * BITS + load % WORDS) * 64
    words = tl.load(words_at, mask=run < K, other=0)
    entries, planes = tl.load(entries_at, mask=run < K, other=0), load_planes(run_at, run < K, BITS)

    x_place, x_g, x_run = _threads(WARPS, 8)
    x_load = tl.arange(0, ROWS // 8 * 4)[:, None]
    x_slot = first + x_load // 4 * 8 + x_g
    x_row = source_of(rows, x_slot, ROUTING) * x_stride
    gains_at = GAINS + tl.max_contiguous(tl.multiple_of(x_run + x_load % 4 * 8 + x_place, [1, 8]), [1, 8])
    x_at = X + tl.max_contiguous(tl.multiple_of(x_row + x_run + x_load % 4 * 8 + x_place, [1, 8]), [1, 8])

    pair = tl.arange(0, PER_WORD // 2)[None, None, None, :]
    ratio = ratio.reshape(BANDS, 1, WARPS * 32 * WIDTH, 1)
    total = tl.zeros([WARPS, CHANNELS, ROWS], tl.float32)
    for k in range(0, K, DEPTH):
        x_live = (x_slot < rows[2]) & (x_run + k < K)
        x = gained(tl.load(x_at + k, mask=x_live, other=0.0), gains_at + k, x_live, GAIN)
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
    _, _, a, _ = find_channels(weight, tl.arange(0, CHANNELS), BITS, CHANNELS)
    return restore(y, a, BITS, DTYPE)
