"""Compiling and launching. A card runs what `Build.compile` makes, and CI compiles the same for cards that it lacks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from .dequantize import dequantize
from .dp4a import round_rows
from .fit import fit
from .products import fused, plain
from .tiles import Tile

INTERPRETED: bool = triton.knobs.runtime.interpret

TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}
# An argument's name gives its type. Other names in capitals, but for the sizes, point to the build's floats.
_FIXED_TYPES = {
    **dict.fromkeys(("CODES", "RECORDS", "ENDS"), "*i32"),
    **dict.fromkeys(("ROUTE", "PARTS", "EXTENTS"), "*i64"),
    **dict.fromkeys(("STEPS", "W", "IMPORTANCE", "S", "CENTRES", "A", "B", "SUMS", "SINKS"), "*fp32"),
    **dict.fromkeys(("scale", "cap", "eps"), "fp32"),
    **dict.fromkeys(("M", "N", "K"), "i32"),
    "SCALES": "*i16",
}
# Callers keep these at multiples of 16 (bytes, for a pointer), which lets Triton use wide loads.
_ALIGNED = ("X", "RECORDS", "GAINS", "CODES", "SCALES", "STEPS", "Y", "OUT", "K", "x_stride", "SUMS", "W", "IMPORTANCE")

ROUNDED_RUNS = 32  # by one program
DEQUANTIZE_DEPTH = 128


@dataclass(frozen=True)
class Build:
    """One kernel with all that is fixed at compile time."""

    kernel: Any
    dtype: torch.dtype
    constants: tuple[Any, ...]  # the kernel's last arguments
    warps: int
    stages: int
    aligned_n: bool = True
    registers: int | None = None  # left to itself, ptxas may spill a little to save some

    def compile(self, capability: int) -> CompiledKernel:
        names = self.kernel.arg_names
        constants = dict(zip(names[-len(self.constants) :], self.constants, strict=True))
        types = {name: f"*{TYPES[self.dtype]}" for name in names if name.isupper()} | _FIXED_TYPES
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


def _tiled(kernel: Any, tile: Tile, dtype: torch.dtype, constants: tuple, aligned_n: bool = True) -> Build:
    registers = {4: 168, 8: 255}.get(tile.rows) if tile.kernel in ("gemv", "dp4a") else None
    registers = (
        96 if (tile.kernel, tile.rows, tile.channels) == ("few_rows", 8, 16) and constants[0] == 4 else registers
    )
    constants += tile.kernel, tile.rows, tile.channels, tile.depth
    return Build(kernel, dtype, constants, tile.warps, tile.stages, aligned_n, registers)


def matmul_build(
    tile: Tile, dtype: torch.dtype, format: str, n: int, has_bias: bool = False, routing: int = 0, experts: int = 1
) -> Build:
    return _tiled(plain, tile, dtype, (*_coding(format), has_bias, routing, experts), n % 16 == 0)


def fused_build(tile: Tile, dtype: torch.dtype, format: str, chores: tuple[int, ...], experts: int = 0) -> Build:
    """chores: GAIN, HAS_BIAS, GATE and ADDS."""
    return _tiled(fused, tile, dtype, (*_coding(format), *chores, int(experts > 0), max(1, experts)))


def rounding_build(dtype: torch.dtype, format: str, gain: int = 0) -> Build:
    return Build(round_rows, dtype, (_coding(format)[0], gain, ROUNDED_RUNS), 4, 1)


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
