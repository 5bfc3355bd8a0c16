"""Compiling and launching. A card runs what `Build.compile` makes, and CI compiles the same for cards that it lacks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from .dequantize import dequantize
from .few_rows import few_rows
from .fit import fit
from .gemm import gemm
from .gemv import gemv
from .tiles import Tile

INTERPRETED: bool = triton.knobs.runtime.interpret

_MATMULS = {"gemv": gemv, "few_rows": few_rows, "gemm": gemm}
_POINTERS = {torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.float32: "*fp32"}
_CACHE_POINTERS = ("K_CODES", "V_CODES", "K_RANGES", "V_RANGES", "K_FLOATS", "V_FLOATS")
# An argument's name gives its type. Those that are not listed are 32-bit integers.
_FIXED_TYPES = {
    **{"CODES": "*i32", "SCALES": "*i16", "STEPS": "*fp32", "ROUTE": "*i64", "ENDS": "*i32"},
    **{"K_CODES": "*i8", "V_CODES": "*i8", "K_RANGES": "*bf16", "V_RANGES": "*bf16", "SEEN": "*i8", "EXTENT": "*i32"},
    **dict.fromkeys(("W", "IMPORTANCE", "S", "CENTRES", "A", "B"), "*fp32"),
    **{"PARTS": "*fp32", "SINKS": "*fp32", "scale": "fp32", "cap": "fp32"},
}
_FLOAT_POINTERS = {"X", "BIAS", "Y", "OUT"}
# Callers keep these at multiples of 16 (bytes, for a pointer), which lets Triton use wide loads.
_ALIGNED = ("X", "CODES", "SCALES", "STEPS", "Y", "OUT", "K", "x_stride", "PARTS", "W", "IMPORTANCE", *_CACHE_POINTERS)

DEQUANTIZE_DEPTH = 128


@dataclass(frozen=True)
class Build:
    """One kernel with all that is fixed at compile time."""

    kernel: Any
    dtype: torch.dtype
    constants: tuple[float, ...]  # the kernel's last arguments
    warps: int
    stages: int
    aligned_n: bool = True
    stored_dtype: torch.dtype | None = None  # of a cache
    registers: int | None = None  # left to itself, ptxas may spill a little to save some

    def compile(self, capability: int) -> CompiledKernel:
        names = self.kernel.arg_names
        constants = dict(zip(names[-len(self.constants) :], self.constants, strict=True))
        types = _FIXED_TYPES | dict.fromkeys(_FLOAT_POINTERS, _POINTERS[self.dtype])
        types |= dict.fromkeys(("K_FLOATS", "V_FLOATS"), _POINTERS[self.stored_dtype or self.dtype])
        signature = {name: "constexpr" if name in constants else types.get(name, "i32") for name in names}
        aligned = (*_ALIGNED, "N") if self.aligned_n else _ALIGNED
        hints = {(index,): [["tt.divisibility", 16]] for index, name in enumerate(names) if name in aligned}
        options = {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}
        options |= {"maxnreg": self.registers} if self.registers else {}
        source = ASTSource(self.kernel, signature, constants, hints)
        return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)


def _coding(format: str) -> tuple[int, int]:
    """BITS and TABLE."""
    return int(format[-1]), int(format == "mxfp4")


def matmul_build(
    tile: Tile, dtype: torch.dtype, format: str, n: int, has_bias: bool = False, routing: int = 0, experts: int = 1
) -> Build:
    constants = (*_coding(format), has_bias, routing, experts, tile.rows, tile.channels, tile.depth)
    registers = 168 if (tile.kernel, tile.rows) == ("gemv", 4) else None
    return Build(_MATMULS[tile.kernel], dtype, constants, tile.warps, tile.stages, n % 16 == 0, registers=registers)


def dequantize_build(dtype: torch.dtype, format: str) -> Build:
    return Build(dequantize, dtype, (*_coding(format), torch.finfo(dtype).max, DEQUANTIZE_DEPTH), 4, 1)


def fit_build(bits: int, starts: tuple[float, ...]) -> Build:
    return Build(fit, torch.float32, (2 ** (bits - 1), *starts), 8, 1)


@cache
def capability(device: torch.device) -> int:
    """Compute capability, as 86 for 8.6. The interpreter stands in for an A100."""
    major, minor = (8, 0) if INTERPRETED else torch.cuda.get_device_capability(device)
    return 10 * major + minor


@cache
def _loaded(build: Build, device: torch.device) -> CompiledKernel:
    """A compiled kernel binds itself to the card on which it first runs, so each card has its own."""
    return build.compile(capability(device))


def launcher(build: Build, device: torch.device, grid: tuple[int, int]) -> Callable[..., None]:
    """A function of the kernel's run-time arguments. It skips Triton's look-up, which outlasts most kernels."""
    constants = build.constants
    if INTERPRETED:
        return lambda *arguments: build.kernel[grid](*arguments, *constants)
    index = device.index
    with torch.cuda.device(index):
        run = _loaded(build, device)[(*grid, 1)]
    current_stream = triton.runtime.driver.active.get_current_stream

    def launch(*arguments: object) -> None:
        with torch.cuda.device(index):
            run(*arguments, *constants, stream=current_stream(index))

    return launch
