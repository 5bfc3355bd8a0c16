"""What torch's operations do with a PackedTensor. Whatever is not listed gets a float copy, with a warning."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lowvram.errors import PackedWeightError, warn
from lowvram.weights import matmul, reference
from lowvram.weights.callers import called_by
from lowvram.weights.packed import Packed, fill
from lowvram.weights.tensor import PackedTensor, refusal

aten = torch.ops.aten

# How often each operation has had to dequantize a whole weight.
dequantized: Counter[str] = Counter()

# A handler returns NotImplemented for arguments that it cannot serve from the packed form.
_HANDLERS: dict[Any, Callable[..., Any]] = {}


def _handles(*operations: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        _HANDLERS.update(dict.fromkeys(operations, handler))
        return handler

    return register


def dispatch(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if func.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference():
        with torch.inference_mode(False):  # a view must be of the same kind as its base
            return dispatch(func, args, kwargs)
    if func in _HANDLERS and (result := _HANDLERS[func](*args, **kwargs)) is not NotImplemented:
        return result
    if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):  # seen in inference mode
        return func.decompose(*args, **kwargs)
    if func.overloadpacket in _SHAPE_ONLY:
        return func(
            torch.empty((), dtype=args[0].dtype, device=args[0].device).expand(args[0].shape), *args[1:], **kwargs
        )
    return _on_float_copies(func, args, kwargs)


_SHAPE_ONLY = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like),
    *(aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full, aten.is_pinned),
}


def _on_float_copies(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    written = [given.get(argument.name) for argument in func._schema.arguments if argument.is_write]
    if any(isinstance(target, PackedTensor) for target in tree_leaves(written)):
        raise refusal(f"{func.overloadpacket.__name__}()")
    if not dequantized[str(func)]:
        warn(f"{func} has no kernel for quantized weights, so each call makes a float copy of the whole weight.")
    dequantized[str(func)] += 1
    args, kwargs = tree_map_only(PackedTensor, PackedTensor.dequantize, (args, kwargs))
    result = func(*args, **kwargs)
    return tree_map_only(Tensor, _read_only, result) if func.is_view else result


class ReadOnly(Tensor):
    """Float values that stand where a view of a weight was asked for. A write to them would be lost, so it raises."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        in_place = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
        target = kwargs.get("out", args[0] if args and in_place else kwargs.get("tensor") if in_place else None)
        if isinstance(target, cls):
            raise refusal(f"{name}() on a view")
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            held = {given.untyped_storage().data_ptr() for given in tree_leaves(args) if isinstance(given, cls)}
            return tree_map_only(
                Tensor, lambda t: _read_only(t) if t.untyped_storage().data_ptr() in held else t, result
            )


_ASSIGNMENTS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}


def _read_only(values: Tensor) -> Tensor:
    return Tensor._make_subclass(ReadOnly, values)


@_handles(aten.detach.default, aten.alias.default)
def _same(w: PackedTensor) -> Tensor:
    return w.like(w.packed)


@_handles(aten.clone.default)
def _clone(w: PackedTensor, **_: object) -> Tensor:
    return PackedTensor(w.packed.copy_to(w.device), w.dtype, w.transposed)


@_handles(aten._to_copy.default)
def _to(w: PackedTensor, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: object) -> Any:
    """Another float type changes only the type in which results come. The packed tensors stay as they are."""
    dtype = dtype or w.dtype
    if not dtype.is_floating_point or dtype.itemsize == 1:
        return NotImplemented
    if device not in (None, w.device) or dtype == w.dtype:
        return PackedTensor(w.packed.copy_to(device or w.device), dtype, w.transposed)
    return w.cast(dtype)


