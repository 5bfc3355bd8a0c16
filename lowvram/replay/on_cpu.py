"""A step's operations as rows of a table for the CPU kernels. torch runs those that have none, between two tables."""

import math
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowvram.cpu_kernels import attention, matmul, unquantized
from lowvram.cpu_kernels.compiled import compiled
from lowvram.cpu_kernels.jobs import program as kinds
from lowvram.cpu_kernels.program import as_table, runner
from lowvram.replay import nodes as n
from lowvram.replay.elementwise import FEW_TERMS, LOOPS, Loop, as_row
from lowvram.replay.fusion import CPU_PASSES, PRODUCT, fused
from lowvram.replay.lowering import Call, Lowering
from lowvram.replay.stretching import KernelRow, Stretchy
from lowvram.weights.packed import BLOCK, Packed, padded
from lowvram.weights.tensor import PackedTensor

aten = torch.ops.aten

_PRODUCTS = (torch.ops.lowvram.linear.default, torch.ops.lowvram.experts.default)
_KERNELS = (*_PRODUCTS, PRODUCT, n.APPEND, n.ATTEND)
_PLAIN = (Tensor, torch.nn.Parameter)


def _is_plain(tensor: Tensor, dtype: torch.dtype) -> bool:
    return type(tensor) in _PLAIN and tensor.dtype == dtype and tensor.is_contiguous()


def _look_up(out: Tensor, table: Tensor, ids: Tensor) -> list[int] | None:
    """In an embedding of float32, or in one that is tied to the head and so is int8."""
    if _is_plain(table, torch.float32):
        addresses = [table.data_ptr(), 0, 0]
    elif isinstance(table, PackedTensor) and table.packed.bits == 8 and not (table.transposed or table.packed.k % 64):
        addresses = [part.data_ptr() for part in table.packed.tensors]
    else:
        return None
    plain = _is_plain(ids, torch.int64) and _is_plain(out, torch.float32)
    return [kinds.LOOK_UP, out.data_ptr(), ids.data_ptr(), ids.numel(), *addresses, *table.shape] if plain else None


def _top(
    values: Tensor, indices: Tensor, a: Tensor, count: int, dim: int = -1, largest: bool = True, *_: bool
) -> list[int] | None:
    plain = all(map(_is_plain, (values, indices, a), (torch.float32, torch.int64, torch.float32)))
    if not (plain and largest and a.dim() and a.numel() and dim % a.dim() == a.dim() - 1 and count <= FEW_TERMS):
        return None
    return [
        kinds.TOP,
        values.data_ptr(),
        indices.data_ptr(),
        a.data_ptr(),
        a.numel() // a.shape[-1],
        a.shape[-1],
        count,
    ]


def _with_whole_operands(recording: n.Recording, device: torch.device) -> n.Recording:
    """What a kernel reads gets a buffer of its own, so that a stretched step has all its tokens' in one run."""
    sizes, nodes = list(recording.sizes), []

    def whole(view: Any) -> Any:
        if type(view) is not n.View or view.device != device or n.grows(view):
            return view
        if (size := math.prod(view.shape) * view.dtype.itemsize) == sizes[view.buffer]:
            return view
        copy = replace(view, buffer=len(sizes), offset=0, strides=torch.empty(view.shape, device="meta").stride())
        sizes.append(size)
        nodes.append(n.Node(aten.clone.default, (view,), {}, (copy,)))
        return copy

    for node in recording.nodes:
        args, kwargs = n.substituted(node[1:3], whole) if node.operation in _KERNELS else node[1:3]
        nodes.append(node._replace(args=args, kwargs=kwargs))
    return replace(recording, nodes=nodes, sizes=sizes)


