"""optimum-quanto's int2, int4, int8 and FP8."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowvram.imported.decoding import Tensors, affine, integers, misshapen, stems, take
from lowvram.imported.scaled import scaled
from lowvram.loading.deferred import Box, Deferred

MAP = "quanto_qmap.json"


def _narrow(tensors: Tensors, name: str, shape_of: Callable[[str, int], tuple[int, ...] | None]) -> Deferred:
    """The matrix is cut into groups, which are the rows here. The low bits of the bytes hold the first of them."""
    data, scale = take(tensors, f"{name}._data._data", dtype=torch.uint8), take(tensors, f"{name}._scale")
    shift, count = take(tensors, f"{name}._shift", tuple(scale.shape)), scale.numel()
    bits = next((bits for bits in (4, 2) if data.dim() == 2 and len(data) == -(-count * bits // 8)), None)
    if bits is None or len(scale) != count or (shape := shape_of(name, count * data.shape[1])) is None:
        raise misshapen(data)
    if len(shape) != 2 or shape[1] % (group := data.shape[1]):
        raise misshapen(data)
    k, each = shape[1], shape[1] // group

    def codes(rows: Box) -> Tensor:
        start, stop, parts = rows[0].start * each, rows[0].stop * each, []
        for place in range(start // len(data), (stop - 1) // len(data) + 1):
            within = slice(max(start - place * len(data), 0), min(stop - place * len(data), len(data)))
            parts.append(data.read((within,)) >> bits * place & 2**bits - 1)
        return torch.cat(parts).view(-1, k)

    def per_group(tensor: Deferred, rows: Box) -> Tensor:
        return tensor.read((slice(rows[0].start * each, rows[0].stop * each),)).float().view(-1, each)

    def scales(rows: Box) -> Tensor:  # a group of equal weights has a scale of 0, and its value in the shift
        found = per_group(scale, rows)
        return found.where(found != 0, 2.0**-60)

    def zeros(rows: Box) -> Tensor:
        return per_group(shift, rows) / (scales(rows) if shift.is_floating_point() else 1)

    return affine(shape, data.origin, integers(bits, group if each > 1 else None), group, None, codes, scales, zeros)


def read(tensors: Tensors, settings: dict[str, Any]) -> Tensors:
    found = {name: _narrow(tensors, name, settings["shape_of"]) for name in stems(tensors, "._data._data")}
    return found | {
        name: scaled(take(tensors, f"{name}._data"), take(tensors, f"{name}._scale"))
        for name in stems(tensors, "._data")
    }
