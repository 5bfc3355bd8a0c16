"""Making a model whose tensors lie on several devices run as one: activations go to the weights."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lowvram.bound import Bound
from lowvram.generation.cache import recording, resident_device, settings_of
from lowvram.generation.lazy import Lazy
from lowvram.planning.footprint import Footprint, Kind, Unit
from lowvram.planning.memory import IN_RAM, streamable
from lowvram.planning.plan import Plan
from lowvram.transfers import Upload, send, uploading
from lowvram.weights.tensor import PackedTensor

STREAM_FROM_ROWS = 32  # for each weight: about where copying it to a card takes less time than the CPU's arithmetic


def torch_device(place: str) -> torch.device:
    return torch.device("cpu" if place == "disk" else place)


def moved(value: Any, device: torch.device, old: torch.dtype | None = None, new: torch.dtype | None = None) -> Any:
    """Caches, and masks that are made where they are read, stay as they are."""
    if isinstance(value, Tensor) and not isinstance(value, Lazy):
        return send(value, device).to(new) if value.dtype == old != new else send(value, device)
    if type(value) in (tuple, list):
        return type(value)(moved(item, device, old, new) for item in value)
    if type(value) is dict:  # layers write to a dict of shared keys and values, so that must stay the same object
        return {key: item if "shared" in str(key) else moved(item, device, old, new) for key, item in value.items()}
    return value


def _copied_to(module: nn.Module, upload: Upload, old: torch.dtype, new: torch.dtype) -> nn.Module:
    """A stand-in whose tensors are on a card. They are freed with it."""

    def lifted(tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        dtype = new if tensor.dtype == old else tensor.dtype
        if isinstance(tensor, PackedTensor):
            return PackedTensor(tensor.packed.map(lambda part: upload(part, part.dtype)), dtype, tensor.transposed)
        return upload(tensor.detach(), dtype)

    twin = copy.copy(module)
    if isinstance(vars(twin).get("forward"), Bound):
        del twin.forward
    twin._parameters = {name: lifted(tensor) for name, tensor in module._parameters.items()}  # type: ignore[misc]
    twin._buffers = {name: lifted(tensor) for name, tensor in module._buffers.items()}
    twin._modules = {name: child and _copied_to(child, upload, old, new) for name, child in module._modules.items()}
    return twin


@dataclass(frozen=True)
class Visit:
    """The forward pass of a module that lies elsewhere than its caller.

    Devices and types are read from the weights at each call, so that `model.to(...)` leaves nothing stale.
    """

    anchor: str  # one of the module's weights
    home: tuple[nn.Module, str]  # one of the first device's
    back: str  # where the result goes: "caller", "home", or "" to stay for the next layer
    caller_is_wide: bool  # whether it is called from a part that computes in float32 on the CPU
    stream_from: int | None  # the rows from which it is copied to the first device

    def __call__(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        anchor, home = module.get_parameter(self.anchor), getattr(*self.home)
        given = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        outer, forward = torch.float32 if self.caller_is_wide else home.dtype, type(module).forward
        if anchor.is_cpu and not home.is_cpu and self._is_long(given, (*args, *kwargs.values())):
            token = resident_device.set(anchor.device)
            try:
                with uploading(home.device) as upload:
                    twin = _copied_to(module, upload, anchor.dtype, outer)
                result = forward(twin, *moved(args, home.device), **moved(kwargs, home.device))
            finally:
                resident_device.reset(token)
            device, inner = home.device, outer
        else:
            device, inner = anchor.device, anchor.dtype
            result = forward(module, *moved(args, device, outer, inner), **moved(kwargs, device, outer, inner))
        return moved(result, {"caller": given.device, "home": home.device, "": device}[self.back], inner, outer)

    def _is_long(self, x: Tensor, arguments: tuple) -> bool:
        if self.stream_from is None or torch.is_grad_enabled() or recording.get():
            return False
        if x.shape[:-1].numel() < self.stream_from:
            return False
        caches = (argument for argument in arguments if hasattr(argument, "get_seq_length"))
        return x.shape[-2] > 1 and all(settings_of(cache) for cache in caches)  # only our cache can stay behind


def _anchor(unit: Unit, path: str) -> str | None:
    """The name, within the module at `path`, of a weight that has the activations' type."""
    usual = [w for w in unit.weights if not w.is_buffer and not w.fixed_dtype]
    names = (name for w in sorted(usual, key=lambda w: bool(w.overflows)) for name in w.names)
    return next((name.removeprefix(f"{path}.") for name in names if not path or name.startswith(f"{path}.")), None)


def _list_first(model: nn.Module, name: str) -> None:
    """transformers takes a model's device and type from its first parameter. Modules' order means nothing else."""
    module = model
    for part in name.split(".")[:-1]:
        if not isinstance(module, nn.ModuleList | nn.Sequential):
            module._modules = {part: module._modules[part]} | module._modules
        module = module.get_submodule(part)


def connect(model: nn.Module, footprint: Footprint, plan: Plan) -> None:
    first = plan.devices[0].device
    places = {unit: str(torch_device(plan.places[unit.weights[0].name])) for unit in footprint.units if unit.weights}
    if (first != "cuda:0" and (plan.split or torch.cuda.is_available())) or len(set(places.values())) > 1:
        # Without this, pipeline() would move the whole model to the first card.
        names = {unit.path or unit.weights[0].name.rpartition(".")[0]: place for unit, place in places.items()}
        model.hf_device_map = {"": first} | {name: place for name, place in names.items() if name and place != first}  # type: ignore[assignment]
    if len(set(places.values())) < 2:
        return
    anchors = (_anchor(unit, "") for unit, place in places.items() if place == first)
    if (home_name := next(filter(None, anchors), None)) is None:
        return
    _list_first(model, home_name)
    home = model.get_submodule(home_name.rpartition(".")[0]), home_name.rpartition(".")[2]

    def visit(path: str, unit: Unit, back: str, caller: str) -> None:
        if anchor := _anchor(unit, path):
            share = unit.weights[0].shape[0] / footprint.chosen_experts if unit.kind is Kind.EXPERTS else 1
            stream_from = int(STREAM_FROM_ROWS * share) if plan.streams and streamable(unit) else None
            wide = caller in IN_RAM and plan.precision != "none"
            module = model.get_submodule(path)
            module.forward = Bound(Visit(anchor, home, back, wide, stream_from), module)

    layers, before = [unit for unit in footprint.of_kind(Kind.LAYER) if unit in places], first
    for unit in layers:
        if not places[unit] == before == first:
            visit(unit.path, unit, "home" if unit is layers[-1] else "", first)
        before = places[unit]
    around = {"": first} | {unit.path: places[unit] for unit in places if unit.kind in (Kind.LAYER, Kind.TOWER)}
    owners = {name.rpartition(".")[0]: unit for unit in places for w in unit.weights for name in w.names}
    towers = {unit.path: unit for unit in footprint.of_kind(Kind.TOWER) if unit in places}
    for path, unit in sorted((owners | towers).items()):
        above = path.rpartition(".")[0] if path in towers else path
        while above not in around:
            above = above.rpartition(".")[0]
        if path and (places[unit] != around[above] or (unit.kind is Kind.EXPERTS and places[unit] == "cpu")):
            visit(path, unit, "caller", around[above])
            around[path] = places[unit]
