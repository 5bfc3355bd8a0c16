"""Which kernels serve a device: Triton on a card that passed its check, numba on the CPU, else plain torch."""

import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lowvram.errors import OptionError, first_line, warn
from lowvram.weights import constants, fitting, reference
from lowvram.weights.card_check import verdict
from lowvram.weights.formats import FITTED, FORMATS, Grid
from lowvram.weights.packed import Packed

CHOICES = ("triton", "cpu", "torch")


@dataclass(frozen=True)
class Backend:
    """The matmuls have the meaning of their namesakes in `reference.py`. Without `attend`, torch's tiles serve.

    `attend` takes queries [batch, heads, queries, width], a store of keys that shows the cache's kind, the values'
    width, a table of `generation/extents.py`, a scale, a cap and sinks. It gives [batch, queries, heads, width]. Widths
    are the stores', with their padding.
    """

    name: str
    linear: Callable[[Tensor, Packed, Tensor | None], Tensor]
    experts: Callable[[Tensor, Packed, Tensor], Tensor]
    attend: Callable[..., Tensor] | None = None
    search: fitting.Search = fitting.search
    prepare: Callable[[set[str]], None] = lambda needs: None  # builds ahead for formats, "unquantized" or "attention"
    fused: Any = None  # triton_kernels/stepping.py
    attend_causally: Callable[..., Tensor] | None = None  # for the cache's last tokens, with no mask, cap or sinks
    read: Callable[[Packed, torch.dtype], Tensor] = Packed.read


TORCH = Backend("torch", reference.linear, reference.experts)


def forced_backend() -> str | None:
    name = os.environ.get("LOWVRAM_KERNELS")
    if name and name not in CHOICES:
        raise OptionError(f"LOWVRAM_KERNELS is {name!r}. Unset it, or set it to one of {', '.join(CHOICES)}.")
    return name or None


def backend(device: torch.device) -> Backend:
    return _choose(device, forced_backend())


@cache
def _choose(device: torch.device, forced: str | None) -> Backend:
    if forced == "torch" or device.type == "meta":
        return TORCH
    if forced == "triton":
        return triton_backend(device)
    if device.type == "cpu":
        return _cpu_backend()
    if forced == "cpu":
        raise OptionError(f"LOWVRAM_KERNELS=cpu, but the weights are on {device}. Unset it, or move them to the CPU.")
    problem = verdict(device.index).kernel_problem if device.type == "cuda" else "they are for NVIDIA cards"
    if problem:
        warn(f"lowvram's GPU kernels do not run on {device}: {problem}. It uses plain torch, several times slower.")
        return TORCH
    return triton_backend(device)


def _cpu_backend() -> Backend:
    from lowvram.cpu_kernels import attention, compiled, fit, matmul

    def prepare(needs: set[str]) -> None:
        needs = needs | {"program", "prompt"} if "attention" in needs else needs - {"unquantized"}  # only for replays
        compiled.prepare(needs | {"matmul" for need in needs if need in FORMATS} | {"fit" for _ in needs & {*FITTED}})

    return Backend(
        "cpu",
        matmul.linear,
        matmul.experts,
        attention.attend,
        fit.search,
        prepare,
        None,
        attention.attend_causally,
        matmul.unpacked,
    )


def triton_backend(device: torch.device) -> Backend:
    if TYPE_CHECKING:  # the folder's name in a checkout
        from triton_kernels import attending, launch, matmul, stepping
    else:
        try:
            attending, launch, matmul, stepping = (
                importlib.import_module(f"lowvram.triton_kernels.{name}")
                for name in ("attending", "launch", "matmul", "stepping")
            )
        except ImportError as error:
            raise OptionError(f"Triton cannot be imported: {first_line(error)}") from error
    if device.type != "cuda" and not matmul.INTERPRETED:
        raise OptionError(f"LOWVRAM_KERNELS=triton needs an NVIDIA card, or TRITON_INTERPRET=1 to run on {device}.")

    def experts(x: Tensor, weight: Packed, ids: Tensor) -> Tensor:
        fused = matmul.experts(x, weight, ids)
        return reference.experts(x, weight, ids, matmul.linear) if fused is None else fused

    def search(w: Tensor, importance: Tensor, grid: Grid, bits: int) -> Grid:
        s, m = grid.s.clone(), grid.m.clone()
        where = constants.ENDS, constants.FIRST_END, constants.END_STEP, constants.POLISHES
        launch.launcher(launch.fit_build(bits, where), w.device, (s.numel() // 64, 1))(
            w, importance, s, m, grid.a, grid.b, w.shape[1]
        )
        return grid._replace(s=s, m=m)

    return Backend("triton", matmul.linear, experts, attending.attend, search, fused=stepping)
