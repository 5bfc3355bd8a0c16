"""The kernels' machine code: built on first use, kept in the cache folder, and loaded with llvmlite alone."""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from lowvram.cache import cache_folder, cache_key, read_checked, write_checked
from lowvram.cpu_kernels import jobs
from lowvram.cpu_kernels.target import target
from lowvram.errors import first_line, warn
from lowvram.generation import extents
from lowvram.processes import python_module
from lowvram.weights import constants

# What is compiled together: a module, and those of its functions that are called as C functions of integers.
# Python calls the first.
GROUPS = {
    "matmul": ("matmul_workers", "run", "round_rows", "multiply"),
    "attention": ("attention_workers", "run", "work"),
    "prompt": ("prompt_workers", "run", "work"),
    "program": ("program_workers", "run", "work", "join", "share_out"),
    "unquantized": ("unquantized_workers", "run", "work"),
    "fit": ("fit_workers", "run", "work"),
    **{format: ("tile_workers", format) for format in ("int4", "int5", "int6", "int8", "mxfp4")},
}


class Kernels(NamedTuple):
    addresses: dict[str, int]
    run: Callable[..., object]  # takes the address of a job
    engine: llvm.ExecutionEngine  # which owns the code


_loaded: dict[str, Kernels] = {}


def symbol(name: str) -> str:
    return f"lowvram_{name}"


@cache
def _key() -> str:
    shared = [Path(str(one.__file__)).read_bytes() for one in (constants, extents)]
    layouts = cache_key(Path(jobs.__file__).parent)
    return cache_key(Path(__file__).parent, version("numba"), version("llvmlite"), target(), layouts, shared)


def _build(group: str) -> bytes:
    """In a process that ends, since compiling never gives its memory back."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "object")
            command, environment = python_module("lowvram.cpu_kernels.building", group, file)
            own = {name: value for name, value in environment.items() if not name.startswith("NUMBA_")}
            own |= {"NUMBA_CPU_NAME": target().cpu, "NUMBA_CPU_FEATURES": target().features}
            subprocess.run(command, env=own, capture_output=True, check=True)
            return file.read_bytes()
    except (OSError, subprocess.CalledProcessError) as error:
        warn(f"A CPU kernel is built in this process, which keeps more RAM than planned: {first_line(error)}")
    from lowvram.cpu_kernels.building import build

    return build(group)


def _code(group: str) -> bytes:
    file = cache_folder() / "cpu" / f"{_key()}-{group}"
    if (code := read_checked(file, "the kernel is built again")) is None:
        write_checked(file, code := _build(group), "the next start will build the kernels again")
    return code


def _check(status: int, *_: Any) -> None:
    if status == jobs.NO_MEMORY:
        raise MemoryError("There is no memory left for a CPU kernel's scratch.")
    if status == jobs.NO_EXPERT:
        raise IndexError("An expert's index is outside its layer's.")
    if status == jobs.NO_ROW:
        raise IndexError("A token's id or position is outside the model's embedding.")


def _load(group: str, code: bytes) -> Kernels:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target().machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    addresses = {name: engine.get_function_address(symbol(name)) for name in GROUPS[group][1:]}
    run = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(addresses[GROUPS[group][1]])
    run.errcheck = _check  # type: ignore[assignment]
    return Kernels(addresses, run, engine)


def prepare(groups: Iterable[str]) -> None:
    """Builds side by side what is not in the cache."""
    wanted = sorted(set(groups) - set(_loaded))
    with ThreadPoolExecutor(len(GROUPS)) as threads:
        for group, code in zip(wanted, threads.map(_code, wanted), strict=True):
            _loaded.setdefault(group, _load(group, code))


def compiled(group: str) -> Kernels:
    if group not in _loaded:
        prepare([group])
    return _loaded[group]
