"""A numba type for 16 floats, so that vector code can be written as plain Python. LLVM fits it to the CPU's registers.

`+`, `-`, `*` and `/` work between two of them, or with a number on the right.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_jitable, register_model

from lowvram.cpu_kernels.intrinsics import ISA
from lowvram.cpu_kernels.jobs import WIDTH
from lowvram.cpu_kernels.target import has_float16
from lowvram.cpu_kernels.vectors import F32, I8, I16, I32, ROUNDER, Vectors, constant

_FLOATS, _INTS = ir.VectorType(F32, WIDTH), ir.VectorType(I32, WIDTH)

Lanes = Any  # in annotations


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__("lanes")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


_LANES, _ADDRESS, _FLOAT = _LanesType(), types.int64, types.float32


def _operation(signature: Any, emit: Callable[..., ir.Value | None]) -> Any:
    """A function of one, two or four arguments, whose body `emit` writes in place of each call."""

    def generate(context: Any, builder: ir.IRBuilder, _signature: Any, arguments: list[ir.Value]) -> ir.Value:
        value = emit(Vectors(builder, ISA), *arguments)
        return context.get_dummy_value() if value is None else value

    if len(signature.args) == 1:
        return intrinsic(lambda typing, a: (signature, generate))
    if len(signature.args) == 2:
        return intrinsic(lambda typing, a, b: (signature, generate))
    return intrinsic(lambda typing, a, b, c, d: (signature, generate))


def inlined(function: Callable[..., Any]) -> Any:
    return register_jitable(error_model="numpy", forceinline=True)(function)


def _loader(element: ir.Type, widen: Callable[[Vectors, ir.Value], ir.Value]) -> Any:
    return _operation(_LANES(_ADDRESS), lambda v, at: widen(v, v.load(at, 0, ir.VectorType(element, WIDTH))))


load = _loader(F32, lambda v, x: x)
load_float16 = _loader(I16, Vectors.from_float16)
load_bfloat16 = _loader(I16, lambda v, x: v.builder.bitcast(v.left(v.builder.zext(x, _INTS), 16), _FLOATS))
load_int8 = _loader(I8, lambda v, x: v.builder.sitofp(x, _FLOATS))
store = _operation(types.void(_ADDRESS, _LANES), lambda v, at, x: v.store(x, at, 0))
store_float16 = _operation(
    types.void(_ADDRESS, _LANES),
    lambda v, at, x: (
        v.store(v.builder.fptrunc(x, ir.VectorType(ir.HalfType(), WIDTH)), at, 0) if has_float16() else None
    ),
)


def _store_bfloat16(v: Vectors, at: ir.Value, x: ir.Value) -> None:
    """To the nearest, with ties to even."""
    b, bits = v.builder, v.builder.bitcast(x, _INTS)
    rounded = b.add(b.add(bits, v.mask(v.right(bits, 16), 1)), constant(_INTS, 0x7FFF))
    kept = b.select(b.fcmp_ordered("ord", x, x), rounded, constant(_INTS, 0x7FC00000))
    v.store(b.trunc(v.right(kept, 16), ir.VectorType(I16, WIDTH)), at, 0)


store_bfloat16 = _operation(types.void(_ADDRESS, _LANES), _store_bfloat16)
store_int8 = _operation(
    types.void(_ADDRESS, _LANES),
    lambda v, at, x: v.store(v.builder.trunc(v.builder.fptosi(x, _INTS), ir.VectorType(I8, WIDTH)), at, 0),
)
read = _operation(_FLOAT(_ADDRESS), lambda v, at: v.load(at, 0, F32))
write = _operation(types.void(_ADDRESS, _FLOAT), lambda v, at, x: v.store(x, at, 0))
read_byte = _operation(types.uint8(_ADDRESS), lambda v, at: v.load(at, 0, I8))
prefetch = _operation(types.void(_ADDRESS), lambda v, at: v.prefetch(at, 0, "once"))
splat = _operation(_LANES(_FLOAT), lambda v, x: v.splat(x, WIDTH))


def _folded(combine: Callable[..., ir.Value]) -> Any:
    def emit(v: Vectors, x: ir.Value) -> ir.Value:
        while (half := x.type.count // 2) > 0:
            x = combine(v, v.take(x, list(range(half))), v.take(x, list(range(half, 2 * half))))
        return v.builder.extract_element(x, I32(0))

    return _operation(_FLOAT(_LANES), emit)


maximum = _operation(_LANES(_LANES, _LANES), Vectors.larger)
where_less = _operation(
    _LANES(*[_LANES] * 4), lambda v, a, b, yes, no: v.builder.select(v.builder.fcmp_ordered("<", a, b), yes, no)
)
nearest, sqrt, magnitude = (
    _operation(_LANES(_LANES), lambda v, x, name=name: v.call(f"llvm.{name}.v{WIDTH}f32", _FLOATS, x))
    for name in ("rint", "sqrt", "fabs")
)
total, peak = _folded(lambda v, a, b: v.builder.fadd(a, b)), _folded(Vectors.larger)
any_above = _operation(
    types.boolean(_LANES, _LANES),
    lambda v, a, b: v.call(f"llvm.vector.reduce.or.v{WIDTH}i1", ir.IntType(1), v.builder.fcmp_ordered(">", a, b)),
)


def _mixed(v: Vectors, x: ir.Value) -> ir.Value:
    for bit in (1, 4, 8):
        signs = ir.Constant(_FLOATS, [-1.0 if lane & bit else 1.0 for lane in range(WIDTH)])
        partners = v.take(x, [lane ^ bit for lane in range(WIDTH)])
        x = v.builder.fadd(v.builder.fmul(x, signs, flags=["contract"]), partners, flags=["contract"])
    return x


# The Hadamard transform over all bits of a lane's index but the second.
mixed = _operation(_LANES(_LANES), _mixed)


def _neighbours(v: Vectors, a: ir.Value, b: ir.Value) -> ir.Value:
    picks = (ir.Constant(_INTS, [*range(first, 2 * WIDTH, 2)]) for first in range(2))
    return v.builder.fadd(*(v.builder.shuffle_vector(a, b, pick) for pick in picks))


# The sums of neighbouring lanes: the first's, and then the second's.
fold = _operation(_LANES(_LANES, _LANES), _neighbours)


def _transposed(v: Vectors, source: ir.Value, source_stride: ir.Value, target: ir.Value, stride: ir.Value) -> None:
    rows, half = [v.load(v.advance(source, source_stride, row), 0, _FLOATS) for row in range(WIDTH)], WIDTH // 2
    picks = [ir.Constant(_INTS, [first + lane // 2 + lane % 2 * WIDTH for lane in range(WIDTH)]) for first in (0, half)]
    for _ in range(WIDTH.bit_length() - 1):
        rows = [v.builder.shuffle_vector(rows[row], rows[row + half], pick) for row in range(half) for pick in picks]
    for row, values in enumerate(rows):
        v.store(values, v.advance(target, stride, row), 0)


# A square of floats: from an address and its rows' stride in bytes, to another such pair.
transpose = _operation(types.void(*[_ADDRESS] * 4), _transposed)


def _overload(python: Any, instruction: str) -> None:
    emitted = _operation(
        _LANES(_LANES, _LANES), lambda v, a, b: getattr(v.builder, instruction)(a, b, flags=["contract"])
    )

    @overload(python, jit_options={"forceinline": True})
    def _(a: Any, b: Any) -> Any:
        if a != _LANES:
            return None

        def with_lanes(a: Any, b: Any) -> Any:
            return emitted(a, b)

        def with_number(a: Any, b: Any) -> Any:
            return emitted(a, splat(b))

        return with_lanes if b == _LANES else with_number


for _name in ("add", "sub", "mul", "truediv"):
    for _prefix in ("", "i"):
        _overload(getattr(operator, _prefix + _name), "f" + _name.removeprefix("true"))


def _power_of_two(v: Vectors, rounded: ir.Value) -> ir.Value:
    return v.builder.bitcast(
        v.left(v.builder.add(v.builder.bitcast(rounded, _INTS), constant(_INTS, 127)), 23), _FLOATS
    )


_two_to_the = _operation(_LANES(_LANES), _power_of_two)


@inlined
def minimum(a: Lanes, b: Lanes) -> Lanes:
    """As `maximum`, it gives the second if either is NaN."""
    return where_less(a, b, a, b)


@inlined
def clamp(x: Lanes, low: float, high: float) -> Lanes:
    return minimum(splat(high), maximum(splat(low), x))


@inlined
def exp(x: Lanes) -> Lanes:
    """To within 2e-7. It is exactly 0 below -87.7, and keeps NaN."""
    x = clamp(x, -88.0, 88.0)
    rounded = x * 1.4426950408889634 + ROUNDER
    twos = rounded - ROUNDER
    r = (
        x - twos * 0.693359375 + twos * 2.1219444005469057e-4
    )  # ln 2 in two parts, of which the first multiplies exactly
    series = ((((((r * (1 / 5040) + 1 / 720) * r + 1 / 120) * r + 1 / 24) * r + 1 / 6) * r + 0.5) * r + 1.0) * r + 1.0
    return series * _two_to_the(rounded)


@inlined
def small_power_of_two(x: Lanes) -> Lanes:
    """For x up to 0, to within 2e-7. It is exactly 0 below -126.5, and keeps NaN."""
    x = maximum(splat(-127.0), x)
    rounded = x + ROUNDER
    r = x - (rounded - ROUNDER)
    series = ((((r * 0.00132647242 + 0.00967151324) * r + 0.0555073376) * r + 0.240222421) * r + 0.693146978) * r + 1.0
    return series * _two_to_the(rounded)


@inlined
def tanh(x: Lanes) -> Lanes:
    return splat(1.0) - splat(2.0) / (exp(x * 2.0) + 1.0)


@inlined
def silu(x: Lanes) -> Lanes:
    return x / (exp(x * -1.0) + 1.0)


@inlined
def gelu(x: Lanes) -> Lanes:
    """The form with tanh, as a sigmoid of twice its cubic."""
    return x / (exp(x * (x * x * -0.07135481627260025 - 1.5957691216057308)) + 1.0)


@inlined
def erf_gelu(x: Lanes) -> Lanes:
    """The normal tail is formula 26.2.17 of Abramowitz and Stegun, which is right to 1e-7."""
    size = maximum(x * -1.0, x)
    t = splat(1.0) / (size * 0.2316419 + 1.0)
    series = ((((t * 1.330274429 - 1.821255978) * t + 1.781477937) * t - 0.356563782) * t + 0.319381530) * t
    return maximum(splat(0.0), x) - size * series * exp(x * x * -0.5) * 0.3989422804014327
