"""Choosing one request's next token, with a random stream of its own."""

import copy
import secrets
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowvram.errors import OptionError
from lowvram.serving.request import Sampling, Score

LEAST_TEMPERATURE = 1e-5  # below it, the division could overflow, and the choice is greedy anyway


def scores_of(logits: Tensor, tokens: list[int], alternatives: int) -> list[Score]:
    """logits [tokens, vocabulary]. JSON has no -inf, so OpenAI's -9999 stands for it."""
    logprobs = logits.float().log_softmax(-1).clamp_min_(-9999)
    values, indices = (part.tolist() for part in logprobs.topk(min(alternatives, logprobs.shape[1])))
    chosen = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None])[:, 0].tolist()
    tops = (list(zip(*pair, strict=True)) for pair in zip(indices, values, strict=True))
    return [Score(*fields) for fields in zip(tokens, chosen, tops, strict=True)]


def _config(model: Any, sampling: Sampling) -> Any:
    config = copy.deepcopy(model.generation_config)
    filters = {name: getattr(sampling, name) for name in ("top_p", "top_k", "min_p", "typical_p")}
    if sampling.temperature is None:
        config.do_sample = config.do_sample or any(value is not None for value in filters.values())
    else:
        config.do_sample, config.temperature = True, float(sampling.temperature)
    if config.temperature is not None and config.temperature < LEAST_TEMPERATURE:
        config.do_sample = False
    for name, value in (filters | {"repetition_penalty": sampling.repetition_penalty}).items():
        if value is not None:
            setattr(config, name, value)
    config.num_beams = config.num_return_sequences = 1
    config.guidance_scale = None  # which would run the model a second time, outside the pool
    return config


def _drawing(device: torch.device, seed: int | None) -> Callable[[Tensor], int]:
    """From shares to a token. On the CPU, numpy gives the race of `torch.multinomial` its times in a fifth as long."""
    seed = secrets.randbits(64) if seed is None else seed % 2**64
    if device.type == "cpu":
        times = np.random.default_rng(seed).standard_exponential
        return lambda shares: int((shares.numpy() / times(len(shares))).argmax())
    generator = torch.Generator(device).manual_seed(seed)
    return lambda shares: int(torch.multinomial(shares, 1, generator=generator))


class Sampler:
    def __init__(self, model: Any, sampling: Sampling, history: list[int], limit: int) -> None:
        config, self._device = _config(model, sampling), model.device
        config.max_length = len(history) + limit
        config._eos_token_tensor = torch.tensor(config.eos_token_id or [], dtype=torch.long, device=self._device)
        self._processors = model._get_logits_processor(config, len(history), device=self._device, model_kwargs={})
        self._history = torch.tensor([history], device=self._device)
        self._sampling, self._counts = sampling, Counter[int]()
        self._grammar = sampling.grammar and sampling.grammar.deep_copy()
        self._draw = _drawing(self._device, sampling.seed) if config.do_sample else None

    def _adjusted(self, logits: Tensor) -> Tensor:
        sampling, shifts = self._sampling, dict(self._sampling.bias)
        if sampling.presence_penalty or sampling.frequency_penalty:
            for token, count in self._counts.items():
                shifts[token] = shifts.get(token, 0.0) - sampling.presence_penalty - count * sampling.frequency_penalty
        logits = logits.to(self._device, torch.float32, copy=bool(shifts or self._grammar or self._processors))
        if shifts:
            logits[list(shifts)] += logits.new_tensor(list(shifts.values()))
        if self._grammar:
            allowed = torch.frombuffer(bytearray(self._grammar.compute_logit_bias()), dtype=torch.uint8)
            logits.masked_fill_((allowed[: len(logits)] == 0).to(self._device), -torch.inf)
        return logits

    def choose(self, logits: Tensor) -> int:
        """logits [vocabulary], which are left as they are."""
        scores = self._processors(self._history, self._adjusted(logits)[None])[0]
        best, chosen = scores.max(0)
        if not best.isfinite():
            raise OptionError("No token is left that the request's settings allow.")
        token = self._draw(scores.softmax(0)) if self._draw else int(chosen)
        if self._grammar and not self._grammar.consume_token(token):
            raise OptionError(f"The grammar cannot be followed: {self._grammar.get_error().splitlines()[0]}")
        self._counts[token] += 1
        self._history = torch.cat([self._history, self._history.new_tensor([[token]])], 1)
        return token
