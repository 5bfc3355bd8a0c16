"""Packing weights that lie on another tool's grid onto the same grid, so that none is rounded a second time."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from lowvram.loading.deferred import Box
from lowvram.weights.constants import MXFP4_CODES
from lowvram.weights.formats import (
    LARGEST_STEP_RATIO,
    SMALLEST_STEP,
    Format,
    Grid,
    Words,
    encode_int8_on,
    encode_on,
)
from lowvram.weights.packed import BLOCK, Packed, fill


def _scales(spacing: Tensor, least: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
    """s and a, whose product is the spacing to 8 bits."""
    a = (spacing.amax(1, keepdim=True) / 255).clamp_min(least).clamp_min(SMALLEST_STEP)
    return (spacing / a).round().clamp(1, 255), a


def _on_grid(w: Tensor, low: Tensor, high: Tensor, spacing: Tensor, bits: int) -> Words:
    """Of the centres that lie on a group's grid and reach both its ends, the one nearest to zero is stored best."""
    half, spacing = 2 ** (bits - 1), spacing * (high > low)  # a group of equal weights may have any scale
    unit = spacing.clamp_min(SMALLEST_STEP)
    above_low = (-low / unit).round().clamp_min(((high - low) / unit).round() - (half - 1)).clamp_max(half)
    centre = low + spacing * above_low
    b = (centre.abs().amax(1, keepdim=True) / 127).clamp_min(SMALLEST_STEP)
    s, a = _scales(spacing, b / LARGEST_STEP_RATIO)
    return encode_on(w, Grid(s, (centre / b).round(), a, b), bits)


def _on_table(w: Tensor, spacing: Tensor) -> Words:
    s, a = _scales(spacing)
    unit, sizes = (a * s)[..., None], torch.tensor(MXFP4_CODES[:8]).to(w) - 16
    codes = torch.bucketize(w.abs() / unit, (sizes[1:] + sizes[:-1]) / 2) + 8 * (w < 0)
    return encode_on((codes - 8) * unit, Grid(s, torch.zeros_like(s), a, a), 4)  # which stores the codes as they are


def _grouped(values: Tensor, format: Format) -> Tensor:
    """Padded with copies of the edge, which stay on its grid."""
    rows, columns = values.shape
    padding = (0, -columns % BLOCK, 0, -rows % BLOCK)
    values = F.pad(values.float()[None], padding, mode="replicate")[0] if any(padding) else values.float()
    return values.unflatten(1, (-1, format.group))


def fill_keeping_codes(packed: Packed, read: Callable[[Box], Tensor], read_spacing: Callable[[Box], Tensor]) -> None:
    """The spacing is given for each weight, and is the same throughout each of our groups."""
    format, tile = packed.format, list[Tensor]()

    def read_both(box: Box) -> Tensor:
        """Keeps only what it needs of each group, so that no second tile is in float."""
        spacing = _grouped(read_spacing(box).reshape(-1, packed.k), format)[..., 0].abs().clamp_min(SMALLEST_STEP)
        groups = _grouped((values := read(box)).reshape(-1, packed.k), format)
        tile[:] = spacing, groups.amin(-1), groups.amax(-1)
        return values

    def encode(w: Tensor) -> Words:
        spacing, low, high = (part.to(w.device) for part in tile)
        if format.table:
            return _on_table(w, spacing)
        if format.bits == 8:
            return encode_int8_on(w, spacing, spacing.amax(1, keepdim=True))
        return _on_grid(w, low, high, spacing, format.bits)

    fill(packed, read_both, lambda _expert: encode)
