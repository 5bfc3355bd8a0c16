"""Vector instructions as LLVM IR. All that differs between AVX-512 VNNI, AVX2 and other CPUs is in this file."""

from dataclasses import dataclass
from typing import Literal

from llvmlite import ir
from numba.core import cgutils

from lowvram.cpu_kernels.target import has_float16, target

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
WORDS = 256  # bytes of a block's 64 words at one k, and of any other 64 values of 32 bits
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits


@dataclass(frozen=True)
class InstructionSet:
    name: str
    lanes: int  # 32-bit lanes of a register: the output channels that one instruction serves
    sums: int  # registers that can hold running sums, leaving enough for the operands
    needs: tuple[str, ...]


AVX512_VNNI = InstructionSet("avx512-vnni", 16, 16, ("+avx512f", "+avx512bw", "+avx512vnni"))
AVX2 = InstructionSet("avx2", 8, 8, ("+avx2", "+fma"))
PORTABLE = InstructionSet("portable", 4, 8, ())


def host_instruction_set() -> InstructionSet:
    return next(isa for isa in (AVX512_VNNI, AVX2, PORTABLE) if all(map(target().has, isa.needs)))


def constant(kind: ir.VectorType, value: float) -> ir.Constant:
    return ir.Constant(kind, [value] * kind.count)


