"""What the numba code needs and cannot say itself: generated tiles, raw memory, atomic words."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from lowvram.cpu_kernels import rotation
from lowvram.cpu_kernels.activations import emit_record
from lowvram.cpu_kernels.panel import LEAST_ROWS, ROWS_AT_ONCE, Panel
from lowvram.cpu_kernels.tile import Operands, Tile
from lowvram.cpu_kernels.units import Units, units_of
from lowvram.cpu_kernels.unpacking import Unpacking
from lowvram.cpu_kernels.vectors import I8, I32, I64, Vectors, host_instruction_set

ISA = host_instruction_set()


def _emitted(result: Any, count: int, emit: Callable[[ir.IRBuilder, list[ir.Value]], ir.Value | None]) -> Any:
    """A function of one tuple of `count` integers, whose body `emit` writes in place of each call."""

    @intrinsic
    def function(_typing: Any, integers: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, _signature: Any, arguments: list[ir.Value]) -> ir.Value:
            value = emit(builder, [builder.extract_value(arguments[0], index) for index in range(count)])
            return context.get_dummy_value() if value is None else value

        return result(types.Tuple([types.int64] * count)), generate

    return function


def tiles(bits: int, table: bool = False) -> Any:
    """Takes the address of the rows, of which there are at most `panel.MOST_ROWS`, and the fields of `Operands`.

    For -4 or -2 rows, the block itself is written, in floats of so many bytes.
    """

    def emit(builder: ir.IRBuilder, arguments: list[ir.Value]) -> None:
        v, done = Vectors(builder, ISA), cgutils.alloca_once_value(builder, I64(0))
        rows, *fields = (v.load(arguments[0], 8 * index, I64) for index in range(1 + len(Operands._fields)))
        at = Operands(*fields)
        for size in (2, 4):
            with builder.if_then(builder.icmp_signed("==", rows, I64(-size))):
                Unpacking(v, bits, 1, table).emit_all(at, size)

        def emit_tiles(sizes: list[int], units: Units | None) -> None:
            for size in sizes:
                last = builder.sub(rows, I64(size - 1))
                with cgutils.for_range_slice(builder, builder.load(done), last, I64(size)) as (row, _):
                    Tile(v, bits, size, table, units).emit(at, row)
                    builder.store(builder.add(row, I64(size)), done)

        sizes, panel = [size for size in (8, 4, 2, 1) if 2 * size <= ISA.sums], Panel(v, bits, ROWS_AT_ONCE, table)
        if bits < 8 and v.wide_nibble_sums:
            with builder.if_then(rotation.rotates(v, rows, at.spans)):
                rotation.Rotated(v, bits, rotation.ROWS_AT_ONCE, table).emit_for(rows, at)
                builder.store(rows, done)
        if bits < 8:
            many = builder.icmp_signed(">=", builder.sub(rows, builder.load(done)), I64(LEAST_ROWS))
            with builder.if_then(cgutils.true_bit if panel.can_pair else many):
                units, suits = units_of(v, at.steps, bits, panel.can_pair)
                with builder.if_then(suits):
                    with builder.if_then(many):
                        panel.emit_for(rows, at, units)
                        builder.store(rows, done)
                    emit_tiles(sizes * panel.can_pair, units)
        emit_tiles([1] if panel.can_pair else sizes, None)

    return _emitted(types.void, 1, emit)


def record(bits: int) -> Any:
    """Takes the addresses of 64 floats, and of their record."""
    return _emitted(types.void, 2, lambda b, at: emit_record(Vectors(b, ISA), bits, *at))


def on_stack(size: int) -> Any:
    """Takes nothing, and gives the address of so many bytes."""
    return _emitted(types.int64, 0, lambda b, _: Vectors(b, ISA).room(size))


def _call(builder: ir.IRBuilder, arguments: list[ir.Value]) -> ir.Value:
    return builder.call(builder.inttoptr(arguments[0], ir.FunctionType(I64, [I64]).as_pointer()), arguments[1:])


def _free(builder: ir.IRBuilder, arguments: list[ir.Value]) -> None:
    Vectors(builder, ISA).call("free", ir.VoidType(), builder.inttoptr(arguments[0], I8.as_pointer()))


def _call_with(builder: ir.IRBuilder, arguments: list[ir.Value]) -> None:
    rest = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, arguments[1:]))
    _call(builder, [arguments[0], builder.ptrtoint(rest, I64)])


def _parallel_for(builder: ir.IRBuilder, arguments: list[ir.Value]) -> ir.Value:
    pool, count, worker, job = arguments
    kind, function = ir.FunctionType(I32, [I64] * 5), cgutils.alloca_once_value(builder, pool)
    with builder.if_then(is_team := builder.icmp_signed("<", pool, I64(0))):
        builder.store(Vectors(builder, ISA).load(builder.neg(pool), 0, I64), function)
    first = builder.select(is_team, builder.neg(pool), I64(0))
    return builder.call(
        builder.inttoptr(builder.load(function), kind.as_pointer()), [first, count, I64(1), worker, job]
    )


def _call_worker(builder: ir.IRBuilder, arguments: list[ir.Value]) -> None:
    builder.call(builder.inttoptr(arguments[0], ir.FunctionType(ir.VoidType(), [I64] * 3).as_pointer()), arguments[1:])


def _word(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, I64.as_pointer())


def _publish(builder: ir.IRBuilder, arguments: list[ir.Value]) -> None:
    builder.store_atomic(arguments[1], _word(builder, arguments[0]), "release", 8)


def _replace_if(builder: ir.IRBuilder, arguments: list[ir.Value]) -> ir.Value:
    return builder.extract_value(builder.cmpxchg(_word(builder, arguments[0]), *arguments[1:], "acq_rel", "acquire"), 1)


# (rows, spans): whether the tiles below 8 bits take them rotated.
rotates = _emitted(types.boolean, 2, lambda b, at: rotation.rotates(Vectors(b, ISA), *at))
# (spans that are left,)
next_chunk = _emitted(types.int64, 1, lambda b, at: rotation.next_chunk(Vectors(b, ISA), *at))
# (address of torch_parallel_for, count, address of a worker, its argument): the worker gets ranges of 0 to count.
# The first may also be minus the address of a team, as in `team.py`.
parallel_for = _emitted(types.int32, 4, _parallel_for)
# (bytes,): their address, or 0. Arrays of numba's own would need its run-time library, which is not loaded.
allocate = _emitted(types.int64, 1, lambda b, at: b.ptrtoint(Vectors(b, ISA).call("malloc", I8.as_pointer(), *at), I64))
# (address,)
free = _emitted(types.void, 1, _free)
# (address, bytes)
clear = _emitted(types.void, 2, lambda b, at: Vectors(b, ISA).clear(*at))
# (address of a C function, its one integer)
call = _emitted(types.int64, 2, _call)
# (integers): puts them on the stack, and calls the first, a C function, with the address of the rest.
call_with = _emitted(types.void, 2 + len(Operands._fields), _call_with)
# (address,): a pointer for numba.carray.
pointer = _emitted(types.voidptr, 1, lambda b, at: b.inttoptr(at[0], I8.as_pointer()))
# (address of an int64, amount): adds, and returns what was there.
fetch_add = _emitted(types.int64, 2, lambda b, at: b.atomic_rmw("add", _word(b, at[0]), at[1], "monotonic"))
# (address of an int64, value) and (address,): a thread that sees the value sees all that was written before it.
publish = _emitted(types.void, 2, _publish)
watch = _emitted(types.int64, 1, lambda b, at: b.load_atomic(_word(b, at[0]), "acquire", 8))
# (address of an int64, old, new): whether it was old, and so is now new.
replace_if = _emitted(types.boolean, 3, _replace_if)
# (address of a worker, begin, end, its argument)
call_worker = _emitted(types.void, 4, _call_worker)
pause = _emitted(types.void, 0, lambda b, _: Vectors(b, ISA).pause())
give_way = _emitted(types.void, 0, lambda b, _: Vectors(b, ISA).give_way())
# (address,)
prefetch_far = _emitted(types.void, 1, lambda b, at: Vectors(b, ISA).prefetch(at[0], 0, "far"))
