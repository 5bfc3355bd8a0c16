"""One decoding step for several sequences, each with a cache of its own, so that they can come and go."""

import inspect
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lowvram.generation.cache import cached_tokens, settings_of
from lowvram.generation.guards import check_logits
from lowvram.planning.tracing import cache_argument
from lowvram.replay.learning import Step
from lowvram.replay.library import Library
from lowvram.replay.nodes import UnsuitedError

CPU_ROWS, CARD_ROWS = 16, 64  # in one pass; more would gain nothing


@cache
def _arguments(kind: Any) -> tuple[str, bool]:
    """The name of a model class's cache, and whether it takes positions."""
    return cache_argument(kind), "position_ids" in inspect.signature(kind.forward).parameters


def _step_for(model: Any, tokens: Sequence[int], caches: Sequence[Any], rows: int) -> Step:
    lines = [(token, cached_tokens(held)) for token, held in zip(tokens, caches, strict=True)]
    ids, positions = torch.tensor(lines + lines[-1:] * (rows - len(lines)), device=model.device).split(1, 1)
    cache_name, takes_positions = _arguments(model.__class__)
    given = {"input_ids": ids} | ({"position_ids": positions} if takes_positions else {})
    others = {"use_cache": True, "return_dict": True} | ({"logits_to_keep": 1} if model.lowvram_runtime.chunked else {})
    return Step(given, None, caches[0], ("attention_mask", cache_name), others)


def _replayed(model: Any, library: Library, tokens: Sequence[int], caches: Sequence[Any]) -> Tensor:
    """Raises UnsuitedError before any cache is changed."""
    single = library.find(model, _step_for(model, tokens[:1], caches[:1], 1))
    # Where a card has rows to spare, fewer shapes need a graph.
    most, exact = (CPU_ROWS, True) if model.device.type == "cpu" else (CARD_ROWS, False)
    size, work = most if single.program.rowwise else 1, []
    for start in range(0, len(tokens), size):
        some = caches[start : start + size]
        step = _step_for(
            model, tokens[start : start + size], some, len(some) if exact else 1 << (len(some) - 1).bit_length()
        )
        work.append((single if len(some) == 1 else library.find(model, step), step, some))
    return torch.cat([library.run(*one)[: len(one[2]), -1] for one in work])


@torch.inference_mode()
def step(model: Any, tokens: Sequence[int], caches: Sequence[Any]) -> Tensor:
    """Adds a token to each cache, and returns the logits [sequences, vocabulary]. No cache is empty or has padding."""
    runtime, logits = model.lowvram_runtime, None
    settings = [one for held in caches if (one := settings_of(held))]
    if len(settings) == len(caches) and (library := runtime.decoding.for_crowd(model, settings)):
        try:
            logits = _replayed(model, library, tokens, caches)
        except UnsuitedError as error:
            runtime.decoding.fall_back(model, str(error))
    if logits is None:
        steps = (_step_for(model, [token], [held], 1) for token, held in zip(tokens, caches, strict=True))
        logits = torch.cat([model(**one.arguments).logits[:, -1] for one in steps])
    check_logits(logits, runtime.plan, model)
    return logits
