"""Attention of a few queries over a cache, which is read once and in its stored form. For each sequence:

    codes   int8  [heads][CODE_ROWS][width]          the first `sealed` tokens, in blocks of 64
    ranges  bf16  [heads][CODE_ROWS / 64][2][width]  a block's centres and scales
    floats        [heads][FLOAT_ROWS][width]         the tokens after them

A few queries make too few programs to fill a card, so the tokens are cut into spans. `attend_span` leaves each span's
weighted sum of values, its highest score and its total weight; `merge_spans` adds them in a fixed order.
"""

import triton
import triton.language as tl

from .products import address

# The fields of a sequence's line in EXTENTS, as in lowvram's `generation/extents.py`.
FIRST, SEALED, COUNT, CODE_ROWS, FLOAT_ROWS, KEYS, VALUES, SEEN, LINE = map(tl.constexpr, (0, 1, 2, 3, 4, 5, 8, 11, 12))

LOWEST = tl.constexpr(-1e30)  # not -inf, so that a row of padding, which sees nothing, stays finite
STATE = tl.constexpr(16)  # floats after a part's sums, of which two are used


@triton.jit
def _read(
    CODES: tl.tensor, RANGES: tl.tensor, FLOATS: tl.tensor, start: tl.tensor, live: tl.tensor, sealed: tl.tensor,
    WIDTH: tl.constexpr, TOKENS: tl.constexpr, CODED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[TOKENS, WIDTH as a power of two] from token `start` on, which lie in one block."""
    channel = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    token, inside = start + tl.arange(0, TOKENS)[:, None], channel < WIDTH
    if CODED:
        ranges = RANGES + start // 64 * 2 * WIDTH + channel
        centre, scale = tl.load(ranges, inside, 0.0).to(tl.float32), tl.load(ranges + WIDTH, inside, 0.0).to(tl.float32)
        return tl.load(CODES + token * WIDTH + channel, inside, 0).to(tl.float32) * scale + centre
    else:
        return tl.load(FLOATS + (token - sealed) * WIDTH + channel, live[:, None] & inside, 0.0)


@triton.jit
def _store_of(
    line: tl.tensor, head: tl.tensor, FIELD: tl.constexpr, WIDTH: tl.constexpr, STORED: tl.constexpr
) -> tuple:
    in_codes, in_floats = head * tl.load(line + CODE_ROWS), head * tl.load(line + FLOAT_ROWS)
    return (
        address(line + FIELD, tl.int8) + in_codes * WIDTH,
        address(line + FIELD + 1, tl.bfloat16) + in_codes // 32 * WIDTH,
        address(line + FIELD + 2, STORED) + in_floats * WIDTH,
    )


@triton.jit
def attend_span(
    X: tl.tensor, SUMS: tl.tensor, EXTENTS: tl.tensor, kv_heads: tl.tensor, rows: tl.tensor, queries: tl.tensor,
    scale: tl.tensor, cap: tl.tensor, KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, STORED: tl.constexpr,
    INT8: tl.constexpr, CAPPED: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """X [batch * kv_heads, rows, KEY_WIDTH]: the rows of a head are its group's heads times the queries."""
    DTYPE: tl.constexpr = X.dtype.element_ty
    head, span, spans = tl.program_id(0) // tl.cdiv(rows, ROWS), tl.program_id(1), tl.num_programs(1)
    row = tl.program_id(0) % tl.cdiv(rows, ROWS) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, triton.next_power_of_2(KEY_WIDTH))[None, :]
    q = tl.load(X + (head * rows + row) * KEY_WIDTH + channel, (row < rows) & (channel < KEY_WIDTH), 0.0)
    line = EXTENTS + head // kv_heads * LINE
    first, sealed = tl.load(line + FIRST).to(tl.int32), tl.load(line + SEALED).to(tl.int32)
    count, mask = tl.load(line + COUNT).to(tl.int32), tl.load(line + SEEN)
    seen_at = mask.to(tl.pointer_type(tl.int8)) + row % queries * (count - first)
    keys = _store_of(line, head % kv_heads, KEYS, KEY_WIDTH, STORED)
    values = _store_of(line, head % kv_heads, VALUES, VALUE_WIDTH, STORED)

    length = tl.cdiv(tl.cdiv(count - first // 64 * 64, 64), spans) * 64
    begin = first // 64 * 64 + span * length
    end = tl.minimum(begin + length, count)
    top, weight = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, triton.next_power_of_2(VALUE_WIDTH)], tl.float32)
    for stretch in tl.static_range(0 if INT8 else 1, 2):  # the sealed tokens, then the others
        low = begin if stretch == 0 else tl.maximum(begin, sealed)
        high = tl.minimum(end, sealed) if stretch == 0 else end
        for start in range(low, high, TOKENS):
            token = start + tl.arange(0, TOKENS)
            live = (token >= first) & (token < high)
            k = _read(keys[0], keys[1], keys[2], start, live, sealed, KEY_WIDTH, TOKENS, stretch == 0)
            if ROWS == 1:  # without tensor cores, `tl.dot` holds whole rows in each thread, and spills
                scores = tl.sum(k.to(tl.float32) * q.to(tl.float32), 1)[None, :] * scale
            else:
                scores = tl.dot(q, k.to(DTYPE).T) * scale
            if CAPPED:
                scores = (2 * tl.sigmoid(2 * scores / cap) - 1) * cap
            seen = live[None, :] & (tl.load(seen_at + token[None, :], tl.where(live, mask, 0)[None, :] != 0, 1) != 0)
            scores = tl.where(seen, scores, -float("inf"))
            highest = tl.maximum(top, tl.max(scores, 1))
            fade, shares = tl.exp(top - highest), tl.exp(scores - highest[:, None])
            v = _read(values[0], values[1], values[2], start, live, sealed, VALUE_WIDTH, TOKENS, stretch == 0)
            if ROWS == 1:
                sums = sums * fade[:, None] + tl.sum(shares.T * v.to(tl.float32), 0)[None, :]
            else:
                sums = tl.dot(shares.to(DTYPE), v.to(DTYPE), sums * fade[:, None])
            top, weight = highest, weight * fade + tl.sum(shares, 1)

    part = SUMS + ((head * rows + row) * spans + span) * (VALUE_WIDTH + STATE)
    channel_out = tl.arange(0, triton.next_power_of_2(VALUE_WIDTH))[None, :]
    tl.store(part + channel_out, sums, (row < rows) & (channel_out < VALUE_WIDTH))
    tl.store(part + VALUE_WIDTH, top[:, None], row < rows)
    tl.store(part + VALUE_WIDTH + 1, weight[:, None], row < rows)