class OnCpu(Lowering):
    """A step is a row, as a list of integers, or a call."""

    def rewritten(self, recording: n.Recording) -> n.Recording:
        return _with_whole_operands(fused(recording, self.device, CPU_PASSES), self.device)

    def steps(self, node: n.Node) -> list[Any]:
        operation, args, kwargs, results = node
        if operation == n.APPEND:
            return self._append(*args)
        if operation == n.ATTEND:
            return self._attend(results[0], *args)
        if operation == PRODUCT and "gate" in kwargs:
            return self._gated(args[0], results[0], args[1:], **kwargs)
        if operation == PRODUCT:
            parts = [(Packed(*weight), bias, out) for (weight, bias, _), out in zip(args[1:], results, strict=True)]
            return self._product(args[0], kwargs.get("ids"), parts)
        rows: list[Any] = [None]
        if operation in _PRODUCTS:
            weight, last = Packed(*args[1:7]), args[7] if len(args) > 7 else None
            ids, bias = (last, None) if len(weight.shape) == 3 else (None, last)
            if args[0].dtype != torch.float64 and (ids is None or _is_plain(ids, torch.int64)):
                rows = self._product(args[0], ids, [(weight, bias, results[0])])
        elif operation is aten.embedding.default:
            rows = [_look_up(results[0], *args[:2])]
        elif operation is aten.topk.default:
            rows = [_top(*results, *args)]
        elif operation is aten._to_copy.default and (args[0].dtype, results[0].dtype) == (torch.int64, torch.float32):
            rows = self._rows(Loop(kinds.FROM_INT64, results[0], args[0]))
        elif operation in LOOPS:
            tensors = (leaf for leaf in n.leaves((args, results)) if isinstance(leaf, Tensor))
            if all(one.dtype == torch.float32 and type(one) in _PLAIN for one in tensors):
                loops = LOOPS[operation](results if len(results) > 1 else results[0], *args, **kwargs)
                rows = self._rows(*loops) if loops else rows
        if operation in (aten.mm.default, aten.addmm.default) and not kwargs and None in rows:
            rows = self._unquantized(results[0], *args[-2:], *args[:-2])
        return super().steps(node) if any(row is None for row in rows) else rows

    def link(self, steps: list[Any]) -> list[Call]:
        calls: list[Call] = []
        for native, group in groupby(steps, lambda step: isinstance(step, list)):
            if native:
                calls.append(runner(as_table(list(group))))
            else:
                calls.extend(group)
        return calls

    def stretchy(self, recording: n.Recording, lowered: list[Any], starts: dict[int, int]) -> Stretchy | None:
        try:
            return Stretchy(recording, lowered, starts, list(self.spares.values()))
        except n.UnsuitedError:
            return None

    def copy(self, target: Tensor, source: Tensor) -> list[Any]:
        rows = self._rows(Loop(kinds.COPY, target, source)) if target.dtype == source.dtype == torch.float32 else [None]
        return super().copy(target, source) if None in rows else rows

    def _rows(self, *loops: Loop) -> list[Any]:
        def operand(value: Tensor | float | None, a: Tensor) -> Tensor:
            if value is None:
                return self.spare("reductions", *a.shape[:-1], 1).expand(a.shape)
            return value if isinstance(value, Tensor) else self.number(value)

        return [as_row(kind, [operand(out, a), a, operand(b, a)]) for kind, out, a, b in loops if a.numel()]

    def _call(self, kernel: str, job: np.ndarray, node: n.Node | None = None) -> KernelRow:
        self.kept.append(job)
        return KernelRow(
            [kinds.CALL, compiled(kernel).addresses["run"], job.ctypes.data, kernel == "matmul"], job, node
        )

    def _product(self, x: Tensor, ids: Tensor | None, parts: list[tuple[Packed, Tensor | None, Tensor]]) -> list[Any]:
        """Each part is a weight, its bias and its result."""
        (source, before), targets, after = self.dense("inputs", x, padded(x.shape[-1]), torch.float32), [], list[Any]()
        for index, (weight, bias, out) in enumerate(parts):
            target, bring = self.landing(out, padded(weight.n), torch.float32, f"results {index}")
            targets.append((weight, 0, target))
            if bias is not None:
                used, plain = target[..., : weight.n], bias.dtype == torch.float32 and type(bias) in _PLAIN
                after += self._rows(Loop(kinds.ADD, used, used, bias)) if plain else [partial(used.add_, bias)]
            after += bring
        return [*before, self._call("matmul", matmul.job_for(source, ids, *targets)), *after]

    def _unquantized(self, out: Tensor, x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> list[Any]:
        """As a call, which is never stretched: torch is quicker for a prompt."""
        if not {type(matrix), type(bias)} <= {*_PLAIN, type(None)} or not unquantized.suits(matrix.T, out, bias):
            return [None]
        source, before = self.dense("inputs", x, x.shape[1], torch.float32)
        self.kept += [matrix, bias, job := unquantized.job_for(source, matrix.T, out, bias)]
        return [*before, partial(compiled("unquantized").run, job.ctypes.data)]

    def _gated(self, x: Tensor, out: Tensor, parts: tuple, gate: str, ids: Tensor | None = None) -> list[Any]:
        source, before = self.dense("inputs", x, x.shape[-1], torch.float32)
        target, after = self.landing(out, padded(out.shape[-1]), torch.float32)
        halves = [(Packed(*weight), start // BLOCK, target) for weight, _, start in parts]
        return [*before, self._call("matmul", matmul.job_for(source, ids, *halves, gate=gate)), *after]

    def _job(self, layer: n.CacheLayer, query: Tensor, out: Tensor, scale: float, cap: float, sinks: Any) -> np.ndarray:
        return attention.job_for(query, self.stores[layer.index][0], self.extents(layer), scale, cap, sinks, out)

    def _append(self, layer: n.CacheLayer, keys: Tensor, values: Tensor) -> list[Any]:
        key_width, value_width = (store.floats.shape[3] for store in self.stores[layer.index])
        k, copy_k = self.dense("keys", keys, key_width, torch.float32)
        v, copy_v = self.dense("values", values, value_width, torch.float32)
        self.kept.append(job := self._job(layer, k, v, 0, 0, None))
        node = n.Node(n.APPEND, (layer, k[..., : keys.shape[-1]], v[..., : values.shape[-1]]), {}, ())
        return [*copy_k, *copy_v, KernelRow([kinds.APPEND, job.ctypes.data, k.data_ptr(), v.data_ptr()], job, node)]

    def _attend(
        self, out: Tensor, layer: n.CacheLayer, query: Tensor, scale: float, cap: float, sinks: Tensor | None
    ) -> list[Any]:
        (q, sinks, y), before, after = self.for_attention(layer, query, sinks, out, torch.float32)
        node = n.Node(n.ATTEND, (layer, q[..., : query.shape[-1]], scale, cap, sinks), {}, (y[..., : out.shape[-1]],))
        return [*before, self._call("attention", self._job(layer, q, y, scale, cap, sinks), node), *after]
