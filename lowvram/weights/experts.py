"""The forward pass of a layer of fused experts, for transformers' `ALL_EXPERTS_FUNCTIONS`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from lowvram.generation.cache import recording
from lowvram.weights import matmul, reference
from lowvram.weights.tensor import PackedTensor

NAME = "lowvram"


def _by_floats(x: Tensor, stack: Tensor, ids: Tensor) -> Tensor:
    return reference.by_expert(x, ids, stack.shape[2], lambda rows, index: rows @ stack[index])


def _multiply(x: Tensor, weight: Tensor, ids: Tensor, transposed: bool) -> Tensor:
    if isinstance(weight, PackedTensor):
        return matmul.experts(x, weight.packed, ids)
    stack = weight if transposed else weight.mT  # transformers' own ways copy the chosen experts
    return tape.calling(_by_floats, x, stack, ids) if (tape := recording.get()) else _by_floats(x, stack, ids)


def forward(
    layer: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    multiply: Callable[..., Tensor] = _multiply,
) -> Tensor:
    """hidden_states [tokens, width]; the others [tokens, chosen experts]. Only the chosen experts are read."""
    ids = top_k_index.reshape(-1)

    def project(name: str, x: Tensor) -> Tensor:
        if listener := getattr(layer, "lowvram_listeners", {}).get(name):  # during calibration
            listener(x, ids)
        y = multiply(x, getattr(layer, name), ids, layer.is_transposed)
        return y + getattr(layer, f"{name}_bias")[ids] if layer.has_bias else y

    if layer.has_gate:
        inner = layer._apply_gate(project("gate_up_proj", hidden_states))
    else:
        inner = layer.act_fn(project("up_proj", hidden_states))
    y = project("down_proj", inner)
    if getattr(layer, "has_post_expert_norm", False):
        y = layer._apply_post_expert_norm(y, ids)
    return (y.unflatten(0, top_k_index.shape) * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def is_fused(module: torch.nn.Module) -> bool:
    return hasattr(module, "is_transposed") and hasattr(module, "has_gate")


def use_kernels(model: torch.nn.Module) -> None:
    for layer in filter(is_fused, model.modules()):
        layer.config._experts_implementation_internal = NAME  # type: ignore[union-attr]


ALL_EXPERTS_FUNCTIONS.register(NAME, forward)
