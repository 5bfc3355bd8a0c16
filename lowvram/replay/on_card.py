"""A step's operations on the fused Triton kernels. torch runs those that have none, in the same CUDA graph."""

from typing import Any

import torch
from torch import Tensor

from lowvram.replay import nodes as n
from lowvram.replay.fusion import CARD_PASSES, NORM, PRODUCT, fused
from lowvram.replay.lowering import Lowering
from lowvram.weights.backends import backend
from lowvram.weights.packed import Packed

ROUTED_ROWS = 8  # for each expert: up to here, every table has a kernel that routes rows without the host


class OnCard(Lowering):
    @property
    def _kernels(self) -> Any:
        return backend(self.device).fused

    def rewritten(self, recording: n.Recording) -> n.Recording:
        return fused(recording, self.device, CARD_PASSES)

    def can_link(self, node: n.Node) -> bool:
        routed = node.operation is torch.ops.lowvram.experts.default
        return not routed or len(node.args[7]) <= ROUTED_ROWS * len(node.args[1])

    def steps(self, node: n.Node) -> list[Any]:
        own = {NORM: self._norm, PRODUCT: self._product, n.APPEND: self._append, n.ATTEND: self._attend}
        way: Any = own.get(node.operation)
        return way(node.results, *node.args, **node.kwargs) if way else super().steps(node)

    def _norm(self, results: tuple[Tensor], x: Tensor, *how: Any) -> list[Any]:
        x, before = self.dense("inputs", x, x.shape[-1], x.dtype)
        return [*before, self._kernels.norm(x, self._kernels.Norm(*how), results[0])]

    def _product(
        self, results: tuple[Tensor, ...], x: Tensor, *weights: tuple, norm: tuple = (), gate: str | None = None,
        added: Tensor | None = None, ids: Tensor | None = None,
    ) -> list[Any]:  # fmt: skip
        kernels, (x, before) = self._kernels, self.dense("inputs", x, x.shape[-1], x.dtype)
        outs = results * 2 if gate else results
        parts = [
            kernels.Part(Packed(*one), bias, out, start) for (one, bias, start), out in zip(weights, outs, strict=True)
        ]
        return [*before, kernels.product(x, kernels.Norm(*norm) if norm else None, parts, gate, added, ids)]

    def _heads(self, purpose: str, states: Tensor, dtype: torch.dtype) -> tuple[Tensor, list[Any]]:
        if states[0].is_contiguous() and states.dtype == dtype:
            return states, []
        return self.dense(purpose, states, states.shape[-1], dtype)

    def _append(self, results: tuple, layer: n.CacheLayer, keys: Tensor, values: Tensor, *rotary: Tensor) -> list[Any]:
        (k, copy_k), (v, copy_v) = self._heads("keys", keys, keys.dtype), self._heads("values", values, keys.dtype)
        q, copy_q = self._heads("queries", rotary[0], keys.dtype) if rotary else (k, [])
        given = (q, *rotary[1:], *results) if rotary else ()
        return [
            *copy_k,
            *copy_v,
            *copy_q,
            self._kernels.append(k, v, self.stores[layer.index][0], self.extents(layer), given),
        ]

    def _attend(
        self, results: tuple[Tensor], layer: n.CacheLayer, query: Tensor, scale: float, cap: float, sinks: Tensor | None
    ) -> list[Any]:
        tensors, before, after = self.for_attention(layer, query, sinks, results[0], query.dtype)
        (q, sinks, out), keys = tensors, self.stores[layer.index][0]
        return [*before, self._kernels.attention(q, keys, self.extents(layer), scale, cap, sinks, out), *after]
