"""Some steps of a `Stretchy`, with an arena for a number of tokens, ready to run."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowvram.cpu_kernels.jobs import program as kinds
from lowvram.cpu_kernels.program import runner
from lowvram.cpu_kernels.threads import thread_count
from lowvram.replay import nodes as n
from lowvram.replay.lowering import Call, Lowering
from lowvram.replay.native import Extents
from lowvram.replay.stretching import LEADING, Stretchy
from lowvram.weights.packed import padded
from lowvram.weights.pages import allocate


class Stretch:
    def __init__(self, stretchy: Stretchy, tokens: int, steps: range, extents: Extents | None = None) -> None:
        """Without `extents`, the steps that use the cache are left to the caller."""
        self._stretchy, self.tokens, self.extents, threads = stretchy, tokens, extents, min(tokens, thread_count())
        used = [one for one, uses in stretchy.uses.items() if uses[0] < steps.stop and uses[-1] >= steps.start]
        sizes = np.where(stretchy.local, threads * padded(stretchy.slot_sizes), padded(tokens * stretchy.slot_sizes))
        self._starts = np.cumsum([0, *(sizes * np.isin(range(len(sizes)), [stretchy.slot_of[one] for one in used]))])
        self._arena = allocate((int(self._starts[-1]),), torch.uint8, torch.device("cpu"))
        for spare in (buffer for buffer in used if buffer < 0):
            self.bytes_of(spare).zero_()
        table, handed = self._table(), {} if extents else stretchy.handovers
        self._calls: list[Call | n.Node] = []
        for native, group in groupby(steps, lambda step: step not in stretchy.by_torch and step not in handed):
            run = list(group)
            if native:
                self._calls.append(runner(table[run[0] : run[-1] + 1], tokens, threads))
            else:
                self._calls += [handed.get(step) or self._by_torch(stretchy.by_torch[step]) for step in run]

    def _table(self) -> np.ndarray:
        """Its jobs follow it, in the same array."""
        stretchy = self._stretchy
        words, (at, slots, offsets) = stretchy.words.copy(), stretchy.places
        words[at] = self._arena.data_ptr() + self._starts[slots] + offsets
        words[stretchy.pointers[0]] = words.ctypes.data + 8 * stretchy.pointers[1]
        words[stretchy.counts] *= self.tokens
        if self.extents:
            for word, layer in stretchy.extents:
                words[word] = self.extents.of(layer).data_ptr()
        return words[: stretchy.steps * kinds.ROW].reshape(-1, kinds.ROW)

    def bytes_of(self, buffer: int) -> Tensor:
        """[tokens, bytes]"""
        start = int(self._starts[self._stretchy.slot_of[buffer]])
        return self._arena[start : start + self.tokens * self._stretchy.sizes[buffer]].view(self.tokens, -1)

    def tensor(self, view: n.View, rank: int = 0) -> Tensor:
        """[tokens, *shape], with ones before the shape if that has fewer dimensions than `rank`."""
        whole, ones = self.bytes_of(view.buffer).view(view.dtype), (1,) * (rank - len(view.shape))
        shape, strides = (self.tokens, *ones, *view.shape), (whole.shape[1], *ones, *view.strides)
        return whole.as_strided(shape, strides, int(whole.storage_offset()) + view.offset)

    def _by_torch(self, node: n.Node) -> Call:
        rank = 0 if node.operation in LEADING else len(node.results[0].shape)

        def held(leaf: Any) -> Any:
            return (
                self.tensor(leaf, rank) if type(leaf) is n.View else leaf.tensor if type(leaf) is n.Constant else leaf
            )

        return Lowering.by_torch(n.Node(node.operation, *n.substituted(node[1:], held)))

    def fill(self, inputs: dict[str, Tensor]) -> None:
        """They are [..., sequences, tokens of each]."""
        for name, view in self._stretchy.inputs.items():
            self.tensor(view)[..., 0, 0].copy_(inputs[name].flatten(-2).movedim(-1, 0))

    def run(self, hand_over: Callable[[n.Node], None] = lambda node: None) -> None:
        for call in self._calls:
            hand_over(call) if isinstance(call, n.Node) else call()

    def step(self, inputs: dict[str, Tensor], caches: list[Any], mask: Tensor | None, drafted: bool) -> Tensor:
        """As `Program.run`, for the layers of each cache."""
        assert self.extents
        self.fill(inputs)
        with self.extents.stepping(caches, mask, drafted):
            self.run()
        return self.logits

    @property
    def logits(self) -> Tensor:
        return self.tensor(self._stretchy.logits)[:, 0].clone()
