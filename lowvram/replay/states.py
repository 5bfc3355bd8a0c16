"""The parts of a cache that are transformers' own, such as recurrent layers', and a small cache to rehearse on."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lowvram.generation.cache import Layer, decoder_cache, settings_of
from lowvram.planning.memory import MOST_REPLAYED_STATE
from lowvram.replay.nodes import UnsuitedError, leaves, substituted

REHEARSED_TOKENS = 3  # enough that no size is 0 or 1, which torch and models treat apart


def state_tensors(layers: list[Any]) -> list[Tensor]:
    held = [vars(layer) for layer in layers if not isinstance(layer, Layer)]
    return [leaf for leaf in leaves(held) if isinstance(leaf, Tensor)]


def state_facts(layers: list[Any]) -> Any:
    """All about the states but their values. A replay cannot change any of it."""
    held = [vars(layer) for layer in layers if not isinstance(layer, Layer)]
    return substituted(held, lambda leaf: (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf)


def rehearsal(cache: Any, rows: int) -> Any:
    """A cache like this one with a few of its first row's tokens in every row. It shares an encoder's."""
    if sum(state.nbytes for state in state_tensors(decoder_cache(cache).layers)) > MOST_REPLAYED_STATE:
        raise UnsuitedError("its recurrent state is too large to copy")
    settings = replace(settings_of(cache), tokens=REHEARSED_TOKENS + 2)  # type: ignore[type-var]

    def shortened(layer: Any) -> Any:
        if not isinstance(layer, Layer):
            if isinstance(getattr(layer, "keys", None), Tensor):
                raise UnsuitedError(f"its cache has a {type(layer).__name__}")
            return copy.deepcopy(layer)
        new = Layer(settings, layer.window)  # type: ignore[arg-type]
        if layer.stores and layer.stores[0].count:
            index = torch.arange(REHEARSED_TOKENS).clamp_max(layer.stores[0].count - 1)
            first = slice(None), slice(0, int(index[-1]) + 1), layer.device, layer.dtype
            new.append(*(store.read(*first)[:1, :, index].expand(rows, -1, -1, -1) for store in layer.stores))
        return new

    twin = copy.copy(decoder_cache(cache))
    twin.layers, twin.lowvram_settings = [shortened(layer) for layer in twin.layers], settings
    if decoder_cache(cache) is cache:
        return twin
    outer = copy.copy(cache)
    outer.self_attention_cache = twin
    return outer
