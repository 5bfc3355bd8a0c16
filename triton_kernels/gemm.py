"""Matmul of many rows on tensor cores, in fp16 or bf16. The weights are the left operand, unpacked in registers."""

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
def gemm(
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
    """Y [ROWS, CHANNELS] of X [M, K] times the weight, DEPTH k at a step."""
    DTYPE: tl.constexpr = X.dtype.element_ty
    GROUP: tl.constexpr = group_size(BITS)
    PER_WORD: tl.constexpr = per_word(BITS)
    expert, first, stop = find_rows(ROUTE, ENDS, M, ROUTING, EXPERTS, ROWS)
    if ROUTING == GROUPED and first >= stop:
        return
    slot = first + tl.arange(0, ROWS)
    x_row, y_row = row_offsets(ROUTE, tl.minimum(slot, stop - 1), N, x_stride, repeats, ROUTING)
    codes, scales, a, ratio = find_channels(CODES, SCALES, STEPS, expert, tl.arange(0, CHANNELS), N, K, BITS, CHANNELS)

    x_k = tl.arange(0, DEPTH)[None, :]
    word_k = tl.arange(0, DEPTH // PER_WORD)[None, :] * PER_WORD
    group_k = tl.arange(0, DEPTH // GROUP)[None, :] * GROUP
    x_at = X + x_row[:, None] + x_k
    words_at = codes[:, None] + (word_k // 32 * BITS + word_k % 32 // PER_WORD) * 64
    run_at = codes[:, None] + group_k // 32 * BITS * 64
    entries_at = scales[:, None] + group_k // GROUP * 64
    # Triton unpacks in the registers of the dot only what stems from loads and constants; the rest takes a round trip
    # through shared memory. A load that is masked off makes these indices stem from a load.
    pair = tl.arange(0, PER_WORD // 2)[None, None, None, :]
    pair = tl.load(CODES + pair, mask=pair > K, other=pair)
    word = tl.arange(0, GROUP // PER_WORD)[None, None, :, None]
    word = tl.load(CODES + word, mask=word > K, other=word)

    total = tl.zeros([CHANNELS, ROWS], tl.float32)
    for k in range(0, K, DEPTH):
        left = tl.multiple_of(K - k, 64) if DEPTH > 64 else DEPTH
        x = tl.load(x_at + k, mask=x_k < left, other=0.0)
        words = tl.load(words_at + k // 32 * BITS * 64, mask=word_k < left, other=0)
        entries = tl.load(entries_at + k // GROUP * 64, mask=group_k < left, other=0)
        planes = load_planes(run_at + k // 32 * BITS * 64, group_k < left, BITS)
        spread = ()  # type: tuple
        for plane in tl.static_range(plane_count(BITS)):
            spread += (planes[plane].reshape(CHANNELS, DEPTH // GROUP, 1, 1),)
        pairs = unpack_pairs(
            words.reshape(CHANNELS, DEPTH // GROUP, GROUP // PER_WORD, 1),
            spread,
            word,
            pair,
            entries.reshape(CHANNELS, DEPTH // GROUP, 1, 1),
            ratio[:, None, None, None],
            BITS + TABLE,
            DTYPE,
        )
        weights = tl.join(low_half(pairs, DTYPE), low_half(pairs >> 16, DTYPE))
        total = tl.dot(weights.reshape(CHANNELS, DEPTH), x.T, total)

    store_tile(Y, BIAS, restore(total, a, BITS, DTYPE), y_row, slot < stop, N, HAS_BIAS)
