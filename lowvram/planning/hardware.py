"""Finding out what this machine has, or reading a description of another."""

import platform
import shutil
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakSet

import psutil
import torch

from lowvram.diagnosis import unusable_gpu, wheel_advice
from lowvram.errors import OptionError, SetUpError, first_line
from lowvram.launch import local_place, ram_share, sees_own_cards
from lowvram.limits import memory_headroom
from lowvram.planning.cards import Card, find_card, nearest_card, parse_gpus
from lowvram.planning.cpu_rates import CpuRates, cpu_label, known_rates
from lowvram.planning.devices import GIB, MIB, Device, Hardware, size_text
from lowvram.planning.options import Options, one_of, parse_size
from lowvram.weights.backends import forced_backend
from lowvram.weights.card_check import verdict

CUDA_RESERVE = int(0.4 * GIB)  # a card's context, loaded kernels and cuBLAS's workspace
WINDOWS_RESERVE = GIB  # Windows and WSL move what overflows a card to RAM without a word, and run ten times slower
CUDA_HOST_RESERVE = GIB  # the RAM of CUDA's libraries and Triton
KERNELS_RESERVE = 55 * MIB  # LLVM's library, which loads the CPU kernels
FIRST_USE_RESERVE = 24 * MIB  # torch's code and buffers, which come into memory as a first model runs
THREAD_RESERVE = MIB // 4  # the kernels' stack

DISK_BANDWIDTH = 1.5e9

_loaded: WeakSet[Any] = WeakSet()
_first_use = threading.Event()


def note_loaded(model: Any) -> None:
    """So that a later plan knows what this process holds."""
    _loaded.add(model)
    _first_use.set()


def _from_card(card: Card, index: int) -> Device:
    return Device(
        f"cuda:{index}", card.memory, card.name, CUDA_RESERVE, card.capability, card.float16_flops < card.float32_flops,
        bandwidth=card.bandwidth, flops=max(card.float16_flops, card.float32_flops), float32_flops=card.float32_flops,
    )  # fmt: skip


def _ram(budget: int, with_cuda: bool, spare: int = 0) -> Device:
    first_use = FIRST_USE_RESERVE + THREAD_RESERVE * torch.get_num_threads()
    reserve = first_use * (not _first_use.is_set()) + CUDA_HOST_RESERVE * with_cuda + spare
    device = Device("cpu", budget, cpu_label(), reserve, tuned=forced_backend() != "torch")
    return replace(device, **known_rates()._asdict())


def _free_ram() -> int:
    headroom = memory_headroom()
    return min(psutil.virtual_memory().available, 2**62 if headroom is None else headroom)


def free_memory(name: str) -> int | None:
    """What this process can still take. None where torch cannot tell."""
    if name.startswith("cuda:"):
        return torch.cuda.mem_get_info(name)[0] + torch.cuda.memory_reserved(name) - torch.cuda.memory_allocated(name)
    return _free_ram() if name == "cpu" else None


