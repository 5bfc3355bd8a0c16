"""Many rows times one block below 8 bits. A few spans of it are unpacked to bytes, and serve all rows from the cache.

Shifts and masks share their ports with the multiplies, and cost `tile.py` a fifth of its speed at four rows.
A span of the panel holds, for each register of channels: 16 words of codes, two scales, and two offsets as floats.
"""

from dataclasses import dataclass

from llvmlite import ir
from numba.core import cgutils

from lowvram.cpu_kernels.activations import FLOAT_SUMS_AT, SCALE_AT
from lowvram.cpu_kernels.tile import ENTRIES, LINE, WORDS, Cells, Operands, Strip, Tile
from lowvram.cpu_kernels.vectors import F32, I64, constant

LEAST_ROWS, MOST_ROWS = 16, 256  # enough to repay the unpacking; few enough that their records stay in the cache
SPANS = 8  # unpacked at once: 20 KiB with AVX-512
SCALES, OFFSETS, ITEMS = 16, 18, 20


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

    def emit_for(self, rows: ir.Value, at: Operands) -> None:
        """`rows` is a multiple of `self.rows`."""
        v, b, width = self.v, self.v.builder, self.channels.stop
        panel, totals, stored = (
            self._room(SPANS * self.span_bytes),
            self._room(MOST_ROWS * WORDS),
            2 * self.stored_bits * WORDS,
        )
        self._clear(totals, b.mul(rows, I64(WORDS)))
        with cgutils.for_range_slice(b, I64(0), at.spans, I64(SPANS)) as (first, _):
            spans = v.call("llvm.smin.i64", I64, b.sub(at.spans, first), I64(SPANS))
            upcoming = cgutils.alloca_once_value(b, v.advance(at.codes, b.add(first, spans), stored))
            with cgutils.for_range_slice(b, I64(0), I64(64), I64(width)) as (channel, _):
                with cgutils.for_range(b, spans) as span:
                    index = b.add(first, span.index)
                    codes = v.advance(v.advance(at.codes, index, stored), channel, 4)
                    scales = v.advance(v.advance(at.scales, index, 2 * ENTRIES), channel, 2)
                    target = v.advance(panel, span.index, self.span_bytes)
                    self._unpack(Strip(codes, scales, target, [], {}), v.advance(at.steps, channel, 4))
                with cgutils.for_range_slice(b, I64(0), rows, I64(self.rows)) as (row, _):
                    record = v.advance(at.records, b.add(b.mul(row, at.spans), first), self.record_bytes)
                    target = v.advance(v.advance(totals, row, WORDS), channel, 4)
                    self._multiply(panel, spans, record, at.spans, target, upcoming)
        with cgutils.for_range(b, rows) as row:
            out = b.add(at.out, v.load(v.advance(at.out_offsets, row.index, 8), 0, I64))
            for offset in range(0, WORDS, 4 * v.isa.lanes):
                total = v.load(v.advance(totals, row.index, WORDS), offset, v.floats)
                v.store(b.fmul(total, v.load(at.steps, offset, v.floats)), out, offset)

    def _unpack(self, at: Strip, steps: ir.Value) -> None:
        """Into `at.totals`. A group's weights are a * (scale * code + offset)."""
        v, b = self.v, self.v.builder
        for channel in self.channels:
            ratio = b.fdiv(*(v.load(steps, step + 4 * channel, v.floats) for step in (WORDS, 0)))
            for group in range(2):
                v.prefetch(at.scales, (2 * SPANS + group) * ENTRIES, "far")
                for index in range(4):
                    for nibble, codes in enumerate(self._codes(at, group, index, channel)):
                        v.store(codes, at.totals, self._item(8 * group + 2 * index + nibble, channel))
                entries = self._entries(at, group, channel)
                s, m = v.mask(entries, 255), v.right(v.left(entries, 16), 24)
                middle = b.sitofp(b.neg(v.left(s, self.bits - 1)), v.floats)
                v.store(v.as_scale(s), at.totals, self._item(SCALES + group, channel))
                v.store(v.fma(b.sitofp(m, v.floats), ratio, middle), at.totals, self._item(OFFSETS + group, channel))

    def _multiply(
        self, panel: ir.Value, spans: ir.Value, record: ir.Value, stride: ir.Value, totals: ir.Value, upcoming: ir.Value
    ) -> None:
        """Adds to the totals of a few rows. Meanwhile it asks for the next spans' codes, a line at a time."""
        v, b = self.v, self.v.builder
        cells = {(row, channel): row * WORDS + 4 * channel for row in range(self.rows) for channel in self.channels}
        sums = {cell: cgutils.alloca_once_value(b, v.load(totals, offset, v.floats)) for cell, offset in cells.items()}
        with cgutils.for_range(b, spans) as span:
            here, first = (
                v.advance(panel, span.index, self.span_bytes),
                v.advance(record, span.index, self.record_bytes),
            )
            records = [v.advance(first, stride, row * self.record_bytes) for row in range(2 * self.rows)]
            for later in records[self.rows :]:
                v.prefetch(later, 0, "near")
            v.prefetch(b.load(upcoming), 0, "far")
            b.store(b.add(b.load(upcoming), I64(LINE * v.isa.lanes // 16)), upcoming)
            for (row, channel), scaled in self._scaled_sums(here, records[: self.rows]).items():
                x_scale = v.broadcast(records[row], SCALE_AT[4], F32)
                total = v.fma(b.sitofp(scaled, v.floats), x_scale, b.load(sums[row, channel]))
                for group in range(2):
                    offset = v.load(here, self._item(OFFSETS + group, channel), v.floats)
                    total = v.fma(offset, v.broadcast(records[row], FLOAT_SUMS_AT + 4 * group, F32), total)
                b.store(total, sums[row, channel])
        for cell, offset in cells.items():
            v.store(b.load(sums[cell]), totals, offset)

    def _scaled_sums(self, span: ir.Value, records: list[ir.Value]) -> Cells:
        v, scaled = self.v, dict[tuple[int, int], ir.Value]()
        run = 8 if v.wide_nibble_sums else 2 ** (7 - self.bits)  # words that are summed before they must be widened
        for first in range(0, 16, run):
            dots: Cells = {}
            for word in range(first, first + run):
                codes = {channel: v.load(span, self._item(word, channel), v.ints) for channel in self.channels}
                for row, record in enumerate(records):
                    x = v.broadcast(record, 4 * word)
                    for channel in self.channels:
                        dot = dots.get((row, channel)) or constant(v.ints, 0)
                        dots[row, channel] = v.add_nibble_products(dot, codes[channel], x)
            for (row, channel), dot in dots.items():
                s = v.load(span, self._item(SCALES + first // 8, channel), v.ints)
                scaled[row, channel] = v.add_scaled_nibble_sums(scaled.get((row, channel)), dot, s, False)
        return scaled
