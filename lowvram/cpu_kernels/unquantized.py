"""A few rows times unquantized weights: fills in a job for `unquantized_workers.py`."""

import numpy as np
import torch
from torch import Tensor

from lowvram.cpu_kernels.attention import KINDS
from lowvram.cpu_kernels.compiled import compiled
from lowvram.cpu_kernels.jobs import WIDTH
from lowvram.cpu_kernels.target import has_float16
from lowvram.cpu_kernels.threads import pool, thread_count
from lowvram.weights.constants import MOST_UNQUANTIZED_ROWS


def suits(weights: Tensor, out: Tensor, bias: Tensor | None) -> bool:
    """For weights [n, k] and a result [rows, n]."""
    tensors = (weights, out) if bias is None else (weights, out, bias)
    plain = all(tensor.is_contiguous() and tensor.dtype == out.dtype for tensor in tensors)
    known = out.dtype in KINDS and (out.dtype != torch.float16 or has_float16())
    fits = (
        0 < len(out) <= MOST_UNQUANTIZED_ROWS
        and not weights.shape[1] % WIDTH
        and (bias is None or bias.shape == out.shape[1:])
    )
    return plain and known and fits


def job_for(x: Tensor, weights: Tensor, out: Tensor, bias: Tensor | None) -> np.ndarray:
    """x [rows, k] is contiguous, and in float32."""
    threads = pool(), compiled("unquantized").addresses["work"], thread_count()
    addresses = (0 if tensor is None else tensor.data_ptr() for tensor in (x, weights, out, bias))
    return np.array([*threads, *addresses, len(x), *weights.shape, KINDS[weights.dtype]], np.int64)
