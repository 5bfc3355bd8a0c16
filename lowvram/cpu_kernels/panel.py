"""Many rows times one block below 8 bits. A few spans of it are unpacked to bytes, and serve all rows from the cache.

Multiplies set the pace, so a span takes as few as it can beside its 16 of codes. For that a group's scale and centre
become 16-bit multiples of one unit, which is a whole fraction of its channel's step a. Scales stay exact.

Where a group's dot product fits the low half of its lane, the high half carries the sum of the activations times the
codes' offset (less one, if the low half is negative), and one multiply applies both scale and centre.

A span of the panel holds, for each register of channels: 16 words of codes, each group's scale, and both centres.
"""

from dataclasses import dataclass

from llvmlite import ir
from numba.core import cgutils

from lowvram.cpu_kernels.activations import PAIRED_STARTS_AT, SCALE_AT, SUMS_AT
from lowvram.cpu_kernels.tile import ENTRIES, LINE, WORDS, Cells, Operands, Strip, Tile
from lowvram.cpu_kernels.vectors import F32, I64, ROUNDER, constant

LEAST_ROWS, MOST_ROWS = 20, 256  # enough to repay the unpacking; few enough that their records stay in the cache
ROWS_AT_ONCE = 4  # records past the last row are read, and their results dropped
SPANS = 8  # unpacked at once: 19 KiB with AVX-512
SCALES, CENTRES, ITEMS = 16, 18, 19


