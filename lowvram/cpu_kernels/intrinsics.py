"""What the numba code needs and cannot say itself: generated tiles, raw pointers, an atomic counter."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from lowvram.cpu_kernels.activations import emit_record
from lowvram.cpu_kernels.panel import Panel
from lowvram.cpu_kernels.tile import Operands, Tile
from lowvram.cpu_kernels.vectors import I8, I32, I64, Vectors, host_instruction_set

ISA = host_instruction_set()


def _emitted(result: Any, count: int, emit: Callable[[ir.IRBuilder, list[ir.Value]], ir.Value | None]) -> Any:
    """A function of one tuple of `count` integers, whose body `emit` writes in place of each call."""

    @intrinsic
    def function(_typing: Any, integers: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, _signature: Any, arguments: list[ir.Value]) -> ir.Value:
            value = emit(builder, [builder.extract_value(arguments[0], index) for index in range(count)])
            return context.get_dummy_value() if value is None else value

        return result(types.UniTuple(types.int64, count)), generate

    return function


def tiles(bits: int, table: bool = False) -> Any:
    """Takes the rows, which are 1, 2, 4 or, below 8 bits, those of a panel. Then the fields of `Operands`."""

    def emit(builder: ir.IRBuilder, at: list[ir.Value]) -> None:
        for rows in (1, 2, 4):
            with builder.if_then(builder.icmp_signed("==", at[0], I64(rows))):
                Tile(Vectors(builder, ISA), bits, rows, table).emit(Operands(*at[1:]))
        if bits < 8:
            with builder.if_then(builder.icmp_signed(">", at[0], I64(4))):
                Panel(Vectors(builder, ISA), bits, 4, table).emit_for(at[0], Operands(*at[1:]))

    return _emitted(types.void, 1 + len(Operands._fields), emit)


def caller(count: int) -> Any:
    """Takes the address of a C function, then its `count` integers. What it returns is dropped."""
    kind = ir.FunctionType(ir.VoidType(), [I64] * count).as_pointer()

    def emit(builder: ir.IRBuilder, at: list[ir.Value]) -> None:
        builder.call(builder.inttoptr(at[0], kind), at[1:])

    return _emitted(types.void, 1 + count, emit)


def record(bits: int) -> Any:
    """Takes the addresses of 64 floats, and of their record."""
    return _emitted(types.void, 2, lambda b, at: emit_record(Vectors(b, ISA), bits, *at))


def _parallel_for(builder: ir.IRBuilder, arguments: list[ir.Value]) -> ir.Value:
    function, count, worker, job = arguments
    kind = ir.FunctionType(I32, [I64] * 5)
    return builder.call(builder.inttoptr(function, kind.as_pointer()), [I64(0), count, I64(1), worker, job])


# (address of torch_parallel_for, count, address of a worker, its argument): the worker gets ranges of 0 to count.
parallel_for = _emitted(types.int32, 4, _parallel_for)
# (address,): a pointer for numba.carray.
pointer = _emitted(types.voidptr, 1, lambda b, at: b.inttoptr(at[0], I8.as_pointer()))
# (address of an int64, amount): adds, and returns what was there.
fetch_add = _emitted(
    types.int64, 2, lambda b, at: b.atomic_rmw("add", b.inttoptr(at[0], I64.as_pointer()), at[1], "monotonic")
)
