"""Merging a step's operations on one device into the few that its fused kernels do.

Each pass only replaces the node that gives a pattern's result. What fed that is dropped if nothing else reads it.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from lowvram.replay import nodes as n
from lowvram.replay.patterns import (
    ADD,
    MUL,
    Graph,
    alike,
    columns,
    find_norm,
    find_rotation,
    is_dense,
    other_operand,
    same,
)

aten, ours = torch.ops.aten, torch.ops.lowvram

NORM = "norm"  # x, gains, whether they count from one, eps
# x, then for each weight (its seven arguments, its bias, its first channel); norm, gate, added and ids by name.
PRODUCT = "product"
FUSED_ROWS = 32
_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _norms(graph: Graph, index: int, node: n.Node) -> None:
    if (found := find_norm(graph, node)) and found[1].dtype in _KERNEL_DTYPES:
        graph.nodes[graph.place(found[1])] = n.Node(NORM, tuple(found[0]), {}, (found[1],))


def _rotations(graph: Graph, index: int, node: n.Node) -> None:
    """The kernel that caches a token rotates its key, and the queries too."""
    if node.operation != n.APPEND or not (key := find_rotation(graph, node.args[1])):
        return
    attending = next(one for one in graph.nodes[index:] if one.operation == n.ATTEND and one.args[0] == node.args[0])
    rotated = attending.args[1]
    query = is_dense(rotated) and len(graph.readers(rotated)) == 1 and find_rotation(graph, rotated)
    if query and all(map(same, query[1:], key[1:])) and graph.settled(query.x, before=index):
        graph.nodes[graph.place(rotated)] = _NOTHING
        graph.nodes[index] = n.Node(n.APPEND, (node.args[0], key.x, node.args[2], *query), {}, (rotated,))


def _products(graph: Graph, index: int, node: n.Node) -> None:
    if node.operation not in (ours.linear.default, ours.experts.default) or not graph.maker(
        node.results[0], node.operation
    ):
        return
    x, weight, last = node.args[0], node.args[1:7], node.args[7] if len(node.args) > 7 else None
    if type(x) is not n.View or x.shape[-1] % 64 or x.dtype not in _KERNEL_DTYPES or not is_dense(node.results[0]):
        return
    if any(type(part) is not n.Constant for part in weight[:3]):
        return
    if node.operation is ours.experts.default:
        if last and is_dense(last) and last.dtype == torch.int64 and last.shape[0] <= len(weight[0].tensor):
            graph.nodes[index] = n.Node(PRODUCT, (x, (weight, None, 0)), {"ids": last}, node.results)
    elif math.prod(x.shape[:-1]) <= FUSED_ROWS:
        held = last.tensor if type(last) is n.Constant else None
        if last is None or (
            held is not None and (held.shape, held.stride(), held.dtype) == (weight[4:5], (1,), x.dtype)
        ):
            graph.nodes[index] = n.Node(PRODUCT, (x, (weight, last, 0)), {}, node.results)


def _kind(node: n.Node) -> tuple:
    (weight, bias, _) = node.args[1]
    return weight[3], bias is None


def _siblings(graph: Graph, index: int, node: n.Node) -> None:
    """Products of one input, as for queries, keys and values, share a launch."""
    if node.operation != PRODUCT or node.kwargs:
        return
    for later in (one for one in graph.readers(node.args[0]) if index < one < len(graph.nodes)):
        other = graph.nodes[later]
        suits = other.operation == PRODUCT and not other.kwargs and len(node.results) + len(other.results) <= 3
        if suits and same(other.args[0], node.args[0]) and _kind(other) == _kind(node):
            node = graph.nodes[index] = n.Node(PRODUCT, node.args + other.args[1:], {}, node.results + other.results)
            graph.nodes[later] = _NOTHING


def _gates(graph: Graph, index: int, node: n.Node, plain: bool = False) -> None:
    """activation(a) · b, where they are two products of one input, or the halves of one. `plain`: with no bias."""
    if node.operation is not MUL or not graph.maker(out := node.results[0], MUL) or not is_dense(out):
        return
    for first, b in (node.args, node.args[::-1]):
        act = graph.maker(first, aten.silu.default, aten.gelu.default)
        if not act or (act.operation is aten.gelu.default and act.kwargs != {"approximate": "tanh"}):
            continue
        a, width = act.args[0], out.shape[-1]
        if type(a) is not n.View or type(b) is not n.View or a.shape != b.shape or not graph.settled(a, b):
            continue
        source = graph.source(a)
        if source is None or source.operation != PRODUCT or source is not graph.source(b) or "gate" in source.kwargs:
            continue
        parts = [
            (*part[:2], start)
            for wanted in (a, b)
            for part, whole in zip(source.args[1:], source.results, strict=True)
            for start in {0, whole.shape[-1] - width}
            if start % 128 == 0 and start >= 0 and same(wanted, columns(whole, start, start + width))
        ]
        if len(parts) == 2 and not (plain and any(bias is not None for _, bias, _ in parts)):
            gate = {"gate": "silu" if act.operation is aten.silu.default else "gelu"}
            graph.nodes[index] = n.Node(PRODUCT, (source.args[0], *parts), source.kwargs | gate, (out,))


def _residuals(graph: Graph, index: int, node: n.Node) -> None:
    if node.operation == PRODUCT and len(node.results) == 1 and (total := graph.follower(node.results[0], ADD)):
        added, out = other_operand(total, node.results[0]), total.results[0]
        if "added" not in node.kwargs and alike(added, out) and alike(node.results[0], out):
            graph.nodes[graph.place(out)] = n.Node(PRODUCT, node.args, node.kwargs | {"added": added}, (out,))


def _normed(graph: Graph, index: int, node: n.Node) -> None:
    """A norm that only products read goes into them."""
    if node.operation == PRODUCT and (norm := graph.maker(node.args[0], NORM)) and alike(norm.args[0], node.args[0]):
        readers = graph.readers(node.args[0])
        if all(one < len(graph.nodes) and graph.nodes[one].operation == PRODUCT for one in readers):
            graph.nodes[index] = n.Node(
                PRODUCT, (norm.args[0], *node.args[1:]), node.kwargs | {"norm": norm.args[1:]}, node.results
            )


_NOTHING = n.Node(None, (), {}, ())
Passes = tuple[Callable[[Graph, int, n.Node], None], ...]
CPU_PASSES: Passes = (_products, _siblings, partial(_gates, plain=True))  # where all else costs too little to fuse
CARD_PASSES: Passes = (_norms, _rotations, _products, _siblings, _gates, _residuals, _normed)


def _is_on(node: n.Node, device: torch.device) -> bool:
    views: list[Any] = [leaf for leaf in n.leaves(node[1:]) if type(leaf) is n.View]
    return bool(views) and all(view.device == device and not n.grows(view) for view in views)


def fused(recording: n.Recording, device: torch.device, passes: Passes) -> n.Recording:
    for merge in passes:
        graph = Graph(recording)
        for index in range(len(graph.nodes)):
            if _is_on(graph.nodes[index], device):
                merge(graph, index, graph.nodes[index])
        recording = replace(recording, nodes=n.needed_for(graph.nodes, recording.outputs))
    return recording
