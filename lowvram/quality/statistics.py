"""How large each matrix's inputs are on some text, and so how much each of its columns matters."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import DynamicCache

from lowvram.generation import attention
from lowvram.generation.cache import Settings, adopt
from lowvram.planning.search import LEAST_CHUNK
from lowvram.planning.tensors import Weight
from lowvram.planning.tracing import cache_argument
from lowvram.weights.fitting import DOMINANT
from lowvram.weights.selection import Role

BORROWED_TOKENS = 16  # an expert's own tokens are joined by this many of its layer's average
FIRST_TOKENS_SHARE = 0.05  # of a matrix's importance. Every later token attends to the first, so its errors reach all

Importance = dict[str, Tensor]  # by weight: [k], or [experts, k]


class _Sums:
    def __init__(self) -> None:
        self.powers: dict[str, Tensor] = {}  # [experts, 2, k]: of the inputs' sizes, and of their squares
        self.counts: dict[str, Tensor] = {}
        self.firsts: dict[str, Tensor] = {}  # [k]: the squares of each sequence's first inputs, scaled to sum to 1
        self.begun: set[str] = set()  # the weights that the present sequence has reached

    def add(self, weight: Weight, x: Tensor, ids: Tensor | None = None) -> None:
        sizes = x.detach().reshape(-1, x.shape[-1]).float().abs().cpu()
        stack = 1 if ids is None else weight.shape[0]
        if weight.name not in self.powers:
            self.powers[weight.name], self.counts[weight.name] = torch.zeros(stack, 2, x.shape[-1]), torch.zeros(stack)
        for total, values in zip(self.powers[weight.name].unbind(1), (sizes, sizes.square()), strict=True):
            if ids is None:
                total += values.sum(0)
            elif len(ids):
                total.index_add_(0, ids.cpu(), values.repeat_interleave(len(ids) // len(values), 0))
        if ids is None and weight.name not in self.begun and len(sizes):
            self.begun.add(weight.name)
            self.firsts[weight.name] = self.firsts.get(weight.name, 0) + F.normalize(sizes[0], dim=0).square()
        self.counts[weight.name] += len(sizes) if ids is None else ids.cpu().bincount(minlength=stack)

    def importance(self) -> Importance:
        """The mean square is what counts, but a few tokens decide it, and on other text those are others. So the mean
        size, squared, stands in for it, except in the columns that dwarf the rest."""
        found = {}
        while self.powers:
            name, powers = self.powers.popitem()
            counts = self.counts[name][:, None, None]
            means = powers.add_(BORROWED_TOKENS * powers.sum(0) / counts.sum()).div_(counts + BORROWED_TOKENS)
            if means.isfinite().all():  # else it saw no token
                steady, squares = means[:, 0].square(), means[:, 1]
                usual = squares.median(1, keepdim=True).values
                steady *= (usual / steady.median(1, keepdim=True).values).nan_to_num(1, 1)
                found[name] = steady.maximum(squares - DOMINANT * usual).squeeze(0)
                if (firsts := self.firsts.pop(name, None)) is not None:
                    found[name] += F.normalize(firsts, 1, 0) * (FIRST_TOKENS_SHARE * len(firsts) * usual[0])
        return found


def _run(model: Any, tokens: list[int], chunked: bool) -> None:
    """Always in the least chunks and with an int8 cache: that fits any plan, and gives the same under all."""
    ids = torch.tensor([tokens], device=model.device)
    if model.config.is_encoder_decoder:
        model(input_ids=ids, decoder_input_ids=ids[:, :LEAST_CHUNK], use_cache=False)
    elif not chunked:
        model(input_ids=ids)
    else:
        config = model.config.get_text_config(decoder=True)
        cache, lazy = DynamicCache(config=config), config._attn_implementation == attention.NAME
        adopt(cache, config, Settings(len(tokens), True, torch.float32, lazy, checked=True))
        last = torch.tensor([-1], device=model.device)  # given as a count, it would let some models skip layers
        for chunk in ids.split(LEAST_CHUNK, 1):
            model(input_ids=chunk, use_cache=True, logits_to_keep=last, **{cache_argument(model): cache})


def gather(
    model: Any, weights: Iterable[Weight], sequences: Sequence[list[int]], chunked: bool, done: Callable[[int], None]
) -> Importance:
    """A weight that no token reaches, as in a vision tower, is left out."""
    sums, training = _Sums(), [module for module in model.modules() if module.training]
    with ExitStack() as undo, torch.no_grad():
        for module in training:
            module.training = False
            undo.callback(setattr, module, "training", True)
        for weight in weights:
            for path, _, leaf in (name.rpartition(".") for name in weight.names):
                module = model.get_submodule(path)
                if weight.role is Role.EXPERTS:
                    vars(module).setdefault("lowvram_listeners", {})[leaf] = partial(sums.add, weight)
                    undo.callback(vars(module).pop, "lowvram_listeners", None)
                elif leaf == "weight" and not isinstance(module, torch.nn.Embedding):
                    undo.enter_context(module.register_forward_pre_hook(lambda _, args, w=weight: sums.add(w, args[0])))
        for tokens in sequences:
            sums.begun.clear()
            _run(model, tokens, chunked)
            done(len(tokens))
    return sums.importance()
