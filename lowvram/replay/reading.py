"""Prompts, read by a stretched step. All of a pass's tokens share its products, whichever sequences they belong to.

The cache is written and read through Python, as the model's own code would: that is once a layer for many tokens.
"""

from collections.abc import Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, sliding_window_causal_mask_function

from lowvram.generation.attention import attend_to
from lowvram.generation.cache import decoder_cache
from lowvram.generation.masks import Mask, Rule
from lowvram.replay import nodes as n
from lowvram.replay.program import Program
from lowvram.replay.stretch import Stretch
from lowvram.weights.pages import curb_heap


class Part(NamedTuple):
    """Some tokens that follow what a cache holds."""

    tokens: dict[str, Tensor]  # as [..., sequences, tokens of each]
    cache: Any
    mask: Tensor | None = None  # of padding, over the cached tokens and these

    @property
    def shape(self) -> torch.Size:
        return self.tokens["input_ids"].shape


class _Handover:
    """One part's tokens of one pass, at each layer."""

    def __init__(self, part: Part, last_readers: set[int]) -> None:
        self._layers, self._last_readers = decoder_cache(part.cache).layers, last_readers
        self._stored: dict[int, tuple[Tensor, Tensor]] = {}
        self._batch, padding = part.shape[0], None if part.mask is None else part.mask.bool()
        self._mask = cache(partial(_mask, padding, self._batch))

    def serve(self, node: n.Node, stretch: Stretch, rows: slice) -> None:
        def own(view: n.View) -> Tensor:
            return stretch.tensor(view)[rows].unflatten(0, (self._batch, -1))[:, :, 0]

        index, layer = node.args[0].index, self._layers[node.args[0].index]
        if node.operation == n.APPEND:
            self._stored[index] = layer.append(*(own(view)[:, :, :, 0].transpose(1, 2) for view in node.args[1:]))
            return
        query, (scale, cap, sinks) = own(node.args[1])[:, :, :, 0].transpose(1, 2), node.args[2:]
        keys, values = self._stored.pop(index) if id(node) in self._last_readers else self._stored[index]
        sinks = stretch.tensor(sinks)[0] if type(sinks) is n.View else sinks
        mask = self._mask(layer.window, layer.get_seq_length(), query.shape[2], keys.shape[2])
        out = own(node.results[0])[:, :, 0]
        result = attend_to(query, keys, values, mask, scale, cap or None, sinks, None, 0, room=out)[0]
        out.copy_(result)
        if result.data_ptr() != out.data_ptr() or layer.window or layer.settings.int8:  # else the heap was not used
            curb_heap(0)


def _mask(padding: Tensor | None, batch: int, window: int | None, length: int, queries: int, keys: int) -> Mask:
    function = sliding_window_causal_mask_function(window) if window else causal_mask_function
    rule = Rule(function, length - queries, length - keys, padding, True, window)
    return Mask(rule, batch, queries, keys, torch.device("cpu"))


class Reading:
    """The passes of some prompts. Once the last keys are cached, only each sequence's last token goes on."""

    def __init__(self, program: Program) -> None:
        assert program.stretchy
        self._stretchy, handovers = program.stretchy, program.stretchy.handovers
        self._cut = 1 + max(step for step, node in handovers.items() if node.operation == n.APPEND)
        self._last_readers = {*{node.args[0]: id(node) for node in handovers.values()}.values()}
        self._body: Stretch | None = None

    def fill(self, parts: Sequence[Part]) -> tuple[Stretch, list[_Handover]]:
        """Only fills the caches."""
        stretchy, counts = self._stretchy, [part.shape.numel() for part in parts]
        if not self._body or self._body.tokens != sum(counts):
            self._body = None  # so that two arenas are never held
            self._body = Stretch(stretchy, sum(counts), range(self._cut))
        flat = {
            name: torch.cat([_spread(part.tokens[name], part.shape) for part in parts], -1) for name in stretchy.inputs
        }
        self._body.fill(flat)
        handovers = [_Handover(part, self._last_readers) for part in parts]
        _run(self._body, handovers, counts)
        return self._body, handovers

    def read(self, parts: Sequence[Part]) -> Tensor:
        """Also gives the logits after each sequence, as [sequences, 1, vocabulary]."""
        stretchy, (body, handovers) = self._stretchy, self.fill(parts)
        lengths = [part.shape[1] for part in parts for _ in range(part.shape[0])]
        tail = Stretch(stretchy, len(lengths), range(self._cut, stretchy.steps))
        for buffer in stretchy.live_at(self._cut):
            tail.bytes_of(buffer).copy_(body.bytes_of(buffer)[[stop - 1 for stop in accumulate(lengths)]])
        _run(tail, handovers, [part.shape[0] for part in parts])
        return tail.logits


def _spread(given: Tensor, shape: torch.Size) -> Tensor:
    """[..., 1, all tokens]. One row of positions may serve a batch."""
    return given.expand(*given.shape[:-2], *shape).flatten(-2)[..., None, :]


def _run(stretch: Stretch, handovers: list[_Handover], counts: list[int]) -> None:
    def hand_over(node: n.Node) -> None:
        for handover, count, stop in zip(handovers, counts, accumulate(counts), strict=True):
            handover.serve(node, stretch, slice(stop - count, stop))

    stretch.run(hand_over)
