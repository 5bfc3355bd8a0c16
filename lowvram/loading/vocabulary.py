"""`resize_token_embeddings` for packed embeddings and heads: they stay packed, and the old rows keep their codes."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lowvram.bound import Bound
from lowvram.weights.packed import Packed, padded
from lowvram.weights.tensor import PackedTensor


def attach(model: Any) -> None:
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            part._get_resized_embeddings = Bound(_resized_embeddings, part)
            part._get_resized_lm_head = Bound(_resized_head, part)


def _added_rows(model: Any, weight: PackedTensor, count: int, near_mean: bool) -> Tensor:
    """transformers draws them around the old rows' mean, with a spread far below the step between two codes."""
    if near_mean:
        return (torch.stack([t.read().sum(0) for _, t in weight.packed.tiles()]).sum(0) / len(weight)).expand(count, -1)
    fresh = nn.Embedding(count, weight.shape[1])
    model._init_weights(fresh)
    return fresh.weight


@torch.no_grad()
def _resize(model: Any, weight: PackedTensor, rows: int, near_mean: bool) -> None:
    """In place, so that every module which shares the weight follows."""
    old, count = weight.packed, len(weight)
    if rows == count:
        return
    new = Packed.empty(old.format, (rows, old.k), weight.device)
    for part, source in zip(new.tensors, old.rows(0, min(rows, count)).tensors, strict=True):
        part[: len(source)] = source
    resized = PackedTensor(new, weight.dtype)
    if rows > count:  # the padding too must hold numbers
        added = _added_rows(model, weight, padded(rows) - count, near_mean)
        PackedTensor(replace(new, n=padded(rows)), weight.dtype)[count:] = added
    weight.data = resized


def _resized_embeddings(
    model: Any, old: Any, new_num_tokens: int | None = None, pad_to_multiple_of: Any = None, mean_resizing: bool = True
) -> Any:
    if not isinstance(weight := old.weight, PackedTensor) or not isinstance(pad_to_multiple_of, int | None):
        return type(model)._get_resized_embeddings(model, old, new_num_tokens, pad_to_multiple_of, mean_resizing)
    rows = len(weight) if new_num_tokens is None else new_num_tokens
    rows += -rows % (pad_to_multiple_of or 1)
    _resize(model, weight, rows, mean_resizing)
    old.num_embeddings = rows
    if old.padding_idx is not None and old.padding_idx >= rows:
        old.padding_idx = None
    return old


def _resized_head(
    model: Any, old: Any, new_num_tokens: int | None = None, transposed: bool = False, mean_resizing: bool = True
) -> Any:
    """The module stays the same one, since it may have a `forward` that brings its inputs from another device."""
    if new_num_tokens is None:
        return old
    if isinstance(old.weight, PackedTensor):
        _resize(model, old.weight, new_num_tokens, mean_resizing)
        if old.bias is not None and len(old.bias) != new_num_tokens:
            added = (old.bias.data.mean() * mean_resizing).expand(new_num_tokens)[len(old.bias) :]
            old.bias.data = torch.cat([old.bias.data[:new_num_tokens], added])
    else:
        new = type(model)._get_resized_lm_head(model, old, new_num_tokens, transposed, mean_resizing)
        new.requires_grad_(old.weight.requires_grad)
        old.weight, old.bias = new.weight, new.bias
    old.out_features = new_num_tokens
    return old
