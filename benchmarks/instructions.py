"""What the tables' kernels cost once compiled: instructions a weight, registers and load widths. It needs no card.

    python -m benchmarks.instructions [--cards 80 89] [--rows 1 8] [--formats int4]

To be bound by memory at int4, a kernel may take about 7 instructions a weight on an RTX 3090, and 3.5 on an H100.
Triton's disassembler starts at sm_75; older cards run that one's kernels.
"""

import argparse
import itertools

import torch
from lowvram.triton_kernels import launch, tiles
from lowvram.triton_kernels.inspection import inner_loop, resources
from rich.console import Console
from rich.table import Table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cards", type=int, nargs="*", default=[75, 86, 90])
    parser.add_argument("--rows", type=int, nargs="*", default=[1, 8])
    parser.add_argument("--formats", nargs="*", default=["int4"])
    options = parser.parse_args()
    table = Table("Card", "Format", "Rows", "Kernel", "Instructions a weight", "Registers", "Loads of 128 bits")
    for card, format, rows in itertools.product(options.cards, options.formats, options.rows):
        dtype = torch.bfloat16 if card >= 80 else torch.float16
        if tile := tiles.choose(tiles.table_name(card, dtype), format, rows, 14336, 4096):
            kernel = launch.fused_build(tile, dtype, format, (0, False, 0, True)).compile(card)
            loop, passes = inner_loop(kernel), -(-rows // tile.rows)
            cost, loads = (
                passes * len(loop) * 32 * tile.warps / (tile.channels * tile.depth),
                [one for one in loop if one.startswith("LDG")],
            )
            wide = f"{sum('128' in one for one in loads)} of {len(loads)}"
            table.add_row(
                f"sm_{card}", format, str(rows), tile.kernel, f"{cost:.1f}", str(resources(kernel).registers), wide
            )
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
