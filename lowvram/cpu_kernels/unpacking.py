"""One block as floats, for the gradient of a product's input. Plain torch takes eight passes over them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from llvmlite import ir
from numba.core import cgutils

from lowvram.cpu_kernels.tile import ENTRIES, Operands, Strip, Tile
from lowvram.cpu_kernels.vectors import I16, I64, WORDS, constant


@dataclass(frozen=True)
class Unpacking(Tile):
    @property
    def channels(self) -> range:
        return range(0, self.v.isa.lanes, self.v.isa.lanes)

    def emit_all(self, at: Operands, size: int) -> None:
        """Row k of `out` gets the 64 channels' weights for input k: in float32, or at a size of 2 in bfloat16."""
        v, b = self.v, self.v.builder
        with cgutils.for_range(b, at.spans) as span:
            codes = v.advance(at.codes, span.index, 2 * self.stored_bits * WORDS)
            scales = v.advance(at.scales, span.index, self.parts * ENTRIES)
            first = v.advance(at.out, b.mul(span.index, at.stride), 64)
            with cgutils.for_range_slice(b, I64(0), I64(64), I64(v.isa.lanes)) as (channel, _):
                strip = Strip(v.advance(codes, channel, 4), v.advance(scales, channel, 2), None, [], {})
                for k, values in enumerate(self._values(strip, v.advance(at.steps, channel, 4))):
                    if size == 2:
                        rounded = v.right(b.add(b.bitcast(values, v.ints), constant(v.ints, 0x8000)), 16)
                        values = b.trunc(rounded, ir.VectorType(I16, v.isa.lanes))
                    v.store(values, v.advance(v.advance(first, channel, size), at.stride, k), 0)

    def _values(self, at: Strip, steps: ir.Value) -> Iterator[ir.Value]:
        v, b, zero = self.v, self.v.builder, constant(self.v.floats, 0.0)
        for group in range(self.parts):
            entries, a = self._entries(at, group, 0), v.load(steps, 0, v.floats)
            if self.bits == 8:
                words, middle = [self._word(at, index, 0) for index in range(16)], 0
                scale, centre = b.fmul(a, b.bitcast(v.left(entries, 16), v.floats)), zero
            else:
                words, middle = (
                    [one for index in range(4) for one in self._codes(at, group, index, 0)],
                    2 ** (self.bits - 1),
                )
                s, m = (b.sitofp(half, v.floats) for half in v.split_entries(entries))
                scale, centre = b.fmul(a, s), b.fmul(v.load(steps, WORDS, v.floats), m)
            for word, byte in product(words, range(4)):
                code = b.sub(v.right(v.left(word, 24 - 8 * byte), 24), constant(v.ints, middle))
                yield v.fma(b.sitofp(code, v.floats), scale, centre)
