"""A saved model's tensors: read as they are, mapped for the disk tier, or unpacked for another precision."""

import mmap
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from io import FileIO
from pathlib import Path

import torch
from torch import Tensor

from lowvram.errors import CheckpointError
from lowvram.loading.checkpoint import list_file, shard
from lowvram.loading.deferred import Box, Coding, Deferred
from lowvram.loading.reader import Reader, Stored, bytes_of, read_into
from lowvram.loading.source import Source
from lowvram.planning.provenance import Prior
from lowvram.saved.manifest import Entry, Manifest, block_sums, checksum
from lowvram.weights.packed import BLOCK, padded

PIECE = 2**21  # bytes that a thread reads and then checks: one huge page
MOST_THREADS = 4
# Without MAP_NORESERVE, which Python names only from 3.13, Linux refuses to map a file that is larger than RAM.
_PRIVATE = {"flags": mmap.MAP_PRIVATE | 0x4000} if sys.platform == "linux" else {"access": mmap.ACCESS_COPY}


@dataclass(frozen=True)
class MappedFile:
    """A mapped file may be deleted or replaced. Writing into it would change the model, or end the process."""

    path: str
    inode: int
    state: tuple[int, int]  # size and time

    def check(self) -> None:
        try:
            facts = os.stat(self.path)
        except OSError:
            return
        if facts.st_ino == self.inode and (facts.st_size, facts.st_mtime_ns) != self.state:
            raise CheckpointError(f"{self.path} was written to while the model reads from it. Load the model again.")


class Shards:
    """What the tensors of one load share."""

    def __init__(self) -> None:
        self.reader, self.mapped, self._pages = Reader(), list[MappedFile](), dict[FileIO, mmap.mmap]()
        self.threads = ThreadPoolExecutor(min(MOST_THREADS, torch.get_num_threads()))

    def pages(self, file: FileIO) -> mmap.mmap:
        """Private, so that a write to a weight never reaches the file."""
        if file not in self._pages:
            facts = os.fstat(file.fileno())
            self._pages[file] = mmap.mmap(file.fileno(), 0, **_PRIVATE)
            self.mapped.append(
                MappedFile(os.path.realpath(file.name), facts.st_ino, (facts.st_size, facts.st_mtime_ns))
            )
        return self._pages[file]


def _read_piece(stored: Stored, target: memoryview | None, start: int) -> bytes:
    """Gives its block sums."""
    piece = memoryview(bytearray(min(PIECE, stored.nbytes - start))) if target is None else target[start:][:PIECE]
    read_into(piece, stored.file, stored.offset + start)
    return block_sums(piece)


def _read_to_card(stored: Stored, target: Tensor) -> Iterator[bytes]:
    scratch = torch.empty(PIECE, dtype=torch.uint8)
    for index, piece in enumerate(target.view(-1).view(torch.uint8).split(PIECE)):
        read_into(data := bytes_of(scratch[: len(piece)]), stored.file, stored.offset + index * PIECE)
        piece.copy_(scratch[: len(piece)])
        yield block_sums(data)


class SavedTensor:
    """Every way of getting at it checks all its bytes first."""

    def __init__(self, entry: Entry, parts: list[Stored], shards: Shards) -> None:
        self.entry, self.parts, self._shards, self._checked = entry, parts, shards, False

    def _reading(self, stored: Stored, target: Tensor | None) -> Iterable[bytes]:
        if target is not None and not target.is_cpu:
            return list(_read_to_card(stored, target))
        read = partial(_read_piece, stored, None if target is None else bytes_of(target))
        return self._shards.threads.map(read, range(0, stored.nbytes, PIECE))

    def read_into(self, targets: Sequence[Tensor | None]) -> Callable[[], None]:
        """Starts on each part, into its target or only to check it. What it returns waits for the end, and checks."""
        readings = [self._reading(stored, target) for stored, target in zip(self.parts, targets, strict=True)]

        def finish() -> None:
            for stored, expected, sums in zip(self.parts, self.entry.checksums, readings, strict=True):
                if checksum(sums) != expected:
                    raise CheckpointError(
                        f"{stored.file.name} is damaged: {self.entry.names[0]} differs from what was saved. Download "
                        "or copy it again."
                    )
            self._checked = True

        return finish

    def _check(self) -> None:
        if not self._checked:
            self.read_into([None] * len(self.parts))()

    def mapped(self) -> list[Tensor]:
        self._check()
        return [
            torch.frombuffer(
                self._shards.pages(part.file),
                dtype=part.dtype,
                count=torch.Size(part.shape).numel(),
                offset=part.offset,
            ).view(part.shape)
            for part in self.parts
        ]

    def values(self, box: Box) -> Tensor:
        self._check()
        entry, read = self.entry, self._shards.reader.read
        if not entry.is_packed:
            return read(self.parts[0], box)
        *stack, rows, columns = (*box[:-2], *box[:-3:-1]) if entry.transposed else box
        if stack and stack[0].stop - stack[0].start > 1:
            return torch.cat([self.values((slice(i, i + 1), *box[1:])) for i in range(stack[0].start, stack[0].stop)])
        blocks = slice(rows.start // BLOCK, padded(rows.stop) // BLOCK)
        parts = (read(part, (*stack, blocks, slice(0, part.shape[-2]), slice(0, BLOCK))) for part in self.parts)
        floats = entry.packed(*(part[0] if stack else part for part in parts)).read()
        floats = floats[rows.start % BLOCK :][: rows.stop - rows.start, columns]
        return (floats.T if entry.transposed else floats)[(None,) * len(stack)]


@contextmanager
def open_saved(source: Source, manifest: Manifest, shards: Shards) -> Iterator[tuple[dict[str, Deferred], list[Path]]]:
    """The tensors under all their names, and the files."""
    numbers = sorted({entry.shard for entry in manifest.tensors})
    paths = {number: shard(source, manifest.shard(number), manifest.file) for number in numbers}
    with ExitStack() as files:
        listed, tensors = {number: list_file(path, files) for number, path in paths.items()}, dict[str, Deferred]()
        for entry in manifest.tensors:
            held, path, wanted = listed[entry.shard], paths[entry.shard], entry.parts
            for key in (key for key in wanted if key not in held or (held[key].shape, held[key].dtype) != wanted[key]):
                raise CheckpointError(f"{path} is damaged: it does not hold {key} as {manifest.file} describes it.")
            saved = SavedTensor(entry, [held[key] for key in wanted], shards)
            dtype = torch.float32 if entry.is_packed else saved.parts[0].dtype
            coding = Coding(Prior(entry.format, True) if entry.is_packed else None, saved=saved)
            origin = f"{entry.names[0]} in {path.name}"
            tensors |= dict.fromkeys(entry.names, Deferred(entry.shape, dtype, saved.values, origin, coding))
        files.callback(shards.threads.shutdown, cancel_futures=True)
        yield tensors, list(paths.values())
