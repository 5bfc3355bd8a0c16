"""Tensors that have not been read yet.

transformers renames, stacks and splits a checkpoint's tensors to suit the model. Given these, it only records how, and
the result can be read one box at a time: a layer of experts is never merged in float, nor an embedding read whole.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from lowvram.planning.provenance import Prior

aten = torch.ops.aten

Box = tuple[slice, ...]  # a start and a stop for every dimension

BOX_ELEMENTS = 2**20


@dataclass(frozen=True)
class Coding:
    """What is known of a tensor besides its values."""

    prior: Prior | None = None  # if it is stored quantized
    spacing: "Deferred | None" = None  # for each weight, how far apart the values of neighbouring codes are
    saved: Any = None  # the `SavedTensor` that it is, unchanged


class Deferred(Tensor):
    """Its dtype says what it should become. `read` gives the values as they are stored, so they are rounded once."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, *_: object) -> "Deferred":
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))

    def __init__(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        read: Callable[[Box], Tensor],
        origin: str,
        coding: Coding | None = None,
    ) -> None:
        self._read, self.origin, self.coding = read, origin, coding or Coding()

    def read(self, box: Box = ()) -> Tensor:
        """Dimensions that the box leaves out are read whole."""
        return self._read((*box, *(slice(0, size) for size in self.shape[len(box) :])))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({self.origin})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if func is aten.equal.default:  # asked of weights that the config ties and the checkpoint holds twice
            return _equal(*args)
        if func._schema.is_mutable or not all(
            isinstance(out.type, torch.TensorType | torch.ListType) for out in func._schema.returns
        ):
            return _run_now(func, args, kwargs)
        if func in (aten.detach.default, aten.alias.default):  # by far the most frequent
            return Deferred(first.shape, first.dtype, first._read, first.origin, first.coding)
        like = func(*_on_meta(args), **_on_meta(kwargs) | ({"device": "meta"} if "device" in kwargs else {}))
        if kwargs.get("device") == torch.device("meta"):
            return like
        sources = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Deferred)]
        origin = sources[0].origin
        if func in _UNCHANGED:
            return Deferred(like.shape, like.dtype, first._read, origin, first.coding)
        if func in _BY_BOX and (func is aten.transpose.int or all(isinstance(part, Deferred) for part in first)):
            return Deferred(like.shape, like.dtype, _BY_BOX[func](*args), origin, _rearranged(func, args, sources))
        # Any other operation runs on whole tensors, when its result is first read.
        whole = cache(lambda: tree_leaves(func(*_read_whole(args), **_read_whole(kwargs))))
        (results, structure), coding = tree_flatten(like), _off_grid(sources)

        def read(index: int, box: Box) -> Tensor:
            return whole()[index][box]

        made = (Deferred(t.shape, t.dtype, partial(read, index), origin, coding) for index, t in enumerate(results))
        return tree_unflatten(made, structure)


def _off_grid(sources: list[Deferred]) -> Coding:
    """Of a result whose groups of weights may not be those of its sources."""
    priors = [source.coding.prior.off_grid() for source in sources if source.coding.prior]
    return Coding(max(priors, key=lambda prior: prior.format)) if len(priors) == len(sources) else Coding()


def _rearranged(func: Any, args: Sequence[Any], sources: list[Deferred]) -> Coding:
    """Of a result that is made of whole rows or columns of its sources."""
    first = sources[0].coding
    if any((s.coding.prior, s.coding.spacing is None) != (first.prior, first.spacing is None) for s in sources):
        return _off_grid(sources)
    spacings = tree_map_only(Deferred, lambda source: source.coding.spacing, args)
    return replace(first, spacing=None if first.spacing is None else func(*spacings), saved=None)


def boxes(shape: Sequence[int]) -> Iterator[Box]:
    """Covers a tensor with boxes of a bounded size."""
    if math.prod(shape) <= BOX_ELEMENTS:
        yield ()
        return
    step = max(1, BOX_ELEMENTS // math.prod(shape[1:]))
    for start in range(0, shape[0], step):
        for inner in boxes(shape[1:]):
            yield (slice(start, min(start + step, shape[0])), *inner)


def _on_meta(tree: Any) -> Any:
    return tree_map_only(Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"), tree)


def _widened(tensor: Deferred) -> Tensor:
    return tensor.read().to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True).contiguous()


def _read_whole(tree: Any) -> Any:
    return tree_map_only(Deferred, _widened, tree)


def _run_now(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """For an operation that writes, or that gives a number."""
    values = _read_whole(args)
    result = func(*values, **_read_whole(kwargs))
    if not (func._schema.is_mutable and isinstance(args[0], Deferred)):
        return result
    args[0]._read, args[0].coding = values[0].__getitem__, Coding()
    return args[0]


def _equal(left: Tensor, right: Tensor) -> bool:
    def part(tensor: Tensor, box: Box) -> Tensor:
        return (tensor.read(box) if isinstance(tensor, Deferred) else tensor[box]).float()

    if isinstance(left, Deferred) and isinstance(right, Deferred) and left._read is right._read:
        return True
    return left.shape == right.shape and all(
        torch.equal(part(left, box), part(right, box)) for box in boxes(left.shape)
    )


def _transposed(tensor: Deferred, first: int, second: int) -> Callable[[Box], Tensor]:
    def read(box: Box) -> Tensor:
        swapped = list(box)
        swapped[first], swapped[second] = box[second], box[first]
        return tensor.read(tuple(swapped)).transpose(first, second)

    return read


def _stacked(parts: Sequence[Deferred], dim: int = 0) -> Callable[[Box], Tensor]:
    def read(box: Box) -> Tensor:
        axis = dim % len(box)
        return torch.stack([part.read(box[:axis] + box[axis + 1 :]) for part in parts[box[axis]]], axis)

    return read


def _joined(parts: Sequence[Deferred], dim: int = 0) -> Callable[[Box], Tensor]:
    def read(box: Box) -> Tensor:
        axis, pieces, offset = dim % len(box), [], 0
        for part in parts:
            start, stop = max(box[axis].start - offset, 0), min(box[axis].stop - offset, part.shape[axis])
            if start < stop:
                pieces.append(part.read((*box[:axis], slice(start, stop), *box[axis + 1 :])))
            offset += part.shape[axis]
        return torch.cat(pieces, axis)

    return read


_UNCHANGED = {aten.clone.default, aten._to_copy.default}
_BY_BOX: dict[Any, Callable[..., Callable[[Box], Tensor]]] = {
    aten.transpose.int: _transposed,
    aten.stack.default: _stacked,
    aten.cat.default: _joined,
}
