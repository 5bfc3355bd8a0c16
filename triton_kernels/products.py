"""The two kernels that multiply by packed weights: a plain one, and one that does a decoding step's chores too."""

import triton
import triton.language as tl

from .dp4a import dp4a
from .few_rows import few_rows
from .gemm import gemm
from .gemv import gemv
from .layout import GROUPED, NO_GAIN, find_rows, row_of, source_of

SILU, GELU = tl.constexpr(1), tl.constexpr(2)  # the second is the tanh form
# A line of `fused`'s PARTS: the addresses of codes, scales, steps, bias and result; the weight's channels, the first
# that is used, and the result's.
PART = tl.constexpr(8)


@triton.jit
def _multiply(
    inputs: tl.tuple, rows: tl.tuple, weight: tl.tuple, BITS: tl.constexpr, TABLE: tl.constexpr, GAIN: tl.constexpr,
    ROUTING: tl.constexpr, KERNEL: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if KERNEL == "gemv":
        y = gemv(inputs, rows, weight, BITS, TABLE, GAIN, ROUTING, ROWS, CHANNELS, DEPTH)
    elif KERNEL == "dp4a":
        y = dp4a(inputs, rows, weight, BITS, TABLE, GAIN, ROUTING, ROWS, CHANNELS, DEPTH)
    elif KERNEL == "few_rows":
        y = few_rows(inputs, rows, weight, BITS, TABLE, GAIN, ROUTING, ROWS, CHANNELS, DEPTH)
    else:
        y = gemm(inputs, rows, weight, BITS, TABLE, GAIN, ROUTING, ROWS, CHANNELS, DEPTH)
    return y


@triton.jit
def plain(
    X: tl.tensor, RECORDS: tl.tensor, CODES: tl.tensor, SCALES: tl.tensor, STEPS: tl.tensor, BIAS: tl.tensor,
    Y: tl.tensor, ROUTE: tl.tensor, ENDS: tl.tensor, M: tl.tensor, N: tl.tensor, K: tl.tensor, x_stride: tl.tensor,
    repeats: tl.tensor, BITS: tl.constexpr, TABLE: tl.constexpr, HAS_BIAS: tl.constexpr, ROUTING: tl.constexpr,
    EXPERTS: tl.constexpr, KERNEL: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """A program writes [ROWS, CHANNELS] of Y [M, N]."""
    expert, first, stop = find_rows(ROUTE, ENDS, M, ROUTING, EXPERTS, ROWS)
    if ROUTING == GROUPED and first >= stop:
        return
    rows, slot = (ROUTE, first, stop, repeats), first + tl.arange(0, ROWS)[None, :]
    inputs = RECORDS if KERNEL == "dp4a" else X, x_stride, X
    weight, channel = (CODES, SCALES, STEPS, expert, tl.program_id(1), N, K), tl.arange(0, CHANNELS)[:, None]
    y = _multiply(inputs, rows, weight, BITS, TABLE, NO_GAIN, ROUTING, KERNEL, ROWS, CHANNELS, DEPTH)
    channel += tl.program_id(1) * CHANNELS
    if HAS_BIAS:
        y += tl.load(BIAS + channel, mask=channel < N).to(tl.float32)
    tl.store(
        Y + row_of(rows, slot, ROUTING) * N + channel, y.to(Y.dtype.element_ty), mask=(slot < stop) & (channel < N)
    )


@triton.jit
def address(at: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A pointer from a table. It is a multiple of 16 bytes."""
    return tl.multiple_of(tl.load(at).to(tl.pointer_type(DTYPE)), 16)


@triton.jit
def _inverse_sizes(
    X: tl.tensor, rows: tl.tuple, K: tl.tensor, eps: tl.tensor, ROUTING: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    """[1, ROWS]: what an RMS norm multiplies each row by."""
    means, k = tl.zeros([1, ROWS], tl.float32), tl.arange(0, 2048)
    for slot in range(rows[1], tl.minimum(rows[1] + ROWS, rows[2])):
        squares = tl.zeros([2048], tl.float32)
        for start in range(0, K, 2048):
            x = tl.load(X + source_of(rows, slot, ROUTING) * K + start + k, start + k < K, 0.0).to(tl.float32)
            squares += x * x
        means = tl.where(rows[1] + tl.arange(0, ROWS)[None, :] == slot, tl.sum(squares) / K, means)
    return tl.rsqrt(means + eps)


@triton.jit
def fused(
    X: tl.tensor, RECORDS: tl.tensor, GAINS: tl.tensor, ADDED: tl.tensor, ROUTE: tl.tensor, PARTS: tl.tensor,
    M: tl.tensor, K: tl.tensor, repeats: tl.tensor, second: tl.tensor, third: tl.tensor, eps: tl.tensor,
    BITS: tl.constexpr, TABLE: tl.constexpr, GAIN: tl.constexpr, HAS_BIAS: tl.constexpr, GATE: tl.constexpr,
    ADDS: tl.constexpr, ROUTING: tl.constexpr, EXPERTS: tl.constexpr, KERNEL: tl.constexpr, ROWS: tl.constexpr,
    CHANNELS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """X [M, K], normalized if there is a GAIN, times up to three weights, plus ADDED.

    Without a GATE each weight has its own result, and its tiles start at program 0, `second` or `third`. With one,
    the result is the activation of the first product times the second.
    """
    DTYPE: tl.constexpr = X.dtype.element_ty
    expert, first, stop = find_rows(ROUTE, ROUTE, M, ROUTING, EXPERTS, ROWS)
    rows, slot, tile = (ROUTE, first, stop, repeats), first + tl.arange(0, ROWS)[None, :], tl.program_id(1)
    part = PARTS + PART * ((tile >= second).to(tl.int32) + (tile >= third).to(tl.int32))
    tile -= tl.where(tile >= third, third, tl.where(tile >= second, second, 0))
    channel, width = tile * CHANNELS + tl.arange(0, CHANNELS)[:, None], tl.load(part + 7).to(tl.int32)
    inputs, result = (RECORDS if KERNEL == "dp4a" else X, K, GAINS), tl.zeros([CHANNELS, ROWS], tl.float32)
    if GAIN:
        factors = _inverse_sizes(X, rows, K, eps, ROUTING, ROWS)
    for turn in tl.static_range(2 if GATE else 1):
        line = part + PART * turn
        n, skipped = tl.load(line + 5).to(tl.int32), tl.load(line + 6).to(tl.int32)
        stored = address(line, tl.int32), address(line + 1, tl.int16), address(line + 2, tl.float32)
        weight = stored[0], stored[1], stored[2], expert, tile + skipped // CHANNELS, n, K
        y = _multiply(inputs, rows, weight, BITS, TABLE, GAIN, ROUTING, KERNEL, ROWS, CHANNELS, DEPTH)
        if GAIN:
            y *= factors
        if HAS_BIAS:
            y += tl.load(tl.load(line + 3).to(tl.pointer_type(DTYPE)) + skipped + channel, channel < width).to(
                tl.float32
            )
        if turn == 1:
            result *= y
        elif GATE:
            result = y * tl.sigmoid(y if GATE == SILU else y * (1.5957691216057308 + 0.07135481627260025 * y * y))
        else:
            result = y
    at, live = slot * width + channel, (slot < stop) & (channel < width)
    if ADDS:
        result += tl.load(ADDED + at, live).to(tl.float32)
    tl.store(address(part + 4, DTYPE) + at, result.to(DTYPE), live)
