"""Each format's tiles as a C function of its own, so that only the formats in use are compiled.

Each takes the address of its integers: the rows, and the fields of `tile.Operands`.
"""

from lowvram.cpu_kernels.intrinsics import tiles
from lowvram.cpu_kernels.jobs import DONE

_int4, _int5, _int6, _int8 = (tiles(bits) for bits in (4, 5, 6, 8))
_mxfp4 = tiles(5, table=True)


def int4(address: int) -> int:
    _int4((address,))
    return DONE


def int5(address: int) -> int:
    _int5((address,))
    return DONE


def int6(address: int) -> int:
    _int6((address,))
    return DONE


def int8(address: int) -> int:
    _int8((address,))
    return DONE


def mxfp4(address: int) -> int:
    _mxfp4((address,))
    return DONE
