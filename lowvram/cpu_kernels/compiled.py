"""Compiles the workers on first use, or reads them from the cache folder.

`python -m lowvram.cpu_kernels.compiled GROUP` fills the cache. Compiling takes 100 MiB that a process never gives
back, so it is done in one that ends.
"""

import contextlib
import importlib
import shutil
import subprocess
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba import types

from lowvram.cache import cache_folder, cache_key
from lowvram.cpu_kernels.vectors import target
from lowvram.errors import first_line, warn
from lowvram.generation import extents
from lowvram.processes import python_module
from lowvram.weights import constants

# What is compiled together: a module, and those of its functions that are called as C functions of integers.
GROUPS = {
    "matmul": ("matmul_workers", "run", "round_rows", "multiply"),
    "attention": ("attention_workers", "run", "work"),
    "prompt": ("prompt_workers", "run", "work"),
    "program": ("program_workers", "run"),
    "fit": ("fit_workers", "run", "work"),
    **{format: ("tile_workers", format) for format in ("int4", "int5", "int6", "int8", "mxfp4")},
}


@cache
def _folder(group: str) -> Path:
    """numba keys its cache by the CPU and by the file of the function, but not by the files that generate its code."""
    here, shared = Path(__file__).parent, [Path(str(one.__file__)).read_bytes() for one in (constants, extents)]
    return cache_folder() / "cpu" / cache_key(here, numba.__version__, target(), here, sys.version, shared) / group


def build(group: str, cached: bool) -> dict[str, Any]:
    (module, *names), built = GROUPS[group], {}
    workers = importlib.import_module(f"lowvram.cpu_kernels.{module}")
    users_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(_folder(group))
    try:
        for name in names:
            function = getattr(workers, name)
            result = types.void if function.__annotations__["return"] is None else types.int64
            signature = result(*[types.int64] * function.__code__.co_argcount)
            built[name] = numba.cfunc(signature, cache=cached, error_model="numpy")(function)
    finally:
        numba.config.CACHE_DIR = users_folder
    return built


def fill_cache(groups: Iterable[str]) -> None:
    """Side by side. Whatever fails here is met again in `compiled`, which says so."""
    with contextlib.ExitStack() as running, contextlib.suppress(OSError):
        for group in groups:
            if not (_folder(group) / "complete").exists():
                _folder(group).mkdir(parents=True, exist_ok=True)
                command, environment = python_module(__name__, group)
                quiet = subprocess.DEVNULL
                running.enter_context(subprocess.Popen(command, env=environment, stdout=quiet, stderr=quiet))


@cache
def compiled(group: str) -> dict[str, Any]:
    """By name. A function's code lives as long as its object."""
    fill_cache([group])
    try:
        _folder(group).mkdir(parents=True, exist_ok=True)
        return build(group, cached=True)
    except Exception as error:  # a damaged file can raise anything from pickle
        folder = _folder(group)
        warn(f"The kernel cache in {folder} cannot be used ({first_line(error)}), so the CPU kernels are built afresh.")
        shutil.rmtree(folder, ignore_errors=True)
        return build(group, cached=False)


if __name__ == "__main__":
    build(sys.argv[1], cached=True)
    (_folder(sys.argv[1]) / "complete").touch()
