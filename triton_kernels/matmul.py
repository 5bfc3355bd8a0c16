"""Multiplying by packed weights: prepares the tensors, picks a tile and launches."""

from collections.abc import Callable
from functools import lru_cache
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from . import layout, tiles
from .dp4a import record_words
from .launch import (
    DEQUANTIZE_DEPTH,
    INTERPRETED,
    ROUNDED_RUNS,
    capability,
    dequantize_build,
    launcher,
    matmul_build,
    rounding_build,
)
from .tiles import Tile

# The most weights that are unpacked at one time for cuBLAS: 64 MiB in 16 bits.
UNPACKED_WEIGHTS = 2**25


class Weight(Protocol):
    """n channels of k inputs in the layout of `layout.py`. The tensors are contiguous."""

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]: ...
    @property
    def format_name(self) -> str: ...
    @property
    def n(self) -> int: ...


def _blocks(size: int, block: int) -> int:
    return -(-size // block)


def _prepared(x: Tensor) -> Tensor:
    """x [m, k] as the kernels read it: k padded to 64 with zeros, and each row dense and aligned."""
    if INTERPRETED and x.dtype == torch.bfloat16:  # the interpreter's bf16 arithmetic is wrong
        x = x.float()
    if x.shape[1] % 64:
        return F.pad(x, (0, -x.shape[1] % 64)).contiguous()
    row_stride, stride = x.stride()
    if stride != 1 or row_stride % 16 or row_stride >= 2**31 or x.data_ptr() % 16:
        return x.clone(memory_format=torch.contiguous_format)
    return x


def rounding(
    tile: Tile, device: torch.device, dtype: torch.dtype, format: str, m: int, k: int, gain: int = 0
) -> Callable[[Tensor, Tensor], Tensor]:
    """A function from m rows and a norm's weights to the records that dp4a reads. Other kernels read none."""
    if tile.kernel != "dp4a":
        return lambda x, _: x
    launch = launcher(rounding_build(dtype, format, gain), device, (m, _blocks(k, 32 * ROUNDED_RUNS)))
    words = m * k // 32 * record_words(int(format[-1]))

    def run(x: Tensor, gains: Tensor) -> Tensor:
        launch(x, gains, records := x.new_empty(words, dtype=torch.int32), k, x.stride(0))
        return records

    return run


@lru_cache(maxsize=4096)
def _dense(
    device: torch.device, dtype: torch.dtype, format: str, m: int, n: int, k: int, has_bias: bool, tile: Tile | None
) -> Callable[..., None] | None:
    tile = tile or tiles.choose(tiles.table_name(capability(device), dtype), format, m, n, k)
    if tile is None:
        return None
    grid = _blocks(m, tile.rows), _blocks(n, tile.channels)
    launch, rounded = (
        launcher(matmul_build(tile, dtype, format, n, has_bias), device, grid),
        rounding(tile, device, dtype, format, m, k),
    )
    return lambda x, *others: launch(x, rounded(x, x), *others)


def linear(x: Tensor, weight: Weight, bias: Tensor | None = None, tile: Tile | None = None) -> Tensor:
    """x [..., k] times the transposed weight, plus a contiguous bias of x's type. `tile` overrides the tables."""
    *batch, k = x.shape
    rows = _prepared(x.reshape(-1, k))
    (m, k), n, dtype = rows.shape, weight.n, rows.dtype
    y = rows.new_empty((*batch, n))
    if m:
        if bias is not None and bias.dtype != dtype:
            bias = bias.to(dtype)
        launch = _dense(x.device, dtype, weight.format_name, m, n, k, bias is not None, tile)
        if launch is None:
            linear_unpacked(rows, weight, bias, y.view(m, n))
        else:  # y stands in for the pointers that are not read
            launch(rows, *weight.tensors, y if bias is None else bias, y, y, y, m, n, k, rows.stride(0), 1)
    return y if dtype == x.dtype else y.to(x.dtype)


def linear_unpacked(x: Tensor, weight: Weight, bias: Tensor | None, y: Tensor) -> Tensor:
    """For many rows: unpacks a bounded slice of channels at a time, and leaves the product to cuBLAS."""
    k, blocks = x.shape[1], _blocks(weight.n, 64)
    step = _blocks(blocks, _blocks(blocks, max(1, UNPACKED_WEIGHTS // (64 * k))))  # slices of even size
    scratch = x.new_empty(k * step * 64)
    build = dequantize_build(x.dtype, weight.format_name)
    for first in range(0, blocks, step):
        width = min(step, blocks - first) * 64
        unpacked = scratch[: k * width].view(k, width)
        launch = launcher(build, x.device, (_blocks(k, DEQUANTIZE_DEPTH), width // 64))
        launch(*(part[first:] for part in weight.tensors), unpacked, width, k)
        channels = slice(first * 64, first * 64 + width)
        out = y[:, channels]
        if bias is None:
            torch.mm(x, unpacked[:, : out.shape[1]], out=out)
        else:
            torch.addmm(bias[channels], x, unpacked[:, : out.shape[1]], out=out)
    return y


@lru_cache(maxsize=4096)
def _routed(
    device: torch.device, dtype: torch.dtype, format: str, sources: int, m: int, n: int, k: int, count: int
) -> tuple[Callable[..., None], bool] | None:
    """The launcher for m rows over `count` experts, and whether it wants the rows grouped."""
    grouped = m > count  # with fewer, rows seldom share an expert, and sorting them costs more than it saves
    rows = _blocks(5 * m, 4 * count) if grouped else 1  # a busy expert has more than the mean
    tile = tiles.choose(tiles.table_name(capability(device), dtype), format, rows, n * min(m, count), k)
    if tile is None:
        return None
    routing = (layout.GROUPED if grouped else layout.ONE_BY_ONE).value
    grid = count + m // tile.rows if grouped else m, _blocks(n, tile.channels)
    launch = launcher(matmul_build(tile, dtype, format, n, False, routing, count), device, grid)
    rounded = rounding(tile, device, dtype, format, sources, k)
    return (lambda x, *others: launch(x, rounded(x, x), *others)), grouped


def experts(x: Tensor, weight: Weight, ids: Tensor) -> Tensor | None:
    """Row i of the result is a row of x times expert ids[i]; each row of x serves len(ids) / len(x) ids in turn.

    It is one kernel for all experts, and the host does not wait. None means that each expert has so many rows that
    `linear` on one after the other is faster.
    """
    rows = _prepared(x)
    m, n, k, count = len(ids), weight.n, rows.shape[1], len(weight.tensors[0])
    if not m:
        return x.new_empty(0, n)
    routed = _routed(x.device, rows.dtype, weight.format_name, len(x), m, n, k, count)
    if routed is None:
        return None
    launch, grouped = routed
    route = ends = ids.long().contiguous()
    if grouped:
        ordered, route = route.sort(stable=True)
        ends = torch.searchsorted(ordered, torch.arange(count, device=x.device), right=True, out_int32=True)
    y = rows.new_empty(m, n)
    launch(rows, *weight.tensors, y, y, route, ends, m, n, k, rows.stride(0), m // len(x))
    return y.to(x.dtype)
