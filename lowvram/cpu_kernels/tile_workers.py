"""Each format's tiles as a C function of its own, so that only the formats in use are compiled.

Each takes the address of its integers: the rows, and the fields of `tile.Operands`.
"""

from collections.abc import Callable

from lowvram.cpu_kernels.intrinsics import tiles
from lowvram.cpu_kernels.jobs import DONE


def _worker(bits: int, table: bool = False) -> Callable[[int], int]:
    tile = tiles(bits, table)

    def work(address: int) -> int:
        tile((address,))
        return DONE

    return work


int4, int5, int6, int8 = map(_worker, (4, 5, 6, 8))
mxfp4 = _worker(5, table=True)
