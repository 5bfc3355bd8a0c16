"""Plain reads of a part of a tensor in a file."""

import math
import os
import sys
import threading
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

import torch
from torch import Tensor

from lowvram.errors import CheckpointError, first_line
from lowvram.loading.deferred import Box

STRIP_BYTES, STRIPS = 2**21, 4  # of columns that are read ahead: of a weight's codes, scales and zero points
_POSITION = threading.Lock()


@dataclass(frozen=True)
class Stored:
    """Where a tensor lies."""

    file: FileIO
    offset: int  # bytes
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def damaged(path: Path, error: Exception) -> CheckpointError:
    if isinstance(error, PermissionError | FileNotFoundError):
        return CheckpointError(f"{path} cannot be read: {error.strerror}.")
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            return CheckpointError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
    return CheckpointError(f"{path} is cut short or damaged ({first_line(error)}). Download or copy it again.")


def bytes_of(tensor: Tensor) -> memoryview:
    """Of a contiguous tensor in RAM, whose memory it shares."""
    return tensor.view(-1).view(torch.uint8).numpy().data


def _read_at(target: memoryview, file: FileIO, offset: int) -> int | None:
    if sys.platform != "win32":
        return os.preadv(file.fileno(), [target], offset)
    with _POSITION:
        file.seek(offset)
        return file.readinto(target)


def read_into(target: memoryview, file: FileIO, offset: int) -> None:
    """Several threads may read one file."""
    try:
        while len(target):
            if not (count := _read_at(target, file, offset)):
                raise OSError("it is shorter than its header says")
            target, offset = target[count:], offset + count
    except OSError as error:
        raise damaged(Path(file.name), error) from error


class Reader:
    """A matrix that is stored transposed is asked for a few columns at a time, so it keeps strips of those ahead."""

    def __init__(self) -> None:
        self._strips: dict[Stored, tuple[int, Tensor]] = {}  # with their first columns

    def read(self, stored: Stored, box: Box) -> Tensor:
        sizes, size = [part.stop - part.start for part in box], stored.dtype.itemsize
        if 0 in sizes:
            return torch.empty(sizes, dtype=stored.dtype)
        if len(box) == 2 and sizes[0] == stored.shape[0] and sizes[1] < stored.shape[1] and stored.strides[1] == 1:
            return self._columns(stored, box[1])
        first = sum(part.start * stride for part, stride in zip(box, stored.strides, strict=True))
        # Whole rows are read, along the outermost dimension of which the box takes more than one entry.
        row = max((stride for stride, count in zip(stored.strides, sizes, strict=True) if count > 1), default=0)
        inner = [
            (part.start, stride, full)
            for part, stride, full in zip(box, stored.strides, stored.shape, strict=True)
            if stride < row
        ]
        skipped = sum(start * stride for start, stride, _ in inner)
        outer = sum((count - 1) * stride for count, stride in zip(sizes, stored.strides, strict=True) if stride >= row)
        data = torch.empty(1 + outer + sum((full - 1) * stride for _, stride, full in inner), dtype=stored.dtype)
        read_into(bytes_of(data), stored.file, stored.offset + (first - skipped) * size)
        return data.as_strided(sizes, stored.strides, skipped)

    def _columns(self, stored: Stored, wanted: slice) -> Tensor:
        (rows, columns), size = stored.shape, stored.dtype.itemsize
        start, strip = self._strips.pop(stored, (0, None))
        if strip is None or not start <= wanted.start < wanted.stop <= start + strip.shape[1]:
            start, strip = wanted.start, None
            width = min(columns - start, max(wanted.stop - start, STRIP_BYTES // (rows * size)))
            strip = torch.empty(rows, width, dtype=stored.dtype)
            target, length = bytes_of(strip), width * size
            for row in range(rows):
                offset = stored.offset + (row * stored.strides[0] + start) * size
                read_into(target[row * length : (row + 1) * length], stored.file, offset)
        if wanted.stop < start + strip.shape[1]:
            self._strips = dict([*self._strips.items(), (stored, (start, strip))][-STRIPS:])
        return strip[:, wanted.start - start : wanted.stop - start]
