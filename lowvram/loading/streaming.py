"""Gives each tensor of a model its planned format and place, one after the other, a tile at a time.

The source is a deferred tensor of a checkpoint, or a float tensor that is already in memory.
"""

import errno
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from lowvram.errors import CheckpointError, DoesNotFitError, OptionError
from lowvram.loading.deferred import Box, Deferred, boxes
from lowvram.loading.keeping import fill_keeping_codes
from lowvram.loading.placement import torch_device
from lowvram.planning.footprint import Footprint
from lowvram.planning.hardware import free_memory
from lowvram.planning.memory import IN_RAM
from lowvram.planning.plan import Plan
from lowvram.planning.tensors import Weight
from lowvram.transfers import send
from lowvram.weights import fitting
from lowvram.weights.backends import backend
from lowvram.weights.formats import FORMATS
from lowvram.weights.packed import Encoder, Packed, fill
from lowvram.weights.pages import allocate, allocate_on_disk, release_freed_memory
from lowvram.weights.tensor import PackedTensor

Readings = deque[Callable[[], None]]  # each waits for a saved tensor that threads are still reading
READ_AHEAD = 8  # such tensors
WATCHES = 32  # looks at a device's free memory in a load; one takes as long as reading a few MiB


class MemoryTakenError(DoesNotFitError):
    def __init__(self, device: str, placed: int) -> None:
        super().__init__(
            f"{device} ran out of memory while loading, though the plan fitted. Another program may have taken it."
        )
        self.device, self.placed = device, placed


def check_finite(values: Tensor, name: str) -> Tensor:
    if values.is_floating_point() and values.numel() and not torch.stack(values.aminmax()).isfinite().all():
        raise CheckpointError(f"{name} holds NaN or infinity. It is damaged, or its training diverged.")
    return values


@dataclass(frozen=True)
class Target:
    """What one tensor is to become."""

    weight: Weight
    format: str | None
    dtype: torch.dtype
    place: str
    folder: Path | None
    fitted: bool = True  # else rounded plainly
    importance: Tensor | None = None
    kept: bool = False  # whether its format holds the codes that it is stored in

    def encoder(self, packed: Packed, expert: int) -> Encoder:
        importance = (
            self.importance if self.importance is None or self.importance.dim() == 1 else self.importance[expert]
        )
        return fitting.encoder(packed.format, importance, packed.k, backend(packed.codes.device).search)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if self.place != "disk":
            return allocate(shape, dtype, torch.device(self.place))
        if self.folder is None:
            raise OptionError("The plan keeps weights on disk. Pass the offload_folder that it was made for.")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            return allocate_on_disk(shape, dtype, self.folder)
        except OSError as error:
            raise OptionError(f"offload_folder {self.folder} cannot take the weights: {error.strerror}.") from error

    def reader(self, source: Tensor, done: Callable[[int], None]) -> Callable[[Box], Tensor]:
        def read(box: Box) -> Tensor:
            values = source.read(box) if isinstance(source, Deferred) else source[box]
            values = send(values, torch_device(self.place))
            done(values.numel())
            return values if self.weight.is_buffer else check_finite(values, self.weight.name)

        return read


def targets(footprint: Footprint, plan: Plan, folder: Path | None) -> list[Target]:
    found, kept = [], footprint.provenance.kept(plan.formats)
    for unit in footprint.units:
        for weight in unit.weights:
            place = plan.places[weight.name]
            dtype = weight.stored_dtype(plan.dtype_of(unit, plan.split and place in IN_RAM))
            found.append(Target(weight, plan.formats.get(weight.name), dtype, place, folder, kept=weight.name in kept))
    return found


def _quantized(source: Tensor, target: Target, done: Callable[[int], None]) -> Tensor:
    matrix = source.mT if target.weight.transposed else source
    packed = Packed.made_by(target.empty, FORMATS[str(target.format)], matrix.shape)
    read = target.reader(matrix, done)
    if target.kept and isinstance(matrix, Deferred) and matrix.coding.spacing is not None:
        fill_keeping_codes(packed, read, matrix.coding.spacing.read)
    else:
        fill(packed, read, partial(target.encoder, packed) if target.fitted else None)
    return PackedTensor(packed, target.dtype, target.weight.transposed)


