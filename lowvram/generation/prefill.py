"""Feeding a long prompt to the model in chunks, so that only the cache grows with its length."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lowvram.generation.cache import our_layers
from lowvram.planning.families import marks_prefix_by_zero

_SLICED_LAST = ("input_ids", "position_ids", "token_type_ids", "mm_token_type_ids", "cache_position")
_PER_TOKEN_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")


def prompt_shape(inputs: dict[str, Any]) -> tuple[int, int] | None:
    """Rows and tokens."""
    for name in ("decoder_input_ids", "input_ids", "inputs_embeds"):
        if isinstance(given := inputs.get(name), Tensor) and given.dim() > 1:
            return given.shape[0], given.shape[1]
    return None


def can_chunk(model: Any, inputs: dict[str, Any], cache: Any) -> bool:
    """Only where the caller wants nothing of the earlier tokens, and no image or marked prefix spans chunks."""
    kept = inputs.get("logits_to_keep")
    if not isinstance(kept, int) or kept < 1 or torch.is_grad_enabled():
        return False
    if any(inputs.get(name) or getattr(model.config, name, False) for name in _PER_TOKEN_OUTPUTS):
        return False

    def divides(name: str, value: Any) -> bool:
        if isinstance(value, Tensor) and name.endswith("token_type_ids"):
            return name in _SLICED_LAST and not (marks_prefix_by_zero(model.config.model_type) or value.any())
        if isinstance(value, Tensor):
            return name in (*_SLICED_LAST, "inputs_embeds") or (name == "attention_mask" and value.dim() == 2)
        return value is cache or isinstance(value, int | None) or value == {}

    return all(divides(name, value) for name, value in inputs.items())


def chunk_of(inputs: dict[str, Any], start: int, stop: int, length: int) -> dict[str, Any]:
    chunk = dict(inputs)
    for name, value in inputs.items():
        if not isinstance(value, Tensor):
            continue
        if name == "inputs_embeds":
            chunk[name] = value[:, start:stop]
        elif name == "attention_mask" or value.shape[-1] > length:  # these cover the cached tokens too
            chunk[name] = value[..., : value.shape[-1] - length + stop]
        else:
            chunk[name] = value[..., start:stop]
    return chunk


def changing_rotaries(model: nn.Module) -> list[nn.Module]:
    """Those that pick their frequencies by the last position."""
    kinds = ((module, str(vars(module).get("rope_type"))) for module in model.modules())
    return [module for module, kind in kinds if "dynamic" in kind or "longrope" in kind]


@contextmanager
def _rotating_as_for(model: nn.Module, last_position: int) -> Iterator[None]:
    """Each chunk is shown the prompt's last position."""

    def lengthen(_: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        positions = kwargs["position_ids"] if "position_ids" in kwargs else args[1]
        longer = torch.cat([positions, torch.full_like(positions[..., :1], last_position)], -1)
        return (
            (args, kwargs | {"position_ids": longer})
            if "position_ids" in kwargs
            else ((args[0], longer, *args[2:]), kwargs)
        )

    def shorten(_: nn.Module, __: tuple, result: Any) -> Any:
        return tuple(part[..., :-1, :] for part in result) if isinstance(result, tuple) else result[..., :-1, :]

    with ExitStack() as hooks:
        for module in changing_rotaries(model):
            hooks.enter_context(module.register_forward_pre_hook(lengthen, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(shorten))
        yield


def feed_all_but_last(model: Any, inputs: dict[str, Any], cache: Any, length: int, size: int) -> dict[str, Any]:
    """Runs the leading chunks into the cache, and returns the inputs of the last one."""
    last = length - max(inputs["logits_to_keep"], (length - 1) % size + 1)
    positions = inputs.get("position_ids")
    end = int(cache.get_seq_length()) + length - 1 if positions is None else int(positions.max())
    with _rotating_as_for(model, end):
        for start in range(0, last, size):
            model.forward(**chunk_of(inputs, start, min(start + size, last), length) | {"logits_to_keep": 1})
            for layer in our_layers(cache):
                layer.forget()
    return chunk_of(inputs, max(0, last), length, length)
