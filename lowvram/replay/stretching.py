"""A step that was recorded for one token, laid out so that the CPU can run it for any number of them.

Each buffer becomes one for each token, and the table's addresses are moved to match. A buffer that only lives between
two kernels becomes one for each thread, and so stays in the cache.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowvram.cpu_kernels.jobs import attention, matmul
from lowvram.cpu_kernels.jobs import program as kinds
from lowvram.cpu_kernels.program import as_table
from lowvram.replay import nodes as n
from lowvram.weights.packed import padded

aten = torch.ops.aten

# Besides pointwise ones, the operations that take a further leading dimension: in which argument.
LEADING = {
    aten.embedding.default: 1,
    aten.index.Tensor: 1,
    aten.native_layer_norm.default: 0,
    aten._to_copy.default: 0,
}


class KernelRow(list[int]):
    """A row with a job. If it uses the cache, `node` is its operation on the tensors that the kernel is given."""

    def __init__(self, row: list[int], job: np.ndarray, node: n.Node | None = None) -> None:
        super().__init__(row)
        self.job, self.node = job, node


class _Place(NamedTuple):
    """A word that points into a buffer."""

    word: int
    buffer: int
    offset: int
    pitch_word: int  # or 0


def _leads(node: n.Node) -> bool:
    if torch.Tag.pointwise in node.operation.tags:
        return bool(n.buffers(node.args))
    if (place := LEADING.get(node.operation)) is None:
        return False
    given = n.leaves([node.args[place]])
    return len(given) == 1 and n.buffers(given) == n.buffers(node.args) != []


class Stretchy:
    """Steps are numbered. Each has a row of the table, which is idle if torch runs the step."""

    def __init__(
        self, recording: n.Recording, lowered: list[Any], starts: dict[int, int], spares: list[Tensor]
    ) -> None:
        """Raises UnsuitedError. `lowered` has each node with its steps, and `starts` each buffer's address."""
        self.inputs, self.logits = recording.inputs, recording.logits
        numbered = {~index: spare for index, spare in enumerate(spares)}  # as buffers below zero
        self.sizes = {buffer: recording.sizes[buffer] or 0 for buffer in starts}
        self.sizes |= {buffer: spare.nbytes for buffer, spare in numbered.items()}
        self._starts = starts | {buffer: spare.data_ptr() for buffer, spare in numbered.items()}
        pairs = [(node, step, len(steps)) for node, steps in lowered for step in steps]
        self.steps, self.uses = len(pairs), defaultdict(list, {buffer: [-1] for buffer in n.buffers(self.inputs)})
        self.by_torch: dict[int, n.Node] = {}
        self.handovers: dict[int, n.Node] = {}  # the steps that use the cache, with views for their tensors
        self.extents: list[tuple[int, n.CacheLayer]] = []  # the words that point to a layer's
        table = as_table([step if isinstance(step, list) else [kinds.CALL] for _, step, _ in pairs])
        places, jobs, pointers, counts, first = list[_Place](), [], [], [], table.size
        for index, (node, step, siblings) in enumerate(pairs):
            near, row = [*n.buffers(node[1:]), *numbered], index * kinds.ROW
            if isinstance(step, KernelRow):
                found = self._in_kernel(step, len(node.results), near, index, first)
                pointers.append((row + step.index(step.job.ctypes.data), first))
                counts.append(first + (attention.BATCH if step.node else matmul.ROWS))
                jobs.append(step.job)
                first += len(step.job)
            elif isinstance(step, list):
                if step[0] == kinds.LOOK_UP and self._find(step[4], near):
                    raise n.UnsuitedError("it computes an embedding's table")
                words = ((row + at, self._find(step[at], near), row + kinds.PITCHES + at - 1) for at in (1, 2, 3))
                found = [_Place(word, *where, pitch) for word, where, pitch in words if where]
            elif siblings == 1 and _leads(node):
                self.by_torch[index], found = node, []
            else:
                raise n.UnsuitedError(f"it calls {node.operation}")
            places += found
            for buffer in n.buffers(node[1:]) if index in self.by_torch else [place.buffer for place in found]:
                self.uses[buffer].append(index)
        self.uses[self.logits.buffer].append(self.steps)
        self.words = np.concatenate([table.ravel(), *jobs])
        self.pointers, self.counts = np.array(pointers).T, np.array(counts)  # to each job; of its tokens
        self._lay_out(places, table[:, 0] >= kinds.CALL)

    def _find(self, address: int, near: list[int]) -> tuple[int, int] | None:
        """The buffer and the offset in it. None for a constant."""
        offsets = ((buffer, address - self._starts[buffer]) for buffer in near)
        return next(((buffer, offset) for buffer, offset in offsets if 0 <= offset < self.sizes[buffer]), None)

    def _view(self, tensor: Any, near: list[int]) -> Any:
        if not isinstance(tensor, Tensor) or not (where := self._find(tensor.data_ptr(), near)):
            return tensor
        geometry = where[1] // tensor.itemsize, tuple(tensor.shape), tensor.stride()
        return n.View(where[0], *geometry, tensor.dtype, tensor.device)

    def _in_kernel(self, step: KernelRow, results: int, near: list[int], index: int, first: int) -> list[_Place]:
        """The places of its tensors, each of which it takes as one for all tokens. Its job starts at `first`."""
        if step.node:
            self.handovers[index] = n.Node(*n.substituted(step.node, lambda leaf: self._view(leaf, near)))
            self.extents.append((first + attention.EXTENTS, step.node.args[0]))
            fields = [attention.QUERY, attention.OUT]
        else:
            outs = (matmul.PARTS + part * matmul.PART + matmul.OUT for part in range(results))
            fields = [matmul.X, *outs, *[matmul.IDS] * bool(step.job[matmul.IDS])]
        addresses = {first + field: int(step.job[field]) for field in fields}
        if step[0] == kinds.APPEND:
            addresses = {index * kinds.ROW + at: step[at] for at in (2, 3)}
        found = {word: self._find(address, near) for word, address in addresses.items()}
        if any(where is None or where[1] for where in found.values()):
            raise n.UnsuitedError("one of its kernels is given no whole buffer")
        return [_Place(word, *where, 0) for word, where in found.items() if where]

    def _lay_out(self, places: list[_Place], for_all: np.ndarray) -> None:
        """Buffers of one size share a slot, unless they live at once. Spares keep their own, for their zeros.

        `for_all`: whether a step takes all tokens at once, as filling the inputs and reading the logits do.
        """
        passed = np.cumsum([0, 1, *for_all, 1])
        self.slot_of, slots, busy_until = dict[int, int](), list[tuple[int, bool]](), dict[int, int]()
        for buffer, uses in sorted(self.uses.items(), key=lambda pair: pair[1][0]):
            first, last = (uses[0], uses[-1]) if buffer >= 0 else (-1, self.steps)
            kind = self.sizes[buffer], passed[first + 1] == passed[last + 2]
            slot = next((at for at, one in enumerate(slots) if one == kind and busy_until[at] < first), len(slots))
            slots[slot : slot + 1], self.slot_of[buffer], busy_until[slot] = [kind], slot, last
        self.slot_sizes, self.local = np.array(slots).T
        self.places = np.array([(one.word, self.slot_of[one.buffer], one.offset) for one in places]).T
        for one in (one for one in places if one.pitch_word):
            size, local = slots[self.slot_of[one.buffer]]
            self.words[one.pitch_word] = -padded(size) if local else size

    def live_at(self, step: int) -> list[int]:
        """The buffers that are written before a step, and read from it on."""
        return [buffer for buffer, uses in self.uses.items() if buffer >= 0 and uses[0] < step <= uses[-1]]
