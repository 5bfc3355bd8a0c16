"""A quantized matrix, or a stack of them, in the one layout that serves GPU, CPU and disk (docs/format.md)."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from lowvram.weights.formats import FORMATS, Format, Words
from lowvram.weights.pages import allocate

BLOCK = 64  # rows are interleaved in blocks of this many, and both sides are padded to it

# Weights that are in float at one time. On a CPU they should stay in the cache; on a GPU, hide the launches.
CPU_TILE, GPU_TILE = 2**19, 2**23


Encoder = Callable[[Tensor], Words]


def padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def _parts(format: Format, shape: Sequence[int]) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """Shape and type of the codes, scales and steps of a weight [..., n, k]."""
    *stack, n, k = shape
    lengths = (padded(k) * format.bits // 32, padded(k) // format.group, format.steps)
    dtypes = (torch.int32, torch.int16, torch.float32)
    return [((*stack, padded(n) // BLOCK, length, BLOCK), dtype) for length, dtype in zip(lengths, dtypes, strict=True)]


@lru_cache(maxsize=1024)
def packed_bytes(format: Format, shape: tuple[int, ...]) -> int:
    return sum(math.prod(size) * dtype.itemsize for size, dtype in _parts(format, shape))


@dataclass(frozen=True, eq=False)
class Packed:
    """n output channels of k inputs. A stack of experts has one more leading dimension on each tensor."""

    codes: Tensor  # int32 [n / 64, k * bits / 32, 64]
    scales: Tensor  # int16 [n / 64, k / group, 64]
    steps: Tensor  # float32 [n / 64, steps, 64]
    format_name: str
    n: int
    k: int

    @classmethod
    def empty(cls, format: Format, shape: Sequence[int], device: torch.device) -> Self:
        return cls.made_by(lambda size, dtype: allocate(size, dtype, device), format, shape)

    @classmethod
    def made_by(
        cls, empty: Callable[[Sequence[int], torch.dtype], Tensor], format: Format, shape: Sequence[int]
    ) -> Self:
        codes, scales, steps = (empty(size, dtype) for size, dtype in _parts(format, shape))
        return cls(codes, scales, steps, format.name, *shape[-2:])

    @property
    def format(self) -> Format:
        return FORMATS[self.format_name]

    @property
    def bits(self) -> int:
        return self.format.bits

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.codes, self.scales, self.steps

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-3], self.n, self.k)

    @property
    def nbytes(self) -> int:
        return packed_bytes(self.format, self.shape)

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, codes=change(self.codes), scales=change(self.scales), steps=change(self.steps))

    def copy_to(self, device: torch.device) -> Self:
        return self.map(lambda part: allocate(part.shape, part.dtype, device).copy_(part))

    def expert(self, index: int) -> Self:
        return self.map(lambda part: part[index])

    def tiles(self, times: int = 1) -> Iterator[tuple[slice, Self]]:
        """One matrix in views of whole blocks, each small enough to hold in float, with the rows that they cover."""
        weights = times * (CPU_TILE if self.codes.is_cpu else GPU_TILE)
        height = max(1, weights // (padded(self.k) * BLOCK)) * BLOCK
        for start in range(0, self.n, height):
            rows = slice(start, min(start + height, self.n))
            yield rows, self.rows(rows.start, rows.stop)

    def rows(self, start: int, stop: int) -> Self:
        """Some rows of one matrix, with their codes unchanged: a view if they start a block, else a copy."""
        if start % BLOCK == 0:
            blocks = slice(start // BLOCK, padded(stop) // BLOCK)
            return replace(self.map(lambda part: part[blocks]), n=stop - start)
        index = torch.arange(start, start + padded(stop - start), device=self.codes.device).clamp_max(stop - 1)
        taken = self.map(lambda part: _interleave(part[index // BLOCK, :, index % BLOCK]).contiguous())
        return replace(taken, n=stop - start)

    def write(self, values: Tensor, encode: Encoder | None = None) -> None:
        """Quantizes float [n, k] into this matrix. Large ones are written tile by tile."""
        scratch = values.to(self.codes.device).to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        if self.n % BLOCK or self.k % BLOCK:
            scratch = F.pad(scratch, (0, -self.k % BLOCK, 0, -self.n % BLOCK))
        words = (encode or self.format.encode)(scratch.view(len(scratch), -1, self.format.group))
        for part, rows in zip(self.tensors, words, strict=True):
            part.copy_(_interleave(rows))

    def read(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """This matrix in float, [n, k], with its rows innermost. Large ones are read tile by tile."""
        words = Words(*(part.transpose(0, 1).flatten(1).T[: self.n] for part in self.tensors))
        return self._decode(words, dtype)

    def lookup(self, index: Tensor, dtype: torch.dtype) -> Tensor:
        """The rows at a flat index, in float."""
        # An index that is out of range must fail as in any embedding, and not read the padding or wrap around.
        block = torch.where((index < 0) | (index >= self.n), len(self.codes), index // BLOCK)
        lane = index % BLOCK
        return self._decode(Words(*(part[block, :, lane] for part in self.tensors)), dtype).contiguous()

    def _decode(self, words: Words, dtype: torch.dtype) -> Tensor:
        largest = torch.finfo(dtype if dtype.itemsize < 4 else torch.float32).max  # rounding may step past it
        return self.format.decode(words).flatten(1)[:, : self.k].clamp_(-largest, largest).to(dtype)


def _interleave(rows: Tensor) -> Tensor:
    return rows.unflatten(0, (-1, BLOCK)).mT


def fill(
    packed: Packed, read: Callable[[tuple[slice, ...]], Tensor], encoder: Callable[[int], Encoder] | None = None
) -> None:
    """Quantizes a weight that `read` hands over in boxes, so that only one tile is ever in float.

    `encoder` gives each matrix of a stack its own way of rounding; without it, that is plain.
    """
    stacked = len(packed.shape) == 3
    for index in range(packed.shape[0] if stacked else 1):
        encode = encoder(index) if encoder else None
        for rows, tile in (packed.expert(index) if stacked else packed).tiles():
            tile.write(read((slice(index, index + 1), rows))[0] if stacked else read((rows,)), encode)


def pack(weight: Tensor, format: Format) -> Packed:
    packed = Packed.empty(format, weight.shape, weight.device)
    fill(packed, weight.detach().__getitem__)
    return packed


def unpack(packed: Packed, dtype: torch.dtype = torch.float32) -> Tensor:
    """The whole weight in float."""
    if len(packed.shape) == 3:
        return torch.stack([unpack(packed.expert(index), dtype) for index in range(packed.shape[0])])
    weight = torch.empty(packed.shape, dtype=dtype, device=packed.codes.device)
    for rows, tile in packed.tiles():
        weight[rows] = tile.read(dtype)
    return weight
