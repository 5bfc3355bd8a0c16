"""Running a table of operations: fills in a job for `program_workers.py`."""

from collections.abc import Callable
from functools import partial

import numpy as np

from lowvram.cpu_kernels.jobs import program as fields
from lowvram.cpu_kernels.threads import pool, thread_count


def as_table(rows: list[list[int]]) -> np.ndarray:
    return np.array([[*row, *[0] * (fields.ROW - len(row))] for row in rows], np.int64)


def runner(table: np.ndarray, tokens: int = 1, threads: int = 1) -> Callable[[], object]:
    """It keeps the table alive, but not what that points to."""
    from lowvram.cpu_kernels.compiled import compiled  # which needs llvmlite

    kernels, job = compiled("program"), np.zeros(fields.FIELDS, np.int64)
    work, join, share_out = (kernels.addresses[name] for name in ("work", "join", "share_out"))
    team = thread_count() if fields.CALL in table[:, 0] else threads
    job[: fields.FIRST] = pool(), work, threads, tokens, table.ctypes.data, len(table), join, share_out, team
    call = partial(kernels.run, job.ctypes.data)
    vars(call)["kept"] = job, table
    return call
