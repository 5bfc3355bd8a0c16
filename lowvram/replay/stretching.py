"""A step that was recorded for one token, run on the CPU for any number of them.

Each buffer becomes one for each token, and the table's addresses are moved to match. A buffer that only lives between
two kernels becomes one for each thread, and so stays in the cache.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowvram.cpu_kernels.jobs import attention, matmul
from lowvram.cpu_kernels.jobs import program as kinds
from lowvram.cpu_kernels.program import as_table, runner
from lowvram.cpu_kernels.threads import thread_count
from lowvram.replay import nodes as n
from lowvram.replay.lowering import Call, Lowering
from lowvram.replay.native import Extents
from lowvram.weights.packed import padded
from lowvram.weights.pages import allocate

aten = torch.ops.aten

# Besides pointwise ones, the operations that take a further leading dimension: in which argument.
_LEADING = {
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
        return True
    if (place := _LEADING.get(node.operation)) is None:
        return False
    given = list(n.leaves([node.args[place]]))
    return len(given) == 1 and n.buffers(given) == n.buffers(node.args) != []


class Stretchy:
    """Raises UnsuitedError. Steps are numbered; each is a row of the table, or a node that torch runs."""

    def __init__(
        self, recording: n.Recording, lowered: list[Any], starts: dict[int, int], spares: list[Tensor]
    ) -> None:
        """`lowered` has each node by name, with its tensors, and as steps. `starts` are the buffers' addresses.

        Spares are numbered as buffers below zero.
        """
        self.inputs, self.logits = recording.inputs, recording.logits
        self.sizes = {buffer: recording.sizes[buffer] or 0 for buffer in starts}
        self.sizes |= {~index: spare.nbytes for index, spare in enumerate(spares)}
        self._starts = starts | {~index: spare.data_ptr() for index, spare in enumerate(spares)}
        self.steps: list[Any] = []
        self.handovers: dict[int, n.Node] = {}  # the steps that use the cache, with views for their tensors
        self._spares, self._rows, self._jobs = [*range(-len(spares), 0)], list[list[int]](), list[int]()
        self.uses = defaultdict[int, list[int]](list, {buffer: [-1] for buffer in n.buffers(self.inputs)})
        in_rows, in_jobs, pointers, counts, extents = [], [], [], [], []
        for named, node, steps in lowered:
            near = [*n.buffers(named[1:]), *self._spares]
            for step in steps:
                row, job = len(self.steps) * kinds.ROW, len(self._jobs)
                if isinstance(step, KernelRow):
                    found, counted = self._in_kernel(step, node, near, row, job)
                    (in_rows if step[0] == kinds.APPEND else in_jobs).extend(found)
                    pointers.append((row + step.index(step.job.ctypes.data), job))
                    counts.append(job + counted)
                    extents += [(job + attention.EXTENTS, node.args[0])] * (step.node is not None)
                    self._jobs += step.job.tolist()
                    used = [place.buffer for place in found]
                elif isinstance(step, list):
                    words = ((row + at, self._find(step[at], near), row + kinds.PITCHES + at - 1) for at in (1, 2, 3))
                    in_rows += (found := [_Place(word, *where, pitch) for word, where, pitch in words if where])
                    used = [place.buffer for place in found]
                elif len(steps) == 1 and _leads(named):
                    step, used = named, n.buffers(named[1:])
                else:
                    raise n.UnsuitedError(f"it calls {named.operation}")
                for buffer in used:
                    self.uses[buffer].append(len(self.steps))
                self._rows.append([] if isinstance(step, n.Node) else step)
                self.steps.append(step if isinstance(step, n.Node) else step[0])
        self.uses[self.logits.buffer].append(len(self.steps))
        jobs = len(self.steps) * kinds.ROW
        self.words = np.concatenate([as_table(self._rows).ravel(), self._jobs])
        self.pointers, self.counts = np.add(pointers, (0, jobs)).T, np.array(counts) + jobs
        self.extents = [(word + jobs, layer) for word, layer in extents]
        self._lay_out([*in_rows, *(place._replace(word=place.word + jobs) for place in in_jobs)])
        del self._rows, self._jobs, self._starts

    def _find(self, address: int, near: list[int]) -> tuple[int, int] | None:
        """The buffer and the offset in it. None for a constant."""
        offsets = ((buffer, address - self._starts[buffer]) for buffer in near)
        return next(((buffer, offset) for buffer, offset in offsets if 0 <= offset < self.sizes[buffer]), None)

    def _view(self, tensor: Any, near: list[int]) -> Any:
        if not isinstance(tensor, Tensor) or not (where := self._find(tensor.data_ptr(), near)):
            return tensor
        geometry = where[1] // tensor.itemsize, tuple(tensor.shape), tensor.stride()
        return n.View(where[0], *geometry, tensor.dtype, tensor.device)

    def _in_kernel(
        self, step: KernelRow, node: n.Node, near: list[int], row: int, job: int
    ) -> tuple[list[_Place], int]:
        """The places of its tensors, which it reads as one for all tokens; and its job's field that counts them."""
        words: Iterable[int] = step.job
        if step.node is None:
            outs = (matmul.PARTS + part * matmul.PART + matmul.OUT for part in range(len(node.results)))
            fields, first, counted = [matmul.X, *outs, *[matmul.IDS] * bool(step.job[matmul.IDS])], job, matmul.ROWS
        else:
            self.handovers[len(self.steps)] = n.Node(*n.substituted(step.node, lambda leaf: self._view(leaf, near)))
            fields, first, counted = [attention.QUERY, attention.OUT], job, attention.BATCH
            if step[0] == kinds.APPEND:
                words, fields, first = step, [2, 3], row
        found = [self._find(int(list(words)[field]), near) for field in fields]
        if None in found:
            raise n.UnsuitedError("one of its kernels reads no token")
        return [_Place(first + field, *where, 0) for field, where in zip(fields, found, strict=True) if where], counted

    def _lay_out(self, places: list[_Place]) -> None:
        """Buffers of one size share a slot, unless they live at once. Spares keep their own, for their zeros."""
        for_all = np.cumsum([0, 1, *(not isinstance(step, int) or step >= kinds.CALL for step in self.steps), 1])
        self.slot_of, rooms = dict[int, int](), defaultdict[tuple[int, bool], list[list[int]]](list)
        slots: list[tuple[int, bool]] = []
        for buffer, (first, *later) in sorted(self.uses.items(), key=lambda pair: pair[1][0]):
            last = max([first, *later]) if buffer >= 0 else len(self.steps)
            kind = self.sizes[buffer], buffer >= 0 and for_all[first + 1] == for_all[last + 2]
            room = next((room for room in rooms[kind] if room[1] < first and buffer >= 0), None)
            if room is None:
                rooms[kind].append(room := [len(slots), 0])
                slots.append(kind)
            self.slot_of[buffer], room[1] = room[0], last
        self.slot_sizes, self.local = np.array(slots).T
        self.places = np.array([(one.word, self.slot_of[one.buffer], one.offset) for one in places]).T
        for one in (one for one in places if one.pitch_word):
            size, local = slots[self.slot_of[one.buffer]]
            self.words[one.pitch_word] = -padded(size) if local else size

    def for_steps(self, tokens: int, extents: Extents) -> "Stretch":
        return Stretch(self, tokens, range(len(self.steps)), extents)

    def live_at(self, step: int) -> list[int]:
        """The buffers that are written before a step, and read from it on."""
        return [buffer for buffer, uses in self.uses.items() if buffer >= 0 and uses[0] < step <= uses[-1]]