@dataclass(frozen=True)
class Panel(Tile):
    @property
    def channels(self) -> range:
        return range(0, 2 * self.v.isa.lanes, self.v.isa.lanes)

    @property
    def span_bytes(self) -> int:
        return ITEMS * self.channels.stop * 4

    def _item(self, item: int, channel: int) -> int:
        return (item * self.channels.stop + channel) * 4

    def units(self, at: Operands) -> tuple[ir.Value, ir.Value]:
        """The address of each channel's units in a step a, then in a step b. Also whether all have a whole unit.

        Those of a nearly constant row do not: its centres are thousands of times its scales.
        """
        v, b, units, suits = self.v, self.v.builder, self.v.room(2 * WORDS), cgutils.true_bit
        for offset in range(0, WORDS, 4 * v.isa.lanes):
            ratio = b.fdiv(*(v.load(at.steps, step + offset, v.floats) for step in (WORDS, 0)))
            ratio = b.fmul(ratio, constant(v.floats, 2.0 ** (1 - self.bits))) if self._short_sums else ratio
            # The largest centre, in steps a. Either form keeps a span's sum within 32 bits.
            terms = (256.0, 1000.0) if self._short_sums else (128.0, 256.0 * 2 ** (self.bits - 1))
            largest = v.fma(ratio, *(constant(v.floats, term) for term in terms))
            count = b.sitofp(b.fptosi(b.fdiv(constant(v.floats, 32767.0), largest), v.ints), v.floats)
            v.store(count, units, offset)
            v.store(b.fmul(count, ratio), units, WORDS + offset)
            fits = b.fcmp_ordered("<=", largest, constant(v.floats, 32767.0))
            suits = b.and_(suits, v.call(f"llvm.vector.reduce.and.v{v.isa.lanes}i1", suits.type, fits))
        return units, suits

    def emit_for(self, rows: ir.Value, at: Operands, units: ir.Value) -> None:
        v, b, width, stored = self.v, self.v.builder, self.channels.stop, 2 * self.stored_bits * WORDS
        panel, totals = v.room(SPANS * self.span_bytes), v.room(MOST_ROWS * WORDS)
        passes = b.sdiv(b.add(rows, I64(ROWS_AT_ONCE - 1)), I64(ROWS_AT_ONCE))
        v.clear(totals, b.mul(passes, I64(ROWS_AT_ONCE * WORDS)))
        # The next spans' codes are asked for at an even pace, so many bytes in each pass over a span.
        pace = b.sdiv(b.add(passes, I64(stored * width // 64 - 1)), passes)
        with cgutils.for_range_slice(b, I64(0), at.spans, I64(SPANS)) as (first, _):
            spans = v.call("llvm.smin.i64", I64, b.sub(at.spans, first), I64(SPANS))
            upcoming = cgutils.alloca_once_value(b, v.advance(at.codes, b.add(first, spans), stored))
            with cgutils.for_range_slice(b, I64(0), I64(64), I64(width)) as (channel, _):
                with cgutils.for_range(b, spans) as span:
                    index = b.add(first, span.index)
                    codes = v.advance(v.advance(at.codes, index, stored), channel, 4)
                    scales = v.advance(v.advance(at.scales, index, 2 * ENTRIES), channel, 2)
                    target = v.advance(panel, span.index, self.span_bytes)
                    self._unpack(Strip(codes, scales, target, [], {}), v.advance(units, channel, 4))
                with cgutils.for_range_slice(b, I64(0), rows, I64(ROWS_AT_ONCE)) as (row, _):
                    record = v.advance(at.records, b.add(b.mul(row, at.spans), first), self.record_bytes)
                    target = v.advance(v.advance(totals, row, WORDS), channel, 4)
                    self._multiply(panel, spans, record, at.spans, target, upcoming, pace)
        offsets = range(0, WORDS, 4 * v.isa.lanes)
        sizes = [b.fdiv(v.load(at.steps, offset, v.floats), v.load(units, offset, v.floats)) for offset in offsets]
        with cgutils.for_range(b, rows) as row:
            out = self._destination(at, row.index)
            for offset, size in zip(offsets, sizes, strict=True):
                v.store(b.fmul(v.load(v.advance(totals, row.index, WORDS), offset, v.floats), size), out, offset)

    def _unpack(self, at: Strip, units: ir.Value) -> None:
        """Into `at.totals`. A group's weights are so many units: scale * code + centre."""
        v, b = self.v, self.v.builder
        for channel in self.channels:
            (per_a, per_b), centres = (v.load(units, step + 4 * channel, v.floats) for step in (0, WORDS)), []
            for group in range(2):
                v.prefetch(at.scales, (2 * SPANS + group) * ENTRIES, "far")
                for index in range(4):
                    for nibble, codes in enumerate(self._codes(at, group, index, channel)):
                        v.store(codes, at.totals, self._item(8 * group + 2 * index + nibble, channel))
                entries = self._entries(at, group, channel)
                s = v.add_short_products(None, v.mask(entries, 255), b.fptosi(per_a, v.ints))
                m = b.sitofp(v.right(v.left(entries, 16), 24), v.floats)
                centre = b.bitcast(v.fma(m, per_b, constant(v.floats, ROUNDER)), v.ints)
                v.store(
                    v.pair(s, centre) if self._short_sums else v.as_scale(s),
                    at.totals,
                    self._item(SCALES + group, channel),
                )
                centres.append(b.sub(centre, v.left(s, self.bits - 1)))
            if not self._short_sums:
                v.store(v.pair(*centres), at.totals, self._item(CENTRES, channel))

    def _multiply(
        self, panel: ir.Value, spans: ir.Value, record: ir.Value, stride: ir.Value, totals: ir.Value,
        upcoming: ir.Value, pace: ir.Value,
    ) -> None:  # fmt: skip
        """Adds to the totals of a few rows."""
        v, b = self.v, self.v.builder
        cells = {(row, channel): row * WORDS + 4 * channel for row in range(ROWS_AT_ONCE) for channel in self.channels}
        sums = {cell: cgutils.alloca_once_value(b, v.load(totals, offset, v.floats)) for cell, offset in cells.items()}
        with cgutils.for_range(b, spans) as span:
            here, first = (
                v.advance(panel, span.index, self.span_bytes),
                v.advance(record, span.index, self.record_bytes),
            )
            records = [v.advance(first, stride, row * self.record_bytes) for row in range(2 * ROWS_AT_ONCE)]
            for later in records[ROWS_AT_ONCE:]:
                v.prefetch(later, 0, "near")
            asked = b.load(upcoming)
            b.store(b.add(asked, pace), upcoming)
            with cgutils.for_range_slice(b, asked, b.load(upcoming), I64(LINE)) as (line, _):
                v.prefetch(line, 0, "far")
            for (row, channel), scaled in self._scaled_sums(here, records[:ROWS_AT_ONCE]).items():
                x_scale = v.broadcast(records[row], SCALE_AT[4], F32)
                b.store(v.fma(b.sitofp(scaled, v.floats), x_scale, b.load(sums[row, channel])), sums[row, channel])
        for cell, offset in cells.items():
            v.store(b.load(sums[cell]), totals, offset)

    def _scaled_sums(self, span: ir.Value, records: list[ir.Value]) -> Cells:
        v, scaled = self.v, dict[tuple[int, int], ir.Value]()
        run = 8 if v.wide_nibble_sums else 2 ** (7 - self.bits)  # words that are summed before they must be widened
        for first in range(0, 16, run):
            starts = [
                v.broadcast(record, PAIRED_STARTS_AT + first // 2) if self._short_sums else constant(v.ints, 0)
                for record in records
            ]
            dots = {(row, channel): start for row, start in enumerate(starts) for channel in self.channels}
            for word in range(first, first + run):
                codes = {channel: v.load(span, self._item(word, channel), v.ints) for channel in self.channels}
                for row, record in enumerate(records):
                    x = v.broadcast(record, 4 * word)
                    for channel in self.channels:
                        dots[row, channel] = v.add_nibble_products(dots[row, channel], codes[channel], x)
            for (row, channel), dot in dots.items():
                s = v.load(span, self._item(SCALES + first // 8, channel), v.ints)
                scaled[row, channel] = v.add_scaled_nibble_sums(scaled.get((row, channel)), dot, s, self._short_sums)
        for row, channel in () if self._short_sums else scaled:
            centres = v.load(span, self._item(CENTRES, channel), v.ints)
            scaled[row, channel] = v.add_short_products(
                scaled[row, channel], centres, v.broadcast(records[row], SUMS_AT)
            )
        return scaled
