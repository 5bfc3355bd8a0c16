"""Which kernel and tile serve a matmul. They come from fixed tables, so nothing is tuned at run time."""

import tomllib
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

TABLES = Path(__file__).with_name("tiles.toml")


@dataclass(frozen=True)
class Tile:
    kernel: str  # "gemv", "dp4a", "few_rows" or "gemm"
    rows: int
    channels: int
    depth: int  # k in one step of the loop
    warps: int
    stages: int


@dataclass(frozen=True)
class Entry:
    most_rows: float
    most_channels: float
    tile: Tile | None


@cache
def _tables() -> dict[str, Any]:
    return tomllib.loads(TABLES.read_text())


def table_name(capability: int, dtype: torch.dtype) -> str:
    """The latest generation's that is not after the card's. float32 never gets tensor cores, so it takes the first."""
    generations = sorted(int(name.removeprefix("sm_")) for name in _tables())
    older = [one for one in generations if one <= capability and dtype != torch.float32]
    return f"sm_{max(older, default=generations[0])}"


@cache
def entries(table: str, format: str) -> tuple[Entry, ...]:
    """The other formats take int4's tiles."""
    lines = _tables()[table]["int8" if format == "int8" else "int4"]
    return tuple(Entry(rows, channels, Tile(*tile) if tile else None) for rows, channels, *tile in lines)


def choose(table: str, format: str, rows: int, channels: int, k: int) -> Tile | None:
    """The tile of the first entry that admits the sizes. None means that cuBLAS on unpacked weights is faster."""
    for entry in entries(table, format):
        if rows <= entry.most_rows and channels <= entry.most_channels:
            return entry.tile and _without_idle_warps(entry.tile, k)
    return None


def _without_idle_warps(tile: Tile, k: int) -> Tile:
    """In the kernels whose warps share out k, a short k leaves some with nothing."""
    while tile.kernel != "gemm" and tile.warps > 2 and tile.depth >= 2 * k:
        tile = replace(tile, depth=tile.depth // 2, warps=tile.warps // 2)
    return tile
