"""A prompt's rows times one block below 8 bits, with VNNI: 64 inputs take 16 multiplies, and hardly any for scales.

Inputs are taken in chunks of 8 spans, or of 4, 2 or 1 at a row's end. In each, activations and weights go through the
same Hadamard transform, which keeps their product and evens out their sizes. One scale then serves a whole chunk of
int8 values. The transform mixes over all bits of an input's index but the second, which picks the half of a lane.
Inputs that stand out of their row are kept apart, and multiplied exactly. `rotated_rows.py` writes a row:

    for each chunk, from 72 bytes a span on    fp32 scale | -128 times the sum, int32 | int8 values
    from 72 bytes a span of the row on         the count of outliers, int32 | for each: its index, int32; fp32 value
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product

from llvmlite import ir
from numba.core import cgutils

from lowvram.cpu_kernels.panel import MOST_ROWS, ReadAhead
from lowvram.cpu_kernels.tile import ENTRIES, LINE, Operands, Strip, Tile
from lowvram.cpu_kernels.vectors import F32, I8, I32, I64, ROUNDER, WORDS, Vectors, constant
from lowvram.weights.constants import MXFP4_CODES

LEAST_ROWS = 128  # enough to repay rotating the weights
ROWS_AT_ONCE = 8  # rows past the last are read, and their results dropped
CHUNK = 8  # spans
HEADER, SPAN_BYTES = 8, 72
NEGATED = 0x7888  # a bit for each group of a chunk. These signs spread a common offset evenly over the results

_ROWS_AHEAD = 12  # whose results' lines are asked for
_GAIN = 64  # of a code, in 16 bits
_BOUND = 2040.0  # for the sum of a chunk's groups' peaks, of which a result holds at most 16 each


def rotates(v: Vectors, rows: ir.Value, spans: ir.Value) -> ir.Value:
    b = v.builder
    worth = b.and_(b.icmp_signed(">=", rows, I64(LEAST_ROWS)), b.icmp_signed(">=", spans, I64(CHUNK)))
    return worth if v.wide_nibble_sums else cgutils.false_bit


def next_chunk(v: Vectors, left: ir.Value) -> ir.Value:
    """Its spans, where so many are left."""
    most = v.call("llvm.smin.i64", I64, left, I64(CHUNK))
    return v.builder.shl(I64(1), v.builder.sub(I64(63), v.builder.ctlz(most, cgutils.false_bit)))


def _hadamard(b: ir.IRBuilder, values: Sequence[ir.Value]) -> list[ir.Value]:
    if len(values) == 1:
        return list(values)
    low, high = _hadamard(b, values[: len(values) // 2]), _hadamard(b, values[len(values) // 2 :])
    return [*map(b.add, low, high), *map(b.sub, low, high)]


@dataclass(frozen=True)
class Rotated(Tile):
    @property
    def channels(self) -> range:
        return range(0, 32, 16)

    def emit_for(self, rows: ir.Value, at: Operands) -> None:
        v, b, stored = self.v, self.v.builder, 2 * self.stored_bits * WORDS
        panel, wide, factors = v.room(CHUNK * 32 * LINE), v.room(CHUNK * 32 * LINE), v.room(2 * LINE)
        totals, passes = v.room(MOST_ROWS * WORDS), b.sdiv(b.add(rows, I64(self.rows - 1)), I64(self.rows))
        v.clear(totals, b.mul(passes, I64(self.rows * WORDS)))
        row_bytes, following = b.mul(at.spans, I64(self.record_bytes)), cgutils.alloca_once(b, I64)
        b.store(I64(0), following)
        with cgutils.for_range(b, at.spans) as first, b.if_then(b.icmp_signed("==", first.index, b.load(following))):
            spans = next_chunk(v, b.sub(at.spans, first.index))
            b.store(b.add(first.index, spans), following)
            codes, scales = v.advance(at.codes, first.index, stored), v.advance(at.scales, first.index, 2 * ENTRIES)
            ahead = ReadAhead.of(v, v.advance(codes, spans, stored), stored // 2, passes)
            with cgutils.for_range_slice(b, I64(0), I64(64), I64(32)) as (half, _):
                with cgutils.for_range(b, I64(2)) as register:
                    channel = v.advance(half, register.index, 16)
                    strip = Strip(v.advance(codes, channel, 4), v.advance(scales, channel, 2), wide, [], {})
                    unit = self._mix_within_groups(strip, v.advance(at.steps, channel, 4), spans)
                    peak = self._mix_groups(wide, spans)
                    step = self._round(wide, peak, spans, v.advance(panel, register.index, LINE))
                    v.store(b.fdiv(step, unit), v.advance(factors, register.index, LINE), 0)
                with cgutils.for_range_slice(b, I64(0), rows, I64(self.rows)) as (row, _):
                    record = v.advance(b.add(at.records, b.mul(row, row_bytes)), first.index, SPAN_BYTES)
                    records = [v.advance(record, row_bytes, index) for index in range(2 * self.rows)]
                    target = v.advance(v.advance(totals, row, WORDS), half, 4)
                    self._multiply(panel, factors, spans, records, target, ahead)
        with cgutils.for_range(b, rows) as row:
            outliers = v.advance(b.add(at.records, b.mul(row.index, row_bytes)), at.spans, SPAN_BYTES)
            later = v.call("llvm.smin.i64", I64, b.add(row.index, I64(_ROWS_AHEAD)), b.sub(rows, I64(1)))
            for offset in range(0, WORDS, LINE):
                v.prefetch(self._destination(at, later), offset, "far")
            self._finish(at, v.advance(totals, row.index, WORDS), outliers, self._destination(at, row.index))

    def _scale_and_centre(self, scales: ir.Value, group: ir.Value, channel: int = 0) -> tuple[ir.Value, ir.Value]:
        """s and m, as floats."""
        v = self.v
        entries = self._entries(Strip(None, v.advance(scales, group, ENTRIES), None, [], {}), 0, channel)
        s, m = v.split_entries(entries)
        return v.builder.sitofp(s, v.floats), v.builder.sitofp(m, v.floats)

    def _in_both_halves(self, x: ir.Value, factor: ir.Value) -> ir.Value:
        """Their product, rounded."""
        v = self.v
        whole = v.builder.bitcast(v.fma(x, factor, constant(v.floats, ROUNDER)), v.ints)
        return v.builder.bitcast(v.pair(whole, whole), v.shorts)

    def _mix_within_groups(self, at: Strip, steps: ir.Value, spans: ir.Value) -> ir.Value:
        """Into `at.totals`, in 16 bits. Gives how many units a step a has: so few that no later sum overflows."""
        v, b, half = self.v, self.v.builder, 2 ** (self.bits - 1)
        ratio, groups = b.fdiv(v.load(steps, WORDS, v.floats), v.load(steps, 0, v.floats)), b.add(spans, spans)
        peaks, widest = cgutils.alloca_once(b, v.floats), cgutils.alloca_once(b, v.floats)
        b.store(constant(v.floats, 0.0), peaks)
        b.store(constant(v.floats, 1.0), widest)
        with cgutils.for_range(b, groups) as group:
            v.prefetch(v.advance(at.scales, b.add(group.index, groups), ENTRIES), 0, "far")
            s, m = self._scale_and_centre(at.scales, group.index)
            centre = v.call("llvm.fabs.v16f32", v.floats, m)
            b.store(v.fma(s, constant(v.floats, half), v.fma(centre, ratio, b.load(peaks))), peaks)
            b.store(v.larger(s, b.load(widest)), widest)
        least = b.fmul(b.load(widest), constant(v.floats, 2048 / _GAIN))  # which keeps a scale within 16 bits
        unit = b.fdiv(constant(v.floats, _BOUND), v.larger(b.load(peaks), least))
        with cgutils.for_range(b, groups) as group:
            negated = b.trunc(b.lshr(I64(NEGATED), group.index), ir.IntType(1))
            signed = b.select(negated, b.fneg(unit), unit)
            s, m = self._scale_and_centre(at.scales, group.index)
            scale = self._in_both_halves(s, b.fmul(signed, constant(v.floats, 2**15 / _GAIN)))
            centre = self._in_both_halves(b.fmul(m, ratio), b.fmul(signed, constant(v.floats, 16.0)))
            own = at._replace(codes=v.advance(at.codes, group.index, self.stored_bits * WORDS))
            codes = [b.bitcast(one, v.bytes) for index in range(4) for one in self._codes(own, 0, index, 0)]
            for second, sign in enumerate((1, -1)):
                gains = ir.Constant(v.bytes, [I8(_GAIN), I8(sign * _GAIN)] * 32)
                mixed = _hadamard(b, [v.call("llvm.x86.avx512.pmaddubs.w.512", v.shorts, c, gains) for c in codes])
                for word, values in enumerate(mixed):
                    whole = second == word == 0  # the sum of all 16, which alone has the offset and the centre
                    values = b.add(values, constant(v.shorts, -16 * half * _GAIN)) if whole else values
                    values = b.add(v.scale_shorts(values, scale), centre if whole else constant(v.shorts, 0))
                    v.store(values, v.advance(at.totals, group.index, 16 * LINE), (2 * word + second) * LINE)
        return unit

    def _mix_groups(self, wide: ir.Value, spans: ir.Value) -> ir.Value:
        """In place. Gives each channel's peak."""
        v, b = self.v, self.v.builder
        peak = cgutils.alloca_once(b, v.shorts)
        b.store(constant(v.shorts, 128), peak)
        for size in (2**power for power in range(CHUNK.bit_length())):
            with b.if_then(b.icmp_signed("==", spans, I64(size))), cgutils.for_range(b, I64(16)) as place:
                first, offsets = v.advance(wide, place.index, LINE), range(0, 32 * size * LINE, 16 * LINE)
                mixed = _hadamard(b, [v.load(first, offset, v.shorts) for offset in offsets])
                for offset, values in zip(offsets, mixed, strict=True):
                    v.store(values, first, offset)
                sizes = [v.call("llvm.abs.v32i16", v.shorts, values, cgutils.false_bit) for values in mixed]
                b.store(reduce(v.larger, sizes, b.load(peak)), peak)
        return b.sitofp(v.larger(*v.halves(b.load(peak), v.ints)), v.floats)

    def _round(self, wide: ir.Value, peak: ir.Value, spans: ir.Value, panel: ir.Value) -> ir.Value:
        """To bytes, plus 128. Gives the size of their step."""
        v, b = self.v, self.v.builder
        shrink = b.fptosi(b.fdiv(constant(v.floats, 127.0 * 2**15), peak), v.ints)
        both = b.bitcast(v.pair(shrink, shrink), v.shorts)
        with cgutils.for_range(b, b.mul(spans, I64(16))) as word:
            pair = v.advance(wide, word.index, 2 * LINE)
            low, high = (v.scale_shorts(v.load(pair, offset, v.shorts), both) for offset in (0, LINE))
            packed = b.xor(b.or_(v.mask(low, 255), v.left(high, 8)), constant(v.shorts, 0x8080 - 2**16))
            v.store(packed, v.advance(panel, word.index, 2 * LINE), 0)
        return b.fdiv(constant(v.floats, 2.0**15), b.sitofp(shrink, v.floats))

    def _multiply(
        self, panel: ir.Value, factors: ir.Value, spans: ir.Value, records: list[ir.Value], totals: ir.Value,
        ahead: ReadAhead,
    ) -> None:  # fmt: skip
        """Adds to the totals of the first half of the records. The others come next."""
        v, b = self.v, self.v.builder
        dots = {cell: cgutils.alloca_once(b, v.ints) for cell in product(range(self.rows), self.channels)}
        for (row, channel), dot in dots.items():
            b.store(v.broadcast(records[row], 4), dot)
            v.prefetch(totals, row * WORDS + 4 * channel, "near")
        for later in records[self.rows :]:
            v.prefetch(v.advance(later, spans, 64), HEADER - 1, "near")
        with cgutils.for_range(b, spans) as span:
            here, rows = v.advance(panel, span.index, 32 * LINE), [v.advance(one, span.index, 64) for one in records]
            for later in rows[self.rows :]:
                v.prefetch(later, 0, "near")
            ahead.ask()
            for word in range(16):
                codes = {channel: v.load(here, 2 * word * LINE + 4 * channel, v.ints) for channel in self.channels}
                for (row, channel), dot in dots.items():
                    x = v.broadcast(rows[row], HEADER + 4 * word)
                    b.store(v.add_nibble_products(b.load(dot), codes[channel], x), dot)
        for (row, channel), dot in dots.items():
            factor = b.fmul(v.load(factors, 4 * channel, v.floats), v.broadcast(records[row], 0, F32))
            self._accumulate(Strip(None, None, totals, [], {}), 0, row, channel, b.load(dot), factor)

    @property
    def _totals(self) -> int:
        return 1

    def _finish(self, at: Operands, totals: ir.Value, outliers: ir.Value, out: ir.Value) -> None:
        """One row's results: its totals, which are in steps a, and its outliers' products."""
        v, b = self.v, self.v.builder
        sums = {channel: cgutils.alloca_once(b, v.floats) for channel in range(0, 64, 16)}
        for channel, total in sums.items():
            b.store(b.fmul(*(v.load(one, 4 * channel, v.floats) for one in (totals, at.steps))), total)
        with cgutils.for_range(b, b.sext(v.load(outliers, 0, I32), I64)) as outlier:
            entry = v.advance(outliers, outlier.index, 8)
            k, x = b.sext(v.load(entry, 4, I32), I64), v.broadcast(entry, 8, F32)
            for channel, total in sums.items():
                b.store(v.fma(self._weights(at, k, channel), x, b.load(total)), total)
        for channel, total in sums.items():
            v.store(b.load(total), out, 4 * channel)

    def _weights(self, at: Operands, k: ir.Value, channel: int) -> ir.Value:
        """Of one input."""
        v, b = self.v, self.v.builder
        group, word = b.lshr(k, I64(5)), b.and_(b.lshr(k, I64(3)), I64(3))
        words = v.advance(at.codes, group, self.stored_bits * WORDS)
        shift = v.advance(b.and_(k, I64(4)), b.and_(k, I64(3)), 8)
        code = v.mask(
            b.lshr(v.load(v.advance(words, word, WORDS), 4 * channel, v.ints), v.splat(b.trunc(shift, I32))), 15
        )
        for bit in range(4, self.stored_bits):
            plane = b.lshr(v.load(words, bit * WORDS + 4 * channel, v.ints), v.splat(b.trunc(b.add(shift, word), I32)))
            code = b.or_(code, v.left(v.mask(plane, 1), bit))
        code = v.mask(v.look_up(MXFP4_CODES, code), 255) if self.table else code
        code = b.sitofp(b.sub(code, constant(v.ints, 2 ** (self.bits - 1))), v.floats)
        s, m = self._scale_and_centre(at.scales, group, channel)
        step_a, step_b = (v.load(at.steps, offset + 4 * channel, v.floats) for offset in (0, WORDS))
        return v.fma(b.fmul(code, s), step_a, b.fmul(m, step_b))
