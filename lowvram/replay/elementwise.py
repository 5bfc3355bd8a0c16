"""Elementwise operations and small reductions in float32, as rows of the table of `cpu_kernels/program_workers.py`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowvram.cpu_kernels.jobs import program as kinds

aten = torch.ops.aten

SMALL_PRODUCT, FEW_TERMS = 2**19, 16  # beyond which torch's own kernels are quicker than a call of them is slow


class Loop(NamedTuple):
    """out = kind(a, b), where a and b broadcast. A reduction's `out` is expanded along its last dimension."""

    kind: int
    out: Tensor | None  # here and in b, None is one spare number for each innermost loop over a
    a: Tensor
    b: Tensor | float | None = 0.0


def _binary(kind: int) -> Callable[..., list[Loop] | None]:
    return lambda out, a, b, **options: None if options else [Loop(kind, out, a, b)]


def _unary(kind: int) -> Callable[..., list[Loop] | None]:
    return lambda out, a, **_: [Loop(kind, out, a)]


def _power(out: Tensor, a: Tensor, exponent: float) -> list[Loop] | None:
    square = Loop(kinds.MULTIPLY, out, a, a)
    return {2: [square], 3: [square, Loop(kinds.MULTIPLY, out, out, a)], -0.5: [Loop(kinds.RSQRT, out, a)]}.get(
        exponent
    )


def _is_last(dims: tuple[int, ...] | None, a: Tensor) -> bool:
    return dims is not None and a.dim() > 0 and [dim % a.dim() for dim in dims] == [a.dim() - 1] and a.shape[-1] > 1


def _scaled_sum(out: Tensor, a: Tensor, keepdim: bool, factor: float) -> list[Loop]:
    return [Loop(kinds.DOT, (out if keepdim else out[..., None]).expand(a.shape), a, factor)]


def _mean(out: Tensor, a: Tensor, dims: tuple[int, ...] | None, keepdim: bool = False, **_: Any) -> list[Loop] | None:
    return _scaled_sum(out, a, keepdim, 1 / a.shape[-1]) if _is_last(dims, a) else None


def _sum(out: Tensor, a: Tensor, dims: tuple[int, ...] | None, keepdim: bool = False, **_: Any) -> list[Loop] | None:
    if _is_last(dims, a):
        return _scaled_sum(out, a, keepdim, 1.0)
    if not dims or len(dims) > 1 or not a.dim() or not 0 < a.shape[dims[0]] <= FEW_TERMS:
        return None
    first, *others = a.split(1, dims[0]) if keepdim else a.unbind(dims[0])
    return [Loop(kinds.COPY, out, first), *(Loop(kinds.ADD, out, out, term) for term in others)]


def _softmax(out: Tensor, a: Tensor, dim: int, _widen: bool) -> list[Loop] | None:
    if not _is_last((dim,), a):
        return None
    shifted = [Loop(kinds.MAXIMUM, None, a), Loop(kinds.SUBTRACT, out, a, None), Loop(kinds.EXP, out, out)]
    return [*shifted, Loop(kinds.DOT, None, out, 1.0), Loop(kinds.DIVIDE, out, out, None)]


def _layer_norm(
    results: tuple[Tensor, ...], a: Tensor, shape: tuple, gains: Tensor | None, bias: Tensor | None, eps: float
) -> list[Loop] | None:
    if len(shape) > 1 or not _is_last((-1,), a):
        return None
    (out, mean, factor), share = results, 1 / a.shape[-1]
    centred = [*_scaled_sum(mean, a, True, share), Loop(kinds.SUBTRACT, out, a, mean)]
    spread = [Loop(kinds.DOT, factor.expand(a.shape), out, out), Loop(kinds.MULTIPLY, factor, factor, share)]
    spread += [Loop(kinds.ADD, factor, factor, eps), Loop(kinds.RSQRT, factor, factor)]
    last = (kinds.MULTIPLY, factor), (kinds.MULTIPLY, gains), (kinds.ADD, bias)
    return [*centred, *spread, *(Loop(kind, out, out, b) for kind, b in last if b is not None)]


def _gelu(out: Tensor, a: Tensor, approximate: str = "none") -> list[Loop]:
    return [Loop(kinds.GELU if approximate == "tanh" else kinds.ERF_GELU, out, a)]


