"""Writing tensors as safetensors files, a piece at a time: the library would first gather a whole shard in RAM."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from lowvram.loading.checkpoint import DTYPES
from lowvram.loading.reader import bytes_of
from lowvram.saved.manifest import CHECKED_BLOCK, PLAIN, Entry, block_sums, checksum
from lowvram.weights.tensor import PackedTensor

ALIGNMENT = 64  # bytes; of the packed parts, which kernels read where they are mapped

_CODES = {dtype: code for code, dtype in DTYPES.items()}


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    return iter(tensor.detach().reshape(-1).split(256 * CHECKED_BLOCK))


def describe(names: list[str], tensor: Tensor) -> Entry:
    """A CPU holds the floats of a 16-bit checkpoint in float32. They are saved in 16 bits if that changes none."""
    if isinstance(tensor, PackedTensor):
        return Entry(tuple(names), tuple(tensor.shape), tensor.packed.format_name, tensor.transposed)
    halves = (torch.bfloat16, torch.float16) if tensor.dtype == torch.float32 else ()
    exact = (half for half in halves if all(torch.equal(piece.to(half).float(), piece) for piece in _pieces(tensor)))
    return Entry(tuple(names), tuple(tensor.shape), str(next(exact, tensor.dtype)).removeprefix("torch."), False)


def in_shards(entries: list[Entry], most: int) -> list[list[Entry]]:
    shards, size = list[list[Entry]](), most
    for entry in entries:
        if not shards or size + entry.nbytes > most:
            shards.append([])
            size = 0
        shards[-1].append(replace(entry, shard=len(shards)))
        size += entry.nbytes
    return shards


def write_shard(
    path: Path, entries: list[Entry], tensors: dict[str, Tensor], done: Callable[[int], None]
) -> list[Entry]:
    """The entries with their checksums. A file may have no gaps, so the order is what keeps each tensor aligned."""
    entries = sorted(entries, key=lambda entry: -(ALIGNMENT if entry.is_packed else PLAIN[entry.format].itemsize))
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end, written = 0, []
    for key, (shape, dtype) in (part for entry in entries for part in entry.parts.items()):
        start, end = end, end + torch.Size(shape).numel() * dtype.itemsize
        header[key] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for entry in entries:
            tensor, checksums = tensors[entry.names[0]], []
            parts = tensor.packed.tensors if isinstance(tensor, PackedTensor) else (tensor,)
            for part, (_, dtype) in zip(parts, entry.parts.values(), strict=True):
                sums = []
                for piece in _pieces(part):
                    sums.append(block_sums(data := bytes_of(piece.to("cpu", dtype).contiguous())))
                    done(file.write(data))
                checksums.append(checksum(sums))
            written.append(replace(entry, checksums=tuple(checksums)))
    return written
