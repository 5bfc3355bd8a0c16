"""Runs a table of operations, one after the other, without returning to Python."""

from typing import Any

import numba
import numpy as np

from lowvram.cpu_kernels import operations, team
from lowvram.cpu_kernels.intrinsics import (
    allocate,
    call,
    clear,
    free,
    on_stack,
    parallel_for,
    pointer,
    publish,
)
from lowvram.cpu_kernels.jobs import DONE, NO_MEMORY, NO_ROW, WIDTH
from lowvram.cpu_kernels.jobs import attention as job_fields
from lowvram.cpu_kernels.jobs import program as fields
from lowvram.cpu_kernels.jobs.program import (
    APPEND,
    CALL,
    IS_MATMUL,
    LOOK_UP,
    PITCHES,
    ROW,
    TOP,
)
from lowvram.cpu_kernels.lanes import inlined
from lowvram.cpu_kernels.team import share_out  # noqa: F401  # a function of this group
from lowvram.cpu_kernels.tile import LINE
from lowvram.generation.extents import KEYS, VALUES

_vector_on_stack = on_stack(4 * WIDTH)


@inlined
def _table(job: Any) -> Any:
    return numba.carray(pointer((job[fields.TABLE],)), (job[fields.COUNT], ROW), np.int64)


@inlined
def _moved(row: Any, argument: int, token: int, thread: int) -> int:
    pitch = row[PITCHES + argument]
    return row[1 + argument] + pitch * (token if pitch > 0 else -thread)


def work(begin: int, end: int, address: int) -> None:
    """A token goes through all rows up to the next kernel, so that what lies between them stays in the cache."""
    job, spare = numba.carray(pointer((address,)), fields.FIELDS, np.int64), _vector_on_stack(())
    table, tokens, threads = _table(job), job[fields.TOKENS], job[fields.THREADS]
    for token in range(tokens * begin // threads, tokens * end // threads):
        for index in range(job[fields.FIRST], job[fields.END]):
            r = table[index]
            out, a, b = _moved(r, 0, token, begin), _moved(r, 1, token, begin), _moved(r, 2, token, begin)
            if r[0] == LOOK_UP:
                if not operations.look_up(out, a, r[3], r[4], r[5], r[6], r[7], r[8]):
                    job[fields.STATUS] = NO_ROW
                    return
            elif r[0] == TOP:
                operations.top(out, a, b, r[4], r[5], r[6])
            else:
                for i in range(r[4]):
                    for j in range(r[5]):
                        to, x = out + i * r[8] + j * r[9], a + i * r[12] + j * r[13]
                        operations.lines(r, to, x, b + i * r[16] + j * r[17], spare)


@inlined
def _call(table: Any, index: int, pool: int) -> int:
    """A kernel's job starts with its pool. The team is told of the matmul that follows."""
    for later in table[index + 1 :]:
        if later[0] == CALL and later[IS_MATMUL]:
            publish((-pool + team.AHEAD, later[2]))
            break
    job = numba.carray(pointer((table[index, 2],)), 1, np.int64)
    usual, job[0] = job[0], pool
    status = call((table[index, 1], table[index, 2]))
    job[0] = usual
    return status


@inlined
def _run(address: int, pool: int) -> int:
    job, index = numba.carray(pointer((address,)), fields.FIELDS, np.int64), 0
    table = _table(job)
    while index < len(table):
        r, index = table[index], index + 1
        if r[0] == CALL:
            status = _call(table, index - 1, pool)
            if status != DONE:
                return status
        elif r[0] == APPEND:
            cache = numba.carray(pointer((r[1],)), job_fields.FIELDS, np.int64)
            operations.append(cache, KEYS, r[2], cache[job_fields.KEY_WIDTH])
            operations.append(cache, VALUES, r[3], cache[job_fields.VALUE_WIDTH])
        else:
            job[fields.FIRST] = index - 1
            while index < len(table) and table[index, 0] < CALL:
                index += 1
            job[fields.END], job[fields.STATUS] = index, DONE
            parallel_for((pool, job[fields.THREADS], job[fields.WORKER], address))
            if job[fields.STATUS] != DONE:
                return job[fields.STATUS]
    return DONE


def join(begin: int, _end: int, address: int) -> None:
    """torch gives the first range to the thread that called it, which so leads, and does all that allocates."""
    job = numba.carray(pointer((address,)), fields.FIELDS, np.int64)
    if begin:
        team.follow(job[fields.TEAM], begin)
    else:
        job[fields.STATUS] = _run(address, -job[fields.TEAM])
        publish((job[fields.TEAM] + team.ENDED, np.int64(1)))


def run(address: int) -> int:
    job = numba.carray(pointer((address,)), fields.FIELDS, np.int64)
    size = LINE * (2 + job[fields.TEAM_SIZE])
    room = allocate((size,))
    if not room:
        return NO_MEMORY
    clear((room, size))
    job[fields.TEAM] = room + -room % LINE
    publish((job[fields.TEAM] + team.FUNCTION, job[fields.SHARER]))
    publish((job[fields.TEAM] + team.SIZE, job[fields.TEAM_SIZE]))
    parallel_for((job[fields.POOL], job[fields.TEAM_SIZE], job[fields.JOINER], address))
    free((room,))
    return job[fields.STATUS]
