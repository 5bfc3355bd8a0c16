"""The fused kernels of a decoding step, each prepared once for tensors that stay where they are."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from . import layout, products, rowwise, tiles
from .attending import prepared as attention
from .launch import TYPES, Build, capability, fused_build, launcher
from .matmul import Weight, rounding

__all__ = ["Norm", "Part", "append", "attention", "norm", "product"]

Call = Callable[[], None]
_GATES = {None: 0, "silu": products.SILU.value, "gelu": products.GELU.value}


class Norm(NamedTuple):
    gains: Tensor | None
    plus_one: bool
    eps: float

    @property
    def gain(self) -> int:
        return (layout.NO_GAIN if self.gains is None else layout.PLUS_ONE if self.plus_one else layout.TIMES).value


class Part(NamedTuple):
    weight: Weight
    bias: Tensor | None
    out: Tensor
    skipped: int = 0  # channels of the weight before the result's first; a multiple of 128


def norm_build(dtype: torch.dtype, gain: int, width: int) -> Build:
    span = triton.next_power_of_2(width)
    return Build(rowwise.norm, dtype, (gain, span), min(16, max(1, span // 256)), 1)


def norm(x: Tensor, how: Norm, out: Tensor) -> Call:
    """All tensors are contiguous, aligned and of one type, as in `product`."""
    width = x.shape[-1]
    launch = launcher(norm_build(x.dtype, how.gain, width), x.device, (x.numel() // width, 1))
    return lambda: launch(x, x if how.gains is None else how.gains, out, width, how.eps)


def product(
    x: Tensor, how: Norm | None, parts: Sequence[Part], gate: str | None, added: Tensor | None, ids: Tensor | None
) -> Call:
    """As `products.fused`. The weights have one format, and x's width is a multiple of 64. ids choose experts."""
    x, weight, device, dtype = x.view(-1, x.shape[-1]), parts[0].weight, x.device, x.dtype
    (sources, k), format, widths = (
        x.shape,
        weight.format_name,
        [part.out.shape[-1] for part in parts[: 1 if gate else 3]],
    )
    m, experts = (sources, 0) if ids is None else (len(ids), len(weight.tensors[0]))
    table = tiles.table_name(capability(device), dtype)
    tile = tiles.choose(table, format, *((1, m * widths[0]) if experts else (m, sum(widths))), k)
    tile = tile or tiles.choose(table, format, 1, sum(widths), k)
    assert tile
    # Before its division, a row times a norm's weights might leave the range of float16.
    if how and (how.gains is None or (dtype == torch.float16 and tile.kernel in ("few_rows", "gemm"))):
        first, second = norm(x, how, normed := torch.empty_like(x)), product(normed, None, parts, gate, added, ids)
        return lambda: first() or second()
    gain, gains, eps = (how.gain, how.gains, how.eps) if how else (0, x, 0.0)
    chores = gain, parts[0].bias is not None, _GATES[gate], added is not None
    *starts, total = accumulate(triton.cdiv(width, tile.channels) for width in widths)
    grid = m if experts else triton.cdiv(m, tile.rows), total
    launch = launcher(fused_build(tile, dtype, format, chores, experts), device, grid)
    rounded, lines = rounding(tile, device, dtype, format, sources, k, gain), []
    for one, bias, out, skipped in parts:
        addresses = (0 if tensor is None else tensor.data_ptr() for tensor in (*one.tensors, bias, out))
        lines.append([*addresses, one.n, skipped, out.shape[-1]])
    described = torch.tensor(lines, device=device)
    pointers = gains, x if added is None else added, described if ids is None else ids, described
    sizes = m, k, m // sources, *[*starts, total, total][:2], eps
    return lambda: launch(x, rounded(x, gains), *pointers, *sizes)  # type: ignore[arg-type]


def append_build(dtype: torch.dtype, stored: torch.dtype, widths: tuple[int, int], turned: int) -> Build:
    return Build(rowwise.append, dtype, (*widths, turned, TYPES[stored]), 1 if max(widths) <= 128 else 2, 1)


def append(keys: Tensor, values: Tensor, store: Any, extents: Tensor, rotary: Sequence[Tensor]) -> Call:
    """keys, values [batch, heads, 1, width]. `rotary` is empty, or the queries, cosines, sines and rotated queries."""
    queries, cosines, sines, out = rotary or [keys] * 4
    turned, (batch, kv_heads, _, width) = cosines.shape[-1] * bool(rotary), keys.shape
    build = append_build(keys.dtype, store.floats.dtype, (width, values.shape[3]), turned)
    launch = launcher(build, keys.device, (batch, kv_heads + queries.shape[1] * bool(rotary)))
    strides = keys.stride(0), values.stride(0), queries.stride(0), cosines.stride(0) * (len(cosines) > 1)
    return lambda: launch(keys, values, queries, cosines, sines, out, extents, kv_heads, *strides)