class Stretch:
    """Some of the steps, with an arena for so many tokens."""

    def __init__(self, stretchy: Stretchy, tokens: int, steps: range, extents: Extents | None = None) -> None:
        """Without `extents`, the steps that use the cache are left to the caller."""
        self._stretchy, self.tokens, self.extents, threads = stretchy, tokens, extents, min(tokens, thread_count())
        used = np.zeros(len(stretchy.slot_sizes), bool)
        spans = stretchy.uses.items()
        used[[stretchy.slot_of[one] for one, uses in spans if uses[0] < steps.stop and uses[-1] >= steps.start]] = True
        sizes = np.where(stretchy.local, threads * padded(stretchy.slot_sizes), padded(tokens * stretchy.slot_sizes))
        self._starts = np.cumsum([0, *(sizes * used)])
        self._arena = allocate((int(self._starts[-1]),), torch.uint8, torch.device("cpu"))
        for spare in (buffer for buffer in stretchy.uses if buffer < 0 and used[stretchy.slot_of[buffer]]):
            self.bytes_of(spare).zero_()
        words, (at, slots, offsets) = stretchy.words.copy(), stretchy.places
        words[at] = self._arena.data_ptr() + self._starts[slots] + offsets
        words[stretchy.pointers[0]] = words.ctypes.data + 8 * stretchy.pointers[1]
        words[stretchy.counts] *= tokens
        for word, layer in stretchy.extents if extents else ():
            words[word] = extents.of(layer).data_ptr() if extents else 0
        table, left = (
            words[: len(stretchy.steps) * kinds.ROW].reshape(-1, kinds.ROW),
            {} if extents else stretchy.handovers,
        )
        self.calls: list[Call | n.Node] = []
        for in_table, group in groupby(steps, lambda step: isinstance(stretchy.steps[step], int) and step not in left):
            run = list(group)
            if in_table:
                self.calls.append(runner(table[run[0] : run[-1] + 1], tokens, threads))
            else:
                self.calls += [left.get(step) or self._by_torch(stretchy.steps[step]) for step in run]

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
        rank = 0 if node.operation in _LEADING else len(node.results[0].shape)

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
        for call in self.calls:
            hand_over(call) if isinstance(call, n.Node) else call()

    def step(self, inputs: dict[str, Tensor], caches: list[Any], mask: Tensor | None, drafted: bool) -> Tensor:
        """As `Program.run`, for the layers of each cache."""
        assert self.extents
        self.fill(inputs)
        seen = self.extents.begin(caches, mask, drafted)
        self.run()
        del seen
        self.extents.end(caches)
        return self.logits

    @property
    def logits(self) -> Tensor:
        return self.tensor(self._stretchy.logits)[:, 0].clone()
