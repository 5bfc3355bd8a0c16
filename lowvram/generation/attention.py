"""Our attention, for transformers' `AttentionInterface`: kernels for the usual cases, and torch tiles for the rest."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from lowvram.generation import attention_tiles, extents
from lowvram.generation.attention_tiles import Scoring
from lowvram.generation.cache import recording
from lowvram.generation.masks import Mask, Rule, make_mask
from lowvram.generation.store import ALIGNMENT, Store, Stored
from lowvram.planning.families import suits_our_attention
from lowvram.transfers import send
from lowvram.weights.backends import backend
from lowvram.weights.matmul import tracing

NAME = "lowvram"
KERNEL_QUERIES = 8  # the most for which reading the cache, and not arithmetic, sets the pace


def scoring_of(query: Tensor, given: dict[str, Any]) -> Scoring:
    scale = given.get("scaling")
    scale = query.shape[3] ** -0.5 if scale is None else scale
    return Scoring(scale, given.get("softcap"), given.get("s_aux"), given.get("position_bias"), given.get("dropout", 0))


def on_kernel(
    kernel: Callable[..., Tensor], query: Tensor, keys: Store, values: Store, first: int, seen: Tensor | None, *how: Any
) -> Tensor:
    """Attention over the tokens from `first` on. seen is bool [batch or 1, 1, queries, tokens]."""
    q = F.pad(query, (0, -keys.width % ALIGNMENT)) if keys.width % ALIGNMENT else query
    seen = None if seen is None else seen.contiguous()
    address, stride = (0, 0) if seen is None else (seen.data_ptr() - first, seen.stride(0) * (len(seen) > 1))
    lines = torch.from_numpy(extents.table([(keys, values, first, address)], len(q), stride)[0]).to(q.device)
    return kernel(q, keys, values.floats.shape[3], lines, *how)[..., : values.width].to(query.dtype)


def _is_causal(mask: Tensor | None, queries: int, keys: int) -> bool:
    """Whether the queries are the last tokens, and each sees all up to itself."""
    return isinstance(mask, Mask) and mask.is_triangle and mask.seen_by(slice(0, queries)) == slice(0, keys)


def _decode(query: Tensor, key: Stored, value: Stored, mask: Mask | None, scoring: Scoring) -> Tensor:
    """Computes where the cache is, which is elsewhere for a layer that shares another's."""
    device, (_, _, queries, _), keys = key.store.floats.device, query.shape, key.shape[2]
    q, sinks = send(query, device), None if scoring.sinks is None else send(scoring.sinks, device)
    kernel = backend(device).attend
    if kernel is None or tracing(q):
        out = attention_tiles.attend(q, key, value, mask, Scoring(scoring.scale, scoring.cap, sinks))[0]
    else:
        sees_all = mask is None or (queries == 1 and _is_causal(mask, 1, keys))
        seen = None if sees_all or mask is None else mask.piece(slice(0, queries), slice(0, keys), device)
        out = on_kernel(kernel, q, key.store, value.store, key.first, seen, scoring.scale, scoring.cap or 0.0, sinks)
    return send(out, query.device)


def attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **given: Any
) -> tuple[Tensor, Tensor | None]:
    scoring, mask, queries = scoring_of(query, given), attention_mask, query.shape[2]
    causal = getattr(module, "is_causal", True) if given.get("is_causal") is None else given["is_causal"]
    if mask is None and causal and queries > 1:  # which is what no mask means to transformers
        mask = Mask(Rule(), len(query), queries, key.shape[2], query.device)
    if tape := recording.get():
        return tape.attending(attend_to, query, key, value, mask, *vars(scoring).values())
    return attend_to(
        query, key, value, mask, *vars(scoring).values(), keep_weights=bool(given.get("output_attentions"))
    )


def attend_to(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *how: Any,
    keep_weights: bool = False,
    room: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`how` are the fields of a Scoring. The result may be written to `room`."""
    scoring, queries = Scoring(*how), query.shape[2]
    usual = scoring.bias is None and not (scoring.dropout or keep_weights or query.requires_grad)
    if usual and isinstance(key, Stored) and isinstance(value, Stored):
        if queries <= KERNEL_QUERIES and (mask is None or isinstance(mask, Mask)):
            return _decode(query, key, value, mask, scoring), None
        plain = not scoring.cap and scoring.sinks is None and query.device == key.store.floats.device
        kernel = backend(query.device).attend_causally
        if kernel and plain and _is_causal(mask, queries, key.shape[2]) and not tracing(query):
            return on_kernel(kernel, query, key.store, value.store, key.first, None, scoring.scale, room), None
    return attention_tiles.attend(query, key, value, mask, scoring, keep_weights)


def configs_to_serve(model: nn.Module) -> list[Any]:
    """The configs of those parts of a model whose attention can be ours. A part that lacks both SDPA and flash
    attention does something to its scores that it does not pass on."""
    verdicts: dict[int, tuple[Any, bool]] = {}
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            config = part.config
            able = part._can_set_attn_implementation() and (part._supports_sdpa or part._supports_flash_attn)
            able = (
                able and not part.is_remote_code() and suits_our_attention(getattr(config, "layer_types", None) or ())
            )
            able = able and config._attn_implementation in ("eager", "sdpa", NAME) and not config.output_attentions
            verdicts[id(config)] = config, able and verdicts.get(id(config), (None, True))[1]
    return [config for config, able in verdicts.values() if able]


def use_attention(model: nn.Module) -> None:
    for config in configs_to_serve(model):
        config._attn_implementation_internal = NAME


AttentionInterface.register(NAME, torch.compiler.disable(attend, recursive=True))
AttentionMaskInterface.register(NAME, make_mask)
