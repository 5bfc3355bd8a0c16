"""Clocks for `lowvram bench` and the benchmarks."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowvram.weights.pages import allocate

READ_BYTES = 2**30  # several times the largest caches


def random_prompt(model: Any, rows: int, length: int, seed: int = 0) -> Tensor:
    """From the middle of the vocabulary, where there are no special tokens."""
    size = model.get_input_embeddings().weight.shape[0]
    ids = torch.randint(size // 8, size // 2, (rows, length), generator=torch.Generator().manual_seed(seed))
    return ids.to(model.device)


def token_times(model: Any, ids: Tensor, count: int, **options: Any) -> list[float]:
    """Seconds from a call of plain `generate` to each of its tokens."""
    times = []

    def clock(tokens: Tensor, *_: Any, **__: Any) -> Tensor:
        tokens[0, -1].item()  # waits for a card
        times.append(time.perf_counter() - began)
        return tokens.new_zeros(len(tokens), dtype=torch.bool)

    settings = {
        "max_new_tokens": count,
        "eos_token_id": [],
        "pad_token_id": 1,
        "do_sample": False,
        "stopping_criteria": [clock],
    }
    mask, began = torch.ones_like(ids), time.perf_counter()
    model.generate(ids, attention_mask=mask, **settings | options)
    return times


def read_speeds(device: torch.device, most_bytes: int = READ_BYTES) -> list[float]:
    """Bytes a second in each of several plain reads of memory, by the faster of two ways to read it."""
    values = allocate((min(READ_BYTES, most_bytes) // 4,), torch.float32, device).fill_(1)
    repeats = 1 if values.is_cpu else 16

    def speed(read: Callable[[], Tensor]) -> float:
        began = time.perf_counter()
        [read() for _ in range(repeats)][-1].item()
        return values.nbytes * repeats / (time.perf_counter() - began)

    return [max(speed(values.sum), speed(values.amax)) for _ in range(6)]
