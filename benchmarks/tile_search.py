"""Finds the fastest tiles for this card, and prints them as a table of triton_kernels/tiles.toml.

    python -m benchmarks.tile_search [--dtype float32] [--log times.json]

It needs no network. Every candidate is checked against the reference before it is timed.
"""

import argparse
import itertools
import json
import math
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import astuple
from pathlib import Path

import torch
from lowvram.triton_kernels import launch, matmul, tiles
from lowvram.triton_kernels.inspection import resources
from lowvram.triton_kernels.tiles import Tile

from benchmarks.gpu_timing import cold_copies, microseconds
from lowvram.weights import reference
from lowvram.weights.formats import FORMATS
from lowvram.weights.packed import pack

# For each limit on channels, the (n, k) that stand for it.
SHAPES = {
    1024: [(1024, 4096)],
    2048: [(2048, 2048), (2048, 8192)],
    4096: [(4096, 4096), (4096, 14336)],
    8192: [(6144, 4096), (8192, 8192)],
    16384: [(14336, 4096)],
    math.inf: [(28672, 4096)],
}
OLDER_ROWS, ROWS = (1, 2, 4, 8, 16, 32, 64, 256), (1, 8, 16, 32, 64, 128, 256, 512, 1024)


def candidates(table: str) -> list[Tile]:
    sizes = itertools.product(("gemv", "dp4a"), (1, 2, 4, 8), (16, 32, 64), (4, 8))
    plain = [
        Tile(kernel, rows, channels, 4096 * warps // channels, warps, 1) for kernel, rows, channels, warps in sizes
    ]
    if int(table.removeprefix("sm_")) < 80:
        return [tile for tile in plain if tile.kernel == "dp4a" or tile.rows < 8]
    sizes = itertools.product((8, 16, 32), (16, 32, 64), (2, 4, 8, 16))
    found = [Tile("few_rows", rows, channels, 128 * warps, warps, 1) for rows, channels, warps in sizes]
    for rows, channels, depth, stages in itertools.product((32, 64, 128, 256), (64, 128), (64, 128), (3, 4)):
        found += [Tile("gemm", rows, channels, depth, warps, stages) for warps in {4, channels // 16}]
    return found + [tile for tile in plain if tile.rows == 1]


def suits(tile: Tile | None, rows: int) -> bool:
    """Leaves out tiles that would be mostly empty, or would unpack each weight many times."""
    return tile is None or (tile.rows <= max(rows, 8 if tile.kernel == "few_rows" else 1) <= 32 * tile.rows)


def usable(tile: Tile, dtype: torch.dtype, format: str, capability: int, shared_bytes: int) -> bool:
    """Compiles into Triton's cache, and says whether the result fits the card without spilling."""
    used = resources(launch.matmul_build(tile, dtype, format, 64).compile(capability))
    return used.spilled_bytes == 0 and used.shared_bytes <= shared_bytes


def time_tiles(choices: list[Tile | None], dtype: torch.dtype, format: str, n: int, k: int, row_counts: tuple) -> dict:
    """Microseconds by (rows, tile). None stands for cuBLAS on unpacked weights."""
    weights = cold_copies(pack(torch.randn(n, k, device="cuda"), FORMATS[format]))
    times = {}
    for rows in row_counts:
        x, y = torch.randn(rows, k, device="cuda").to(dtype), torch.empty(rows, n, device="cuda", dtype=dtype)
        expected = reference.linear(x.float(), weights[0])
        for tile in (tile for tile in choices if suits(tile, rows)):

            def call(weight, tile=tile, x=x, y=y):
                return matmul.linear(x, weight, tile=tile) if tile else matmul.linear_unpacked(x, weight, None, y)

            if not (call(weights[0]) - expected).norm() < 0.02 * expected.norm():
                print(f"WRONG: {tile} at {format}, {rows} x {n} x {k}", file=sys.stderr)
                continue
            times[rows, tile] = microseconds(call, weights if rows <= 64 else weights[:8], replays=3)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="float16", choices=["float16", "bfloat16", "float32"])
    parser.add_argument("--log", type=Path, help="a JSON file for every time measured")
    options = parser.parse_args()
    dtype, device = getattr(torch, options.dtype), torch.device("cuda", 0)
    capability = launch.capability(device)
    table = tiles.table_name(capability, dtype)
    row_counts = OLDER_ROWS if int(table.removeprefix("sm_")) < 80 else ROWS
    shared_bytes = torch.cuda.get_device_properties(device).shared_memory_per_block_optin

    with ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("spawn")) as pool:
        jobs = {
            (format, tile): pool.submit(usable, tile, dtype, format, capability, shared_bytes)
            for format in ("int4", "int8")
            for tile in candidates(table)
        }
    log = []
    print(f"[{table}]  # {torch.cuda.get_device_name(device)}")
    for format in ("int4", "int8"):
        choices = [None, *(tile for tile in candidates(table) if jobs[format, tile].result())]
        times = {
            shape: time_tiles(choices, dtype, format, *shape, row_counts) for shape in itertools.chain(*SHAPES.values())
        }
        for shape, timed in times.items():
            log += [[format, *shape, rows, tile and astuple(tile), time] for (rows, tile), time in timed.items()]
        print(f"{format} = [")
        for rows, (limit, shapes) in itertools.product(row_counts, SHAPES.items()):
            timed = [tile for tile in choices if all((rows, tile) in times[shape] for shape in shapes)]
            best = min(timed, key=lambda tile: math.prod(times[shape][rows, tile] for shape in shapes))
            print(f"    [{rows}, {limit}, {json.dumps(astuple(best))[1:-1]}]," if best else f"    [{rows}, {limit}],")
        print("]")
    if options.log:
        options.log.write_text(json.dumps(log))


if __name__ == "__main__":
    main()
