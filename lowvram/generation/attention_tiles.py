"""Attention in plain torch, over tiles of bounded size. It serves whatever no kernel does."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lowvram.generation.masks import Mask
from lowvram.generation.store import Stored
from lowvram.transfers import send
from lowvram.weights.pages import curb_heap


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    key_width: int
    value_width: int
    plain: bool  # whether softmax is all that happens to the scores, so that torch's fused kernels can serve
    biased: bool = False


@dataclass(frozen=True)
class Scoring:
    """What is done to the product of queries and keys."""

    scale: float
    cap: float | None = None
    sinks: Tensor | None = None  # [heads]: a score that takes its share of the softmax, and has no value
    bias: Tensor | None = None  # [batch or 1, heads, queries, keys]
    dropout: float = 0.0


class Tiling(NamedTuple):
    fused: bool
    kv_heads: int
    queries: int
    scratch_bytes: int


def tiling(shape: Shape, batch: int, queries: int, keys: int, kind: str, copies: bool, masked: bool) -> Tiling:
    """How much is done at once on a kind of device. `copies`: whether keys and values must be converted to be read."""
    most = 2**24 if kind == "cuda" else 2**20  # elements of a tile
    same_width, aligned = shape.key_width == shape.value_width, not shape.key_width % 8 + shape.value_width % 8
    fused = shape.plain and (same_width if kind == "cpu" else kind == "cuda" and aligned)
    head_values = batch * keys * (shape.key_width + shape.value_width)
    kv_heads = min(shape.kv_heads, max(1, most // head_values)) if copies else shape.kv_heads
    group = shape.heads // shape.kv_heads
    if fused and not shape.biased:  # only the mask is ever whole, and rows of the batch share it unless it is padded
        row = keys * (batch * kv_heads if batch > 1 else 1) if masked else 0
    else:
        kv_heads = min(kv_heads, max(1, most // (batch * group * keys * min(queries, 64))))
        row = batch * kv_heads * group * keys
    rows = min(queries, max(1, most // row)) if row else queries
    results = batch * kv_heads * group * rows * (2 * shape.key_width + 2 * shape.value_width)
    return Tiling(
        fused, kv_heads, rows, 4 * (results + copies * kv_heads * head_values) + rows * row * (7 if fused else 18)
    )


def _read(states: Tensor, heads: slice, keys: slice, like: Tensor) -> Tensor:
    """[batch * heads, 1, keys, width]"""
    if isinstance(states, Stored):
        return states.read(heads, keys, like.device, like.dtype).flatten(0, 1)[:, None]
    return send(states[:, heads, keys], like.device).to(like.dtype).flatten(0, 1)[:, None]


def _needs_copies(states: Tensor, query: Tensor) -> bool:
    held = states.store.floats if isinstance(states, Stored) else states
    quantized = isinstance(states, Stored) and states.store.sealed > 0
    return quantized or held.dtype != query.dtype or held.device != query.device


def _grouped(term: Tensor, heads: slice, batch: int, group: int) -> Tensor:
    """[batch or 1, heads or 1, ...] as [batch * kv heads or 1, group or 1, ...]."""
    if term.shape[:2] == (1, 1):
        return term
    term = term[:, None] if term.shape[1] == 1 else term.unflatten(1, (-1, group))[:, heads]
    return term.expand(batch, heads.stop - heads.start, -1, -1, -1).flatten(0, 1)


def _additive(seen: Tensor, dtype: torch.dtype) -> Tensor:
    """The lowest number and not -inf, so that a row of padding, which sees nothing, stays finite."""
    if seen.dtype != torch.bool:
        return seen.to(dtype)
    return torch.full_like(seen, torch.finfo(dtype).min, dtype=dtype).masked_fill_(seen, 0)


def _reversed_triangle(queries: int, keys: int, like: Tensor) -> Tensor:
    """The causal mask of the last queries, in reverse order. Then each row is the one before it, shifted: a view."""
    line = like.new_zeros(queries + keys)
    line[keys:] = -torch.inf
    return line.as_strided((1, 1, queries, keys), (0, 0, 1, 1))


def _weights(q: Tensor, k: Tensor, added: Tensor | None, sinks: Tensor | None, scoring: Scoring) -> Tensor:
    """Rows of a group share their keys, so they are multiplied as one matrix."""
    scores = ((q * scoring.scale).flatten(1, 2) @ k[:, 0].mT).unflatten(1, q.shape[1:3]).float()
    if scoring.cap:
        scores = (scores / scoring.cap).tanh() * scoring.cap
    if added is not None:
        scores = scores + added
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().expand(*scores.shape[:3], 1)], -1)
    return F.dropout(scores.softmax(-1)[..., : k.shape[2]], scoring.dropout).to(q.dtype)


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scoring: Scoring, keep_weights: bool = False
) -> tuple[Tensor, Tensor | None]:
    """query [batch, heads, queries, width] -> [batch, queries, heads, width], and the weights if they are asked for."""
    (batch, heads, queries, _), (_, kv_heads, keys, _), device = query.shape, key.shape, query.device
    group, plain = heads // kv_heads, not (scoring.cap or scoring.sinks is not None or keep_weights)
    shape = Shape(heads, kv_heads, key.shape[3], value.shape[3], plain, scoring.bias is not None)
    triangle = isinstance(mask, Mask) and mask.is_triangle and scoring.bias is None
    square = triangle and isinstance(mask, Mask) and mask.seen_by(slice(0, queries)) == slice(0, queries)
    masked = mask is not None and not (triangle and (square or queries == 1 or query.is_cpu))
    tiles = tiling(shape, batch, queries, keys, device.type, _needs_copies(key, query), masked)
    out = query.new_empty(batch, queries, kv_heads, group, shape.value_width)
    kept = query.new_zeros(batch, kv_heads, group, queries, keys) if keep_weights else None

    for start in range(0, queries, tiles.queries):
        rows = slice(start, min(start + tiles.queries, queries))
        seen = mask.seen_by(rows) if isinstance(mask, Mask) else slice(0, keys)
        count, flipped, term = rows.stop - start, False, None
        if mask is None or (triangle and (count == 1 or (square and tiles.fused))):
            pass
        elif triangle and tiles.fused and query.is_cpu:
            flipped, term = True, _reversed_triangle(count, seen.stop, query)
        elif isinstance(mask, Mask):
            term = _additive(mask.piece(rows, seen, device), query.dtype)
        else:
            term = _additive(send(mask.expand(-1, -1, queries, -1)[:, :, rows, seen], device), query.dtype)

        for first in range(0, kv_heads, tiles.kv_heads):
            some = slice(first, min(first + tiles.kv_heads, kv_heads))
            q = query.unflatten(1, (kv_heads, group))[:, some, :, rows].flatten(0, 1)
            k, v = _read(key, some, seen, query), _read(value, some, seen, query)
            added = None if term is None else _grouped(term, some, batch, group)
            if scoring.bias is not None:
                bias = _grouped(scoring.bias[:, :, rows, seen], some, batch, group).to(q.dtype)
                added = (bias if added is None else (bias + added).clamp_min(torch.finfo(q.dtype).min)).contiguous()
            if tiles.fused:
                k, v = k.expand(-1, group, -1, -1), v.expand(-1, group, -1, -1)
                causal = triangle and term is None and count > 1
                q = q.flip(2) if flipped else q
                y = F.scaled_dot_product_attention(q, k, v, added, scoring.dropout, causal, scale=scoring.scale)
                y = y.flip(2) if flipped else y
            else:
                sinks = None if scoring.sinks is None else _grouped(scoring.sinks.view(1, -1, 1, 1), some, batch, group)
                weights = _weights(q, k, added, sinks, scoring)
                y = (weights.flatten(1, 2) @ v[:, 0]).unflatten(1, (group, count))
                if kept is not None:
                    kept[:, some, :, rows, seen] = weights.unflatten(0, (batch, -1))
            out[:, rows, some] = y.unflatten(0, (batch, -1)).permute(0, 3, 1, 2, 4)
            del k, v, added, y
            if query.is_cpu and queries > 1:
                curb_heap(query.numel())
    return out.flatten(2, 3), None if kept is None else kept.flatten(1, 2)
