"""A recorded step, made ready to run. Its buffers lie in one arena on each device.

Runs of operations become one table of kernels on the CPU, and one CUDA graph on a card. What depends on the cache's
length in ways that the kernels do not know, or on values, is called from Python between those.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowvram.generation.cache import cached_tokens, decoder_cache
from lowvram.replay import nodes as n
from lowvram.replay.lowering import Graphs, Lowering, lowering_for
from lowvram.replay.native import Extents, with_native_attention
from lowvram.replay.states import state_tensors
from lowvram.replay.stretch import Stretch
from lowvram.replay.stretching import Stretchy
from lowvram.weights.packed import padded


class Arenas(dict[torch.device, Tensor]):
    def __init__(self) -> None:
        self.graphs: Graphs = {}


class Onward(NamedTuple):
    """How far a sequence goes on by its likeliest tokens."""

    steps: int  # the most, with the first
    goes_on: Callable[[int], bool]  # hears each step's likeliest token


def _lay_out(recording: n.Recording) -> tuple[dict[int, int], dict[torch.device, int]]:
    """Each buffer's offset, and each device's total. Room is used again, so that the arena stays in the caches."""
    first = [*recording.inputs.values(), *(before for before, _ in recording.states)]
    uses = [
        {leaf.buffer: (leaf.device, padded(size)) for leaf in n.leaves(named) if (size := _size(recording, leaf))}
        for named in (first, *(node[1:] for node in recording.nodes), recording.outputs)
    ]
    last = {buffer: index for index, rooms in enumerate(uses) for buffer in rooms}
    offsets, free, totals = dict[int, int](), defaultdict[Any, list[int]](list), defaultdict[torch.device, int](int)
    for index, rooms in enumerate(uses):
        for buffer, room in rooms.items():
            if buffer not in offsets:
                offsets[buffer] = free[room].pop() if free[room] else totals[room[0]]
                totals[room[0]] = max(totals[room[0]], offsets[buffer] + room[1])
        for buffer, room in rooms.items():
            if last[buffer] == index:
                free[room].append(offsets[buffer])
    return offsets, totals


def _size(recording: n.Recording, leaf: Any) -> int:
    """0 for all that does not lie in an arena."""
    size = recording.sizes[leaf.buffer] if type(leaf) is n.View else None
    return max(1, size) if type(size) is int else 0


class _Moment:
    """What the operations that Python calls need to know of the step that is running."""

    def __init__(self, offsets: dict[int, int], arenas: Arenas) -> None:
        self.offsets, self.arenas, self._typed = offsets, dict(arenas), dict[Any, Tensor]()
        self.length, self.layers, self.made = 0, list[Any](), dict[int, Any]()

    def fixed(self, leaf: Any) -> Any:
        """The leaf's tensor, if that is the same at every step."""
        if type(leaf) is n.View and leaf.buffer in self.offsets and not n.grows(leaf):
            return self._in_arena(leaf, leaf.shape, leaf.strides, leaf.offset)
        return leaf.tensor if type(leaf) is n.Constant else leaf

    def _in_arena(self, view: n.View, shape: Any, strides: Any, offset: int) -> Tensor:
        if (key := (view.device, view.dtype)) not in self._typed:
            self._typed[key] = self.arenas[view.device].view(view.dtype)
        return self._typed[key].as_strided(shape, strides, self.offsets[view.buffer] // view.dtype.itemsize + offset)

    def now(self, leaf: Any) -> Any:
        kind = type(leaf)
        if kind is n.View:
            geometry = n.substituted((leaf.shape, leaf.strides, leaf.offset), self.now)
            in_arena = leaf.buffer in self.offsets
            return self._in_arena(leaf, *geometry) if in_arena else self.made[leaf.buffer].as_strided(*geometry)
        if kind is n.Growing:
            return leaf.start + leaf.slope * self.length
        return self.made[leaf.buffer] if kind is n.Slot else self.layers[leaf.index] if kind is n.CacheLayer else leaf

    def call(self, node: n.Node, ending: list[int]) -> None:
        args, kwargs = n.substituted(node[1:3], self.now)
        made = [leaf for leaf in n.leaves([node.operation(*args, **kwargs)]) if isinstance(leaf, Tensor)]
        for target, values in zip(node.results, made, strict=True):
            if isinstance(target, Tensor) or target.buffer in self.offsets:
                self.now(target).copy_(values)
            else:
                self.made.setdefault(target.buffer, values)
        for buffer in ending:
            self.made.pop(buffer, None)


class Program:
    """It holds the weights, and nothing of any cache."""

    def __init__(self, recording: n.Recording, layers: list[Any], arenas: Arenas) -> None:
        """`layers` show the cache's kind. `arenas` are shared with programs that never run at the same time."""
        recording, native = with_native_attention(recording, layers)
        self.rows = recording.logits.shape[0]
        devices = {leaf.device for node in recording.nodes for leaf in node.results if type(leaf) is n.View}
        self._extents = {device: Extents(device, indices, self.rows) for device, indices in native.items()}
        lowerings = {
            one: lowering_for(one, layers, self._extents.get(one), arenas.graphs) for one in devices | set(native)
        }
        for lowering in lowerings.values():
            recording = lowering.rewritten(recording)
        offsets, totals = _lay_out(recording)
        for device, total in totals.items():
            if device not in arenas or len(arenas[device]) < total:
                arenas[device] = torch.zeros(total, dtype=torch.uint8, device=device)
        moment = self._moment = _Moment(offsets, arenas)
        self._inputs, self._states, self._logits = n.substituted(
            (recording.inputs, recording.states, recording.logits), moment.fixed
        )
        last = {buffer: index for index, node in enumerate(recording.nodes) for buffer in n.buffers(node[1:])}
        self._mask = recording.mask if recording.mask.buffer in last else None
        # Whether each row may be a sequence, or a drafted token, of its own.
        self.rowwise = not recording.states
        steps: list[tuple[Lowering | None, Any]] = []
        lowered = []
        for index, named in enumerate(recording.nodes):
            node = n.Node(named.operation, *n.substituted(named[1:], moment.fixed))
            held = n.leaves(node[1:])
            places = {leaf.device for leaf in held if isinstance(leaf, Tensor)}
            changing = any(type(leaf) in (n.View, n.Slot, n.Growing) for leaf in held)
            if changing or not isinstance(node.operation, str | torch._ops.OpOverload):
                self.rowwise &= not (changing or isinstance(getattr(node.operation, "__self__", None), torch.nn.Module))
                steps.append((None, partial(moment.call, node, [b for b in n.buffers(named[1:]) if last[b] == index])))
            elif len(places) > 1 or not (lowering := lowerings[places.pop()]).can_link(node):
                steps.append((None, Lowering.by_torch(node)))
            else:
                lowered.append((named, own := lowering.steps(node)))
                steps += [(lowering, step) for step in own]
        self.stretchy: Stretchy | None = None
        self._stretch: Stretch | None = None  # for the last number of rows
        if (
            len(lowerings) == self.rows == 1
            and self.rowwise
            and not self._mask
            and len(lowered) == len(recording.nodes)
        ):
            ((device, lowering),) = lowerings.items()
            starts = {buffer: arenas[device].data_ptr() + offset for buffer, offset in offsets.items()}
            self.stretchy = lowering.stretchy(recording, lowered, starts) if native else None
        on_cpu = set(lowerings) == set(self._extents) == {torch.device("cpu")}
        self.runs_on = on_cpu and self.rows == 1 and self.rowwise and self._logits.dtype == torch.float32
        self._lowerings = lowerings  # tables and graphs hold only addresses
        for one in lowerings.values():
            one.stores = []
        self._held = [
            leaf.tensor for leaf in n.leaves([node[1:] for node in recording.nodes]) if type(leaf) is n.Constant
        ]
        self.calls: list[Callable[[], object]] = []
        for linker, run in groupby(steps, lambda step: step[0]):
            found = [step for _, step in run]
            self.calls += linker.link(found) if linker else found

    def _stretched(self, stretchy: Stretchy, rows: int) -> Stretch:
        if not self._stretch or self._stretch.tokens != rows:
            self._stretch, (extents,) = None, self._extents.values()
            with torch.inference_mode(False):  # a later call may write to it outside that mode
                self._stretch = Stretch(stretchy, rows, range(stretchy.steps), extents.resized(rows))
        return self._stretch

    def _run_on(self, inputs: dict[str, Tensor], onward: Onward) -> Tensor:
        """The weights have pushed Python out of the CPU's caches, so each line here costs several times as much."""
        last, ids = self._logits.numpy()[0], self._inputs["input_ids"].numpy()
        others = [  # a step uses the room of its inputs again
            (buffer.numpy(), inputs[name].numpy(), n.pace_of(name))
            for name, buffer in self._inputs.items()
            if name != "input_ids"
        ]
        (extents,), logits = self._extents.values(), np.empty((onward.steps, *last.shape), np.float32)
        table, tables = extents.onward(onward.steps)
        for made in range(1, onward.steps + 1):
            logits[made - 1] = last
            if not onward.goes_on(token := int(last.argmax())) or made == onward.steps:
                break
            ids[...], table[...] = token, tables[made]
            for buffer, first, pace in others:
                buffer[...] = first + made * pace
            for call in self.calls:
                call()
        return torch.from_numpy(logits[:made])

    def run(
        self,
        inputs: dict[str, Any],
        caches: Sequence[Any],
        mask: Tensor | None,
        drafted: bool = False,
        onward: Onward | None = None,
    ) -> Tensor:
        """Adds a token to each sequence, and returns the logits of all rows. `mask` is None without padding.

        `drafted`: the rows are one sequence's next tokens. All are written to its cache, and the first is counted.
        `onward`, if it `runs_on`: further steps are written likewise, and their logits are further rows.
        """
        moment, layers = self._moment, [decoder_cache(cache).layers for cache in caches]
        if self.stretchy and (rows := max(given.shape[-2] for given in inputs.values())) > 1:
            return self._stretched(self.stretchy, rows).step(inputs, layers, mask, drafted)
        for name, buffer in self._inputs.items():
            buffer.copy_(inputs[name])
        states = state_tensors(layers[0]) if self._states else []
        for (before, _), state in zip(self._states, states, strict=True):
            before.copy_(state)
        moment.layers = layers[0]
        if not self.rowwise:
            moment.length = cached_tokens(caches[0])
        if self._mask:
            whole = torch.ones(self.rows, moment.length + 1) if mask is None else mask
            moment.made[self._mask.buffer] = whole.to(self._mask.device, self._mask.dtype).clone()
        try:
            with ExitStack() as steps:
                for extents in self._extents.values():
                    steps.enter_context(extents.stepping(layers, mask, drafted))
                for call in self.calls:
                    call()
                logits = self._run_on(inputs, onward) if onward else self._logits.clone()
        finally:
            moment.layers, moment.made = [], {}
        for (_, after), state in zip(self._states, states, strict=True):
            state.copy_(after)
        return logits
