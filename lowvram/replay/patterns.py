"""Finding norms and rotary embeddings among a step's operations. They are known by their arithmetic, never by name."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from lowvram.replay import nodes as n

aten = torch.ops.aten

CAST, ADD, MUL = aten._to_copy.default, aten.add.Tensor, aten.mul.Tensor


def is_dense(view: Any) -> bool:
    """Whether it is a whole run of memory in order, from the start of its buffer."""
    if type(view) is not n.View or view.offset or n.grows(view):
        return False
    return all(
        size == 1 or stride == math.prod(view.shape[i + 1 :])
        for i, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True))
    )


def _sizes(view: n.View) -> tuple:
    return math.prod(view.shape), view.shape[-1:], view.dtype


def alike(left: Any, right: Any) -> bool:
    """Whether they hold as many rows, of one width, type and order."""
    return is_dense(left) and is_dense(right) and _sizes(left) == _sizes(right)


def columns(view: n.View, start: int, stop: int) -> n.View:
    return replace(view, offset=view.offset + start * view.strides[-1], shape=(*view.shape[:-1], stop - start))


def same(left: Any, right: Any) -> bool:
    """The stride of a dimension of size 1 means nothing."""
    if type(left) is not n.View or type(right) is not n.View:
        return False
    facts = [
        (view.buffer, view.offset, [pair for pair in zip(view.shape, view.strides, strict=True) if pair[0] != 1])
        for view in (left, right)
    ]
    return facts[0] == facts[1] or (left.buffer == right.buffer and alike(left, right))


class Graph:
    """Who writes and who reads each buffer. One that is written twice is never part of a pattern."""

    def __init__(self, recording: n.Recording) -> None:
        self.nodes = list(recording.nodes)
        self._writers, self._readers = defaultdict[int, list[int]](list), defaultdict[int, list[int]](list)
        for index, node in enumerate([*self.nodes, n.Node(None, recording.outputs, {}, ())]):
            for buffer in n.buffers(node.results):
                self._writers[buffer] += [index] * (2 if buffer in n.buffers(node.args) else 1)
            for buffer in set(n.buffers((node.args, node.kwargs))):
                self._readers[buffer].append(index)

    def settled(self, *views: Any, before: float = math.inf) -> bool:
        """Whether they hold their final values before a node."""
        writers = [self._writers[buffer] for buffer in n.buffers(views)]
        return all(len(found) < 2 and all(index < before for index in found) for found in writers)

    def place(self, view: n.View) -> int:
        return self._writers[view.buffer][0]

    def source(self, view: n.View) -> n.Node | None:
        return self.nodes[self.place(view)] if self._writers[view.buffer] else None

    def readers(self, view: n.View) -> list[int]:
        return self._readers[view.buffer]

    def maker(self, view: Any, *operations: Any) -> n.Node | None:
        """The node of one of these operations whose whole result the view is."""
        if type(view) is not n.View or len(self._writers[view.buffer]) != 1:
            return None
        node = self.nodes[self.place(view)]
        fits = node.operation in operations and any(same(view, result) for result in node.results)
        plain = node.operation in (CAST, aten.gelu.default) or not node.kwargs
        held = [leaf for leaf in n.leaves(node[1:]) if type(leaf) is n.View]
        here = all(leaf.device == view.device and not n.grows(leaf) for leaf in held)
        return node if fits and plain and here and self.settled(node.args) else None

    def follower(self, view: n.View, *operations: Any) -> n.Node | None:
        """The only node that reads it, if that reads all of it."""
        readers = self.readers(view)
        if len(readers) != 1 or readers[0] == len(self.nodes) or not (node := self.nodes[readers[0]]).results:
            return None
        return self.maker(node.results[0], *operations) if any(same(view, one) for one in node.args) else None


def other_operand(node: n.Node, view: n.View) -> Any:
    return node.args[1] if same(node.args[0], view) else node.args[0]


class Norm(NamedTuple):
    x: n.View
    gains: n.Constant | None
    plus_one: bool
    eps: float


def _gains(graph: Graph, value: Any, like: n.View) -> tuple[n.Constant, bool] | None:
    plus_one = bool((node := graph.maker(value, ADD)) and node.args[1] == 1)
    value = node.args[0] if node and plus_one else value
    value = cast.args[0] if (cast := graph.maker(value, CAST)) else value
    held = value.tensor if type(value) is n.Constant else None
    if held is None or (held.shape, held.dtype, held.device) != (like.shape[-1:], like.dtype, like.device):
        return None
    return (value, plus_one) if held.is_contiguous() and not held.storage_offset() else None


def find_norm(graph: Graph, node: n.Node) -> tuple[Norm, n.View] | None:
    """From the product of x and rsqrt(mean(x²) + eps), with the casts and the weights around it. Also its result."""
    if node.operation is not MUL or not graph.maker(out := node.results[0], MUL):
        return None
    x, inverse = node.args
    root = graph.maker(inverse, aten.rsqrt.default, aten.pow.Tensor_Scalar)
    total = root and root.args[1:] in ((), (-0.5,)) and graph.maker(root.args[0], ADD)
    mean = total and isinstance(total.args[1], float) and graph.maker(total.args[0], aten.mean.dim)
    square = mean and mean.args[1:] == ((-1,), True) and graph.maker(mean.args[0], aten.pow.Tensor_Scalar)
    if not (total and square and square.args[1] == 2):
        return None
    x, squared = (cast.args[0] if (cast := graph.maker(one, CAST)) else one for one in (x, square.args[0]))
    if not same(x, squared):
        return None
    gains: tuple[n.Constant, bool] | None = None
    found = None
    while True:
        if is_dense(out) and _sizes(out) == _sizes(x):
            weights, plus_one = gains or (None, False)
            found = Norm(x, weights, plus_one, total.args[1]), out
        following = graph.follower(out, CAST, *[MUL] * (gains is None))
        if following is None or (
            following.operation is MUL and not (gains := _gains(graph, other_operand(following, out), x))
        ):
            return found
        out = following.results[0]


class Rotation(NamedTuple):
    x: n.View
    cosines: n.View
    sines: n.View


def find_rotation(graph: Graph, view: n.View) -> Rotation | None:
    """x·cos + (-x₂, x₁)·sin over the first channels of x [batch, heads, 1, width], with any others unchanged."""
    joined = graph.maker(view, aten.cat.default)
    if joined and (joined.args[1:] != (-1,) or len(joined.args[0]) != 2):
        return None
    total = graph.maker(joined.args[0][0] if joined else view, ADD)
    straight, crossed = (graph.maker(one, MUL) for one in total.args) if total else (None, None)
    swapped = crossed and graph.maker(crossed.args[0], aten.cat.default)
    if not (straight and crossed and swapped and swapped.args[1:] == (-1,) and len(swapped.args[0]) == 2):
        return None
    (x, cosines), sines, negated = straight.args, crossed.args[1], graph.maker(swapped.args[0][0], aten.neg.default)
    if not negated or {type(x), type(cosines), type(sines)} != {n.View} or x.shape[:-1] != view.shape[:-1]:
        return None
    turned, width = x.shape[-1], view.shape[-1]
    pieces = [(swapped.args[0][1], 0, turned // 2), (negated.args[0], turned // 2, turned)]
    pieces += [(joined.args[0][1], turned, width)] if joined and turned < width else []
    angles = all(
        one.shape[1:] == (1, 1, turned)
        and (one.strides[-1], one.strides[0], one.dtype) == (1, cosines.strides[0], x.dtype)
        for one in (cosines, sines)
    )
    if (
        angles
        and len({cosines.shape, sines.shape}) == 1
        and all(same(piece, columns(x, *span)) for piece, *span in pieces)
    ):
        return Rotation(columns(x, 0, width), cosines, sines)
    return None