def _small_product(out: Tensor, a: Tensor, b: Tensor) -> list[Loop] | None:
    """As a router's."""
    suits = b.stride(0) == 1 < len(b) and len(a) * b.numel() <= SMALL_PRODUCT
    return [Loop(kinds.DOT, out[..., None].expand(-1, -1, len(b)), a[:, None], b.T)] if suits else None


def _outer_product(out: Tensor, a: Tensor, b: Tensor) -> list[Loop] | None:
    """As of frequencies and positions."""
    return [Loop(kinds.MULTIPLY, out, a, b)] if a.shape[-1] == 1 else None


def _small_biased_product(out: Tensor, bias: Tensor, a: Tensor, b: Tensor, **factors: Any) -> list[Loop] | None:
    product = None if factors else _small_product(out, a, b)
    return product and [*product, Loop(kinds.ADD, out, out, bias)]


def _cat(out: Tensor, parts: tuple[Tensor, ...], dim: int = 0) -> list[Loop] | None:
    if any(part.dim() != out.dim() for part in parts):
        return None
    places = out.split([part.shape[dim] for part in parts], dim)
    return [Loop(kinds.COPY, place, part) for place, part in zip(places, parts, strict=True)]


def _stack(out: Tensor, parts: tuple[Tensor, ...], dim: int = 0) -> list[Loop] | None:
    return [Loop(kinds.COPY, place, part) for place, part in zip(out.unbind(dim), parts, strict=True)]


# Each takes the result, or a tuple of several, then the operation's own arguments. None means that torch must run it.
LOOPS: dict[Any, Callable[..., list[Loop] | None]] = {
    **dict.fromkeys((aten.add.Tensor, aten.add_.Tensor), _binary(kinds.ADD)),
    **dict.fromkeys((aten.mul.Tensor, aten.mul_.Tensor), _binary(kinds.MULTIPLY)),
    **dict.fromkeys((aten.sub.Tensor, aten.sub_.Tensor), _binary(kinds.SUBTRACT)),
    **dict.fromkeys((aten.div.Tensor, aten.div_.Tensor), _binary(kinds.DIVIDE)),
    **dict.fromkeys((aten.clone.default, aten._to_copy.default), _unary(kinds.COPY)),
    aten.rsqrt.default: _unary(kinds.RSQRT),
    aten.silu.default: _unary(kinds.SILU),
    aten.sigmoid.default: _unary(kinds.SIGMOID),
    aten.tanh.default: _unary(kinds.TANH),
    aten.cos.default: _unary(kinds.COS),
    aten.sin.default: _unary(kinds.SIN),
    aten.relu.default: _unary(kinds.RELU),
    aten.gelu.default: _gelu,
    aten.neg.default: lambda out, a: [Loop(kinds.MULTIPLY, out, a, -1.0)],
    aten.pow.Tensor_Scalar: _power,
    aten.mean.dim: _mean,
    aten.sum.dim_IntList: _sum,
    aten._softmax.default: _softmax,
    aten.native_layer_norm.default: _layer_norm,
    aten.mm.default: _small_product,
    aten.bmm.default: _outer_product,
    aten.addmm.default: _small_biased_product,
    aten.cat.default: _cat,
    aten.stack.default: _stack,
}


def as_row(kind: int, tensors: list[Tensor]) -> list[int] | None:
    """For the result and the two operands. None if they need more nested loops than a row has."""
    shape = tensors[0].shape
    strides = [(tensor if tensor.shape == shape else tensor.expand(shape)).stride() for tensor in tensors]
    loops: list[tuple[int, ...]] = []  # a count and three strides, outermost first
    for count, *steps in zip(shape, *strides, strict=True):
        if count == 1:
            continue
        if loops and all(outer == count * step for outer, step in zip(loops[-1][1:], steps, strict=True)):
            count *= loops.pop()[0]
        loops.append((count, *steps))
    if len(loops) > kinds.LOOPS:
        return None
    counts, *by_tensor = zip(*[(1, 0, 0, 0)] * (kinds.LOOPS - len(loops)), *loops, strict=True)
    return [
        kind,
        *(tensor.data_ptr() for tensor in tensors),
        *counts,
        *(tensor.itemsize * step for tensor, steps in zip(tensors, by_tensor, strict=True) for step in steps),
    ]
