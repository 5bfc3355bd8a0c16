"""Choosing each group's scale and centre so that the error is least where the inputs are large.

A group has only 32 weights, so much depends on where its grid happens to fall among them. The search starts from 36
placings of the grid's two ends, takes a step of weighted least squares from each, rounds that to the 8-bit values that
are stored, and keeps the one whose error is then least. `search` is the reference for the kernels of the same name.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from lowvram.weights.constants import END_STEP, ENDS, FIRST_END, POLISHES
from lowvram.weights.formats import INT8, Format, Grid, Words, encode_int8_on, encode_on, int8_scales, plain_grid

DOMINANT = 30  # times the usual importance: a column whose rounding matters even in int8
INT8_STRETCHES, DOMINANT_COLUMNS = 16, 4  # tried, and judged exactly, in such a group

Search = Callable[[Tensor, Tensor, Grid, int], Grid]


def search(w: Tensor, importance: Tensor, grid: Grid, bits: int) -> Grid:
    """w [n, groups, 32]; importance [groups, 32], which sums to 1 in each group. The steps a and b stay as they are."""
    half, ratio = 2 ** (bits - 1), (grid.b / grid.a)[..., None]
    w = w / grid.a[..., None]

    def mean(x: Tensor) -> Tensor:
        return (importance * x).sum(-1, keepdim=True)

    s, m, (low, high) = grid.s[..., None], grid.m[..., None], w.aminmax(dim=-1, keepdim=True)
    step = (high - low) / (2 * half - 1)
    for trial in range(-1, ENDS * ENDS + POLISHES):
        scale, centre = s, m * ratio
        if 0 <= trial < ENDS * ENDS:
            below, above = (FIRST_END + END_STEP * index for index in divmod(trial, ENDS))
            scale = (step * (1 - (below + above) / (2 * half - 1))).clamp_min(1)
            centre = low + step * below + scale * half
        exact = (w - centre) / scale
        q = exact.round().clamp(-half, half - 1)
        left = exact - q
        code, square, rest, product, loss = map(mean, (q, q * q, left, left * q, left * left))
        if trial < 0:  # the plain grid, which no result is worse than
            least = loss * scale * scale
        new_s = (scale * (1 + (product - code * rest) / (square - code * code + 1e-3))).round().clamp(1, 255)
        new_m = ((centre + scale * rest + (scale - new_s) * code) / ratio).round().clamp(-127, 127)
        shift, tilt = (
            (centre - new_m * ratio) / scale,
            1 - new_s / scale,
        )  # what is left becomes left + shift + tilt * q
        found = (
            (loss + shift * (shift + 2 * (rest + tilt * code)) + tilt * (tilt * square + 2 * product)) * scale * scale
        )
        s, m, least = (torch.where(found < least, new, old) for new, old in ((new_s, s), (new_m, m), (found, least)))
    return grid._replace(s=s[..., 0], m=m[..., 0])


def is_spiky(importance: Tensor) -> bool:
    return bool(importance.max() > DOMINANT**2 * importance.median())


def _fit_int8(w: Tensor, importance: Tensor) -> Words:
    """A slightly wider scale can put a dominant column almost exactly on a code."""
    scale, groups = int8_scales(w), importance.amax(1) > DOMINANT * importance.median()
    stretches = 1 + torch.arange(INT8_STRETCHES, device=w.device) / 128
    a, tried = scale.amax(1, keepdim=True) * stretches[-1], scale[:, groups, None] * stretches
    steps = (tried / a[..., None]).bfloat16().float()  # [n, groups, stretches], in units of a
    weights, columns = importance[groups].topk(DOMINANT_COLUMNS)
    exact = (w[:, groups].gather(2, columns.expand(len(w), -1, -1)) / a[..., None])[:, :, None] / steps[..., None]
    others = (importance[groups].sum(1) - weights.sum(1))[:, None] / 12  # their mean loss, in squared steps
    losses = (((exact - exact.round()).square() * weights[:, None]).sum(-1) + others) * steps.square()
    scale[:, groups] = tried.gather(2, losses.argmin(2, keepdim=True))[..., 0]
    return encode_int8_on(w, scale, a)


def encoder(format: Format, importance: Tensor | None, k: int, kernel: Search) -> Callable[[Tensor], Words]:
    """In place of `format.encode`. importance [k] is how large each input is, squared; without it, all count alike."""
    if format.table or (format is INT8 and (importance is None or not is_spiky(importance))):
        return format.encode
    weights = torch.ones(k) if importance is None else importance.float() / importance.max().clamp_min(1e-30)
    weights = weights + 0.01 * weights.median() + 1e-12  # a column that the text never stirred still counts
    weights = F.pad(weights, (0, -k % 64), value=1e-15).view(-1, format.group)

    def encode(w: Tensor) -> Words:
        there = weights.to(w.device)
        if format is INT8:
            return _fit_int8(w, there)
        return encode_on(
            w, kernel(w, there / there.sum(1, keepdim=True), plain_grid(w, format.bits), format.bits), format.bits
        )

    return encode
