"""Multiplying by packed weights on the CPU: prepares the tensors, and hands their addresses to the workers."""

from functools import cache
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lowvram.cpu_kernels.compiled import compiled
from lowvram.cpu_kernels.jobs import matmul as fields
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
    @property
    def k(self) -> int: ...


@cache
def _functions(format: str) -> tuple[int, ...]:
    addresses = compiled("matmul").addresses
    return pool(), addresses["round_rows"], addresses["multiply"], compiled(format).addresses[format]


def job_for(x: Tensor, ids: Tensor | None, *parts: tuple[Weight, int, Tensor], gate: str | None = None) -> np.ndarray:
    """For weights, each with its first block and its result. Those and x are contiguous, in float32 and padded."""
    first, sources = parts[0][0], x.numel() // x.shape[-1]
    rows, routing = sources, (0, 1, 1)
    if ids is not None:
        rows, routing = len(ids), (ids.data_ptr(), len(first.tensors[0]), len(ids) // sources)
    job = [*_functions(first.format_name), thread_count(), first.bits, x.data_ptr(), rows, x.shape[-1] // 64, *routing]
    job += fields.GATES.index(gate), sum(out.shape[-1] for *_, out in parts[: 1 if gate else None]) // 64
    for weight, start, out in parts:
        blocks = -(-weight.n // 64)
        job += [part.data_ptr() + (start and start * part.nbytes // routing[1] // blocks) for part in weight.tensors]
        job += blocks, out.data_ptr(), out.shape[-1] // 64
    return np.array(job + [0] * (fields.RECORDS - len(job)), np.int64)


def _product(x: Tensor, weight: Weight, ids: Tensor | None) -> Tensor:
    """In fp32. Decoding comes here some hundred times a token, so the usual case calls torch as little as it can."""
    (*batch, k), n = x.shape, weight.n
    if k % 64:
        x = F.pad(x, (0, -k % 64))
    if x.dtype != torch.float32 or not x.is_contiguous():
        x = x.float().contiguous()
    out = x.new_empty((*(batch if ids is None else ids.shape), n + -n % 64))
    if out.numel():
        job = job_for(x, ids, (weight, 0, out))
        compiled("matmul").run(job.ctypes.data)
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


def unpacked(weight: Weight, dtype: torch.dtype) -> Tensor:
    """As `Packed.read`."""
    blocks, spans, run = len(weight.tensors[0]), -(-weight.k // 64), compiled(weight.format_name).run
    out = torch.empty(spans * 64, blocks * 64, dtype=dtype if dtype == torch.bfloat16 else torch.float32, device="cpu")
    line = 64 * out.itemsize
    starts, strides = zip(*((part.data_ptr(), part.stride(0) * part.itemsize) for part in weight.tensors), strict=True)
    job = np.array([-out.itemsize, *starts, 0, spans, out.data_ptr(), 0, line * blocks])  # then `tile.Operands`
    step = np.array([0, *strides, 0, 0, line, 0, 0])
    for _ in range(blocks):
        run(job.ctypes.data)
        job += step
    return out[: weight.k, : weight.n].to(dtype).T