def _restored(source: Tensor, target: Target, done: Callable[[int], None], reading: Readings) -> Tensor | None:
    """A saved tensor that is wanted as it is. On the disk tier it stays in its file."""
    saved = source.coding.saved if isinstance(source, Deferred) else None
    if saved is None or saved.entry.format != (target.format or str(target.dtype).removeprefix("torch.")):
        return None
    if target.format and saved.entry.transposed != target.weight.transposed:
        return None
    if target.place == "disk" and source.numel():
        parts = saved.mapped()
    else:
        reading.append(saved.read_into(parts := [target.empty(part.shape, part.dtype) for part in saved.parts]))
    done(source.numel())
    return PackedTensor(saved.entry.packed(*parts), target.dtype, saved.entry.transposed) if target.format else parts[0]


def _plain(source: Tensor, target: Target, done: Callable[[int], None]) -> Tensor:
    ready = not isinstance(source, Deferred) and (str(source.device), source.dtype) == (target.place, target.dtype)
    if ready or isinstance(source, PackedTensor):
        done(source.numel())
        return source.to(torch_device(target.place), target.dtype)
    result = target.empty(source.shape, target.dtype)
    # Codes are unpacked a channel at a time.
    flipped = target.weight.transposed and isinstance(source, Deferred) and source.coding.prior
    view, read = result.mT if flipped else result, target.reader(source.mT if flipped else source, done)
    for box in boxes(view.shape):
        view[box] = read(box)
        if target.dtype == torch.float16 and not target.weight.is_buffer and view[box].isinf().any():
            raise CheckpointError(
                f"{target.weight.name} holds values too large for float16. Pass dtype='bfloat16' or 'float32'."
            )
    return result


def put(model: nn.Module, weight: Weight, tensor: Tensor) -> None:
    for owner, _, leaf in (name.rpartition(".") for name in weight.names):
        setattr(model.get_submodule(owner), leaf, tensor)


def _convert(model: nn.Module, target: Target, done: Callable[[int], None], reading: Readings) -> None:
    weight = target.weight
    old = (model.get_buffer if weight.is_buffer else model.get_parameter)(weight.name)
    if (new := _restored(old, target, done, reading)) is None:
        convert = _quantized if target.format and not isinstance(old, PackedTensor) else _plain
        new = convert(old.detach(), target, done)
    if not weight.is_buffer:
        new = nn.Parameter(new, requires_grad=old.requires_grad and not isinstance(new, PackedTensor))
    new._is_hf_initialized = True  # type: ignore[attr-defined]  # else transformers may draw it afresh
    put(model, weight, new)


def stream(model: nn.Module, wanted: list[Target], plan: Plan, done: Callable[[int], None], watchful: bool) -> None:
    """`done` hears how many weights each step has read.

    `watchful`: whether to stop once a device can no longer hold the rest. A process that fills RAM is killed unwarned.
    """
    placed, needed = Counter[str](), {use.device: use.weights + use.kv_cache for use in plan.devices}
    due, reading = Counter[str](), Readings()
    for target in wanted:
        place, size = target.place, target.weight.nbytes(target.format, target.dtype)
        if watchful and placed[place] + size > due[place]:
            due[place] = placed[place] + needed[place] // WATCHES
            if (free := free_memory(place)) is not None and free < needed[place] - placed[place]:
                raise MemoryTakenError(place, placed[place] + free)
        try:
            waiting = len(reading)
            _convert(model, target, done, reading)
            if len(reading) == waiting:  # a saved tensor leaves no scratch
                release_freed_memory()
            while len(reading) > (0 if target is wanted[-1] else READ_AHEAD):
                reading.popleft()()
        except (torch.OutOfMemoryError, MemoryError, OSError) as error:
            if isinstance(error, OSError) and error.errno != errno.ENOMEM:
                raise
            raise MemoryTakenError(place, placed[place]) from error
        placed[place] += size
