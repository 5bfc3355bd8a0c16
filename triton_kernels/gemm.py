"""Matmul of many rows on tensor cores, in fp16 or bf16. The weights are the left operand, unpacked in registers."""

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
def gemm(
    inputs: tl.tuple, rows: tl.tuple, weight: tl.tuple, BITS: tl.constexpr, TABLE: tl.constexpr, GAIN: tl.constexpr,
    ROUTING: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """DEPTH k at a step."""
    X, x_stride, GAINS = inputs
    DTYPE: tl.constexpr = X.dtype.element_ty
    GROUP: tl.constexpr = group_size(BITS)
    PER_WORD: tl.constexpr = per_word(BITS)
    first, K = rows[1], weight[6]
    x_row = source_of(rows, first + tl.arange(0, ROWS), ROUTING) * x_stride
    codes, scales, a, ratio = find_channels(weight, tl.arange(0, CHANNELS), BITS, CHANNELS)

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
    pair = tl.load(weight[0] + pair, mask=pair > K, other=pair)
    word = tl.arange(0, GROUP // PER_WORD)[None, None, :, None]
    word = tl.load(weight[0] + word, mask=word > K, other=word)

    total = tl.zeros([CHANNELS, ROWS], tl.float32)
    for k in range(0, K, DEPTH):
        left = tl.multiple_of(K - k, 64) if DEPTH > 64 else DEPTH
        x = gained(tl.load(x_at + k, mask=x_k < left, other=0.0), GAINS + x_k + k, x_k < left, GAIN)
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

    return restore(total, a, BITS, DTYPE)
