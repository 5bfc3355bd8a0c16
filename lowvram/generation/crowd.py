"""One pass for several sequences, each with a cache of its own, so that they can come and go."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lowvram.generation.cache import cached_tokens, settings_of
from lowvram.generation.guards import check_files, check_logits
from lowvram.planning.tracing import cache_argument
from lowvram.replay.learning import Step
from lowvram.replay.library import Library
from lowvram.replay.nodes import UnsuitedError
from lowvram.replay.reading import Part, Reading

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
    size, work = len(caches) if single.program.stretchy else most if single.program.rowwise else 1, []
    for start in range(0, len(tokens), size):
        some = caches[start : start + size]
        step = _step_for(
            model, tokens[start : start + size], some, len(some) if exact else 1 << (len(some) - 1).bit_length()
        )
        work.append((single if len(some) == 1 else library.find(model, step), step, some))
    found = [library.run(*one)[: len(one[2]), -1] for one in work]
    return torch.cat(found) if len(found) > 1 else found[0]


def _read(model: Any, library: Library, prompts: Sequence[Sequence[int]], caches: Sequence[Any]) -> Tensor | None:
    last = _step_for(model, prompts[0][-1:], caches[:1], 1).moved(len(prompts[0]) - 1)
    if not (learned := library.find_stretchy(model, last)):
        return None
    parts = []
    for prompt, held in zip(prompts, caches, strict=True):
        positions = cached_tokens(held) + torch.arange(len(prompt), device="cpu")[None]
        parts.append(Part({"input_ids": positions.new_tensor([prompt]), "position_ids": positions}, held))
    return Reading(learned.program).read(parts)[:, -1]


def _by_program(way: Callable[..., Tensor | None], model: Any, tokens: Any, caches: Sequence[Any]) -> Tensor | None:
    runtime, settings = model.lowvram_runtime, [one for held in caches if (one := settings_of(held))]
    if len(settings) < len(caches) or not (library := runtime.decoding.for_crowd(model, settings)):
        return None
    check_files(model)
    try:
        logits = way(model, library, tokens, caches)
    except UnsuitedError as error:
        runtime.decoding.fall_back(model, str(error))
        return None
    if logits is not None:
        check_logits(logits, runtime.plan, model)
    return logits


@torch.inference_mode()
def read(model: Any, prompts: Sequence[Sequence[int]], caches: Sequence[Any]) -> Tensor | None:
    """As `step`, for a chunk's worth of tokens in all. None, with no cache changed, if they cannot share a pass."""
    return _by_program(_read, model, prompts, caches) if model.lowvram_runtime.decoding.reads_prompts else None


@torch.inference_mode()
def step(model: Any, tokens: Sequence[int], caches: Sequence[Any]) -> Tensor:
    """Adds a token to each cache, and returns the logits [sequences, vocabulary]. No cache is empty or has padding."""
    if (logits := _by_program(_replayed, model, tokens, caches)) is not None:
        return logits
    steps = (_step_for(model, [token], [held], 1) for token, held in zip(tokens, caches, strict=True))
    return torch.cat([model(**one.arguments).logits[:, -1] for one in steps])
