"""How many bytes a model takes on a device: its weights, its cache, and the most that it works with at one time."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from lowvram.generation.attention_tiles import tiling
from lowvram.generation.cache import capacity_for
from lowvram.generation.store import head_bytes
from lowvram.planning.devices import MIB, Device
from lowvram.planning.footprint import Footprint, Kind, Unit
from lowvram.planning.precision import Storage
from lowvram.planning.sizes import Job
from lowvram.planning.tracing import Cached
from lowvram.transfers import STAGING_BYTES
from lowvram.weights.formats import FITTED
from lowvram.weights.packed import BLOCK, CPU_TILE, GPU_TILE, padded
from lowvram.weights.pages import heap_drift
from lowvram.weights.selection import Role

IN_RAM = ("cpu", "disk")

TILE_BYTES = 28  # for each weight of a tile that is being quantized, or unpacked by plain torch
UNPACKED_WEIGHTS = 2**25  # as in triton_kernels/matmul.py, which cannot be imported without Triton
SAMPLING_BYTES = 48  # for each logit: copies in float32, and the sort for top-p
TOKENIZER_BYTES = 640  # for each token of the vocabulary; `load` reads the tokenizer to find where a turn ends
# An allocator holds more than is in use, since freed blocks are seldom of the size that is asked for next.
WORKING_SLACK = 1.3
PROGRAM_BYTES, GRAPH_BYTES = MIB // 4, 48 * MIB  # for each layer; for CUDA graphs and their stream's cuBLAS workspace
MOST_REPLAYED_STATE, MOST_DRAFT_ROWS = 128 * MIB, 8
CUDA_SLACK, CUDA_SEGMENTS = 0.015, 64 * MIB  # for blocks that stay


@dataclass(frozen=True)
class Use:
    """A device's part in a plan. Sizes are in bytes."""

    device: str
    label: str
    layers: int  # decoder layers whose attention runs here
    budget: int
    weights: int
    kv_cache: int
    working: int  # with what the driver and libraries take
    tuned: bool = True

    @property
    def total(self) -> int:
        return self.weights + self.kv_cache + self.working


def streamable(unit: Unit) -> bool:
    """Whether it can be copied from RAM to a card for a long prompt. A recurrent state would have to follow it."""
    return unit.kind in (Kind.LAYER, Kind.EXPERTS, Kind.TOWER) and not unit.state


