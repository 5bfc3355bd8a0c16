"""Each format's tiles as a C function of its own, so that only the formats in use are compiled.

Each takes the address of its integers: the rows, and the fields of `tile.Operands`.
"""

from lowvram.cpu_kernels.intrinsics import tiles

_int4, _int5, _int6, _int8 = (tiles(bits) for bits in (4, 5, 6, 8))
_mxfp4 = tiles(5, table=True)


def int4(address: int) -> None:
    _int4((address,))


def int5(address: int) -> None:
    _int5((address,))


def int6(address: int) -> None:
    _int6((address,))


def int8(address: int) -> None:
    _int8((address,))


def mxfp4(address: int) -> None:
    _mxfp4((address,))
