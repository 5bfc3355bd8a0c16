"""A few rows times unquantized weights: fills in a job for `unquantized_workers.py`."""

import numpy as np
from torch import Tensor

from lowvram.cpu_kernels.attention import KINDS
from lowvram.cpu_kernels.compiled import compiled
from lowvram.cpu_kernels.jobs import WIDTH
from lowvram.cpu_kernels.threads import pool, thread_count

MOST_ROWS = 8  # beyond which torch is as quick


def suits(rows: int, weights: Tensor) -> bool:
    """The weights are [n, k]."""
    return (
        0 < rows <= MOST_ROWS
        and weights.dtype in KINDS
        and weights.is_contiguous()
        and not weights.shape[1] % (2 * WIDTH)
    )


def job_for(x: Tensor, weights: Tensor, out: Tensor) -> np.ndarray:
    """x [rows, k] and out [rows, n] are contiguous, and in float32."""
    threads = pool(), compiled("unquantized").addresses["work"], thread_count()
    addresses = (tensor.data_ptr() for tensor in (x, weights, out))
    return np.array([*threads, *addresses, len(x), *weights.shape, KINDS[weights.dtype]], np.int64)
