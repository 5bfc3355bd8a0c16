"""The innermost matmul: a few rows times one block of 64 channels, which it reads once and in order."""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from lowvram.cpu_kernels.activations import PAIRED_STARTS_AT, RECORD_BYTES, SCALE_AT, STARTS_AT, SUMS_AT
from lowvram.cpu_kernels.units import Units
from lowvram.cpu_kernels.vectors import F32, I16, I64, WORDS, Vectors, constant
from lowvram.weights.constants import MXFP4_CODES

LINE = 64  # bytes of a cache line
ENTRIES = 128  # bytes of a block's 64 scale entries at one group
NEAR_SPANS, FAR_SPANS = 2, 4  # how far ahead the nearest cache, or the second, is filled

Cells = dict[tuple[int, int], ir.Value]  # a register for each (row, first channel)


class Operands(NamedTuple):
    """Addresses and counts, all of 64 bits."""

    codes: ir.Value
    scales: ir.Value
    steps: ir.Value
    records: ir.Value  # [rows, spans] of activations
    spans: ir.Value
    out: ir.Value
    places: ir.Value  # int64 [rows]: each one's row of `out`
    stride: ir.Value  # of those, in bytes


class Strip(NamedTuple):
    """Addresses for one span of 64 k, and as many channels as the registers hold sums for."""

    codes: ir.Value
    scales: ir.Value
    totals: ir.Value  # fp32 [rows, parts, 64]
    records: list[ir.Value]
    words: dict[int, ir.Value]  # those that have been read, by their offset
    units: Units | None = None
    share: ir.Value | None = None  # the run of the span's codes whose like, further on, this strip asks for


