"""Memory for weights, and keeping the heap from drifting."""

import contextlib
import ctypes
import math
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch

OWN_MAPPING_FROM, TRAINING_DRIFT = 2**16, 2**29  # bytes


@cache
def libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def mapped(size: int, huge: bool) -> mmap.mmap:
    """Linux only."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel built without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    return pages


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """An empty tensor. In RAM, a large one gets pages of its own.

    On malloc's heap, weights would lie between the holes that scratch leaves, and a deleted model's memory would not
    return to the system. Huge pages also spare decoding a TLB miss every 4 KiB.
    """
    size = math.prod(shape) * dtype.itemsize
    if sys.platform != "linux" or device.type != "cpu" or size < OWN_MAPPING_FROM:
        return torch.empty(tuple(shape), dtype=dtype, device=device)
    return torch.frombuffer(mapped(size, huge=True), dtype=dtype).view(tuple(shape))


def allocate_on_disk(shape: Sequence[int], dtype: torch.dtype, folder: Path) -> torch.Tensor:
    """An empty tensor in a file without a name, which no one else can change and which goes with the tensor."""
    size = math.prod(shape) * dtype.itemsize
    if size < OWN_MAPPING_FROM:
        return torch.empty(tuple(shape), dtype=dtype)
    with tempfile.TemporaryFile(dir=folder) as file:
        if sys.platform == "linux":
            os.posix_fallocate(file.fileno(), 0, size)  # else a full disk would show later, as a signal that kills
            # Python's mmap would keep the file open, and a large model has more tensors than a process may have files.
            return torch.from_file(f"/proc/self/fd/{file.fileno()}", True, math.prod(shape), dtype=dtype).view(*shape)
        file.truncate(size)
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=dtype).view(tuple(shape))


def release_freed_memory() -> None:
    """Hands the holes in malloc's heap back to the system. Only glibc keeps them, and only it has this call."""
    if sys.platform == "linux" and (trim := getattr(libc(), "malloc_trim", None)):
        trim(0)


_floor = 0  # resident bytes after the last release
_models: list[weakref.ref[torch.nn.Module]] = []


def watch_for_training(model: torch.nn.Module) -> None:
    _models[:] = [*(known for known in _models if known() is not None), weakref.ref(model)]


def heap_drift(activations: int) -> int:
    """Bytes, for so many values between two layers.

    Small chunks, which a tight plan takes, get what a layer's own tensors need. Large ones get about all that the
    heap would drift by, which spares a prompt up to a quarter of its time.
    """
    return min(max(16 * 2**20, 640 * activations - 56 * 2**20), 128 * 2**20)


@cache
def _keep_large_blocks() -> None:
    """glibc gives back at once any block larger than all that it has seen freed, up to 32 MiB. No page is touched."""
    np.empty(31 * 2**20, np.uint8)


def curb_heap(activations: int, ahead: int = 0) -> None:
    """Releases freed memory once the process has grown by `heap_drift`.

    glibc seldom reuses a freed block for torch's aligned tensors, so over a long prompt its heap drifts to several
    times what is in use. Releasing at every step would cost a tenth of the speed in page faults.
    Training, which no plan covers, would lose a third. It releases only where many bytes lie `ahead`, at the logits,
    and only after growing by TRAINING_DRIFT.
    """
    global _floor
    training = any(getattr(model(), "training", False) for model in _models)
    if training and ahead < heap_drift(0):
        return
    _floor = min(_floor, resident := _resident())
    if heap_drift(activations) > heap_drift(0):
        _keep_large_blocks()
    if resident - _floor > (TRAINING_DRIFT if training else heap_drift(activations)):
        release_freed_memory()
        _floor = _resident()


def _resident() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE if sys.platform == "linux" else 0
