"""Rounding activations to integers, 64 at a time. A scale never spans rows, so no row's result depends on another.

Each span of 64 becomes one record: its integers, then its fp32 scale, then what int4 needs besides. int5 and int6
read the records of int4.

    for int4    64 x int8 | scale | the sums of its two groups, 2 x int16 | each group's starting value, 2 x int32
                | for `units.py`, the codes' offset times the sum: taken from the low half, in the high, 2 x int32
    for int8    64 x int16, each four in the order 0, 2, 1, 3 | scale

With VNNI, int5's scale also keeps each group's magnitudes to a sum of 2047, so that its products fit 16 bits as int4's
do. That makes the rounding coarser only where a group's mean magnitude is over half of its span's peak.

int8 weights get 16 bits because 8-bit activations would lose three times as much as the weights themselves do.
"""

from llvmlite import ir

from lowvram.cpu_kernels.vectors import F32, I8, I16, I32, ROUNDER, Vectors, constant

SPAN = 64
SCALE_AT = {4: 64, 8: 128}
SUMS_AT, STARTS_AT, PAIRED_STARTS_AT = 68, 72, 80
RECORD_BYTES = {4: 88, 8: 132}

_SMALLEST_PEAK = 0x08000000  # the bits of 4e-34, above which the inverse of a scale is finite


def _mean_bounds(v: Vectors, magnitudes: ir.Value) -> list[ir.Value]:
    """For each group, the bits of the peak at which its mean magnitude is 63. Rounding adds at most a half."""
    b, floats = v.builder, ir.VectorType(F32, SPAN)
    sums = b.fmul(b.bitcast(magnitudes, floats), constant(floats, 127 / 63 / 32))
    while (half := sums.type.count // 4) > 0:
        low = [*range(half), *range(2 * half, 3 * half)]
        sums = b.fadd(v.take(sums, low), v.take(sums, [lane + half for lane in low]))
    return [b.bitcast(b.extract_element(sums, I32(group)), I32) for group in range(2)]


def emit_record(v: Vectors, bits: int, source: ir.Value, record: ir.Value) -> None:
    b, floats, ints = v.builder, ir.VectorType(F32, SPAN), ir.VectorType(I32, SPAN)
    x = v.load(source, 0, floats)
    # As integers, magnitudes keep their order, and NaN is the largest: it reaches the scale, and so the result.
    magnitudes = v.mask(b.bitcast(x, ints), 0x7FFFFFFF)
    peak = v.call(f"llvm.vector.reduce.smax.v{SPAN}i32", I32, magnitudes)
    for bound in _mean_bounds(v, magnitudes) if bits == 5 and v.wide_nibble_sums else ():
        peak = v.call("llvm.smax.i32", I32, peak, bound)
    peak = b.bitcast(v.call("llvm.smax.i32", I32, peak, I32(_SMALLEST_PEAK)), F32)
    top = F32(32767 if bits == 8 else 127)
    v.store(b.fdiv(peak, top), record, SCALE_AT[8 if bits == 8 else 4])
    rounded = b.bitcast(b.fadd(b.fmul(x, v.splat(b.fdiv(top, peak), SPAN)), constant(floats, ROUNDER)), ints)
    shorts = b.trunc(rounded, ir.VectorType(I16, SPAN))
    if bits == 8:
        v.store(v.take(shorts, [four + k for four in range(0, SPAN, 4) for k in (0, 2, 1, 3)]), record, 0)
        return
    v.store(b.trunc(shorts, ir.VectorType(I8, SPAN)), record, 0)
    for group in range(2):
        total = v.call("llvm.vector.reduce.add.v32i16", I16, v.take(shorts, list(range(32 * group, 32 * group + 32))))
        v.store(total, record, SUMS_AT + 2 * group)
        # Codes are stored plus 8, so a dot product starts from -8 times the sum, in one lane or shared by its halves.
        if v.wide_nibble_sums:
            start = b.mul(b.sext(total, I32), I32(-8))
            v.store(b.mul(start, I32(-0xFFFF << bits - 4)), record, PAIRED_STARTS_AT + 4 * group)
        else:
            start = b.mul(b.zext(b.mul(total, I16(-4)), I32), I32(0x10001))
        v.store(start, record, STARTS_AT + 4 * group)
