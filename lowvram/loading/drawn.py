"""Random weights in place of a checkpoint, so that any config can be timed."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowvram.loading.deferred import Box, Deferred

POOL = 2**20 + 7  # values that are drawn; the weights repeat them, and no two rows of a matrix start alike


def _read(pool: Tensor, seed: int, box: Box) -> Tensor:
    shape = torch.Size(part.stop - part.start for part in box)
    start = hash((seed, *(part.start for part in box))) % POOL
    return pool.repeat((start + shape.numel()) // POOL + 1)[start : start + shape.numel()].view(shape)


def drawn_tensors(skeleton: Any) -> dict[str, Deferred]:
    """By the model's own names. Vectors are ones, as a new norm's are, and biases and whole numbers are zeros."""
    pool = (0.02 * torch.randn(POOL, generator=torch.Generator().manual_seed(0))).bfloat16()
    made, tensors = dict[int, Deferred](), skeleton.state_dict(keep_vars=True)
    for seed, (name, like) in enumerate(tensors.items()):
        read: Any = partial(_read, pool, seed)
        if like.dim() < 2 or not like.is_floating_point() or "bias" in name:
            value = like.is_floating_point() and "bias" not in name
            read = torch.full((), value, dtype=like.dtype).expand(like.shape).__getitem__
        made.setdefault(id(like), Deferred(like.shape, like.dtype, read, name))
    return {name: made[id(like)] for name, like in tensors.items()}
