"""The fit's search on the CPU: fills in a job for `fit_workers.py`."""

import numpy as np
from torch import Tensor

from lowvram.cpu_kernels.compiled import compiled
from lowvram.cpu_kernels.jobs import WIDTH
from lowvram.cpu_kernels.threads import pool
from lowvram.weights.formats import Grid


def search(w: Tensor, importance: Tensor, grid: Grid, bits: int) -> Grid:
    """As in `weights/fitting.py`, for rows that come in sixteens."""

    def in_lanes(rows: Tensor) -> Tensor:
        return rows.new_empty(len(rows) // WIDTH, rows[0].numel(), WIDTH).copy_(
            rows.view(-1, WIDTH, rows[0].numel()).mT
        )

    code, tensors = compiled("fit"), [w.contiguous(), importance.contiguous(), *map(in_lanes, grid)]
    job = np.array(
        [pool(), code.addresses["work"], len(w) // WIDTH, w.shape[1], bits, *(t.data_ptr() for t in tensors)], np.int64
    )
    code.run(job.ctypes.data)
    return grid._replace(s=tensors[2].mT.flatten(0, 1), m=tensors[3].mT.flatten(0, 1))
