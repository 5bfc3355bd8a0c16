"""The keys, or the values, of one layer: preallocated, in floats or in int8.

In int8, each 64 tokens are sealed into a block in which every channel has a centre and a scale of its own. A scale for
each token would be set by the few channels that a bias makes hundreds of times larger than the rest, as in Qwen2.5.
The tokens after the last block wait in floats.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lowvram.generation.lazy import Lazy
from lowvram.generation.recycling import allocate
from lowvram.transfers import send

BLOCK = 64
ALIGNMENT = 16  # channels are padded to this with zeros, so that kernels read whole vectors


def _parts(tokens: int, width: int, dtype: torch.dtype, int8: bool) -> list[tuple[int, int, torch.dtype]]:
    """Rows, channels and type of one head's codes, ranges and floats."""
    blocks, width = tokens // BLOCK if int8 else 0, width + -width % ALIGNMENT
    waiting = min(tokens, BLOCK) if int8 else tokens
    return [(blocks * BLOCK, width, torch.int8), (2 * blocks, width, torch.bfloat16), (waiting, width, dtype)]


def head_bytes(tokens: int, width: int, dtype: torch.dtype, int8: bool) -> int:
    return sum(rows * channels * kind.itemsize for rows, channels, kind in _parts(tokens, width, dtype, int8))


@lru_cache(maxsize=4)  # all layers ask the same
def _shared_after(shared: bytes | None, sources: tuple[int, ...], count: int) -> tuple[int, bytes]:
    """When rows are taken from these: the first token that changes in any, and what they then share."""
    rows = np.array(sources)
    before = np.zeros(len(rows) ** 2, np.int64) if shared is None else np.frombuffer(shared, np.int64).copy()
    np.fill_diagonal(pairs := before.reshape(len(rows), -1), count)
    return int(pairs[np.arange(len(rows)), rows].min()), pairs[rows][:, rows].tobytes()


