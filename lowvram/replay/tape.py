"""Recording what the model's own code does in one decoding step."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

from lowvram.generation.cache import Layer, recording
from lowvram.generation.lazy import Lazy
from lowvram.generation.masks import Mask, Rule
from lowvram.replay.nodes import CacheLayer, Constant, Node, Slot, UnsuitedError, View, buffers, leaves, substituted
from lowvram.weights.tensor import PackedTensor

aten = torch.ops.aten

_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def storage_of(tensor: Tensor) -> Any:
    return tensor.untyped_storage()


def _whole(lazy: Lazy) -> Tensor:
    return lazy.make().clone(memory_format=torch.contiguous_format)


def _fixed_mask(causal: bool, padding: Tensor | None, query_offset: int, key_offset: int, *sizes: Any) -> Mask:
    function = causal_mask_function if causal else bidirectional_mask_function
    return Mask(Rule(function, query_offset, key_offset, padding, causal), *sizes)


def plain_attention(
    layer: Layer, attend: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, padding: Any, *how: Any
) -> Tensor:
    """A query sees all that its layer hands over, but for padding."""
    length, keys = layer.get_seq_length(), key.shape[2]
    mask = _fixed_mask(True, padding, length - 1, length - keys, len(query), 1, keys, query.device)
    return attend(query, key, value, mask, *how)[0]


class Tape(TorchDispatchMode):
    """The step runs as usual, and raises UnsuitedError where it does something that a replay could not."""

    def __init__(self, given: list[Tensor], mask: Tensor, layers: list[Any]) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.sizes: list[int | None] = []
        self._layers, self._live = layers, dict[int, int]()  # buffers by the address of their storage
        self._lazies: dict[int, tuple[Lazy, Slot]] = {}
        self._sources: dict[tuple[Any, ...], int] = {}  # the layer of a pair of keys and values
        self._varying = {self._new(tensor).buffer for tensor in given}
        self._masking = {self._new(mask).buffer}

    def _new(self, tensor: Tensor) -> Any:
        if isinstance(tensor, Lazy):
            self._lazies[id(tensor)] = tensor, Slot(len(self.sizes))
            self.sizes.append(None)
        elif (storage := storage_of(tensor))._cdata not in self._live:
            self._live[storage._cdata] = len(self.sizes)
            self.sizes.append(storage.nbytes())
            weakref.finalize(storage, self._live.pop, storage._cdata)
        return self.name(tensor)

    def name(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if isinstance(value, Lazy):
            return self._slot(value)
        buffer = None if isinstance(value, PackedTensor) else self._live.get(storage_of(value)._cdata)
        if buffer is None:
            return Constant(value)
        return View(buffer, int(value.storage_offset()), tuple(value.shape), value.stride(), value.dtype, value.device)

    def _slot(self, lazy: Lazy) -> Slot:
        if id(lazy) not in self._lazies:
            if not isinstance(lazy, Mask) or lazy.rule.function not in (
                causal_mask_function,
                bidirectional_mask_function,
            ):
                raise UnsuitedError("it computes on a windowed mask or on the cache, outside attention")
            rule, (batch, _, queries, keys) = lazy.rule, lazy.shape
            given = rule.function is causal_mask_function, self.name(rule.padding), rule.query_offset, rule.key_offset
            self._add(_fixed_mask, (*given, batch, queries, keys, lazy.device), {}, (self._new(lazy),))
        return self._lazies[id(lazy)][1]

    def _add(self, operation: Any, args: tuple, kwargs: dict[str, Any], results: tuple) -> None:
        self.nodes.append(Node(operation, args, kwargs, results))
        read, counts = buffers((args, kwargs)), getattr(operation, "overloadpacket", None) is aten.arange
        if counts or not self._varying.isdisjoint(read):  # a range may be of positions
            self._varying.update(buffers(results))
        if not self._masking.isdisjoint(read):
            self._masking.update(buffers(results))

    def _run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        token = recording.set(None)
        try:
            with _disable_current_modes():
                return function(*args, **kwargs)
        finally:
            recording.reset(token)

    def _made(self, result: Any) -> tuple:
        return tuple(self._new(leaf) for leaf in leaves([result]) if isinstance(leaf, Tensor))

    def calling(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Records a call whose insides depend on values. A replay makes the same call."""
        named, options = substituted((args, kwargs), self.name)
        result = self._run(function, *args, **kwargs)
        self._add(function, named, options, self._made(result))
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is aten.lift_fresh.default:  # a literal, which the step may go on to write to
            func = aten.clone.default
        if any(issubclass(kind, Lazy) for kind in types):
            if func.is_view and isinstance(shorter := func(*args, **kwargs), Mask):
                return shorter
            args = substituted(args, lambda one: self.calling(_whole, one) if isinstance(one, Lazy) else one)
        result = func(*args, **kwargs)
        if func.is_view or func is aten._unsafe_view.default:
            return result
        named, options = substituted((args, kwargs), self.name)
        written, tags = [leaf for leaf in leaves([result]) if isinstance(leaf, Tensor)], set(func.tags)
        if func is aten.index.Tensor and torch.bool not in (index.dtype for index in args[1] if index is not None):
            tags = set()
        if "scaled_dot_product" in func.__name__:  # which would be random with dropout
            tags = set()
        if torch.Tag.nondeterministic_seeded in tags or torch.Tag.inplace_view in tags:
            raise UnsuitedError(f"it calls {func}")
        if tags & _ON_VALUES or not written:
            read = buffers((named, options))
            # Whether there is any padding may be asked: that stays the same for a recording's use.
            if not self._varying.isdisjoint(read) or not (isinstance(result, bool) or self._masking.isdisjoint(read)):
                raise UnsuitedError("what it runs depends on the tokens or their positions")
        if func._schema.is_mutable:
            if not written or Constant in map(type, results := tuple(map(self.name, written))):
                raise UnsuitedError("it writes to tensors outside its cache")
            self._add(func, named, options, results)
        elif any(isinstance(tensor, PackedTensor) for tensor in written):
            raise UnsuitedError(f"it calls {func} on a quantized weight")
        elif written:
            self._add(func, named, options, self._made(written))
        return result

    def appending(self, layer: Layer, keys: Tensor, values: Tensor) -> Any:
        index = next(index for index, one in enumerate(self._layers) if one is layer)
        stored = self._run(layer.append, keys, values)
        if not layer.settings.lazy:  # they may be views of the cache itself
            stored = self._run(lambda: tuple(part.clone() for part in stored))
        results = self._made(stored)
        self._sources[results] = index
        self._add(Layer.append, (CacheLayer(index), self.name(keys), self.name(values)), {}, results)
        self._varying.update(buffers(results))
        return stored

    def attending(self, attend: Callable[..., Any], query: Tensor, key: Any, value: Any, mask: Any, *how: Any) -> Any:
        """`how` are the fields of a Scoring."""
        lazy = isinstance(key, Lazy) and isinstance(value, Lazy)
        index = self._sources.get(stored := (self.name(key), self.name(value))) if lazy else None
        causal = index is not None and type(mask) is Mask and mask.rule.causal
        if index is None or not causal or mask.rule.window != self._layers[index].window or how[3] is not None:
            return self.calling(attend, query, key, value, mask, *how)
        result = self._run(attend, query, key, value, mask, *how)
        given = CacheLayer(index), attend, self.name(query), *stored, self.name(mask.rule.padding)
        self._add(plain_attention, (*given, *substituted(how, self.name)), {}, (self._new(result[0]),))
        return result
