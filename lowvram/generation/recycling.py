"""Pages for caches in RAM. A cache takes over those of the last one, wiped, which spares a prompt its page faults.

Idle pages are marked as free, so the system counts them as available and may take them. A new mapping always ends as
many idle bytes as it has, so together they never exceed what was once in use.
"""

import contextlib
import ctypes
import math
import mmap
import sys
import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch

from lowvram.weights.pages import libc, mapped

_idle = deque[mmap.mmap]()
_owners = weakref.WeakSet[object]()


def recycle_for(owner: object) -> None:
    """Pages are kept only while an owner lives."""
    _owners.add(owner)
    weakref.finalize(owner, _idle.clear)


def _keep(pages: mmap.mmap) -> None:
    if _owners:
        with contextlib.suppress(OSError):  # a system that cannot mark them gets them back
            pages.madvise(mmap.MADV_FREE)
            _idle.append(pages)


def _wipe(pages: mmap.mmap) -> None:
    """Else a saved cache would hold another conversation past its end. A freed page that is not in RAM is zeros."""
    rows = np.frombuffer(pages, np.uint8).reshape(-1, mmap.PAGESIZE)
    in_ram = np.ones(len(rows), np.uint8)  # which they stay if the call fails
    libc().mincore(rows.ctypes, ctypes.c_size_t(rows.nbytes), in_ram.ctypes)
    rows[in_ram % 2 == 1] = 0


def _pages(size: int) -> mmap.mmap:
    ended = list[mmap.mmap]()
    with contextlib.suppress(IndexError):
        while sum(map(len, ended)) < size:
            ended.append(_idle.pop())
    if not ended:
        return mapped(size, huge=False)  # huge pages would be taken up long before the tokens need them
    ended[0].resize(size)
    _wipe(ended[0])
    return ended[0]


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """An empty tensor, which takes up RAM as it is filled."""
    size = math.prod(shape) * dtype.itemsize
    if sys.platform != "linux" or device.type != "cpu" or size < mmap.PAGESIZE:
        return torch.empty(tuple(shape), dtype=dtype, device=device)
    tensor = torch.frombuffer(pages := _pages(size + -size % mmap.PAGESIZE), dtype=dtype, count=math.prod(shape))
    weakref.finalize(tensor.untyped_storage(), _keep, pages).atexit = False
    return tensor.view(tuple(shape))
