"""The weight that a module holds: a float tensor to look at, and packed integers inside. Modules are not swapped."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lowvram.errors import PackedWeightError
from lowvram.weights import matmul
from lowvram.weights.callers import called_by
from lowvram.weights.packed import BLOCK, Packed, pack, unpack
from lowvram.weights.sharing import Owner


def refusal(what: str) -> PackedWeightError:
    if called_by("peft", "merge"):
        return PackedWeightError(
            "An adapter cannot be merged into quantized weights: rounding would undo most of it. Save it with "
            "save_pretrained(folder), and call lowvram.load(folder), which merges it before quantizing."
        )
    return PackedWeightError(
        f"A quantized weight cannot be changed by {what}: rounding would undo most of the change. Change the model "
        "before quantizing it (load with precision='none', then call lowvram.quantize), or replace whole rows with "
        "weight[rows] = values."
    )


_PRODUCTS = {F.linear, torch.addmm, torch.matmul, Tensor.matmul, Tensor.__matmul__}


class _ElementSize(float):
    """A fraction of a byte, with which `numel() * element_size()` is the exact size, as an integer."""

    def __mul__(self, count: float) -> float:
        size = float(self) * count
        return round(size) if isinstance(count, int) else size

    __rmul__ = __mul__


class PackedTensor(Tensor):
    """`operations.py` says what each of torch's operations does with it."""

    packed: Packed
    transposed: bool  # whether its last two dimensions are the packed matrix's (k, n), as in Conv1D
    excerpt: bool  # whether it was cut from a weight, so that a write might not reach that weight
    owner: Owner

    @staticmethod
    def __new__(
        cls, packed: Packed, dtype: torch.dtype, transposed: bool = False, excerpt: bool = False
    ) -> "PackedTensor":
        *stack, n, k = packed.shape
        shape = (*stack, k, n) if transposed else (*stack, n, k)
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=packed.codes.device)

    def __init__(self, packed: Packed, dtype: torch.dtype, transposed: bool = False, excerpt: bool = False) -> None:
        self.packed, self.transposed, self.excerpt, self.owner = packed, transposed, excerpt, Owner(packed)
        self.codes, self.scales, self.steps = packed.tensors  # torch's tracers look for them here

    def _owned_by(self, owner: Owner) -> "PackedTensor":
        self.owner = owner
        owner.add(self.packed)
        return self

    def like(self, packed: Packed, flip: bool = False, excerpt: bool = False) -> "PackedTensor":
        return PackedTensor(packed, self.dtype, self.transposed != flip, self.excerpt or excerpt)._owned_by(self.owner)

    def cast(self, dtype: torch.dtype) -> "PackedTensor":
        twin, owner = self.owner.cast(self.packed)
        return PackedTensor(twin, dtype, self.transposed, self.excerpt)._owned_by(owner)

    def writable(self) -> Packed:
        self.owner.before_write()
        return self.packed

    def dequantize(self) -> Tensor:
        """The whole weight as a plain tensor."""
        weight = unpack(self.packed, self.dtype)
        return weight.mT.contiguous() if self.transposed else weight

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Products go straight to the kernel, ahead of any other subclass that the input may be of."""
        if func in _PRODUCTS and not kwargs and not torch.compiler.is_compiling():
            x, weight, *bias = (*args[1:], args[0]) if func is torch.addmm else args
            suits = type(weight) is cls and weight.transposed == (func is not F.linear) and weight.codes.dim() == 3
            if suits and type(x) is not cls and not torch._C._is_any_autocast_enabled():
                return matmul.linear(x, weight.packed, *bias)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        from lowvram.weights.operations import dispatch  # which needs this class

        return dispatch(func, args, kwargs or {})

    def __tensor_flatten__(self) -> tuple[list[str], tuple]:
        sizes = self.packed.format_name, self.packed.n, self.packed.k
        return ["codes", "scales", "steps"], (sizes, self.dtype, self.transposed, self.excerpt)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], facts: tuple, *_: object) -> "PackedTensor":
        return PackedTensor(Packed(parts["codes"], parts["scales"], parts["steps"], *facts[0]), *facts[1:])

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, PackedTensor):
            raise refusal("assigning to .data")
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        PackedTensor.__init__(self, value.packed, value.dtype, value.transposed, value.excerpt)
        self.owner = value.owner

    def __setitem__(self, index: Any, value: Any) -> None:
        """Whole rows can be replaced, as those of new tokens are: each is quantized by itself."""
        index = index[0] if isinstance(index, tuple) and len(index) == 2 and index[1] in (slice(None), ...) else index
        if self.dim() != 2 or self.transposed or self.excerpt or isinstance(index, tuple):
            raise refusal("assigning to a part")
        rows = torch.arange(len(self), device=self.device)[index]
        values = torch.as_tensor(value, device=self.device).detach().expand(*rows.shape, self.shape[1])
        if not values.isfinite().all():
            raise PackedWeightError("Values that hold NaN or infinity cannot be copied into a quantized weight.")
        rows, new = rows.reshape(-1), pack(values.reshape(-1, self.shape[1]), self.packed.format)
        for part, source in zip(self.writable().tensors, new.tensors, strict=True):
            part[rows // BLOCK, :, rows % BLOCK] = source.mT.flatten(0, 1)[: len(rows)]

    # PEFT saves a model's embeddings with its adapter if they were resized or adapted. It asks these three in turn,
    # and so gets them in float.
    def untyped_storage(self) -> torch.UntypedStorage:
        if called_by("peft", "save_pretrained"):
            return self.codes.untyped_storage()
        if called_by("safetensors", "storage_ptr"):
            raise PackedWeightError("safetensors cannot write a quantized weight. Call model.save_pretrained.")
        return super().untyped_storage()

    def is_contiguous(self, *args: Any, **kwargs: Any) -> bool:
        return not called_by("peft", "save_pretrained") and super().is_contiguous(*args, **kwargs)

    def contiguous(self, *args: Any, **kwargs: Any) -> Tensor:
        if called_by("peft", "save_pretrained"):
            return PackedTensor(self.packed.map(Tensor.cpu), self.dtype, self.transposed).dequantize()
        return super().contiguous(*args, **kwargs)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.packed.nbytes

    def element_size(self) -> float:  # type: ignore[override]
        return _ElementSize(self.packed.nbytes / max(1, self.numel()))

    def data_ptr(self) -> int:
        return self.codes.data_ptr()

    def share_memory_(self) -> "PackedTensor":
        self.packed.map(Tensor.share_memory_)
        return self

    def is_shared(self) -> bool:
        return self.codes.is_shared()

    def tolist(self) -> list:
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        values = self.dequantize().numpy(force=force)
        values.flags.writeable = False
        return values

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return _rebuild, (self.packed, self.dtype, self.transposed, isinstance(self, torch.nn.Parameter))

    def __deepcopy__(self, memo: dict) -> Tensor:
        if called_by("peft", "ModulesToSaveWrapper"):  # the copy is to be trained
            return torch.nn.Parameter(self.dequantize(), requires_grad=False)
        if id(self.packed) not in memo:  # so that tied weights stay tied, and a cast does not
            memo[id(self.packed)] = self.packed.copy_to(self.device), self.packed
        return _rebuild(memo[id(self.packed)][0], self.dtype, self.transposed, isinstance(self, torch.nn.Parameter))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedTensor({self.packed.format.name}, shape={tuple(self.shape)}, {self.dtype}, {self.device})"


def _rebuild(packed: Packed, dtype: torch.dtype, transposed: bool, parameter: bool) -> Tensor:
    weight = PackedTensor(packed, dtype, transposed)
    return torch.nn.Parameter(weight, requires_grad=False) if parameter else weight