@dataclass
class Store:
    codes: Tensor  # int8 [batch, heads, tokens, channels]
    ranges: Tensor  # bf16 [batch, heads, 2 * blocks, channels]: a block's centres, then its scales
    floats: Tensor  # [batch, heads, tokens, channels], from token `sealed` on
    width: int
    capacity: int
    int8: bool
    sealed: int = 0
    count: int = 0
    shared: bytes | None = None  # int64 [batch, batch]: leading tokens that two rows are known to have in common
    ahead_at: int = 0  # while it is `count`, what a kernel wrote after the last token is still there

    @classmethod
    def empty(cls, shape: tuple[int, int, int, int], dtype: torch.dtype, int8: bool, device: torch.device) -> Self:
        batch, heads, tokens, width = shape
        with torch.inference_mode(False):  # a cache may be filled in that mode and reused outside it
            codes, ranges, floats = (
                allocate((batch, heads, rows, channels), kind, device)
                for rows, channels, kind in _parts(tokens, width, dtype, int8)
            )
        return cls(codes, ranges, floats, width, tokens, int8)

    def used(self, start: int = 0) -> tuple[Tensor, Tensor, Tensor]:
        """The three tensors' filled parts from a token on, which in int8 starts a block."""
        waiting = slice(max(0, start - self.sealed), self.count - self.sealed)
        blocks = slice(start // BLOCK * 2, self.sealed // BLOCK * 2)
        return self.codes[:, :, start : self.sealed], self.ranges[:, :, blocks], self.floats[:, :, waiting]

    def append(self, states: Tensor) -> None:
        """states [batch, heads, tokens, width], for which there is room."""
        if self.width % ALIGNMENT:
            states = F.pad(states, (0, -self.width % ALIGNMENT))
        waiting = self.count - self.sealed
        self.count += states.shape[2]
        if self.int8 and self.count - self.sealed >= BLOCK:
            states = torch.cat([send(self.floats[:, :, :waiting], states.device), states], 2)
            whole = states.shape[2] // BLOCK * BLOCK
            self._seal(states[:, :, :whole])
            states, waiting = states[:, :, whole:], 0
        self.floats[:, :, waiting : self.count - self.sealed] = send(states, self.floats.device)

    def seal_waiting(self) -> None:
        if self.count - self.sealed == BLOCK:
            self._seal(self.floats)

    def _seal(self, states: Tensor) -> None:
        blocks = states.unflatten(2, (-1, BLOCK)).float()
        low, high = blocks.amin(3, keepdim=True), blocks.amax(3, keepdim=True)
        centre = (low / 2 + high / 2).bfloat16()
        # bf16 rounds by at most one part in 256, which 126.5 in place of 127 leaves room for.
        scale = ((high - centre).maximum(centre - low) / 126.5).clamp_min(1e-30).bfloat16()
        codes = (blocks - centre).div_(scale).round_().to(torch.int8)
        start, self.sealed, device = self.sealed, self.sealed + states.shape[2], self.codes.device
        self.codes[:, :, start : self.sealed] = send(codes.flatten(2, 3), device)
        ranges = torch.cat([centre, scale], 3).flatten(2, 3)
        self.ranges[:, :, start // BLOCK * 2 : self.sealed // BLOCK * 2] = send(ranges, device)

    def read(self, heads: slice, tokens: slice, device: torch.device, dtype: torch.dtype) -> Tensor:
        """[batch, heads, tokens, width]: a view where that can be."""
        waiting = slice(max(0, tokens.start - self.sealed), max(0, tokens.stop - self.sealed))
        floats = send(self.floats[:, heads, waiting, : self.width], device).to(dtype)
        if tokens.start >= self.sealed:
            return floats
        first, stop = tokens.start // BLOCK, -(-min(tokens.stop, self.sealed) // BLOCK)
        sealed = (stop - first) * BLOCK
        values = floats.new_empty((*floats.shape[:2], sealed + floats.shape[2], self.width))
        values[:, :, sealed:] = floats
        values[:, :, :sealed] = send(self.codes[:, heads, first * BLOCK : stop * BLOCK, : self.width], device)
        ranges = send(self.ranges[:, heads, 2 * first : 2 * stop, None, : self.width], device).to(dtype)
        values[:, :, :sealed].unflatten(2, (-1, BLOCK)).mul_(ranges[:, :, 1::2]).add_(ranges[:, :, ::2])
        return values[:, :, tokens.start - first * BLOCK : tokens.stop - first * BLOCK]

    def truncate(self, count: int) -> None:
        if count != self.count:
            self.shared, self.ahead_at = None, 0
        if count < self.sealed:  # the block that is cut goes back to floats
            start = count // BLOCK * BLOCK
            kept = self.read(slice(None), slice(start, count), self.floats.device, torch.float32)
            self.sealed = self.count = start
            self.append(kept)
        self.count = count

    def moved(self, capacity: int, dropped: int = 0, rows: Tensor | None = None) -> "Store":
        """A new store without the first tokens, or with other rows of the batch. Codes are copied as they are."""
        batch, heads = self.floats.shape[:2]
        shape = batch if rows is None else len(rows), heads, capacity, self.width
        new = Store.empty(shape, self.floats.dtype, self.int8, self.floats.device)
        new.sealed, new.count = max(0, self.sealed - dropped), self.count - dropped
        for target, source in zip(new.used(), self.used(dropped), strict=True):
            target.copy_(source if rows is None else source[rows])
        return new

    def with_rows(self, rows: Tensor) -> "Store":
        """Beams differ only in their last tokens, so only those are copied. `rows` is in RAM."""
        sources, rows = rows.tolist(), send(rows, self.floats.device)
        if len(sources) != self.floats.shape[0]:
            return self.moved(self.capacity, rows=rows)
        start, self.shared = _shared_after(self.shared, tuple(sources), self.count)
        if start < self.sealed:
            parts: Sequence[Tensor] = self.used(start - start % BLOCK)
        else:
            parts = [self.floats.narrow(2, start - self.sealed, self.count - start)]
        for part in parts:
            if part.numel():
                part.copy_(part.index_select(0, rows))
        return self


class Stored(Lazy):
    """A store's tokens from `first` on, as they are now: [batch, heads, tokens, width]."""

    @staticmethod
    def __new__(cls, store: Store, first: int, dtype: torch.dtype, device: torch.device) -> "Stored":
        shape = (*store.floats.shape[:2], store.count - first, store.width)
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    def __init__(self, store: Store, first: int, dtype: torch.dtype, device: torch.device) -> None:
        self.store, self.first = copy.copy(store), first

    def read(self, heads: slice, tokens: slice, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self.store.read(heads, slice(self.first + tokens.start, self.first + tokens.stop), device, dtype)

    def make(self) -> Tensor:
        return self.read(slice(None), slice(0, self.shape[2]), self.device, self.dtype)
