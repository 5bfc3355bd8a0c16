"""Unpacking some blocks of a weight to float, for cuBLAS to multiply many rows by."""

import triton
import triton.language as tl

from .layout import find_channels, group_size, load_planes, per_word, scale_and_offset
from .singles import UNIT, unpack_one


@triton.jit
def dequantize(
    CODES: tl.tensor,
    SCALES: tl.tensor,
    STEPS: tl.tensor,
    OUT: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BITS: tl.constexpr,
    TABLE: tl.constexpr,
    LARGEST: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """OUT [K, N] is the transposed weight, with its padding. A program writes DEPTH k of one block."""
    PER_WORD: tl.constexpr = per_word(BITS)
    lane = tl.arange(0, 64)[None, :]
    k = tl.program_id(0) * DEPTH + tl.arange(0, DEPTH // PER_WORD)[:, None] * PER_WORD
    codes, scales, a, ratio = find_channels((CODES, SCALES, STEPS, 0, tl.program_id(1), N, K), lane, BITS, 64)
    run_at, word = codes + k // 32 * BITS * 64, k % 32 // PER_WORD
    words, planes = tl.load(run_at + word * 64, mask=k < K), load_planes(run_at, k < K, BITS)
    scale, offset = scale_and_offset(tl.load(scales + k // group_size(BITS) * 64, mask=k < K), ratio, BITS + TABLE)
    out = OUT + k * N + tl.program_id(1) * 64 + lane
    for i in tl.static_range(PER_WORD):
        weight = unpack_one(words, planes, word, i, scale, offset, BITS + TABLE) * UNIT * a
        weight = tl.minimum(tl.maximum(weight, -LARGEST), LARGEST)  # rounding may step past the type's range
        tl.store(out + i * N, weight.to(OUT.dtype.element_ty), mask=k < K)
