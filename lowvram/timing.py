"""Clocks for `lowvram bench` and the benchmarks."""

import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowvram.planning.cpu_rates import CpuRates
from lowvram.weights.formats import INT4
from lowvram.weights.packed import pack
from lowvram.weights.pages import allocate

READ_BYTES = 2**30  # several times the largest caches
WIDTH, PROMPT_ROWS, SECONDS = 2048, 512, 0.25  # of the products that time a CPU, and for each of its rates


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


def _per_second(work: Callable[[], object]) -> float:
    work()
    count, began = 0, time.perf_counter()
    while (seconds := time.perf_counter() - began) < SECONDS:
        work()
        count += 1
    return count / seconds


def cpu_rates(most_bytes: int = READ_BYTES) -> CpuRates:
    """In about two seconds."""
    from lowvram.cpu_kernels.matmul import linear

    floats, x = torch.rand(2 * WIDTH, WIDTH, device="cpu"), torch.rand(PROMPT_ROWS, WIDTH, device="cpu")
    first, operations = pack(floats, INT4), 2 * PROMPT_ROWS * floats.numel()
    copies = max(1, min(READ_BYTES, most_bytes) // first.nbytes)
    tall = first.map(lambda part: allocate((copies, *part.shape), part.dtype, x.device).copy_(part).flatten(0, 1))
    tall = replace(tall, n=copies * first.n)
    return CpuRates(
        tall.nbytes * _per_second(lambda: linear(x[:1], tall)),
        operations * _per_second(lambda: linear(x, first)),
        *(
            operations / 4 * _per_second(partial(torch.mm, x.to(dtype), floats[: WIDTH // 2].to(dtype).T))
            for dtype in (torch.float32, torch.float16, torch.bfloat16)
        ),
    )


def median_rates(rounds: Iterable[CpuRates]) -> CpuRates:
    return CpuRates(*map(statistics.median, zip(*rounds, strict=True)))
