"""Multiplying by a packed weight: checks the operands, which kernels trust, and picks the kernel."""

import torch
from torch import Tensor

from lowvram.errors import PackedWeightError
from lowvram.weights import reference
from lowvram.weights.backends import TORCH, Backend, backend
from lowvram.weights.packed import Packed
from lowvram.weights.pages import curb_heap

_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def tracing(x: Tensor) -> bool:
    """Whether something records or fakes torch's operations, and so must see the matmul as one."""
    return type(x) is not Tensor or torch._C._len_torch_dispatch_stack() > 0


def _backend_for(x: Tensor, weight: Packed) -> Backend:
    device = x.device
    if device != weight.codes.device:
        raise PackedWeightError(
            f"The input is on {device} and the weight on {weight.codes.device}. Move inputs with .to(model.device)."
        )
    if x.shape[-1] != weight.k:
        raise PackedWeightError(f"An input of shape {tuple(x.shape)} does not suit a weight with {weight.k} inputs.")
    if x.is_cpu and x.numel() > 8 * weight.k and weight.k <= weight.n:  # a prompt, at the model's own width
        curb_heap(x.numel(), x.numel() // weight.k * weight.n * x.itemsize)
    if x.dtype in _KERNEL_DTYPES:
        return backend(device)
    if x.dtype != torch.float64:
        raise PackedWeightError(f"A quantized weight multiplies floats, not {x.dtype}.")
    return TORCH


def _run(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    kernels = _backend_for(x, weight)
    if bias is None:
        return kernels.linear(x, weight, None)
    if bias.shape != (weight.n,) or bias.device != x.device:
        return kernels.linear(x, weight, None).add_(bias)
    return kernels.linear(x, weight, bias.to(x.dtype).contiguous())


@torch.library.custom_op("lowvram::linear", mutates_args=())
def _linear_op(
    x: Tensor, codes: Tensor, scales: Tensor, steps: Tensor, format: str, n: int, k: int, bias: Tensor | None
) -> Tensor:
    return _run(x, Packed(codes, scales, steps, format, n, k), bias)


@_linear_op.register_fake
def _(
    x: Tensor, codes: Tensor, scales: Tensor, steps: Tensor, format: str, n: int, k: int, bias: Tensor | None
) -> Tensor:
    return x.new_empty(*x.shape[:-1], n)


def _keep_weight(ctx: torch.autograd.function.FunctionCtx, inputs: tuple, output: Tensor) -> None:
    ctx.weight = Packed(*inputs[1:7])  # type: ignore[attr-defined]


def _backward(y: Tensor, weight: Packed) -> Tensor:
    """A CPU with bfloat16 units multiplies in that type, as QLoRA does. It is finer than the kernels' forward pass."""
    kernels = backend(y.device) if y.dtype in _KERNEL_DTYPES and not tracing(y) else TORCH
    halves = kernels.name == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return reference.linear_transposed(y, weight, torch.bfloat16 if halves else None, kernels.read)


def _gradient(ctx: torch.autograd.function.FunctionCtx, y: Tensor) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad  # type: ignore[attr-defined]
    for_x = _backward(y, ctx.weight) if wanted[0] else None  # type: ignore[attr-defined]
    return for_x, *[None] * 6, y.reshape(-1, y.shape[-1]).sum(0) if len(wanted) > 7 and wanted[7] else None


_linear_op.register_autograd(_gradient, setup_context=_keep_weight)


def linear(x: Tensor, weight: Packed, bias: Tensor | None = None) -> Tensor:
    """x [..., k] times the transposed weight, plus bias. The op's dispatch costs 19 µs, so it is used only at need."""
    if tracing(x) or (torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))):
        return _linear_op(x, *weight.tensors, weight.format_name, weight.n, weight.k, bias)
    return _run(x, weight, bias)


@torch.library.custom_op("lowvram::experts", mutates_args=())
def _experts_op(
    x: Tensor, codes: Tensor, scales: Tensor, steps: Tensor, format: str, n: int, k: int, ids: Tensor
) -> Tensor:
    weight = Packed(codes, scales, steps, format, n, k)
    return _backend_for(x, weight).experts(x, weight, ids)


@_experts_op.register_fake
def _(x: Tensor, codes: Tensor, scales: Tensor, steps: Tensor, format: str, n: int, k: int, ids: Tensor) -> Tensor:
    return x.new_empty(ids.shape[0], n)


def experts(x: Tensor, weight: Packed, ids: Tensor) -> Tensor:
    """Row i of the result is a row of x times expert ids[i]; each row of x serves len(ids) / len(x) ids in turn."""
    if torch.is_grad_enabled() and x.requires_grad:
        return reference.experts(x, weight, ids, linear)
    if tracing(x):
        return _experts_op(x, *weight.tensors, weight.format_name, weight.n, weight.k, ids)
    return _backend_for(x, weight).experts(x, weight, ids)