@triton.jit
def merge_spans(
    SUMS: tl.tensor, SINKS: tl.tensor, Y: tl.tensor, heads: tl.tensor, queries: tl.tensor, spans: tl.tensor,
    WIDTH: tl.constexpr, HAS_SINKS: tl.constexpr, MOST_SPANS: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each of [batch, heads, queries]. Y is [batch, queries, heads, WIDTH]."""
    row, span = tl.program_id(0), tl.arange(0, MOST_SPANS)
    channel, head = tl.arange(0, triton.next_power_of_2(WIDTH)), row // queries % heads
    part = SUMS + (row * spans + span) * (WIDTH + STATE)
    tops, weights = tl.load(part + WIDTH, span < spans, LOWEST), tl.load(part + WIDTH + 1, span < spans, 0.0)
    sums = tl.load(part[:, None] + channel[None, :], (span < spans)[:, None] & (channel < WIDTH)[None, :], 0.0)
    top, weight = tl.max(tops), 1e-30
    if HAS_SINKS:
        sink = tl.load(SINKS + head)
        top = tl.maximum(top, sink)
        weight = tl.exp(sink - top)
    fades = tl.exp(tops - top)
    y = tl.sum(sums * fades[:, None], 0) / (weight + tl.sum(weights * fades))
    position = row // (queries * heads) * queries + row % queries
    tl.store(Y + (position * heads + head) * WIDTH + channel, y.to(Y.dtype.element_ty), channel < WIDTH)
