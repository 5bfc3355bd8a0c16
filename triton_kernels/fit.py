"""The search for each group's scale and centre, as lowvram's `weights/fitting.py` defines it."""

import triton
import triton.language as tl

from .layout import ROUNDER


@triton.jit
def _nearest(x: tl.tensor, low: tl.constexpr, high: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high) + ROUNDER - ROUNDER


@triton.jit
def fit(
    W: tl.tensor,
    IMPORTANCE: tl.tensor,
    S: tl.tensor,
    CENTRES: tl.tensor,
    A: tl.tensor,
    B: tl.tensor,
    groups: tl.tensor,
    HALF: tl.constexpr,
    ENDS: tl.constexpr,
    FIRST_END: tl.constexpr,
    END_STEP: tl.constexpr,
    POLISHES: tl.constexpr,
) -> None:
    """A program takes 64 groups of W [rows, groups, 32], and improves their entries in S and CENTRES."""
    index, k = tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, 32)[None, :]
    a = tl.load(A + index // groups)
    ratio, w = tl.load(B + index // groups) / a, tl.load(W + index[:, None] * 32 + k) / a[:, None]
    importance = tl.load(IMPORTANCE + (index % groups)[:, None] * 32 + k)
    s, m, low = tl.load(S + index), tl.load(CENTRES + index), tl.min(w, 1)
    least, step = tl.zeros_like(s), (tl.max(w, 1) - low) / (2 * HALF - 1)
    for trial in range(-1, ENDS * ENDS + POLISHES):
        below, above = FIRST_END + END_STEP * (trial // ENDS), FIRST_END + END_STEP * (trial % ENDS)
        start, fresh = (
            tl.maximum(step * (1 - (below + above) / (2 * HALF - 1)), 1.0),
            (trial >= 0) & (trial < ENDS * ENDS),
        )
        scale, centre = tl.where(fresh, start, s), tl.where(fresh, low + step * below + start * HALF, m * ratio)
        exact = (w - centre[:, None]) * (1 / scale)[:, None]
        q = _nearest(exact, -1.0 * HALF, HALF - 1.0)
        left, weighted = exact - q, importance * q
        code, square, product = tl.sum(weighted, 1), tl.sum(weighted * q, 1), tl.sum(weighted * left, 1)
        rest, loss = tl.sum(importance * left, 1), tl.sum(importance * left * left, 1)
        least = tl.where(trial < 0, loss * scale * scale, least)
        new_s = _nearest(scale * (1 + (product - code * rest) / (square - code * code + 1e-3)), 1.0, 255.0)
        new_m = _nearest((centre + scale * rest + (scale - new_s) * code) / ratio, -127.0, 127.0)
        shift, tilt = (centre - new_m * ratio) / scale, 1 - new_s / scale
        found = (
            (loss + shift * (shift + 2 * (rest + tilt * code)) + tilt * (tilt * square + 2 * product)) * scale * scale
        )
        s, m, least = tl.where(found < least, new_s, s), tl.where(found < least, new_m, m), tl.minimum(found, least)
    tl.store(S + index, s)
    tl.store(CENTRES + index, m)
