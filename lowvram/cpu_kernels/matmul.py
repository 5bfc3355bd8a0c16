"""Multiplying by packed weights on the CPU: prepares the tensors, and hands their addresses to the workers."""

from functools import cache
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from lowvram.cpu_kernels.compiled import compiled
from lowvram.cpu_kernels.threads import pool, thread_count


class Weight(Protocol):
    """n channels in the layout of docs/format.md. The tensors are contiguous and in RAM."""

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]: ...
    @property
    def format_name(self) -> str: ...
    @property
    def bits(self) -> int: ...
    @property
    def n(self) -> int: ...


@cache
def _functions(format: str) -> tuple[int, ...]:
    code, tile = compiled("matmul"), compiled(format)[format]
    return pool(), code["round_rows"].address, code["multiply"].address, tile.address


def arguments(x: Tensor, weight: Weight, ids: Tensor | None, out: Tensor) -> tuple[int, ...]:
    """Those of `matmul_workers.run`, for contiguous float32 tensors that are as wide as the padded weight."""
    (codes, scales, steps), k = weight.tensors, x.shape[-1]
    sources = x.numel() // k
    rows, routing = (
        (sources, (0, 1, 1)) if ids is None else (len(ids), (ids.data_ptr(), len(codes), len(ids) // sources))
    )
    addresses = codes.data_ptr(), scales.data_ptr(), steps.data_ptr()
    sizes = weight.bits, out.shape[-1] // 64
    return (
        *_functions(weight.format_name),
        thread_count(),
        x.data_ptr(),
        k,
        rows,
        k // 64,
        *addresses,
        *sizes,
        out.data_ptr(),
        *routing,
    )


def _product(x: Tensor, weight: Weight, ids: Tensor | None) -> Tensor:
    """In fp32. Decoding comes here some hundred times a token, so the usual case calls torch as little as it can."""
    (*batch, k), n = x.shape, weight.n
    if k % 64:
        x = F.pad(x, (0, -k % 64))
    if x.dtype != torch.float32 or not x.is_contiguous():
        x = x.float().contiguous()
    out = x.new_empty((*(batch if ids is None else ids.shape), n + -n % 64))
    if out.numel() and not compiled("matmul")["run"].ctypes(*arguments(x, weight, ids, out)):
        raise IndexError(f"an expert's index is outside 0 to {len(weight.tensors[0]) - 1}")
    return out[..., :n].contiguous() if n % 64 else out


def linear(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    """x [..., k] times the transposed weight, plus bias."""
    out = _product(x, weight, None)
    if bias is not None:
        out += bias
    return out if x.dtype == torch.float32 else out.to(x.dtype)


def experts(x: Tensor, weight: Weight, ids: Tensor) -> Tensor:
    """Row i of the result is a row of x times expert ids[i]; each row of x serves len(ids) / len(x) ids in turn."""
    return _product(x, weight, ids.long().contiguous()).to(x.dtype)
