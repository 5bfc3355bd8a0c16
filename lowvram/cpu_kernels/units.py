"""A group's scale and centre as 16-bit multiples of one unit, which is a whole fraction of its channel's step a.

Scales stay exact. Multiplies set the pace, and so a span needs only one in floats. Where a group's dot product fits the
low half of its lane, the high half carries the sum of the activations times the codes' offset (less one, if the low
half is negative). One multiply then applies both scale and centre: they are paired.
"""

from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from lowvram.cpu_kernels.vectors import I8, ROUNDER, WORDS, Vectors, constant


class Units(NamedTuple):
    v: Vectors
    # Of [3, 64]: a channel's units in a step a (or, if paired, both counts), those in a step b, and the size of one.
    address: ir.Value

    def from_channel(self, channel: ir.Value) -> "Units":
        return Units(self.v, self.v.advance(self.address, channel, 4))

    def scale_and_centre(self, entries: ir.Value, channel: int) -> tuple[ir.Value, ir.Value]:
        """In the low 16 bits of each lane."""
        v, b = self.v, self.v.builder
        per_a, per_b = v.load(self.address, 4 * channel, v.ints), v.load(self.address, WORDS + 4 * channel, v.floats)
        s, m = v.split_entries(entries)
        centre = b.bitcast(v.fma(b.sitofp(m, v.floats), per_b, constant(v.floats, ROUNDER)), v.ints)
        return v.add_short_products(None, s, per_a), centre

    def paired(self, entries: ir.Value, channel: int) -> ir.Value:
        """Both at once, from the address of the entries. Each byte is times 128, and each count of units times 256."""
        v, b = self.v, self.v.builder
        stored = b.sext(v.load(entries, 2 * channel, ir.VectorType(I8, v.shorts.count)), v.shorts)
        moved = b.bitcast(v.mask(b.bitcast(v.left(stored, 7), v.ints), ~0x8000), v.shorts)  # a scale has no sign
        counts = v.load(self.address, 4 * channel, v.shorts)
        return b.bitcast(v.scale_shorts(moved, counts), v.ints)

    def write(self, totals: ir.Value, out: ir.Value) -> None:
        """One row's 64 results."""
        v = self.v
        for offset in range(0, WORDS, 4 * v.isa.lanes):
            size = v.load(self.address, 2 * WORDS + offset, v.floats)
            v.store(v.builder.fmul(v.load(totals, offset, v.floats), size), out, offset)


def units_of(v: Vectors, steps: ir.Value, bits: int, paired: bool) -> tuple[Units, ir.Value]:
    """Also whether all 64 channels have a whole unit.

    Those of a nearly constant row do not: its centres are thousands of times its scales.
    """
    b, address, suits = v.builder, v.room(3 * WORDS), cgutils.true_bit
    for offset in range(0, WORDS, 4 * v.isa.lanes):
        a = v.load(steps, offset, v.floats)
        ratio = b.fdiv(v.load(steps, WORDS + offset, v.floats), a)
        ratio = b.fmul(ratio, constant(v.floats, 2.0 ** (1 - bits))) if paired else ratio
        # The largest centre, in steps a. Either form keeps a span's sum within 32 bits.
        terms = (256.0, 1000.0) if paired else (128.0, 256.0 * 2 ** (bits - 1))
        largest = v.fma(ratio, *(constant(v.floats, term) for term in terms))
        whole = b.fptosi(b.fdiv(constant(v.floats, 32767.0), largest), v.ints)
        count = b.sitofp(whole, v.floats)
        per_b = b.fmul(count, ratio)
        if paired:
            rounded = v.fma(per_b, constant(v.floats, 256.0), constant(v.floats, ROUNDER))
            whole = v.pair(v.left(whole, 8), b.bitcast(rounded, v.ints))
        for line, value in enumerate((whole, per_b, b.fdiv(a, count))):
            v.store(value, address, line * WORDS + offset)
        fits = b.fcmp_ordered("<=", largest, constant(v.floats, 32767.0))
        suits = b.and_(suits, v.call(f"llvm.vector.reduce.and.v{v.isa.lanes}i1", suits.type, fits))
    return Units(v, address), suits
