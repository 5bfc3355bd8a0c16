"""bitsandbytes' NF4, FP4 and int8. The library is not needed: a checkpoint holds its own tables."""

import json
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lowvram.errors import CheckpointError
from lowvram.imported.decoding import Tensors, affine, floats, integers, misshapen, spread, stems, take
from lowvram.loading.deferred import Box, Deferred
from lowvram.planning.provenance import Prior

# FP4's values, times 12, are those of the mxfp4 format. Only one differs: 1/16 there is 0 here.
PRIORS = {"nf4": Prior("int6", False), "fp4": Prior("mxfp4", True, merges=True), "int8": integers(8, None)}


def _span(tensor: Deferred, start: int, stop: int, each: int) -> Tensor:
    """The entries of a flat tensor that serve the elements from start to stop, `each` of them one."""
    return tensor.read((slice(start // each, -(-stop // each)),))


def _for_each(entries: Tensor, start: int, stop: int, each: int) -> Tensor:
    return spread(entries, each, len(entries) * each)[start % each :][: stop - start]


def _four_bits(tensors: Tensors, name: str, kind: str) -> Deferred:
    """Blocks run through the flattened matrix. Their scales may in turn be quantized to 8 bits."""
    packed_state = take(tensors, f"{name}.quant_state.bitsandbytes__{kind}")
    try:
        state = json.loads(packed_state.read().numpy().tobytes())
        (n, k), block, nested = map(int, state["shape"]), int(state["blocksize"]), state.get("nested_blocksize")
        offset, blocks = float(state.get("nested_offset", 0)), math.ceil(n * k / block)
    except (ValueError, KeyError, TypeError, ZeroDivisionError) as error:
        raise CheckpointError(f"{packed_state.origin} does not describe a quantized matrix.") from error
    codes, absmax = take(tensors, name), take(tensors, f"{name}.absmax", (blocks,))
    if codes.numel() * codes.itemsize != math.ceil(n * k / 2) or len(codes) != codes.numel():
        raise misshapen(codes)
    table = take(tensors, f"{name}.quant_map", (16,)).read().float()
    pairs = torch.stack([table.repeat_interleave(16), table.repeat(16)], 1)  # of each byte, the high nibble first
    if nested:
        outer = take(tensors, f"{name}.nested_absmax", (math.ceil(blocks / nested),))
        outer_table = take(tensors, f"{name}.nested_quant_map", (256,))

    def scales(rows: Box) -> Tensor:
        start, stop = rows[0].start * k, rows[0].stop * k
        found = _span(absmax, start, stop, block)
        if nested:
            first, last = start // block, -(-stop // block)
            factors = _for_each(_span(outer, first, last, nested), first, last, nested)
            found = outer_table.read()[found.long()] * factors + offset
        return _for_each(found.float(), start, stop, block).reshape(-1, k)

    def values(rows: Box) -> Tensor:
        start, stop, each = rows[0].start * k, rows[0].stop * k, 2 * codes.itemsize
        data = _span(codes, start, stop, each).view(-1).view(torch.uint8)
        return F.embedding(data.int(), pairs).view(-1)[start % each :][: stop - start].view(-1, k).mul_(scales(rows))

    prior = PRIORS[kind].off_grid() if k % 32 or block % 32 else PRIORS[kind]
    return floats((n, k), codes.origin, prior, values, lambda rows: scales(rows) / 12)


def _eight_bits(tensors: Tensors, stem: str) -> Deferred:
    weight, layout = take(tensors, f"{stem}.weight", dtype=torch.int8), tensors.pop(f"{stem}.weight_format", None)
    if layout is not None and layout.read().any():
        raise CheckpointError(
            f"{weight.origin} is in a layout for one kind of card. Save it with a newer bitsandbytes."
        )
    if weight.dim() != 2:
        raise misshapen(weight)
    absmax, (n, k) = take(tensors, f"{stem}.SCB", (len(weight),)), weight.shape
    return affine(
        (n, k), weight.origin, PRIORS["int8"], k, None, weight.read, lambda r: absmax.read(r)[:, None] / 127, 0.0
    )


def read(tensors: Tensors, _settings: dict[str, Any]) -> Tensors:
    found = {f"{stem}.weight": _eight_bits(tensors, stem) for stem in stems(tensors, ".SCB")}
    for kind in ("nf4", "fp4"):
        found |= {
            name: _four_bits(tensors, name, kind) for name in stems(tensors, f".quant_state.bitsandbytes__{kind}")
        }
    return found
