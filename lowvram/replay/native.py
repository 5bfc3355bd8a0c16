"""The layers whose cache a replay's kernels write and read themselves."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowvram.generation import extents
from lowvram.generation.cache import Layer
from lowvram.replay import nodes as n
from lowvram.replay.tape import plain_attention
from lowvram.transfers import send
from lowvram.weights.backends import backend


def _has_kernels(layer: Layer) -> bool:
    kernels = backend(layer.device)
    if kernels.name == "cpu" and layer.stores[0].floats.dtype == torch.float16:
        from lowvram.cpu_kernels.target import has_float16  # which needs llvmlite

        return has_float16()
    return kernels.attend is not None


def with_native_attention(recording: n.Recording, layers: list[Any]) -> tuple[n.Recording, dict[torch.device, list]]:
    """Also returns those layers, by device. They are the ones that only plain attention reads, on their own device."""
    readers = Counter(buffer for node in recording.nodes for buffer in n.buffers(node.args))
    for node in recording.nodes:
        if node.operation is plain_attention and node.args[2].device == layers[node.args[0].index].device:
            readers.subtract(n.buffers(node.args[3:5]))
    appends = [node for node in recording.nodes if node.operation is Layer.append]
    times, native = Counter(node.args[0] for node in appends), defaultdict(list)
    for (named, keys, _), results in ((node.args, node.results) for node in appends):
        layer, unread = layers[named.index], not any(readers[one.buffer] for one in results)
        if unread and times[named] == 1 and keys.device == layer.device and _has_kernels(layer):
            native[layer.device].append(named.index)
    chosen = {n.CacheLayer(index) for indices in native.values() for index in indices}

    def converted(node: n.Node) -> n.Node:
        if node.operation is Layer.append and node.args[0] in chosen:
            return n.Node(n.APPEND, node.args, {}, ())
        if node.operation is plain_attention and node.args[0] in chosen:
            named, _, query, _, _, _, scale, cap, sinks, *_ = node.args
            return n.Node(n.ATTEND, (named, query, scale, cap or 0.0, sinks), {}, node.results)
        return node

    nodes = n.needed_for([converted(node) for node in recording.nodes], recording.outputs)
    return replace(recording, nodes=nodes), native


class Extents:
    """One device's table, which is brought up to date before each step."""

    def __init__(self, device: torch.device, layers: list[int], rows: int) -> None:
        self._layers, self._windows = layers, list[int]()
        self._table = torch.zeros(len(layers), rows, extents.LINE, dtype=torch.int64, device=device)

    def resized(self, rows: int) -> "Extents":
        return Extents(self._table.device, self._layers, rows)

    def of(self, layer: n.CacheLayer) -> Tensor:
        return self._table[self._layers.index(layer.index)]

    @contextmanager
    def stepping(self, caches: list[list[Layer]], mask: Tensor | None, drafted: bool) -> Iterator[None]:
        """Adds a token to each cache, unless the step fails."""
        own = [layers[index] for layers in caches for index in self._layers]
        lengths = [layer.get_seq_length() for layer in own]
        try:
            _held = self._begin(caches, mask, drafted)
            yield
            for layer in own:
                layer.end_token()
        except BaseException:
            for layer, length in zip(own, lengths, strict=True):
                layer.abandon_token(length)
            raise

    def _begin(self, caches: list[list[Layer]], mask: Tensor | None, drafted: bool) -> Tensor | None:
        """Returns the mask whose address the table holds."""
        rows, seen = self._table.shape[1], None if mask is None else send(mask, self._table.device).bool().contiguous()
        address, stride = (0, 0) if seen is None else (seen.data_ptr(), seen.stride(0))
        tables = []
        for layers in caches:
            own = [layers[index] for index in self._layers]
            firsts = [layer.begin_token() for layer in own]
            lines = [
                (*one.stores, first, address and address + one.dropped) for one, first in zip(own, firsts, strict=True)
            ]
            tables.append(extents.table(lines, len(own[0].stores[0].floats), stride))  # type: ignore[arg-type]
        table = np.concatenate(tables, 1)
        if table.shape[1] < rows:  # spare rows repeat the last
            table = table[:, np.arange(rows).clip(max=table.shape[1] - 1)]
        self._windows = [layer.window or 2**62 for layer in own]
        self._table.copy_(torch.from_numpy(self._moved(table, np.arange(rows)) if drafted else table))
        return seen

    def _moved(self, table: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Each line goes on by so many tokens, which lie in the cache's room."""
        table[..., extents.COUNT] += tokens
        table[..., extents.FIRST] = (table[..., extents.COUNT] - np.array(self._windows)[:, None]).clip(0)
        return table

    def onward(self, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """For one row in RAM: the table itself, and what it holds in this step and each of those that follow."""
        table = self._table.numpy()
        return table, self._moved(table[None].repeat(steps, 0), np.arange(steps)[:, None, None])
