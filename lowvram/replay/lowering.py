"""Turning one device's operations into steps, and runs of steps into calls. Here torch runs them all."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from lowvram.replay import nodes as n
from lowvram.replay.native import Extents
from lowvram.weights.backends import backend

aten = torch.ops.aten

Call = Callable[[], object]
Graphs = dict[torch.device, torch.cuda.CUDAGraph]  # each card's first, whose memory the later ones share

_one_capture = threading.Lock()


@cache
def _writing_to_out(operation: Any) -> Any:
    """The overload that takes its one result as `out`, if there is one."""
    wanted = [(argument.name, argument.type) for argument in operation._schema.arguments]
    for name in operation.overloadpacket.overloads():
        *usual, last = (overload := getattr(operation.overloadpacket, name))._schema.arguments or [None]
        if last and last.is_out and last.name == "out" and [(one.name, one.type) for one in usual] == wanted:
            return overload
    return None


def _and_copy(operation: Any, args: tuple, kwargs: dict[str, Any], results: tuple[Tensor, ...]) -> None:
    made = (leaf for leaf in n.leaves([operation(*args, **kwargs)]) if isinstance(leaf, Tensor))
    for target, values in zip(results, made, strict=True):
        target.copy_(values)


class Lowering:
    def __init__(self, device: torch.device, layers: list[Any], extents: Extents | None, graphs: Graphs) -> None:
        self.device, self._extents = device, extents
        self.spares, self._numbers = dict[Any, Tensor](), dict[str, Tensor]()
        self.kept: list[Any] = []  # all else that steps hold only the address of
        self.stores: list[Any] = [getattr(layer, "stores", None) for layer in layers]  # which show the cache's kind
        self._first_graphs = graphs

    def rewritten(self, recording: n.Recording) -> n.Recording:
        return recording

    def can_link(self, node: n.Node) -> bool:
        """Experts in plain torch wait for the card to say which were chosen."""
        return node.operation is not torch.ops.lowvram.experts.default or self.device.type == "cpu"

    def steps(self, node: n.Node) -> list[Any]:
        return [self.by_torch(node)]

    @staticmethod
    def by_torch(node: n.Node) -> Call:
        operation, args, kwargs, results = node
        if operation._schema.is_mutable:
            return partial(operation, *args, **kwargs)
        plain = all(not hasattr(leaf, "packed") for leaf in n.leaves(args))
        if plain and operation in (aten._to_copy.default, aten.clone.default):
            return partial(results[0].copy_, args[0])
        if plain and len(results) == 1 and results[0].is_contiguous() and (direct := _writing_to_out(operation)):
            return partial(direct, *args, **kwargs, out=results[0])
        return partial(_and_copy, *node)

    def link(self, steps: list[Any]) -> list[Call]:
        if self.device.type != "cuda":
            return steps
        graph, first = torch.cuda.CUDAGraph(), self._first_graphs.get(self.device)
        with _capturing(self.device):
            graph.capture_begin(first.pool() if first else None, capture_error_mode="thread_local")
            try:
                for step in steps:
                    step()
            finally:
                graph.capture_end()
        self._first_graphs.setdefault(self.device, graph)
        self.kept.append(steps)
        return [graph.replay]

    def stretchy(self, recording: n.Recording, lowered: list[Any], starts: dict[int, int]) -> Any:
        """One token's steps as a `stretching.Stretchy`, where they can be run for many."""
        return None

    def extents(self, layer: n.CacheLayer) -> Tensor:
        assert self._extents
        return self._extents.of(layer)

    def spare(self, purpose: str, *shape: int, width: int = 0, dtype: torch.dtype = torch.float32) -> Tensor:
        """Zeros, of which the first `width` channels get written."""
        if (key := (purpose, shape, width, dtype)) not in self.spares:
            self.spares[key] = torch.zeros(shape, dtype=dtype, device=self.device)
        return self.spares[key]

    def number(self, value: float) -> Tensor:
        return self._numbers.setdefault(repr(value), torch.tensor(value, dtype=torch.float32, device=self.device))

    def copy(self, target: Tensor, source: Tensor) -> list[Any]:
        return [partial(target.copy_, source)]

    def dense(self, purpose: str, given: Tensor, width: int, dtype: torch.dtype) -> tuple[Tensor, list[Any]]:
        """The tensor as kernels read it, padded to a width, and the steps that make it so."""
        if given.shape[-1] == width and given.dtype == dtype and given.is_contiguous() and not given.data_ptr() % 16:
            return given, []
        spare = self.spare(purpose, *given.shape[:-1], width, width=given.shape[-1], dtype=dtype)
        return spare, self.copy(spare[..., : given.shape[-1]], given)

    def landing(
        self, out: Tensor, width: int, dtype: torch.dtype, purpose: str = "results"
    ) -> tuple[Tensor, list[Any]]:
        """Where a kernel writes a result, and the steps that then bring it to its place."""
        if out.shape[-1] == width and out.dtype == dtype and out.is_contiguous():
            return out, []
        spare = self.spare(purpose, *out.shape[:-1], width, dtype=dtype)
        return spare, self.copy(out, spare[..., : out.shape[-1]])

    def for_attention(
        self, layer: n.CacheLayer, query: Tensor, sinks: Tensor | None, out: Tensor, dtype: torch.dtype
    ) -> tuple[tuple[Tensor, Tensor | None, Tensor], list[Any], list[Any]]:
        """The three as its kernels take them, and the steps before and after."""
        key_width, value_width = (store.floats.shape[3] for store in self.stores[layer.index])
        (query, before), (out, after) = (
            self.dense("queries", query, key_width, dtype),
            self.landing(out, value_width, dtype),
        )
        sinks, widen = (None, []) if sinks is None else self.dense("sinks", sinks, len(sinks), torch.float32)
        return (query, sinks, out), before + widen, after


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _capturing(device: torch.device) -> Iterator[None]:
    """cuBLAS gets a new workspace, in the graph's own memory: torch frees a stream's usual one with any graph."""
    with _one_capture, torch.cuda.device(device):
        _stream(device).wait_stream(torch.cuda.current_stream(device))
        torch._C._cuda_clearCublasWorkspaces()
        try:
            with torch.cuda.stream(_stream(device)):
                yield
        finally:
            torch._C._cuda_clearCublasWorkspaces()


def lowering_for(device: torch.device, layers: list[Any], extents: Extents | None, graphs: Graphs) -> Lowering:
    kind, name = Lowering, backend(device).name
    if name == "cpu":
        from lowvram.replay.on_cpu import OnCpu as kind  # which needs llvmlite
    elif name == "triton":
        from lowvram.replay.on_card import OnCard as kind
    return kind(device, layers, extents, graphs)
