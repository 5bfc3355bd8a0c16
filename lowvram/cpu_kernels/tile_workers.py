"""Each format's tiles as a C function of its own, so that only the formats in use are compiled."""

from lowvram.cpu_kernels.intrinsics import tiles

_int4, _int5, _int6, _int8 = (tiles(bits) for bits in (4, 5, 6, 8))
_mxfp4 = tiles(5, table=True)


def int4(rows: int, codes: int, scales: int, steps: int, records: int, spans: int, out: int, offsets: int) -> None:
    _int4((rows, codes, scales, steps, records, spans, out, offsets))


def int5(rows: int, codes: int, scales: int, steps: int, records: int, spans: int, out: int, offsets: int) -> None:
    _int5((rows, codes, scales, steps, records, spans, out, offsets))


def int6(rows: int, codes: int, scales: int, steps: int, records: int, spans: int, out: int, offsets: int) -> None:
    _int6((rows, codes, scales, steps, records, spans, out, offsets))


def int8(rows: int, codes: int, scales: int, steps: int, records: int, spans: int, out: int, offsets: int) -> None:
    _int8((rows, codes, scales, steps, records, spans, out, offsets))


def mxfp4(rows: int, codes: int, scales: int, steps: int, records: int, spans: int, out: int, offsets: int) -> None:
    _mxfp4((rows, codes, scales, steps, records, spans, out, offsets))
