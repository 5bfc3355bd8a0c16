"""GPTQ and AWQ. Both store a matrix as [inputs, outputs], with a scale and a packed zero point for each group."""

from typing import Any

import torch
from torch import Tensor

from lowvram.imported.decoding import (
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

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight outputs among the nibbles of their word


def _columns(tensor: Deferred, outputs: slice) -> Tensor:
    return tensor.read((slice(0, len(tensor)), outputs))


def _packed_columns(tensor: Deferred, outputs: slice, bits: int, places: list[int] | None = None) -> Tensor:
    """[outputs, rows] of a tensor that is packed along its outputs. 32 of them fill whole words at any width."""
    first, last = outputs.start // 32, -(-outputs.stop // 32)
    words = _columns(tensor, slice(first * bits, min(last * bits, tensor.shape[1])))
    if 32 % bits:
        numbers = unpack(words, bits, words.shape[1] * 32 // bits).T
    else:  # the words are transposed before they are unpacked, when there are fewest
        words = words.T.contiguous()
        shifted = [(words >> bits * place).to(torch.uint8) for place in places or range(32 // bits)]
        numbers = torch.stack(shifted, 1).bitwise_and_(2**bits - 1).flatten(0, 1)
    return numbers[outputs.start - 32 * first : outputs.stop - 32 * first]


def _plus(words: Deferred, number: int) -> Deferred:
    return Deferred(words.shape, words.dtype, lambda box: words.read(box) + number, words.origin)


def _parts(tensors: Tensors, stem: str) -> tuple[Deferred, Deferred, Deferred]:
    weight, zeros = (take(tensors, f"{stem}.{part}", dtype=torch.int32) for part in ("qweight", "qzeros"))
    parts = weight, zeros, take(tensors, f"{stem}.scales")
    for part in (part for part in parts if part.dim() != 2 or not part.numel()):
        raise misshapen(part)
    return parts


def is_shuffled(settings: dict[str, Any]) -> bool:
    """Whether the inputs that share a scale are scattered over a row, as act-order leaves them."""
    return bool(settings.get("desc_act") and settings.get("group_size") != -1 and not settings.get("static_groups"))


def _gptq(tensors: Tensors, stem: str, settings: dict[str, Any]) -> Deferred:
    weight, zeros, scales = _parts(tensors, stem)
    groups, n = scales.shape
    order = take(tensors, f"{stem}.g_idx") if is_shuffled(settings) else tensors.pop(f"{stem}.g_idx", None)
    widths = (bits for bits in (settings.get("bits", 4), 4, 8, 3, 2) if zeros.shape == (groups, -(-n * bits // 32)))
    if (bits := next(widths, None)) is None:  # a checkpoint may give some layers a width of their own
        raise misshapen(zeros)
    k = len(weight) * 32 // bits if order is None else order.numel()
    if weight.shape != (-(-k * bits // 32), n):
        raise misshapen(weight)
    group = group_of(k, groups, settings.get("group_size"), scales)
    # The first format stores each zero point less 1. Where that is -1, GPTQModel borrows from the next in the word.
    lowered = "gptq_v2" not in (settings.get("checkpoint_format"), settings.get("format"))
    if lowered and bits != 3 and "gptqmodel" in str(settings.get("meta")):
        lowered, zeros = False, _plus(zeros, sum(1 << shift for shift in range(0, 32, bits)))

    def zero_points(rows: Box) -> Tensor:
        return (_packed_columns(zeros, rows[0], bits).int() + lowered) % 2**bits

    symmetric = bits <= 6 or bool((zero_points((slice(0, n),)) == 2 ** (bits - 1)).all())
    return affine(
        (n, k), weight.origin, integers(bits, group if groups > 1 else None, symmetric), group,
        None if order is None else group_index(order, groups, group),
        lambda rows: unpack(_columns(weight, rows[0]).T, bits, k), lambda rows: _columns(scales, rows[0]).T,
        zero_points,
    )  # fmt: skip


def _awq(tensors: Tensors, stem: str, settings: dict[str, Any]) -> Deferred:
    weight, zeros, scales = _parts(tensors, stem)
    (groups, n), k = scales.shape, len(weight)
    for part in (part for part, rows in ((weight, k), (zeros, groups)) if part.shape != (rows, n / 8)):
        raise misshapen(part)
    group = group_of(k, groups, settings.get("group_size"), scales)
    return affine(
        (n, k), weight.origin, integers(4, group if groups > 1 else None), group, None,
        lambda rows: _packed_columns(weight, rows[0], 4, _AWQ_PLACES), lambda rows: _columns(scales, rows[0]).T,
        lambda rows: _packed_columns(zeros, rows[0], 4, _AWQ_PLACES),
    )  # fmt: skip


def read_gptq(tensors: Tensors, settings: dict[str, Any]) -> Tensors:
    return {f"{stem}.weight": _gptq(tensors, stem, settings) for stem in stems(tensors, ".qweight")}


def _divided(weight: Deferred, divisors: Deferred) -> Deferred:
    prior = integers(4, None).off_grid()
    return floats(tuple(weight.shape), weight.origin, prior, lambda rows: weight.read(rows) / divisors.read().float())


def read_awq(tensors: Tensors, settings: dict[str, Any]) -> Tensors:
    """Where an MLP has no gate, as in Falcon, AWQ scales its activation function. The next matrix takes that over."""
    found = {f"{stem}.weight": _awq(tensors, stem, settings) for stem in stems(tensors, ".qweight")}
    for stem in stems(tensors, ".scales") if found else ():
        divisors, mlp = take(tensors, f"{stem}.scales"), stem.rpartition(".")[0]
        fed = [name for name, w in found.items() if name.startswith(f"{mlp}.") and w.shape[1:] == divisors.shape]
        if len(fed) != 1:
            raise misshapen(divisors)
        found[fed[0]] = _divided(found[fed[0]], divisors)
    return found
