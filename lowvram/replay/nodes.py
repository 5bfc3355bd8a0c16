"""A recorded step: operations on numbered buffers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


def pace_of(name: str) -> int:
    """What an input other than the ids gains from one token to the next."""
    return int("position" in name)


class UnsuitedError(Exception):
    """Why a model's steps cannot be replayed."""


@dataclass(frozen=True, slots=True)
class Growing:
    """A whole number that depends on the length of the cache."""

    start: int
    slope: int


@dataclass(frozen=True, slots=True)
class View:
    """A tensor that the step makes, or is given. In a buffer that grows, its numbers may be `Growing`."""

    buffer: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True, slots=True)
class Slot:
    """A mask, or a layer's keys or values: objects that only Python handles."""

    buffer: int


@dataclass(frozen=True, slots=True)
class CacheLayer:
    index: int


@dataclass(frozen=True, eq=False, slots=True)
class Constant:
    """A tensor from outside the step, such as a weight."""

    tensor: Tensor

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Constant):
            return False
        ours, theirs = self.tensor, other.tensor
        if ours is theirs or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return ours is theirs
        return (ours.data_ptr() == theirs.data_ptr() and ours.stride() == theirs.stride()) or torch.equal(ours, theirs)


class Node(NamedTuple):
    operation: Any  # one of torch's, a Python function, or a name below or in fusion.py
    args: tuple
    kwargs: dict[str, Any]
    results: tuple  # what it writes


# Plain attention over our cache, which kernels serve.
APPEND = "append"  # the layer, keys, values; and once fused, queries, cosines and sines -> the rotated queries
ATTEND = "attend"  # the layer, queries, scale, cap, sinks


_SEQUENCES = (tuple, list)
_CONTAINERS = (*_SEQUENCES, dict)


def substituted(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, _SEQUENCES):
        return tuple([substituted(item, change) if isinstance(item, _CONTAINERS) else change(item) for item in value])
    if isinstance(value, dict):
        return {key: substituted(item, change) for key, item in value.items()}
    return change(value)


def leaves(value: Any) -> list[Any]:
    found = []
    for item in value.values() if isinstance(value, dict) else value:
        if not isinstance(item, _CONTAINERS):
            found.append(item)
        elif item:
            found += leaves(item)
    return found


def buffers(values: Any) -> list[int]:
    return [leaf.buffer for leaf in leaves(values) if type(leaf) in (View, Slot)]


def needed_for(nodes: list[Node], outputs: Any) -> list[Node]:
    """Without those whose results nothing reads, such as the making of masks."""
    wanted, kept = set(buffers(outputs)), []
    for node in reversed(nodes):
        lasting = (node.args and type(node.args[0]) is CacheLayer) or Constant in map(type, node.results)
        if lasting or not wanted.isdisjoint(buffers(node.results)):
            wanted.update(buffers((node.args, node.kwargs)))
            kept.append(node)
    return kept[::-1]


def generalized(first: Any, second: Any, length: int) -> Any:
    """What two recordings, after `length` tokens and after one more, come to at any length."""
    if first == second:
        return first
    kind = type(first)
    if kind is type(second):
        if kind is int:
            return Growing(first - (second - first) * length, second - first)
        if kind is View and (first.buffer, first.dtype) == (second.buffer, second.dtype):
            ours, theirs = ((view.offset, view.shape, view.strides) for view in (first, second))
            offset, shape, strides = generalized(ours, theirs, length)
            return View(first.buffer, offset, shape, strides, first.dtype, first.device)
        if kind is dict and first.keys() == second.keys():
            return {key: generalized(first[key], second[key], length) for key in first}
        if kind in (tuple, list, Node) and len(first) == len(second):
            parts = [generalized(ours, theirs, length) for ours, theirs in zip(first, second, strict=True)]
            return Node(*parts) if kind is Node else kind(parts)
    raise UnsuitedError("its steps differ from one another")


def grows(leaf: Any) -> bool:
    if type(leaf) is View:
        return Growing in map(type, (leaf.offset, *leaf.shape, *leaf.strides))
    return type(leaf) is Growing


@dataclass(frozen=True)
class Recording:
    nodes: list[Node]
    sizes: list[Any]  # of each buffer in bytes; no whole number for one that grows, or for a slot
    inputs: dict[str, View]
    mask: View  # of padding, over all tokens
    states: list[tuple[View, View]]  # of recurrent layers, before the step and after it
    logits: View

    @property
    def outputs(self) -> tuple[View, ...]:
        return self.logits, *(after for _, after in self.states)
