"""The formats in plain torch: how rows of floats become words, and words become floats.

Everything here is row by row. `packed.py` interleaves the rows into the blocks that kernels read.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lowvram.weights.constants import MXFP4_CODES

# Steps never fall below this, so that a row of zeros divides cleanly.
SMALLEST_STEP = torch.finfo(torch.float32).tiny
# b / a stays below this, so that GPU kernels can hold a centre in units of a, even in fp16.
LARGEST_STEP_RATIO = 2.0**16


class Words(NamedTuple):
    """The stored form of n rows of k weights."""

    codes: Tensor  # int32 [n, k * bits / 32]
    scales: Tensor  # int16 [n, k / group]
    steps: Tensor  # float32 [n, steps]


@dataclass(frozen=True)
class Format:
    name: str
    bits: int
    group: int  # consecutive weights that share one 16-bit entry of `scales`
    steps: int  # fp32 factors of a whole row
    encode: Callable[[Tensor], Words]  # from fp32 [n, k / group, group], which it overwrites
    decode: Callable[[Words], Tensor]  # to fp32 [n, k / group, group]
    table: bool = False  # whether a code of 4 bits stands for the int5 code in MXFP4_CODES


class Grid(NamedTuple):
    """The values that the codes of a group stand for, below 8 bits: w = a * s * (code - 2^(bits - 1)) + b * m."""

    s: Tensor  # [n, groups], whole numbers from 1 to 255
    m: Tensor  # [n, groups], from -127 to 127
    a: Tensor  # [n, 1]
    b: Tensor  # [n, 1]


def plain_grid(w: Tensor, bits: int) -> Grid:
    """Spans each group's range. Terms are divided before they are added, against overflow."""
    low, high, half, top = w.amin(-1), w.amax(-1), 2 ** (bits - 1), 2**bits - 1
    centre = low * ((half - 1) / top) + high * (half / top)
    b = (centre.abs().amax(1, keepdim=True) / 127).clamp_min(SMALLEST_STEP)
    m = (centre / b).round().clamp(-127, 127)
    centre, above, below = b * m, half - 0.5, half + 0.5
    # Rounding moved the centre, so the scale may have to grow to keep both ends within half a code.
    scale = (high / top - low / top).maximum(high / above - centre / above).maximum(centre / below - low / below)
    a = (scale.amax(1, keepdim=True) / 255).maximum(b / LARGEST_STEP_RATIO).clamp_min(SMALLEST_STEP)
    return Grid((scale / a).ceil().clamp(1, 255), m, a, b)


def encode_on(w: Tensor, grid: Grid, bits: int) -> Words:
    """Rounds w [n, groups, 32], which it overwrites, to the nearest values of a grid."""
    s, m, a, b = grid
    half = 2 ** (bits - 1)
    codes = w.sub_((b * m)[..., None]).div_((a * s)[..., None]).round_().clamp_(-half, half - 1).add_(half)
    return _words(codes, grid, bits)


def _words(codes: Tensor, grid: Grid, bits: int) -> Words:
    s, m, a, b = grid
    # Read as int32, bytes k = 0..3 are one word and k = 4..7 the next, which moves into the high nibbles.
    halves = codes.to(torch.int8).view(torch.int32).view(len(codes), -1, 4, 2)
    nibbles = halves & 0x0F0F0F0F if bits > 4 else halves
    words = [nibbles[..., 0] | (nibbles[..., 1] << 4)]
    for bit in range(4, bits):
        plane = ((halves >> bit) & 0x01010101) << _plane_shifts(codes)
        words.append(plane.sum((2, 3), dtype=torch.int32)[..., None])
    return Words(torch.cat(words, 2).flatten(1), (m * 256 + s).to(torch.int16), torch.cat([a, b], 1))


def _plane_shifts(like: Tensor) -> Tensor:
    """[word, low or high nibble]: a higher bit lies in the byte of its nibble, at this place."""
    return torch.arange(8, dtype=torch.int32, device=like.device).view(2, 4).T