class Vectors:
    """Emits code. Addresses are 64-bit integers; registers are vectors of `ints` or `floats`."""

    def __init__(self, builder: ir.IRBuilder, isa: InstructionSet) -> None:
        self.builder, self.isa = builder, isa
        self.ints, self.floats = ir.VectorType(I32, isa.lanes), ir.VectorType(F32, isa.lanes)
        self.shorts, self.bytes = ir.VectorType(I16, 2 * isa.lanes), ir.VectorType(I8, 4 * isa.lanes)

    def call(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), arguments)

    def advance(self, address: ir.Value, count: ir.Value, stride: int) -> ir.Value:
        return self.builder.add(address, self.builder.mul(count, I64(stride)))

    def _pointer(self, address: ir.Value, offset: int, kind: ir.Type) -> ir.Value:
        return self.builder.inttoptr(self.builder.add(address, I64(offset)), kind.as_pointer())

    def load(self, address: ir.Value, offset: int, kind: ir.Type) -> ir.Value:
        return self.builder.load(self._pointer(address, offset, kind), align=1)

    def store(self, value: ir.Value, address: ir.Value, offset: int) -> None:
        self.builder.store(value, self._pointer(address, offset, value.type), align=1)

    def room(self, size: int) -> ir.Value:
        """The address of so many bytes on the stack."""
        return self.builder.ptrtoint(cgutils.alloca_once(self.builder, self.floats, size // (4 * self.isa.lanes)), I64)

    def clear(self, address: ir.Value, size: ir.Value) -> None:
        cgutils.memset(self.builder, self._pointer(address, 0, I8), size, 0)

    def pause(self) -> None:
        """In a loop that waits for another thread."""
        if target().triple.startswith("x86"):
            self.call("llvm.x86.sse2.pause", ir.VoidType())

    def give_way(self) -> None:
        """To any other thread that waits for this core."""
        self.call("SwitchToThread" if "windows" in target().triple else "sched_yield", I32)

    def prefetch(self, address: ir.Value, offset: int, how: Literal["near", "far", "once"]) -> None:
        """Asks for a line in the nearest cache or the second. An address past the end is harmless.

        Up to Zen 3, a line that is read once can pass the outer caches by at no cost, and so leaves Python's own code
        and data in them: 7% of a decoding step. On Intel's CPUs that would bypass the prefetcher of the second level.
        """
        passes_by = target().cpu in ("znver1", "znver2", "znver3")
        locality = {"near": 3, "far": 2, "once": 0 if passes_by else 2 if self.isa is AVX512_VNNI else 3}[how]
        self.call("llvm.prefetch.p0", ir.VoidType(), self._pointer(address, offset, I8), I32(0), I32(locality), I32(1))

    def splat(self, value: ir.Value, count: int = 0) -> ir.Value:
        kind = ir.VectorType(value.type, count or self.isa.lanes)
        first = self.builder.insert_element(ir.Constant(kind, ir.Undefined), value, I32(0))
        return self.builder.shuffle_vector(first, first, constant(ir.VectorType(I32, kind.count), 0))

    def take(self, vector: ir.Value, index: list[int]) -> ir.Value:
        return self.builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(I32, len(index)), index))

    def from_float16(self, bits: ir.Value) -> ir.Value:
        b, count = self.builder, bits.type.count
        floats, ints = ir.VectorType(F32, count), ir.VectorType(I32, count)
        if has_float16():
            return b.fpext(b.bitcast(bits, ir.VectorType(ir.HalfType(), count)), floats)
        moved = self.mask(self.left(b.sext(bits, ints), 13), 0x8FFFE000 - 2**32)  # LLVM would call a library
        value = b.fmul(b.bitcast(moved, floats), constant(floats, 2.0**112))
        special = b.icmp_signed("==", self.mask(bits, 0x7C00), constant(bits.type, 0x7C00))
        return b.select(special, constant(floats, float("nan")), value)

    def broadcast(self, address: ir.Value, offset: int, kind: ir.Type = I32) -> ir.Value:
        return self.splat(self.load(address, offset, kind))

    def fma(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        return self.call(f"llvm.fmuladd.v{self.isa.lanes}f32", self.floats, a, b, c)

    def mask(self, value: ir.Value, bits: int) -> ir.Value:
        return self.builder.and_(value, constant(value.type, bits))

    def left(self, value: ir.Value, count: int) -> ir.Value:
        return self.builder.shl(value, constant(value.type, count))

    def right(self, value: ir.Value, count: int) -> ir.Value:
        """Shifts in copies of the sign."""
        return self.builder.ashr(value, constant(value.type, count))

    def pair(self, low: ir.Value, high: ir.Value) -> ir.Value:
        """Each lane's two halves, from the low 16 bits of these."""
        return self.builder.or_(self.mask(low, 0xFFFF), self.left(high, 16))

    def split_entries(self, entries: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Scales s and signed centres m, from the low 16 bits of each lane."""
        return self.mask(entries, 255), self.right(self.left(entries, 16), 24)

    def larger(self, a: ir.Value, b: ir.Value) -> ir.Value:
        """The second if either is NaN, as x86 does it in one instruction."""
        compare = self.builder.fcmp_ordered if a.type.element == F32 else self.builder.icmp_signed
        return self.builder.select(compare(">", a, b), a, b)

    def scale_shorts(self, a: ir.Value, b: ir.Value) -> ir.Value:
        """Their products over 2^15, rounded. With AVX-512 only."""
        return self.call("llvm.x86.avx512.pmul.hr.sw.512", self.shorts, a, b)

    def halves(self, value: ir.Value, kind: ir.VectorType) -> tuple[ir.Value, ir.Value]:
        """The signed low and high half of each element, when the register is read as `kind`."""
        value, bits = self.builder.bitcast(value, kind), kind.element.width // 2
        return self.right(self.left(value, bits), bits), self.right(value, bits)

    def look_up(self, table: tuple[int, ...], nibbles: ir.Value) -> ir.Value:
        """Replaces each byte, which is below 16, with that entry of a table."""
        b, index = self.builder, self.builder.bitcast(nibbles, self.bytes)
        if self.isa is PORTABLE:
            found = constant(self.bytes, table[0])
            for place, entry in enumerate(table):
                found = b.select(
                    b.icmp_unsigned("==", index, constant(self.bytes, place)), constant(self.bytes, entry), found
                )
        else:
            name = "llvm.x86.avx2.pshuf.b" if self.isa is AVX2 else "llvm.x86.avx512.pshuf.b.512"
            found = self.call(name, self.bytes, ir.Constant(self.bytes, [*table] * (self.isa.lanes // 4)), index)
        return b.bitcast(found, self.ints)

    def add_short_products(self, total: ir.Value | None, u: ir.Value, v: ir.Value) -> ir.Value:
        """In each lane, total plus the products of its two signed 16-bit halves."""
        b = self.builder
        if self.isa is AVX512_VNNI and total is not None:
            return self.call(
                "llvm.x86.avx512.vpdpwssd.512", self.ints, total, *(b.bitcast(t, self.ints) for t in (u, v))
            )
        if self.isa is not PORTABLE:
            name = "llvm.x86.avx2.pmadd.wd" if self.isa is AVX2 else "llvm.x86.avx512.pmaddw.d.512"
            products = self.call(name, self.ints, *(b.bitcast(t, self.shorts) for t in (u, v)))
        else:
            products = b.add(*map(b.mul, self.halves(u, self.ints), self.halves(v, self.ints)))
        return products if total is None else self._in_order(b.add(total, products))

    @property
    def wide_nibble_sums(self) -> bool:
        """Whether a lane of `add_nibble_products` is one sum of 32 bits, and not two of 16."""
        return self.isa is AVX512_VNNI

    def add_nibble_products(self, total: ir.Value, codes: ir.Value, x: ir.Value) -> ir.Value:
        """In each lane, total plus the products of its four codes (0 to 63; any byte with VNNI) and signed bytes.

        A 16-bit sum takes two products a call, and holds 8 calls at 4 bits, 4 at 5 bits and 2 at 6 bits.
        """
        b = self.builder
        if self.isa is AVX512_VNNI:
            return self.call("llvm.x86.avx512.vpdpbusd.512", self.ints, total, codes, x)
        if self.isa is AVX2:
            products = self.call(
                "llvm.x86.avx2.pmadd.ub.sw", self.shorts, *(b.bitcast(t, self.bytes) for t in (codes, x))
            )
        else:
            products = b.add(*map(b.mul, self.halves(codes, self.shorts), self.halves(x, self.shorts)))
        return self._in_order(b.bitcast(b.add(b.bitcast(total, self.shorts), products), self.ints))

    def as_scale(self, scale: ir.Value) -> ir.Value:
        """Values of 0 to 255, as `add_scaled_nibble_sums` takes them."""
        return scale if self.wide_nibble_sums else self.builder.or_(scale, self.left(scale, 16))

    def add_scaled_nibble_sums(self, total: ir.Value | None, sums: ir.Value, scale: ir.Value, short: bool) -> ir.Value:
        """In each lane, total plus a result of `add_nibble_products` times a scale.

        `short`: whether a wide sum fits its low half, with the codes' offset taken away. A scale's high half is zero.
        """
        if short or not self.wide_nibble_sums:
            return self.add_short_products(total, sums, scale)
        return self.builder.add(total or constant(self.ints, 0), self.builder.mul(sums, scale))

    def pinned(self, value: ir.Value) -> ir.Value:
        """Keeps LLVM from moving the instruction that makes it past the next such one."""
        return self.builder.asm(ir.FunctionType(value.type, [value.type]), "", "=v,0", [value], side_effect=True)

    def _in_order(self, total: ir.Value) -> ir.Value:
        """With few registers, LLVM would else compute all products first, and spill them."""
        return self.pinned(total) if self.isa is AVX2 else total
