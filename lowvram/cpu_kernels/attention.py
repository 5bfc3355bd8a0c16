"""Attention over a cache in RAM: fills in a job for `attention_workers.py` or `prompt_workers.py`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowvram.cpu_kernels.compiled import compiled
from lowvram.cpu_kernels.jobs import attention as fields
from lowvram.cpu_kernels.threads import pool, thread_count

KINDS = {torch.float32: fields.FLOAT32, torch.float16: fields.FLOAT16, torch.bfloat16: fields.BFLOAT16}


def job_for(
    q: Tensor, keys: Any, extents: Tensor, scale: float, cap: float, sinks: Tensor | None, out: Tensor,
    kernel: str = "attention",
) -> np.ndarray:  # fmt: skip
    """The tensors are contiguous, in float32 and as wide as the stores. `keys` is a store of the cache's kind."""
    (batch, heads, queries, key_width), kv_heads = q.shape, keys.floats.shape[1]
    job = np.zeros(fields.FIELDS, np.int64)
    job[: fields.SCALE] = (
        *(pool(), compiled(kernel).addresses["work"], thread_count()),
        *(batch, kv_heads, heads // kv_heads, queries, key_width, out.shape[3], KINDS[keys.floats.dtype]),
        *(extents.data_ptr(), q.data_ptr(), 0 if sinks is None else sinks.data_ptr(), out.data_ptr()),
    )
    job.view(np.float64)[fields.SCALE : fields.CAP + 1] = scale, cap
    return job


def attend(
    query: Tensor, keys: Any, value_width: int, extents: Tensor, scale: float, cap: float, sinks: Tensor | None
) -> Tensor:
    """As `Backend.attend`."""
    q, sinks = query.float().contiguous(), None if sinks is None else sinks.float().contiguous()
    out = q.new_empty(len(q), q.shape[2], q.shape[1], value_width)
    job = job_for(q, keys, extents, scale, cap, sinks, out)
    compiled("attention").run(job.ctypes.data)
    return out


def attend_causally(
    query: Tensor, keys: Any, value_width: int, extents: Tensor, scale: float, out: Tensor | None
) -> Tensor:
    """The result is `out`, if the kernel can write to that."""
    q = query.transpose(1, 2).float().contiguous()
    if out is None or out.shape[3] != value_width or out.dtype != q.dtype or not out.is_contiguous():
        out = q.new_empty(*q.shape[:3], value_width)
    job = job_for(q.transpose(1, 2), keys, extents, scale, 0.0, None, out, "prompt")
    compiled("prompt").run(job.ctypes.data)
    return out
