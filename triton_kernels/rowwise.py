"""The small kernels of a decoding step: an RMS norm, and rotating and caching one token."""

import triton
import triton.language as tl

from .attention import COUNT, FLOAT_ROWS, KEYS, LINE, SEALED, VALUES
from .layout import gained
from .products import address


@triton.jit
def norm(
    X: tl.tensor,
    GAINS: tl.tensor,
    Y: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    GAIN: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """A program takes one row."""
    k = tl.arange(0, SPAN)
    at = tl.program_id(0) * width + k
    x = tl.load(X + at, k < width, 0.0).to(tl.float32)
    y = gained(x * tl.rsqrt(tl.sum(x * x) / width + eps), GAINS + k, k < width, GAIN)
    tl.store(Y + at, y.to(Y.dtype.element_ty), k < width)


@triton.jit
def _rotated(
    HEAD: tl.tensor, COSINES: tl.tensor, SINES: tl.tensor, channel: tl.tensor, WIDTH: tl.constexpr, TURNED: tl.constexpr
) -> tl.tensor:
    """The first TURNED channels turn in pairs that lie half of that apart."""
    x = tl.load(HEAD + channel, channel < WIDTH, 0.0).to(tl.float32)
    if TURNED:
        turns, low = channel < TURNED, channel < TURNED // 2
        other = tl.load(HEAD + channel + tl.where(low, TURNED // 2, -(TURNED // 2)), turns, 0.0).to(tl.float32)
        cosine, sine = tl.load(COSINES + channel, turns, 1.0), tl.load(SINES + channel, turns, 0.0)
        x = x * cosine.to(tl.float32) + tl.where(low, -other, other) * sine.to(tl.float32)
    return x


@triton.jit
def _cache(
    line: tl.tensor, head: tl.tensor, x: tl.tensor, FIELD: tl.constexpr, WIDTH: tl.constexpr, STORED: tl.constexpr
) -> None:
    PADDED: tl.constexpr = (WIDTH + 15) // 16 * 16
    token = head * tl.load(line + FLOAT_ROWS) + tl.load(line + COUNT) - 1 - tl.load(line + SEALED)
    channel = tl.arange(0, x.shape[0])
    tl.store(address(line + FIELD + 2, STORED) + token * PADDED + channel, x.to(STORED), channel < PADDED)


@triton.jit
def append(
    NEW_KEYS: tl.tensor, NEW_VALUES: tl.tensor, QUERIES: tl.tensor, COSINES: tl.tensor, SINES: tl.tensor, Y: tl.tensor,
    EXTENTS: tl.tensor, kv_heads: tl.tensor, key_stride: tl.tensor, value_stride: tl.tensor, query_stride: tl.tensor,
    angle_stride: tl.tensor, KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, TURNED: tl.constexpr,
    STORED: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one head of one sequence: it caches a key and a value, or, past those, rotates a query into Y.

    A sequence's heads lie one after the other, and the strides are from one sequence to the next.
    """
    row, head = tl.program_id(0), tl.program_id(1)
    line, channel = EXTENTS + row * LINE, tl.arange(0, triton.next_power_of_2(max(KEY_WIDTH, VALUE_WIDTH, 16)))
    cosines, sines = COSINES + row * angle_stride, SINES + row * angle_stride
    if head < kv_heads:
        key = _rotated(NEW_KEYS + row * key_stride + head * KEY_WIDTH, cosines, sines, channel, KEY_WIDTH, TURNED)
        value = _rotated(NEW_VALUES + row * value_stride + head * VALUE_WIDTH, cosines, sines, channel, VALUE_WIDTH, 0)
        _cache(line, head, key, KEYS, KEY_WIDTH, STORED)
        _cache(line, head, value, VALUES, VALUE_WIDTH, STORED)
    else:
        head -= kv_heads
        query = _rotated(QUERIES + row * query_stride + head * KEY_WIDTH, cosines, sines, channel, KEY_WIDTH, TURNED)
        out = Y + (row * (tl.num_programs(1) - kv_heads) + head) * KEY_WIDTH
        tl.store(out + channel, query.to(Y.dtype.element_ty), channel < KEY_WIDTH)
