"""Attention of a few queries over a cache: prepares the tensors, picks a tile and launches `attention.py`."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
import triton
from torch import Tensor

from .attention import STATE, attend_span, merge_spans
from .launch import INTERPRETED, TYPES, Build, capability, launcher

MOST_SPANS = 32
PROGRAMS = 16 if INTERPRETED else 512  # enough to fill the largest cards


@lru_cache(maxsize=256)
def span_build(
    card: int, dtype: torch.dtype, stored: torch.dtype, widths: tuple[int, int], int8: bool, capped: bool
) -> Build:
    width = triton.next_power_of_2(max(widths))
    if card >= 80 and dtype != torch.float32:
        rows, tokens, warps = 16, min(64, 8192 // width), 4 if width <= 128 else 8
    else:
        rows, tokens, warps = 1, min(64, 4096 // width), 4
    constants = (*widths, TYPES[stored], int8, capped, rows, tokens)
    return Build(attend_span, dtype, constants, warps, 1, registers=208 if rows == 1 else None)


@lru_cache(maxsize=256)
def merge_build(dtype: torch.dtype, width: int, has_sinks: bool) -> Build:
    return Build(merge_spans, dtype, (width, has_sinks, MOST_SPANS), 4, 1)


def prepared(
    q: Tensor, keys: Any, extents: Tensor, scale: float, cap: float, sinks: Tensor | None, out: Tensor
) -> Callable[[], None]:
    """The tensors are contiguous, aligned and as wide as the stores; sinks are float32. `keys` shows the kind."""
    (batch, heads, queries, key_width), kv_heads, width = q.shape, keys.floats.shape[1], out.shape[3]
    rows, device = heads // kv_heads * queries, q.device
    build = span_build(capability(device), q.dtype, keys.floats.dtype, (key_width, width), keys.int8, cap != 0)
    programs = batch * kv_heads * triton.cdiv(rows, build.constants[-2])
    spans = min(MOST_SPANS, triton.cdiv(PROGRAMS, programs))
    first = launcher(build, device, (programs, spans))
    second = launcher(merge_build(q.dtype, width, sinks is not None), device, (batch * heads * queries, 1))

    def run() -> None:
        sums = q.new_empty(batch * heads * queries * spans, width + STATE.value, dtype=torch.float32)
        first(q, sums, extents, kv_heads, rows, queries, scale, cap)
        second(sums, sums if sinks is None else sinks, out, heads, queries, spans)

    return run


def attend(
    query: Tensor, keys: Any, value_width: int, extents: Tensor, scale: float, cap: float, sinks: Tensor | None
) -> Tensor:
    """query [batch, heads, queries, width] -> [batch, queries, heads, value_width]."""
    q = (query.float() if INTERPRETED and query.dtype == torch.bfloat16 else query).contiguous()
    q = q.clone() if q.data_ptr() % 16 else q
    out = q.new_empty(len(q), q.shape[2], q.shape[1], value_width)
    prepared(q, keys, extents, scale, cap, None if sinks is None else sinks.float().contiguous(), out)()
    return out
