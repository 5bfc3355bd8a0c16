"""Sequences with caches of their own, in one step."""

import pytest
import torch

import lowvram
from lowvram.generation import crowd
from tests.support.checks import typical_error
from tests.support.replays import counted, prompt


@pytest.mark.parametrize(("name", "rows"), [("llama", 3), ("gemma2", 3), ("mixtral", 3), ("gpt2", 3), ("qwen3.5", 1)])
@pytest.mark.parametrize("kv_cache", ["none", "int8"])
@torch.no_grad()
def test_each_gets_the_logits_that_it_would_alone(saved, name, rows, kv_cache):
    model = lowvram.load(saved(name), precision="int8", kv_cache=kv_cache)

    def filled():
        given = [model.lowvram_runtime.new_cache(model, length + 4) for length in (3, 58, 130)]  # they must grow
        for cache, length in zip(given, (3, 58, 130), strict=True):
            model(**prompt(1, length), **cache)
        return [next(iter(cache.values())) for cache in given]

    together, alone = filled(), filled()
    for turn in range(12):
        tokens = [10 + turn, 40 + turn, 70 + turn]
        with counted() as passes:
            logits = crowd.step(model, tokens, together)
        assert passes == [rows] * (3 // rows)
        own = [model(torch.tensor([[t]]), past_key_values=c).logits[0, -1] for t, c in zip(tokens, alone, strict=True)]
        assert typical_error(logits, torch.stack(own)) < 5e-3