def _decode_grid(words: Words, bits: int, table: bool = False) -> Tensor:
    """With the rows innermost, as they are stored: every step then runs along them, several times as fast."""
    (groups, scales, (a, b)), shifts = (part.T for part in words), _plane_shifts(words.codes)
    groups = groups.unflatten(0, (-1, bits, 1))
    starts = (8 * shifts[:, 0] + shifts[:1].T).reshape(8, 1)  # of the nibbles, by their inputs
    codes = (groups[:, :4] >> starts).bitwise_and_(15)  # [groups, word, input, rows]
    for bit in range(4, bits):
        codes |= (groups[:, bit, None] >> starts + shifts[:, :1, None]).bitwise_and_(1).bitwise_left_shift_(bit)
    codes = codes.flatten(1, 2)
    codes = torch.tensor(MXFP4_CODES).to(a)[codes] if table else codes.float()
    scale, centre = a * (scales & 255), b * (scales >> 8)
    return codes.sub_(2 ** (bits + table - 1)).mul_(scale[:, None]).add_(centre[:, None]).permute(2, 0, 1)


def _encode_plainly(w: Tensor, bits: int) -> Words:
    return encode_on(w, plain_grid(w, bits), bits)


def _encode_mxfp4(w: Tensor) -> Words:
    """Scales are powers of two, so MXFP4's own values come back exactly, in groups down to 1/128 of a row's largest."""
    fraction, exponent = (w.abs().amax(-1) / 12).clamp_min(128 * SMALLEST_STEP).frexp()
    scale = torch.ones_like(fraction).ldexp(exponent - (fraction == 0.5).int())
    a = scale.amax(1, keepdim=True) / 128
    s, sizes = (scale / a).clamp_min(1), torch.tensor(MXFP4_CODES[:8]).to(w) - 16
    codes = torch.bucketize(w.abs().div_((a * s)[..., None]), (sizes[1:] + sizes[:-1]) / 2, out_int32=True)
    return _words(codes.add_(w < 0, alpha=8), Grid(s, torch.zeros_like(s), a, a), 4)


def int8_scales(w: Tensor) -> Tensor:
    return (w.amax(-1).maximum(-w.amin(-1)) / 127).clamp_min(SMALLEST_STEP)


def _encode_int8(w: Tensor) -> Words:
    scale = int8_scales(w)
    return encode_int8_on(w, scale, scale.amax(1, keepdim=True))


def encode_int8_on(w: Tensor, scale: Tensor, a: Tensor) -> Words:
    """Rounds onto w = a * s * code, where s is a bf16 number of at most 1, and a * s is nearly `scale`."""
    s = (scale / a).clamp_min(SMALLEST_STEP).to(torch.bfloat16)
    codes = w.div_((a * s)[..., None]).round_().clamp_(-127, 127)
    return Words(codes.to(torch.int8).view(torch.int32).flatten(1), s.view(torch.int16), a)


def _decode_int8(words: Words) -> Tensor:
    codes, scales, steps = (part.T for part in words)
    to_top = 24 - 8 * torch.arange(4, dtype=torch.int32, device=codes.device)[:, None]
    values = (codes[:, None] << to_top).bitwise_right_shift_(24).float().reshape(len(scales), 64, codes.shape[1])
    return values.mul_((steps * scales.view(torch.bfloat16))[:, None]).permute(2, 0, 1)


INT4, INT5, INT6 = (
    Format(f"int{bits}", bits, 32, 2, partial(_encode_plainly, bits=bits), partial(_decode_grid, bits=bits))
    for bits in (4, 5, 6)
)
INT8 = Format("int8", bits=8, group=64, steps=1, encode=_encode_int8, decode=_decode_int8)
MXFP4 = Format("mxfp4", 4, 32, 2, _encode_mxfp4, partial(_decode_grid, bits=4, table=True), table=True)
FORMATS = {format.name: format for format in (INT8, INT6, INT5, INT4, MXFP4)}
FITTED = ("int4", "int5", "int6")  # the formats whose grids are searched for
