"""The unquantized model in float32, in little memory: its matrices stay in their files and are read at each use."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lowvram.generation.attention import use_attention
from lowvram.loading.deferred import Deferred
from lowvram.loading.streaming import put
from lowvram.opening import opened
from lowvram.planning.tensors import list_weights
from lowvram.survey import Survey
from lowvram.weights import experts
from lowvram.weights.selection import Role

aten = torch.ops.aten

TILE = 2**22  # weights that are in memory at one time


class OnFile(Tensor):
    """A matrix, a stack of them, or one matrix of a stack."""

    @staticmethod
    def __new__(cls, source: Deferred, device: torch.device, expert: int | None = None) -> "OnFile":
        return Tensor._make_wrapper_subclass(
            cls, source.shape[expert is not None :], dtype=torch.float32, device=device
        )

    def __init__(self, source: Deferred, device: torch.device, expert: int | None = None) -> None:
        self.source, self.expert = source, expert

    def rows(self, start: int, stop: int) -> Tensor:
        above = () if self.expert is None else (slice(self.expert, self.expert + 1),)
        values = self.source.read((*above, slice(start, min(stop, len(self)))))
        return (values[0] if above else values).to(self.device).float()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and isinstance(weight := args[1], OnFile):
            x, step = args[0], max(1, TILE // weight.shape[1])
            y = x.new_empty(*x.shape[:-1], len(weight))
            for start in range(0, len(weight), step):
                y[..., start : start + step] = F.linear(x, weight.rows(start, start + step))
            return y if len(args) < 3 or args[2] is None else y.add_(args[2])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0]
        if func in (aten.detach.default, aten.alias.default):
            return OnFile(first.source, first.device, first.expert)
        if func is aten.transpose.int and first.dim() == 3 and {args[1] % 3, args[2] % 3} == {1, 2}:
            return OnFile(first.source.mT, first.device)
        if func is aten.select.int and first.dim() == 3 and args[1] == 0:
            return OnFile(first.source, first.device, args[2])
        if func is aten.embedding.default:
            tokens, places = args[1].unique(return_inverse=True)
            return torch.cat([first.rows(token, token + 1) for token in tokens.tolist()])[places]
        args, kwargs = tree_map_only(OnFile, lambda weight: weight.rows(0, len(weight)), (args, kwargs or {}))
        return func(*args, **kwargs)


@contextmanager
def streamed(found: Survey, device: torch.device) -> Iterator[Any]:
    with torch.no_grad(), opened(found, torch.float32) as files:
        model = files.model
        for weight in list_weights(model):
            tensor = (model.get_buffer if weight.is_buffer else model.get_parameter)(weight.name).detach()
            if isinstance(tensor, Deferred) and weight.role is not Role.OTHER:
                tensor = OnFile(tensor, device)
            else:
                tensor = (tensor.read() if isinstance(tensor, Deferred) else tensor).to(device, tensor.dtype, copy=True)
            put(model, weight, tensor if weight.is_buffer else nn.Parameter(tensor, requires_grad=False))
        experts.use_kernels(model)
        use_attention(model)
        yield model
