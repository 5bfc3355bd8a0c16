"""Codes that lie as their matrix does, beside a grid of scales: FP8, compressed-tensors and MXFP4."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lowvram.errors import CheckpointError
from lowvram.imported.decoding import (
    Rows,
    Tensors,
    affine,
    floats,
    group_index,
    group_of,
    integers,
    misshapen,
    stems,
    take,
    unpack,
)
from lowvram.loading.deferred import Box, Deferred
from lowvram.planning.provenance import Prior
from lowvram.weights.constants import MXFP4_CODES

FP8, MXFP4 = Prior("int8", False), Prior("mxfp4", True)

_HALVES = (torch.tensor(MXFP4_CODES) - 16) / 2
_PAIRS = torch.stack([_HALVES.repeat(16), _HALVES.repeat_interleave(16)], 1)  # the two values of each byte


def _powers(exponents: Tensor) -> Tensor:
    return (exponents.view(torch.uint8).int() << 23).view(torch.float32)  # 255, which stands for NaN, gives infinity


def _grid(tensor: Deferred, shape: Sequence[int], block: Sequence[Any]) -> tuple[Rows, int]:
    """Reads a value for each group of each row, from one for a tensor, a channel, a group or a block. And the group."""
    *stack, n, k = shape
    inner = tensor.shape[len(stack) :] if tensor.numel() > 1 else ()
    if len(inner) > 2 or (tensor.numel() > 1 and list(tensor.shape[: len(stack)]) != stack):
        raise misshapen(tensor)
    down, across = (*inner, 1, 1)[:2]
    height, group = group_of(n, down, block[0], tensor), group_of(k, across, block[1], tensor)

    def read(rows: Box) -> Tensor:
        *above, wanted = rows
        first, last = wanted.start // height, (wanted.stop - 1) // height
        box = (*above, slice(first, last + 1))[: tensor.dim()] if tensor.numel() > 1 else ()
        values = tensor.read(box)
        values = _powers(values) if values.dtype in (torch.uint8, torch.float8_e8m0fnu) else values.float()
        values = values.reshape(*[-1] * len(stack), last + 1 - first, across)
        return values[..., torch.arange(wanted.start, wanted.stop) // height - first, :]

    return read, group


def scaled(weight: Deferred, scale: Deferred, block: Sequence[Any] = (None, None), zeros: Deferred | None = None,
           bits: int = 8, order: Deferred | None = None) -> Deferred:  # fmt: skip
    """A weight of one byte each, in FP8 or as signed integers."""
    if weight.dim() not in (2, 3) or not weight.numel():
        raise misshapen(weight)
    k, (scales, group) = weight.shape[-1], _grid(scale, weight.shape, block)
    symmetric = zeros is None or not zeros.read().float().any()
    prior = FP8 if weight.is_floating_point() else integers(bits, group if group < k else None, symmetric)
    if order is not None and order.shape != (k,):
        raise misshapen(order)
    index = None if order is None else group_index(order, -(-k // group), group)
    offsets = 0.0 if symmetric or zeros is None else _grid(zeros, weight.shape, block)[0]
    return affine(tuple(weight.shape), weight.origin, prior, group, index, weight.read, scales, offsets)


def _mxfp4(codes: Deferred, exponents: Deferred) -> Deferred:
    """Two codes a byte, the low nibble first, and a power of two for each 32."""
    *outer, groups = exponents.shape
    if codes.shape not in ((*outer, groups, 16), (*outer, groups * 16)) or not outer:
        raise misshapen(codes)

    def values(rows: Box) -> Tensor:
        scales = _powers(exponents.read(rows))
        return F.embedding(codes.read(rows).int(), _PAIRS).view(*scales.shape, 32).mul_(scales[..., None]).flatten(-2)

    return floats((*outer, groups * 32), codes.origin, MXFP4, values)


def read_mxfp4(tensors: Tensors, _settings: dict[str, Any]) -> Tensors:
    """gpt-oss's experts, which the model holds transposed."""
    part = partial(take, tensors, dtype=torch.uint8)
    return {s: _mxfp4(part(f"{s}_blocks"), part(f"{s}_scales")).mT for s in stems(tensors, "_blocks")}  # type: ignore[misc]