@dataclass(frozen=True)
class Tile:
    v: Vectors
    bits: int
    rows: int
    table: bool  # whether the codes are looked up from nibbles, and have no planes
    units: Units | None = None  # if scales and centres are paired

    @property
    def stored_bits(self) -> int:
        return 4 if self.table else self.bits

    @property
    def channels(self) -> range:
        """The first channel of each register of a strip."""
        lanes = self.v.isa.lanes
        return range(0, min(64, self.v.isa.sums // self.rows * lanes), lanes)

    @property
    def parts(self) -> int:
        """The groups in a span; also a channel's steps, a and b."""
        return 1 if self.bits == 8 else 2

    @property
    def _totals(self) -> int:
        """Of a channel: one in units, or one for each step."""
        return 1 if self.units else self.parts

    @property
    def record_bytes(self) -> int:
        return RECORD_BYTES[8 if self.bits == 8 else 4]

    def emit(self, at: Operands, first_row: ir.Value) -> None:
        v, b, width = self.v, self.v.builder, self.channels.stop
        first = v.advance(at.records, b.mul(first_row, at.spans), self.record_bytes)
        size = self.rows * self._totals * WORDS
        for offset in range(0, self.parts * WORDS, LINE):
            v.prefetch(at.steps, offset + 2 * WORDS * bool(self.units), "far")  # units need the next block's early
        v.clear(totals := v.room(size), I64(size))
        with cgutils.for_range(b, at.spans) as span:
            codes = v.advance(at.codes, span.index, 2 * self.stored_bits * WORDS)
            scales = v.advance(at.scales, span.index, self.parts * ENTRIES)
            record = v.advance(first, span.index, self.record_bytes)
            records = [v.advance(record, at.spans, row * self.record_bytes) for row in range(self.rows)]
            for offset in range(0, self.parts * ENTRIES, WORDS if self._in_order else LINE):
                self._prefetch(scales, offset, 2 * self.parts * ENTRIES)
            with cgutils.for_range(b, I64(64 // width)) as strip:
                moved = (
                    v.advance(base, strip.index, size * width) for base, size in ((codes, 4), (scales, 2), (totals, 4))
                )
                share = v.advance(codes, strip.index, 2 * self.stored_bits * 4 * width)
                units = self.units and self.units.from_channel(b.mul(strip.index, I64(width)))
                multiply = self._strip_int8 if self.bits == 8 else self._strip_grid
                multiply(Strip._make([*moved, records, {}, units, share]))
        for row in range(self.rows):
            self._write(at, b.add(first_row, I64(row)), b.add(totals, I64(row * self._totals * WORDS)))

    def _destination(self, at: Operands, row: ir.Value) -> ir.Value:
        v = self.v
        return v.builder.add(at.out, v.builder.mul(v.load(v.advance(at.places, row, 8), 0, I64), at.stride))

    def _write(self, at: Operands, row: ir.Value, totals: ir.Value) -> None:
        v = self.v
        out = self._destination(at, row)
        if self.units:
            self.units.write(totals, out)
            return
        for offset in range(0, WORDS, 4 * v.isa.lanes):
            y = constant(v.floats, 0.0)
            for part in range(self.parts):
                total = v.load(totals, part * WORDS + offset, v.floats)
                y = v.fma(total, v.load(at.steps, part * WORDS + offset, v.floats), y)
            v.store(y, out, offset)

    @property
    def _in_order(self) -> bool:
        """Whether a register is a line and a strip the whole block, so that lines can be read in memory's order.

        The CPU's own prefetcher then keeps up. On Zen 4, loads as LLVM would order them reach two thirds of that
        speed, and prefetches into the nearest cache half.
        """
        return self.channels == range(0, 64, LINE // 4)

    def _prefetch(self, address: ir.Value, offset: int, span_bytes: int) -> None:
        if self.v.isa.lanes == LINE // 4:
            self.v.prefetch(address, offset + FAR_SPANS * span_bytes, "far")
        else:
            self.v.prefetch(address, offset + NEAR_SPANS * span_bytes, "once" if self.rows < 4 else "near")

    def _word(self, at: Strip, index: int, channel: int, prefetch: bool = True) -> ir.Value:
        v, wanted = self.v, index * WORDS + 4 * channel
        if not self._in_order:
            turn = 4 * (index * self.channels.stop + channel)  # asked for in memory's order, they come a sixth sooner
            if prefetch and at.share is not None and turn % LINE == 0:
                self._prefetch(at.share, turn, 8 * WORDS)
            return v.load(at.codes, wanted, v.ints)
        for offset in range(len(at.words) * LINE, wanted + 1, LINE):
            if offset % 1024 == 0:  # enough to lead the CPU's prefetcher
                self._prefetch(at.codes, offset, 2 * self.stored_bits * WORDS)
            at.words[offset] = v.pinned(v.load(at.codes, offset, v.ints))
        return at.words[wanted]

    def _entries(self, at: Strip, group: int, channel: int) -> ir.Value:
        v = self.v
        return v.builder.zext(v.load(at.scales, group * ENTRIES + 2 * channel, ir.VectorType(I16, v.isa.lanes)), v.ints)

    def _accumulate(self, at: Strip, part: int, row: int, channel: int, integers: ir.Value, factor: ir.Value) -> None:
        v, offset = self.v, (row * self._totals + part) * WORDS + 4 * channel
        total = v.fma(v.builder.sitofp(integers, v.floats), factor, v.load(at.totals, offset, v.floats))
        v.store(total, at.totals, offset)

    def _codes(self, at: Strip, group: int, index: int, channel: int, only: int | None = None) -> list[ir.Value]:
        """A word's first four codes and its last four, each in a byte. `only` is 0 for nibbles, or a plane's bit."""
        v, first, halves = self.v, group * self.stored_bits, [constant(self.v.ints, 0)] * 2
        if not only:
            word = self._word(at, first + index, channel)
            halves = [v.mask(v.right(word, 4 * nibble), 0x0F0F0F0F) for nibble in range(2)]
        if self.table:
            return [v.look_up(MXFP4_CODES, half) for half in halves]
        for bit in (bit for bit in range(4, self.bits) if only in (None, bit)):
            plane = self._word(at, first + bit, channel, prefetch=index == 0)
            for nibble, shift in enumerate((bit - index, bit - index - 4)):
                moved = v.left(plane, shift) if shift > 0 else v.right(plane, -shift)
                halves[nibble] = v.builder.or_(halves[nibble], v.mask(moved, 0x01010101 << bit))
        return halves

    def _scale(self, at: Strip, group: int, channel: int) -> ir.Value:
        v = self.v
        if at.units:
            return at.units.paired(v.builder.add(at.scales, I64(group * ENTRIES)), channel)
        return v.as_scale(v.mask(self._entries(at, group, channel), 255))

    def _pairs(self, at: Strip, channel: int) -> list[ir.Value]:
        """For both groups, in 16 bits each: the centres m, and s times the offset that codes are stored with."""
        v, b = self.v, self.v.builder
        both = b.or_(self._entries(at, 0, channel), v.left(self._entries(at, 1, channel), 16))
        return [b.bitcast(v.halves(both, v.shorts)[1], v.ints), v.left(v.mask(both, 0x00FF00FF), self.bits - 1)]

    @property
    def _starts_offset(self) -> bool:
        """Whether sums can start from what takes the codes' offset away."""
        return self.bits == 4 or self.v.wide_nibble_sums

    @property
    def can_pair(self) -> bool:
        """Whether a group's dot product is one sum that fits the low half of its lane."""
        return self.stored_bits == self.bits <= 5 and self.v.wide_nibble_sums

    def _start(self, record: ir.Value, group: int) -> ir.Value:
        v = self.v
        if self.units:
            return v.broadcast(record, PAIRED_STARTS_AT + 4 * group)
        start = v.left(v.broadcast(record, STARTS_AT + 4 * group), self.bits - 4)
        return start if self._starts_offset else constant(v.ints, 0)

    def _add_group(self, at: Strip, group: int, scaled: Cells, scales: dict[int, ir.Value]) -> None:
        """Adds s times the sum of code * x over 32 k."""
        v = self.v
        words = 4 if v.wide_nibble_sums else 2 ** (6 - self.bits)  # that are summed before they must be widened
        # One row has multiplies to spare, so it takes the planes when their turn comes, and reads at an even pace.
        passes = [0, *range(4, self.stored_bits)] if self._in_order and self.rows == 1 else [None]
        for first in range(0, 4, words):
            starts = [self._start(record, group) for record in at.records]
            dots = {(row, channel): start for row, start in enumerate(starts) for channel in self.channels}
            for only, index, start in product(passes, range(first, first + words), self.channels[::2]):
                pair = {one: self._codes(at, group, index, one, only) for one in (start, start + v.isa.lanes)}
                for nibble, (row, record) in product(range(2), enumerate(at.records)):
                    x = v.broadcast(record, 32 * group + 8 * index + 4 * nibble)
                    for channel, codes in pair.items():
                        dots[row, channel] = v.add_nibble_products(dots[row, channel], codes[nibble], x)
            scales = scales or {channel: self._scale(at, group, channel) for channel in self.channels}
            for cell, dot in dots.items():
                scaled[cell] = v.add_scaled_nibble_sums(scaled.get(cell), dot, scales[cell[1]], self.can_pair)

    def _strip_grid(self, at: Strip) -> None:
        """Both groups are scaled by s and added as integers, so that floats are touched once in 64 k."""
        v, b = self.v, self.v.builder
        scaled: Cells = {}
        early = self.channels if self._in_order else ()  # read between the codes, they would slow those by a twentieth
        scales = [{channel: v.pinned(self._scale(at, group, channel)) for channel in early} for group in range(2)]
        for group in range(2):
            self._add_group(at, group, scaled, scales[group])
        for channel in self.channels:
            centres, offsets = self._pairs(at, channel)
            for row, record in enumerate(at.records):
                x_scale, sums = v.broadcast(record, SCALE_AT[4], F32), v.broadcast(record, SUMS_AT)
                if not self._starts_offset:
                    scaled[row, channel] = b.sub(scaled[row, channel], v.add_short_products(None, offsets, sums))
                self._accumulate(at, 0, row, channel, scaled[row, channel], x_scale)
                if not self.units:
                    self._accumulate(at, 1, row, channel, v.add_short_products(None, centres, sums), x_scale)

    def _strip_int8(self, at: Strip) -> None:
        """Codes widen to 16 bits, even and odd k apart. A span's sum is at most 64 * 127 * 32767, within 32 bits."""
        v, b = self.v, self.v.builder
        dots: Cells = {}
        for index in range(16):
            for channel in self.channels:
                for parity, codes in enumerate(v.halves(self._word(at, index, channel), v.shorts)):
                    for row, record in enumerate(at.records):
                        x = v.broadcast(record, 8 * index + 4 * parity)
                        dots[row, channel] = v.add_short_products(dots.get((row, channel)), codes, x)
        for channel in self.channels:
            s = b.bitcast(v.left(self._entries(at, 0, channel), 16), v.floats)  # from bf16
            for row, record in enumerate(at.records):
                self._accumulate(
                    at, 0, row, channel, dots[row, channel], b.fmul(s, v.broadcast(record, SCALE_AT[8], F32))
                )