def _real_card(index: int, sharers: int) -> Device:
    facts, checked, name = torch.cuda.get_device_properties(index), verdict(index), f"cuda:{index}"
    capability = 10 * facts.major + facts.minor
    card = find_card(facts.name, facts.total_memory) or nearest_card(capability, facts.total_memory / GIB)
    spills = sys.platform == "win32" or "microsoft" in platform.release().lower()
    budget = min(free_memory(name) or 0, facts.total_memory // sharers - torch.cuda.memory_allocated(index))
    return replace(
        _from_card(card, index), budget=max(0, budget), label=facts.name, capability=capability,
        reserve=WINDOWS_RESERVE if spills else CUDA_RESERVE, slow_float16=checked.slow_float16,
        tuned=not checked.kernel_problem and forced_backend() != "torch", held=torch.cuda.memory_allocated(index),
    )  # fmt: skip


def device_here(name: str, tuned: bool, cpu: CpuRates) -> Device:
    """The rates of one of a plan's devices."""
    if name.startswith("cuda:"):
        return replace(_real_card(int(name.removeprefix("cuda:")), 1), tuned=tuned)
    device = Device(name, 0, tuned=tuned)
    return replace(device, **{"cpu": cpu._asdict(), "disk": {"bandwidth": DISK_BANDWIDTH}}.get(name, {}))


def _other_device(name: str, budget: int, known: list[str]) -> Device:
    try:
        if name.startswith("cuda") or torch.device(name).type in ("cpu", "meta"):
            raise RuntimeError("it is not here")
        place = torch.empty(1, device=name).device
    except Exception as error:  # each kind of device that torch lacks raises its own
        cause = first_line(error)[:80].rstrip(".")
        raise OptionError(f"max_memory names {name} ({cause}). There is {', '.join([*known, 'cpu'])}.") from error
    return Device(str(place), budget, tuned=False)


def _disk(folder: Path | None) -> Device | None:
    if folder is None:
        return None
    try:
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    except OSError as error:
        raise OptionError(f"offload_folder {folder} cannot be used: {error.strerror}.") from error
    if not existing.is_dir():
        raise OptionError(f"offload_folder is {folder}, but {existing} is a file.")
    return Device(
        "disk", shutil.disk_usage(existing).free // local_place().processes, str(folder), bandwidth=DISK_BANDWIDTH
    )


def _limited(hardware: Hardware, limits: Mapping[str, int] | None) -> Hardware:
    def limit(device: Device) -> Device:
        return replace(device, budget=min(device.budget, (limits or {}).get(device.name, device.budget)))

    gpus = tuple(limit(gpu) for gpu in hardware.gpus if limits is None or gpu.name in limits)
    return replace(hardware, gpus=gpus, ram=limit(hardware.ram), disk=hardware.disk and limit(hardware.disk))


def _own_cards(cards: list[str], limits: Mapping[str, int] | None) -> tuple[Sequence[str], int]:
    """Under a launcher: this process's cards among those that `limits` allows, and how many processes share them."""
    allowed, place = [name for name in cards if limits is None or name in limits], local_place()
    own, sharers = place.cards(cards)
    if sharers > 1 and sees_own_cards():
        return allowed, 1
    return (kept, sharers) if (kept := [name for name in own if name in allowed]) else place.cards(allowed)


def detect(options: Options, to_be_freed: Iterable[torch.Tensor] = ()) -> Hardware:
    limits, freed = options.max_memory, Counter[str]()
    for tensor in to_be_freed:
        freed[str(tensor.device)] += tensor.nbytes
    wants_cards = forced_backend() != "cpu" and (limits is None or any(name.startswith("cuda") for name in limits))
    if wants_cards and (problem := unusable_gpu()):
        raise SetUpError(f"{problem} To run on the CPU instead, pass max_memory={{'cpu': ...}} (--max-memory cpu=...).")
    cards = [f"cuda:{index}" for index in range(torch.cuda.device_count() if wants_cards else 0)]
    gpus, warnings, (own, sharers), (rank, processes) = [], [], _own_cards(cards, limits), local_place()
    for index, name in enumerate(cards):
        if name not in own:
            continue
        if problem := verdict(index).card_problem:
            major, minor = torch.cuda.get_device_capability(index)
            remedy = wheel_advice(10 * major + minor) or "`lowvram doctor` may tell why."
            warnings.append(f"{name} is left out, since it failed its check: {problem}. {remedy}")
        else:
            gpus.append(_real_card(index, sharers))
    if warnings and not gpus:
        raise SetUpError(f"{' '.join(warnings)} To run on the CPU instead, pass max_memory={{'cpu': ...}}.")
    held = sum(use.weights for model in _loaded for use in _uses(model) if use.device == "cpu")
    devices = *gpus, replace(_ram(ram_share(_free_ram()), bool(gpus), options.spare_ram), held=held)
    *gpus, ram = (replace(d, budget=d.budget + freed[d.name], held=max(0, d.held - freed[d.name])) for d in devices)
    kernels = KERNELS_RESERVE * ("lowvram.cpu_kernels.compiled" not in sys.modules)
    notes = (f"This is process {rank} of a launcher's {processes} here, and has its share of the cards and the RAM.",)
    disk = _disk(options.offload_folder)
    found = _limited(Hardware(tuple(gpus), ram, disk, kernels, notes * (processes > 1), tuple(warnings)), limits)
    others = [
        _other_device(name, size, cards) for name, size in (limits or {}).items() if name not in (*cards, "cpu", "disk")
    ]
    return replace(found, gpus=(*found.gpus, *others))


def _uses(model: Any) -> Any:
    return getattr(getattr(model, "lowvram_plan", None), "devices", ())


def describe(description: object, options: Options) -> Hardware:
    """From names of cards, or from {"gpus": ..., "ram": ...}. What is left out is as on this machine."""
    if isinstance(description, Hardware):
        return _limited(description, options.max_memory)
    fields = {"gpus": description} if isinstance(description, str) else description or {}
    if not isinstance(fields, Mapping):
        raise OptionError(
            f"hardware is {description!r}. Write it as '4xA10G', or {{'gpus': '4xA10G', 'ram': '64GiB'}}."
        )
    given = {
        one_of("a key of hardware", key, ("gpus", "ram")): value for key, value in fields.items() if value is not None
    }
    ram = parse_size("ram", given["ram"]) if "ram" in given else _free_ram()
    if "gpus" not in given:
        here = detect(options)
        budget = min(ram, (options.max_memory or {}).get("cpu", ram))
        return replace(here, ram=replace(here.ram, budget=budget)) if given else here
    cards, notes = parse_gpus(str(given["gpus"]))
    gpus = tuple(_from_card(card, index) for index, card in enumerate(cards))
    if unknown := set(options.max_memory or ()) - {"cpu", "disk", *(gpu.name for gpu in gpus)}:
        raise OptionError(f"max_memory names {', '.join(sorted(unknown))}, which gpus={given['gpus']!r} does not have.")
    if "ram" not in given:
        notes += (f"RAM was taken to be what is free here, {size_text(ram)}; --ram gives another size.",)
    hardware = Hardware(
        gpus, _ram(ram, bool(gpus), options.spare_ram), _disk(options.offload_folder), KERNELS_RESERVE, notes
    )
    return _limited(hardware, options.max_memory)