def read_fp8(tensors: Tensors, settings: dict[str, Any]) -> Tensors:
    found, block = {}, settings.get("weight_block_size") or (None, None)
    for ending in ("_scale_inv", "_scale"):  # both multiply
        for name in (name for name in stems(tensors, ending) if name in tensors and tensors[name].itemsize == 1):
            if not tensors[name].is_floating_point():
                raise CheckpointError(
                    f"{tensors[name].origin} is packed in 4 bits, and lowvram reads only its FP8 kind."
                )
            found[name] = scaled(take(tensors, name), take(tensors, name + ending), block)
    return found


def _unpacked(packed: Deferred, shape: tuple[int, ...], bits: int) -> Deferred:
    """compressed-tensors packs each row's signed numbers with an offset."""
    if packed.shape != (*shape[:-1], -(-shape[-1] * bits // 32)):
        raise misshapen(packed)

    def read(box: Box) -> Tensor:
        return (unpack(packed.read(box[:-1]), bits, shape[-1]) - 2 ** (bits - 1)).view(torch.int8)[..., box[-1]]

    return Deferred(shape, torch.int8, read, packed.origin)


def is_shuffled(kind: dict[str, Any]) -> bool:
    return kind.get("actorder") in ("group", "dynamic", True)


def _compressed(tensors: Tensors, name: str, kinds: list[dict[str, Any]]) -> Deferred:
    """`kinds`: the settings of each group of layers. The shapes tell which is this weight's."""

    def part(ending: str, needed: bool) -> Deferred | None:
        return take(tensors, f"{name}_{ending}") if needed else tensors.pop(f"{name}_{ending}", None)

    scale, order = take(tensors, f"{name}_scale"), part("g_idx", all(map(is_shuffled, kinds)))
    zeros = part("zero_point", not any(kind.get("symmetric", True) for kind in kinds))
    widths = sorted({kind["num_bits"] for kind in kinds})
    if f"{name}_packed" not in tensors:
        weight, bits = take(tensors, name), widths[-1]
    elif tensors[f"{name}_packed"].dtype == torch.uint8:
        return _mxfp4(take(tensors, f"{name}_packed"), scale)
    else:
        packed, shape = take(tensors, f"{name}_packed", dtype=torch.int32), take(tensors, f"{name}_shape", (2,), (3,))
        sizes = tuple(map(int, shape.read()))
        bits = next((bits for bits in widths if -(-sizes[-1] * bits // 32) == packed.shape[-1]), widths[-1])
        weight = _unpacked(packed, sizes, bits)
        if zeros is not None and zeros.dtype == torch.int32:  # which are packed down the columns
            zeros = _unpacked(zeros.mT, tuple(scale.mT.shape), bits).mT  # type: ignore[arg-type, assignment]
    blocks = (kind.get("block_structure") or (1, kind.get("group_size")) for kind in kinds if kind["num_bits"] == bits)
    return scaled(weight, scale, next(blocks), zeros, bits, order)


def read_compressed(tensors: Tensors, settings: dict[str, Any]) -> Tensors:
    kinds = [group["weights"] for group in settings["config_groups"].values() if group.get("weights")]
    names = [
        n for n in stems(tensors, "_scale") if f"{n}_packed" in tensors or (n in tensors and tensors[n].itemsize == 1)
    ]
    found = {name: _compressed(tensors, name, kinds) for name in names}
    for name in (name for name in stems(tensors, "_scale") if name.endswith("weight") and name in tensors):
        raise CheckpointError(f"{tensors[name].origin} is in float, and has scales to round it by. Save it compressed.")
    return found
