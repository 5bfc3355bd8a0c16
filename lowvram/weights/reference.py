"""Matmuls in plain torch, a tile at a time: what every kernel is tested against, and the fall-back on any device."""

from collections.abc import Callable
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from lowvram.weights.packed import Packed


def _working_dtype(x: Tensor) -> torch.dtype:
    """A CPU's 16-bit matmuls are several times slower than its fp32 ones."""
    return torch.promote_types(x.dtype, torch.float32) if x.is_cpu else x.dtype


def linear(x: Tensor, weight: Packed, bias: Tensor | None = None) -> Tensor:
    """x [..., k] times the transposed weight, plus bias."""
    out = x.new_empty(*x.shape[:-1], weight.n)
    x = x.to(_working_dtype(x))
    for rows, tile in weight.tiles():
        out[..., rows] = F.linear(x, tile.read(x.dtype), None if bias is None else bias[rows].to(x.dtype))
    return out


def linear_transposed(
    y: Tensor,
    weight: Packed,
    dtype: torch.dtype | None = None,
    read: Callable[[Packed, torch.dtype], Tensor] = Packed.read,
) -> Tensor:
    """y [..., n] times the weight itself: the gradient of `linear`'s input. `dtype` is that of the products."""
    narrow, wide = y.to(dtype or _working_dtype(y)), torch.promote_types(y.dtype, torch.float32)
    products = ((narrow[..., rows] @ read(tile, narrow.dtype)).to(wide) for rows, tile in weight.tiles(times=2))
    return reduce(Tensor.add_, products).to(y.dtype)


def experts(x: Tensor, weight: Packed, ids: Tensor, linear: Callable[[Tensor, Packed], Tensor] = linear) -> Tensor:
    """Row i of the result is a row of x times expert ids[i]. Each row of x serves len(ids) / len(x) ids in turn."""
    return by_expert(x, ids, weight.n, lambda rows, index: linear(rows, weight.expert(index)))


def by_expert(x: Tensor, ids: Tensor, n: int, multiply: Callable[[Tensor, int], Tensor]) -> Tensor:
    out, (indices, counts) = x.new_empty(len(ids), n), ids.unique(return_counts=True)
    for index, chosen in zip(indices.tolist(), ids.argsort(stable=True).split(counts.tolist()), strict=True):
        out[chosen] = multiply(x[chosen // (len(ids) // len(x))], index)
    return out
