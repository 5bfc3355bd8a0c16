"""A step's operations as rows of a table for the CPU kernels. torch runs those that have none, between two tables."""

from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from lowvram.cpu_kernels import attention, matmul
from lowvram.cpu_kernels import program_workers as kinds
from lowvram.cpu_kernels.compiled import compiled
from lowvram.replay import nodes as n
from lowvram.replay.elementwise import LOOPS, Loop, as_row
from lowvram.replay.lowering import Call, Lowering
from lowvram.weights.packed import Packed, padded

_PLAIN = (Tensor, torch.nn.Parameter)


class OnCpu(Lowering):
    """A step is a row, as a list of integers, or a call."""

    def steps(self, node: n.Node) -> list[Any]:
        operation, args, kwargs, results = node
        if operation == n.APPEND:
            return self._append(*args)
        if operation == n.ATTEND:
            return self._attend(results[0], *args)
        rows: list[Any] = [None]
        if operation in (torch.ops.lowvram.linear.default, torch.ops.lowvram.experts.default):
            rows = self._product(results[0], args[0], Packed(*args[1:7]), args[7] if len(args) > 7 else None)
        elif operation in LOOPS:
            tensors = (leaf for leaf in n.leaves((args, results)) if isinstance(leaf, Tensor))
            if all(one.dtype == torch.float32 and type(one) in _PLAIN for one in tensors):
                rows = self._rows(*loops) if (loops := LOOPS[operation](results[0], *args, **kwargs)) else rows
        return super().steps(node) if any(row is None for row in rows) else rows

    def link(self, steps: list[Any]) -> list[Call]:
        calls: list[Call] = []
        for native, group in groupby(steps, lambda step: isinstance(step, list)):
            if native:
                self.kept.append(table := torch.tensor([[*row, *[0] * (kinds.ROW - len(row))] for row in group]))
                calls.append(partial(compiled("program")["run"].ctypes, table.data_ptr(), len(table)))
            else:
                calls.extend(group)
        return calls

    def copy(self, target: Tensor, source: Tensor) -> list[Any]:
        rows = self._rows(Loop(kinds.COPY, target, source)) if target.dtype == source.dtype == torch.float32 else [None]
        return super().copy(target, source) if None in rows else rows

    def _rows(self, *loops: Loop) -> list[Any]:
        def operand(value: Tensor | float) -> Tensor:
            return value if isinstance(value, Tensor) else self.spare(f"the number {value}").fill_(value)

        return [as_row(loop.kind, [loop.out, operand(loop.a), operand(loop.b)]) for loop in loops if loop.out.numel()]

    def _product(self, out: Tensor, x: Tensor, weight: Packed, last: Tensor | None) -> list[Any]:
        """`last` is a stack's ids, or else a bias."""
        ids, bias = (last, None) if len(weight.shape) == 3 else (None, last)
        odd_ids = ids is not None and (ids.dtype != torch.int64 or not ids.is_contiguous())
        if odd_ids or x.dtype == torch.float64 or (bias is not None and bias.dtype != torch.float32):
            return [None]
        source, before = self.dense("inputs", x, padded(weight.k), torch.float32)
        target, after = self.landing(out, padded(weight.n), torch.float32)
        used = target[..., : weight.n]
        biased = [] if bias is None else self._rows(Loop(kinds.ADD, used, used, bias))
        call = [kinds.MATMUL, compiled("matmul")["run"].address, *matmul.arguments(source, weight, ids, target)]
        return [*before, call, *biased, *after]

    def _job(self, layer: n.CacheLayer, query: Tensor, out: Tensor, scale: float, cap: float, sinks: Any) -> int:
        keys, extents = self.stores[layer.index][0], self.extents(layer)
        self.kept.append(job := attention.job_for(query, keys, extents, scale, cap, sinks, out))
        return job.ctypes.data

    def _append(self, layer: n.CacheLayer, keys: Tensor, values: Tensor) -> list[Any]:
        key_width, value_width = (store.floats.shape[3] for store in self.stores[layer.index])
        k, copy_k = self.dense("keys", keys, key_width, torch.float32)
        v, copy_v = self.dense("values", values, value_width, torch.float32)
        return [*copy_k, *copy_v, [kinds.APPEND, self._job(layer, k, v, 0, 0, None), k.data_ptr(), v.data_ptr()]]

    def _attend(
        self, out: Tensor, layer: n.CacheLayer, query: Tensor, scale: float, cap: float, sinks: Tensor | None
    ) -> list[Any]:
        (q, sinks, y), before, after = self.for_attention(layer, query, sinks, out, torch.float32)
        call = [kinds.ATTEND, compiled("attention")["run"].address, self._job(layer, q, y, scale, cap, sinks)]
        return [*before, call, *after]
