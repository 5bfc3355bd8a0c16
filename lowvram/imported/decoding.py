"""What all readers share: a weight as codes and scales, which become floats a few rows at a time."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lowvram.errors import CheckpointError
from lowvram.loading.deferred import Box, Coding, Deferred
from lowvram.planning.provenance import Prior
from lowvram.weights.formats import FORMATS

Rows = Callable[[Box], Tensor]  # from a box over all dimensions but the last, which is given whole
Tensors = dict[str, Deferred]


def integers(bits: int, group: int | None, symmetric: bool = True) -> Prior:
    """For evenly spaced codes. `group`: how many consecutive inputs share a scale; None for a whole channel."""
    format = f"int{max(4, bits)}" if bits <= 6 else "int8"
    prior, aligned = Prior(format, True), group is None or group % FORMATS[format].group == 0
    return prior if aligned and (symmetric or bits <= 6) else prior.off_grid()


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """The last dimension is a stream of bits, the lowest first. Gives its first `count` numbers, as uint8."""
    data = words.contiguous().view(-1).view(torch.uint8).view(*words.shape[:-1], -1)
    if 8 % bits == 0:
        return (torch.stack([data >> shift for shift in range(0, 8, bits)], -1) & 2**bits - 1).flatten(-2)[..., :count]
    starts, wide = torch.arange(count) * bits, F.pad(data, (0, 1)).int()
    pairs = wide[..., starts // 8] | wide[..., starts // 8 + 1] << 8
    return (pairs >> starts % 8 & 2**bits - 1).to(torch.uint8)


def spread(values: Tensor, group: int, k: int) -> Tensor:
    """From one value for each group to one for each weight."""
    return values[..., None].expand(*values.shape, group).flatten(-2)[..., :k]


def floats(shape: tuple[int, ...], origin: str, prior: Prior, values: Rows, spacing: Rows | None = None) -> Deferred:
    def deferred(rows: Rows, coding: Coding) -> Deferred:
        return Deferred(shape, torch.float32, lambda box: rows(box[:-1])[..., box[-1]], origin, coding)

    return deferred(values, Coding(prior, deferred(spacing, Coding()) if spacing and prior.exact else None))


def take(tensors: Tensors, name: str, *shapes: tuple[int, ...], dtype: torch.dtype | None = None) -> Deferred:
    """Removes a part of a packed weight, which must have one of the shapes if any are given."""
    if name not in tensors:
        raise CheckpointError(f"The checkpoint lacks {name}, without which its quantized weight cannot be read.")
    tensor = tensors.pop(name)
    if shapes and tuple(tensor.shape) not in shapes:
        raise misshapen(tensor)
    if dtype and tensor.dtype != dtype:
        raise CheckpointError(f"{tensor.origin} has the type {tensor.dtype}, where lowvram reads only {dtype}.")
    return tensor


def misshapen(tensor: Deferred) -> CheckpointError:
    return CheckpointError(
        f"{tensor.origin} has the shape {list(tensor.shape)}, which does not suit the other parts of its weight or "
        "the quantization_config in config.json."
    )


def stems(tensors: Tensors, ending: str) -> list[str]:
    return [name.removesuffix(ending) for name in tensors if name.endswith(ending)]


def group_of(size: int, groups: int, stated: Any, tensor: Deferred) -> int:
    """How many rows or columns share a scale. Only a stated size may leave a shorter last group."""
    if isinstance(stated, int) and stated > 0 and -(-size // stated) == groups:
        return stated
    if groups < 1 or size % groups:
        raise misshapen(tensor)
    return size // groups


def group_index(tensor: Deferred, groups: int, group: int) -> Tensor | None:
    """Each input's group, where the inputs were quantized out of order (act-order)."""
    index = tensor.read().long()
    if torch.equal(index, torch.arange(len(index)) // group):
        return None
    if index.min() < 0 or index.max() >= groups:
        raise CheckpointError(f"{tensor.origin} names groups that its weight does not have.")
    if len(index.unique()) < groups:
        raise CheckpointError(f"{tensor.origin} is damaged: it gives no input to some of its weight's groups.")
    return index


def affine(
    shape: tuple[int, ...], origin: str, prior: Prior, group: int, index: Tensor | None, codes: Rows, scales: Rows,
    zeros: Rows | float,
) -> Deferred:  # fmt: skip
    """w = (code - zero) * scale, with a scale and a zero point for each group of a row."""

    def for_each(per_group: Tensor) -> Tensor:
        return spread(per_group.float(), group, shape[-1]) if index is None else per_group.float()[..., index]

    def apply(change: Callable[[Tensor, Tensor], Tensor], found: Tensor, per_group: Tensor) -> Tensor:
        """In parts, since each scratch as large as a tile can leave a hole of that size in the heap."""
        for part, own in zip(found.chunk(4, -2), per_group.chunk(4, -2), strict=True):
            change(part, for_each(own))
        return found

    def values(rows: Box) -> Tensor:
        found = codes(rows).to(torch.float32, copy=True)
        found = apply(Tensor.sub_, found, zeros(rows)) if callable(zeros) else found.sub_(zeros)
        return apply(Tensor.mul_, found, scales(rows))

    return floats(shape, origin, prior if index is None else prior.off_grid(), values, lambda r: for_each(scales(r)))