@_handles(aten.copy_.default)
def _copy(w: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    """Replaces a whole weight, as `load_state_dict` does."""
    if not isinstance(w, PackedTensor) or w.excerpt or called_by("peft", "merge"):
        return NotImplemented
    if isinstance(source, PackedTensor):
        if (source.packed.format, source.shape, source.transposed) == (w.packed.format, w.shape, w.transposed):
            for part, new in zip(w.writable().tensors, source.packed.tensors, strict=True):
                part.copy_(new)
            return w
        source = source.dequantize()
    if not all(extreme.isfinite() for extreme in source.aminmax()):
        raise PackedWeightError("Values that hold NaN or infinity cannot be copied into a quantized weight.")
    source = source.expand(w.shape)
    fill(w.writable(), (source.mT if w.transposed else source).__getitem__)
    return w


@_handles(aten.mul_.Tensor, aten.mul_.Scalar)
def _scale(w: Tensor, factor: object) -> Any:
    """A positive number changes only the steps, so nothing is rounded. RWKV rescales its layers so."""
    if not isinstance(w, PackedTensor) or w.excerpt or not isinstance(factor, int | float) or not 0 < factor < math.inf:
        return NotImplemented
    w.writable().steps.mul_(factor)
    return w


@_handles(aten.div_.Tensor, aten.div_.Scalar)
def _divide(w: Tensor, divisor: object) -> Any:
    return _scale(w, 1 / divisor) if isinstance(divisor, int | float) and divisor else NotImplemented


@_handles(aten.t.default, aten.transpose.int)
def _transpose(w: PackedTensor, first: int = 0, second: int = 1) -> Any:
    rank = w.dim()
    return w.like(w.packed, flip=True) if {first % rank, second % rank} == {rank - 2, rank - 1} else NotImplemented


@_handles(aten.permute.default)
def _permute(w: PackedTensor, order: list[int]) -> Any:
    *stack, rows, columns = range(w.dim())
    return _transpose(w, -2, -1) if [axis % w.dim() for axis in order] == [*stack, columns, rows] else NotImplemented


@_handles(aten.expand.default)
def _expand(w: PackedTensor, size: list[int], **_: object) -> Any:
    """With `_view`, this is how torch.matmul brings a weight to bmm."""
    if w.dim() != 2 and list(w.shape) != size:
        return NotImplemented
    return w.like(w.packed.map(lambda part: part.expand(*size[:-2], -1, -1, -1)), excerpt=True)


@_handles(aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default)
def _view(w: PackedTensor, size: list[int], *_: object) -> Any:
    if size[-2:] != list(w.shape[-2:]):
        return NotImplemented
    return w.like(w.packed.map(lambda part: part.reshape(*size[:-2], *part.shape[-3:])))


@_handles(aten.select.int)
def _select(w: PackedTensor, dim: int, index: int) -> Any:
    if dim % w.dim() == 0 and w.dim() > 2:
        return w.like(w.packed.expert(index))
    row = _index(w, [torch.tensor(index)]) if dim % w.dim() == 0 else NotImplemented
    return row if row is NotImplemented else _read_only(row)


@_handles(aten.slice.Tensor)
def _slice(w: PackedTensor, dim: int = 0, start: int | None = None, stop: int | None = None, step: int = 1) -> Any:
    kept = range(w.shape[dim])[start:stop:step]
    if len(kept) == w.shape[dim]:
        return _same(w)
    if w.dim() != 2 or dim % 2 != w.transposed or step != 1 or not kept:
        return NotImplemented
    return w.like(w.packed.rows(kept.start, kept.stop), excerpt=True)


@_handles(aten.split.Tensor, aten.split_with_sizes.default)
def _split(w: PackedTensor, sizes: int | list[int], dim: int = 0) -> Any:
    pieces, start = [], 0
    for piece in torch.empty(w.shape[dim], device="meta").split(sizes):
        pieces.append(_slice(w, dim, start, start + len(piece)))
        start += len(piece)
    return NotImplemented if any(piece is NotImplemented for piece in pieces) else pieces


@_handles(aten.embedding.default)
def _embedding(w: PackedTensor, index: Tensor, *_: object) -> Any:
    if w.dim() != 2 or w.transposed:
        return NotImplemented
    return w.packed.lookup(index.reshape(-1), w.dtype).reshape(*index.shape, w.packed.k)


@_handles(aten.index.Tensor)
def _index(w: PackedTensor, indices: list[Tensor | None]) -> Any:
    index, *others = indices
    if others or index is None or index.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    index = index.to(w.device)
    if w.dim() > 2:
        return w.like(w.packed.map(lambda part: part[index]), excerpt=True)
    return _embedding(w, torch.where(index < 0, index + len(w), index))


@_handles(aten.index_select.default)
def _index_select(w: PackedTensor, dim: int, index: Tensor) -> Any:
    return _index(w, [index]) if dim == 0 else NotImplemented


def _times(x: Tensor, weight: Packed, transposed: bool, bias: Tensor | None = None) -> Tensor:
    if transposed:
        return matmul.linear(x, weight, bias)
    product = reference.linear_transposed(x, weight)
    return product if bias is None else product + bias


@_handles(aten.mm.default, aten.bmm.default)
def _matmul(left: Tensor, right: Tensor) -> Any:
    if isinstance(left, PackedTensor):
        if isinstance(right, PackedTensor):
            return NotImplemented
        return _matmul(right.mT, _transpose(left, -2, -1)).mT.contiguous()
    assert isinstance(right, PackedTensor)
    if right.dim() == 2:
        return _times(left, right.packed, right.transposed)
    if right.codes.stride(0) == 0:  # one matrix, expanded
        return _times(left, right.packed.expert(0), right.transposed)
    if right.transposed:
        ids = torch.arange(len(left), device=left.device).repeat_interleave(left.shape[1])
        return matmul.experts(left.flatten(0, 1), right.packed, ids).unflatten(0, left.shape[:2])
    return torch.stack([_times(x, right.packed.expert(index), False) for index, x in enumerate(left)])


@_handles(aten.mv.default)
def _matrix_vector(w: PackedTensor, x: Tensor) -> Tensor:
    return _matmul(w, x[:, None])[:, 0]


@_handles(aten.addmm.default)
def _addmm(bias: Tensor, x: Tensor, w: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    if not isinstance(w, PackedTensor) or isinstance(x, PackedTensor) or (beta, alpha) != (1, 1):
        return NotImplemented
    return _times(x, w.packed, w.transposed, bias)
