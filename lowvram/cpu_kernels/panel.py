"""Many rows times one block below 8 bits. A few spans of it are unpacked to bytes, and serve all rows from the cache.

A span of the panel holds, for each register of channels: 16 words of codes, each group's scale, and both centres.
Those are in the units of `units.py`.
"""

from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from lowvram.cpu_kernels.activations import PAIRED_STARTS_AT, SCALE_AT, SUMS_AT
from lowvram.cpu_kernels.tile import ENTRIES, LINE, Cells, Operands, Strip, Tile
from lowvram.cpu_kernels.units import Units
from lowvram.cpu_kernels.vectors import F32, I64, WORDS, Vectors, constant

LEAST_ROWS, MOST_ROWS = 20, 256  # enough to repay the unpacking; few enough that their records stay in the cache
ROWS_AT_ONCE = 4  # records past the last row are read, and their results dropped
SPANS = 8  # unpacked at once: 19 KiB with AVX-512
SCALES, CENTRES, ITEMS = 16, 18, 19


class ReadAhead(NamedTuple):
    """Asks for the next spans' codes at an even pace."""

    v: Vectors
    upcoming: ir.Value  # a variable
    pace: ir.Value  # bytes

    @classmethod
    def of(cls, v: Vectors, address: ir.Value, size: int, turns: ir.Value) -> "ReadAhead":
        """So many bytes in so many turns."""
        b = v.builder
        return cls(v, cgutils.alloca_once_value(b, address), b.sdiv(b.add(turns, I64(size - 1)), turns))

    def ask(self) -> None:
        b = self.v.builder
        asked = b.load(self.upcoming)
        b.store(b.add(asked, self.pace), self.upcoming)
        with cgutils.for_range_slice(b, asked, b.load(self.upcoming), I64(LINE)) as (line, _):
            self.v.prefetch(line, 0, "far")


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

    def emit_for(self, rows: ir.Value, at: Operands, units: Units) -> None:
        v, b, width, stored = self.v, self.v.builder, self.channels.stop, 2 * self.stored_bits * WORDS
        panel, totals = v.room(SPANS * self.span_bytes), v.room(MOST_ROWS * WORDS)
        passes = b.sdiv(b.add(rows, I64(ROWS_AT_ONCE - 1)), I64(ROWS_AT_ONCE))
        v.clear(totals, b.mul(passes, I64(ROWS_AT_ONCE * WORDS)))
        with cgutils.for_range_slice(b, I64(0), at.spans, I64(SPANS)) as (first, _):
            spans = v.call("llvm.smin.i64", I64, b.sub(at.spans, first), I64(SPANS))
            ahead = ReadAhead.of(v, v.advance(at.codes, b.add(first, spans), stored), stored * width // 64, passes)
            with cgutils.for_range_slice(b, I64(0), I64(64), I64(width)) as (channel, _):
                with cgutils.for_range(b, spans) as span:
                    index = b.add(first, span.index)
                    codes = v.advance(v.advance(at.codes, index, stored), channel, 4)
                    scales = v.advance(v.advance(at.scales, index, 2 * ENTRIES), channel, 2)
                    target = v.advance(panel, span.index, self.span_bytes)
                    self._unpack(Strip(codes, scales, target, [], {}, units.from_channel(channel)))
                with cgutils.for_range_slice(b, I64(0), rows, I64(ROWS_AT_ONCE)) as (row, _):
                    record = v.advance(at.records, b.add(b.mul(row, at.spans), first), self.record_bytes)
                    target = v.advance(v.advance(totals, row, WORDS), channel, 4)
                    self._multiply(panel, spans, record, at.spans, target, ahead)
        with cgutils.for_range(b, rows) as row:
            units.write(v.advance(totals, row.index, WORDS), self._destination(at, row.index))

    def _unpack(self, at: Strip) -> None:
        """Into `at.totals`. A group's weights are so many units: scale * code + centre."""
        assert at.units
        v, b = self.v, self.v.builder
        for channel in self.channels:
            centres = []
            for group in range(2):
                v.prefetch(at.scales, (2 * SPANS + group) * ENTRIES, "far")
                for index in range(4):
                    for nibble, codes in enumerate(self._codes(at, group, index, channel)):
                        v.store(codes, at.totals, self._item(8 * group + 2 * index + nibble, channel))
                if self.can_pair:
                    v.store(self._scale(at, group, channel), at.totals, self._item(SCALES + group, channel))
                    continue
                s, centre = at.units.scale_and_centre(self._entries(at, group, channel), channel)
                v.store(v.as_scale(s), at.totals, self._item(SCALES + group, channel))
                centres.append(b.sub(centre, v.left(s, self.bits - 1)))
            if not self.can_pair:
                v.store(v.pair(*centres), at.totals, self._item(CENTRES, channel))

    def _multiply(
        self, panel: ir.Value, spans: ir.Value, record: ir.Value, stride: ir.Value, totals: ir.Value, ahead: ReadAhead
    ) -> None:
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
            ahead.ask()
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
                v.broadcast(record, PAIRED_STARTS_AT + first // 2) if self.can_pair else constant(v.ints, 0)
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
                scaled[row, channel] = v.add_scaled_nibble_sums(scaled.get((row, channel)), dot, s, self.can_pair)
        for row, channel in () if self.can_pair else scaled:
            centres = v.load(span, self._item(CENTRES, channel), v.ints)
            scaled[row, channel] = v.add_short_products(
                scaled[row, channel], centres, v.broadcast(records[row], SUMS_AT)
            )
        return scaled