class Needs:
    """Of one model in one storage. Answers are kept, since a search asks the same many times."""

    def __init__(self, footprint: Footprint, storage: Storage, split: bool) -> None:
        """`split`: whether any GPU is used, so that what is in RAM has been offloaded."""
        self.footprint, self.storage, self.split = footprint, storage, split
        self._known: dict[tuple, int] = {}
        packed = [w for w in footprint.weights if w.name in storage.formats]
        matrices = [(w.shape[:-3:-1] if w.transposed else w.shape[-2:], w.role is Role.EXPERTS) for w in packed]
        self._largest = max((padded(n) * padded(k) for (n, k), _ in matrices), default=0)
        self._longest = max((padded(k) for (_, k), _ in matrices), default=0)
        self._widest = max((padded(k) * footprint.chosen_experts**routed for (_, k), routed in matrices), default=0)
        self._narrow = max((min(w.shape[-2:]) for w in footprint.weights if len(w.shape) == 2), default=0)  # the width
        coarse = [w for w in packed if storage.formats[w.name] in FITTED]
        self._statistics = sum(4 * w.count // w.shape[-1 if w.transposed else -2] for w in coarse)  # of calibration
        self._largest_plain = max((w.count for w in footprint.weights if w.name not in storage.formats), default=0)

    def weights(self, unit: Unit, in_ram: bool = False) -> int:
        if (key := (unit, in_ram)) not in self._known:
            dtype = self.storage.dtype_of(unit, in_ram and self.split)
            self._known[key] = sum(w.nbytes(self.storage.formats.get(w.name), dtype) for w in unit.weights)
        return self._known[key]

    def _store(self, heads: int, width: int, tokens: int, job: Job) -> int:
        dtype = getattr(torch, self.storage.cache_dtype)
        return job.batch * heads * head_bytes(tokens, width, dtype, self.storage.kv_cache == "int8")

    def cache(self, unit: Unit, job: Job, in_ram: bool = False) -> int:
        if (key := (unit.cached, unit.state, job.context, job.batch, in_ram)) not in self._known:
            int8, itemsize = (
                self.storage.kv_cache == "int8",
                self.storage.dtype_of(unit, in_ram and self.split).itemsize,
            )
            self._known[key] = unit.state.at(job.batch, 1, job.context, itemsize) + sum(
                self._store(*store, capacity_for(job.context, layer.window, int8), job)
                for layer in unit.cached
                for store in layer.stores
            )
        return self._known[key]

    def _cache_copies(self, layer: Cached, job: Job, queries: int, itemsize: int) -> int:
        """Growing or reordering holds one store twice, and a sliding layer holds a chunk beside its window."""
        tokens = min(job.context, (layer.window or job.context) + queries + BLOCK)
        stores = [self._store(*store, tokens, job) for store in layer.stores]
        values = job.batch * sum(heads * width for heads, width in layer.stores)
        sealing = 8 * values * (queries + BLOCK) * (self.storage.kv_cache == "int8")
        return (
            max(stores) + sum(stores) * bool(layer.window) + sealing + values * tokens * itemsize * (not layer.direct)
        )

    def _tile(self, device: Device) -> int:
        most = max(CPU_TILE if device.name == "cpu" else GPU_TILE, BLOCK * self._longest)
        return TILE_BYTES * min(most, self._largest)

    def loading(self, device: Device) -> int:
        return max(self._tile(device), 12 * min(self._largest_plain, 2**20))

    def running(self, device: Device, job: Job, streams: bool = False) -> int:
        """The peak of a pass over the last chunk of the context."""
        if (key := (device.name.partition(":")[0], device.tuned, job, streams)) not in self._known:
            self._known[key] = self._running(device, job, streams)
        return self._known[key]

    def _running(self, device: Device, job: Job, streams: bool) -> int:
        footprint, storage, kind = self.footprint, self.storage, device.name.partition(":")[0]
        dtype = storage.dtype_of(footprint.units[0], kind == "cpu" and self.split)
        queries = max(1, min(job.context, job.chunk // job.batch)) if footprint.chunked else job.context
        activations = max(peak.at(job.batch, queries, job.context, dtype.itemsize) for peak in footprint.peaks)
        copies = streams or storage.kv_cache == "int8" or getattr(torch, storage.cache_dtype) != dtype
        layers = {layer for unit in footprint.units for layer in unit.cached}
        masked = kind != "cpu" or job.batch > 1 or any(layer.window for layer in layers)
        attention = max(
            (
                tiling(
                    shape, job.batch, job.context if whole else queries, job.context, kind, copies, masked
                ).scratch_bytes
                for shape, whole in footprint.attentions
            ),
            default=0,
        )
        inputs = job.batch * queries * self._widest
        if not device.tuned:
            matmul = self._tile(device) + 8 * inputs
        elif kind == "cpu":  # rounded activations, and float32 copies of 16-bit ones
            matmul = inputs * (2 + 12 * (dtype != torch.float32))
        else:
            matmul = (min(UNPACKED_WEIGHTS, self._largest) + inputs) * dtype.itemsize
        moving = max((self._cache_copies(layer, job, queries, dtype.itemsize) for layer in layers), default=0)
        sampling = SAMPLING_BYTES * job.batch * footprint.vocabulary
        peak = max(activations + max(matmul, attention), sampling)
        drift = min(heap_drift(job.batch * queries * self._narrow) + 4 * MIB, 8 * peak) * (kind == "cpu")
        return int(WORKING_SLACK * peak) + moving + drift + self._replays(job, kind, dtype.itemsize)

    def _replays(self, job: Job, kind: str, itemsize: int) -> int:
        """The buffers of recorded steps, and what the programs themselves take."""
        footprint, rows = self.footprint, max(job.batch, MOST_DRAFT_ROWS)
        if not any(unit.cached or unit.state for unit in footprint.units):
            return 0
        step = max(peak.at(rows, 1, 1, itemsize) for peak in footprint.peaks)
        state = sum(unit.state.at(job.batch, 1, job.context, itemsize) for unit in footprint.units)
        programs = PROGRAM_BYTES * len(footprint.of_kind(Kind.LAYER)) * (kind == "cpu") + GRAPH_BYTES * (kind == "cuda")
        return 2 * step + programs + 4 * state * (state <= MOST_REPLAYED_STATE)  # before and after, and two to rehearse

    def slot(self, away: Iterable[Unit]) -> int:
        """Room on a card for the layer that runs and the next, which is on its way. Each goes with its experts."""
        sizes: dict[str, int] = {}
        moving = [unit for unit in away if streamable(unit)]
        for unit in moving:
            sizes[unit.layer or unit.path] = sizes.get(unit.layer or unit.path, 0) + self.weights(unit, in_ram=True)
        return sum(sorted(sizes.values())[-2:])

    def card_working(self, card: Device, job: Job, slot: int = 0) -> int:
        """Without the part that grows with what the card holds."""
        segments = CUDA_SEGMENTS * card.name.startswith("cuda")
        return card.reserve + segments + max(self.running(card, job, slot > 0) + slot, self.loading(card))

    @staticmethod
    def slack(card: Device) -> float:
        return CUDA_SLACK * card.name.startswith("cuda")

    def uses(
        self, places: Mapping[Unit, str], devices: Iterable[Device], job: Job, streams: bool, kernels: int = 0
    ) -> list[Use]:
        """For each of the devices that holds anything. The first is the one that long prompts are streamed to."""
        found: list[Use] = []
        away = [unit for unit, place in places.items() if place in IN_RAM]
        for device in devices:
            own = [unit for unit, place in places.items() if place == device.name]
            running = away if device.name == "cpu" else [] if device.name == "disk" else own
            if not own and not running:
                continue
            in_ram = device.name in IN_RAM
            weights, cache = sum(self.weights(u, in_ram) for u in own), sum(self.cache(u, job, in_ram) for u in running)
            if device.name == "cpu":
                working = self._ram_working(device, away, job, cache, streams, kernels)
            elif device.name == "disk":
                working = 0
            else:
                slot = self.slot(away) if streams and not found else 0
                working = self.card_working(device, job, slot) + int(self.slack(device) * (weights + cache))
            layers = sum(unit.kind is Kind.LAYER for unit in running)
            found.append(Use(device.name, device.label, layers, device.budget, weights, cache, working, device.tuned))
        return found

    def host(self, ram: Device) -> int:
        """The RAM that a load takes wherever the weights go."""
        tokenizer = TOKENIZER_BYTES * self.footprint.vocabulary // (1 if ram.reserve else 2)  # a first one leaves more
        return ram.reserve + tokenizer + 3 * self._statistics

    def _ram_working(self, ram: Device, away: list[Unit], job: Job, cache: int, streams: bool, kernels: int) -> int:
        fixed = self.host(ram)
        if all(unit.kind is Kind.EMBEDDING for unit in away):
            rows = job.chunk if self.footprint.chunked else job.batch * job.context
            return fixed + self.loading(ram) + 16 * rows * max(unit.weights[0].shape[-1] for unit in away)
        staging = 2 * min(STAGING_BYTES, self.slot(away)) * streams
        return fixed + kernels * ram.tuned + staging + max(self.running(ram, job), self.loading(ram) - cache)
