"""Estimates of a layout's speed, from the bytes that each token reads and the arithmetic of a prompt."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

from lowvram.planning.devices import Device
from lowvram.planning.footprint import Kind, Unit
from lowvram.planning.memory import IN_RAM, MOST_DRAFT_ROWS, Needs, streamable
from lowvram.planning.search import Layout
from lowvram.planning.sizes import Job
from lowvram.weights.constants import MOST_UNQUANTIZED_ROWS

CACHED_TOKENS, PROMPT_TOKENS = 256, 512  # what the two figures are for

GPU_BANDWIDTH_SHARE, GPU_FLOPS_SHARE = 0.75, 0.5  # of the figures on the box
UNTUNED_SLOWDOWN = 12  # plain torch unpacks every weight for every token
LINK_BANDWIDTH = 10e9  # PCIe 3.0 x16
EAGER_LAYER_SECONDS = 0.8e-3  # of Python, for one layer in one pass
REPLAYED_LAYER_SECONDS, STEP_SECONDS = 40e-6, 0.7e-3  # of a layer's small kernels; of `generate`'s own loop
TABLE_LAYER_SECONDS, NARROW_LAYER_SECONDS = 13e-6, 200e-6  # of those on the CPU; in 16 bits, which torch runs
RUN_SECONDS = 0.15  # that a stream may pause for
COLD_SLOWDOWN = 1.5  # of a layer's, where the weights pass through the CPU's caches and push Python out
CPU_SLOWDOWN = {"int8": 1.75, "int6": 1.1, "int5": 1.02, "mxfp4": 1.05, "int4": 1.0}  # of arithmetic
FEW_ROWS, FEW_ROWS_SLOWDOWN = 20, 1.25  # below which the CPU kernels unpack the weights for every eight rows
OPERATIONS_PER_RESULT = 1100  # in a prompt on the CPU: the time of attention and all else, for each value of a product


def _used_share(needs: Needs, unit: Unit, tokens: int) -> float:
    """How much of a unit's weights some tokens read."""
    if unit.kind is Kind.EXPERTS:
        return 1 - (1 - min(1, needs.footprint.chosen_experts / unit.weights[0].shape[0])) ** tokens
    return 0 if unit.kind is Kind.EMBEDDING else 1


def _seconds(needs: Needs, unit: Unit, device: Device, tokens: int) -> float:
    """Reading the weights and multiplying by them, which overlap, though not wholly where they take equally long."""
    storage, on_cpu = needs.storage, device.name == "cpu"
    dtype = str(storage.dtype_of(unit, on_cpu and needs.split)).removeprefix("torch.")
    if on_cpu:  # our kernel for a few rows widens the weights
        slowest = getattr(device, f"{dtype if tokens > MOST_UNQUANTIZED_ROWS else 'float32'}_flops")
    else:
        slowest = device.float32_flops if dtype == "float32" else device.flops
    arithmetic = 0.0
    for weight in unit.weights:
        format = storage.formats.get(weight.name)
        rate = slowest * GPU_FLOPS_SHARE if not on_cpu else device.flops / CPU_SLOWDOWN[format] if format else slowest
        products = weight.count * _used_share(needs, unit, 1) * tokens
        arithmetic += 2 * products / rate * (FEW_ROWS_SLOWDOWN if on_cpu and tokens < FEW_ROWS else 1)
        if on_cpu and tokens >= FEW_ROWS and len(weight.shape) > 1:
            arithmetic += (
                OPERATIONS_PER_RESULT * products / weight.shape[-2 if weight.transposed else -1] / device.flops
            )
    read = needs.weights(unit, on_cpu) * _used_share(needs, unit, tokens)
    read *= UNTUNED_SLOWDOWN if storage.formats and not device.tuned else 1
    return (arithmetic**3 + (read / (device.bandwidth * (1 if on_cpu else GPU_BANDWIDTH_SHARE))) ** 3) ** (1 / 3)


def _from_disk(needs: Needs, unit: Unit, device: Device, tokens: int) -> float:
    return needs.weights(unit, True) * _used_share(needs, unit, tokens) / device.bandwidth * (device.name == "disk")


def _overhead(unit: Unit, place: str, seconds: float) -> float:
    return seconds * (unit.kind in (Kind.LAYER, Kind.EXPERTS)) * (COLD_SLOWDOWN if place in IN_RAM else 1)


def _step(needs: Needs, places: Mapping[Unit, str], devices: Mapping[str, Device], rows: int, cached: int) -> float:
    """Seconds for one more token in each of some sequences."""
    replayed = needs.split or all(device.tuned for device in devices.values())
    seconds = STEP_SECONDS
    for unit, place in (pair for pair in places.items() if pair[0].kind is not Kind.TOWER):
        device = devices["cpu" if place in IN_RAM else place]
        seconds += _seconds(needs, unit, device, rows) + _from_disk(needs, unit, devices[place], rows)
        seconds += needs.cache(unit, Job(cached, rows, rows)) / device.bandwidth
        narrow = not needs.split and needs.storage.dtype != "float32" and place in IN_RAM
        layer = NARROW_LAYER_SECONDS if narrow else TABLE_LAYER_SECONDS if place in IN_RAM else REPLAYED_LAYER_SECONDS
        seconds += _overhead(unit, place, layer if replayed else EAGER_LAYER_SECONDS)
    return seconds


def bytes_read(needs: Needs, places: Mapping[Unit, str], rows: int, cached: int) -> dict[str, float]:
    """In a decoding step, by the device that reads them."""
    read = defaultdict[str, float](float)
    for unit, place in (pair for pair in places.items() if pair[0].kind is not Kind.TOWER):
        weights = needs.weights(unit, place in IN_RAM) * _used_share(needs, unit, rows)
        read["cpu" if place in IN_RAM else place] += weights + needs.cache(unit, Job(cached, rows, rows))
    return read


def estimate(layout: Layout, devices: Mapping[str, Device]) -> tuple[float, float]:
    """Tokens a second over the whole batch: in decoding, and in a prompt."""
    needs, job = layout.needs, layout.job
    prompt, chunk = STEP_SECONDS, min(job.chunk, PROMPT_TOKENS * job.batch)
    for unit, place in layout.places.items():
        rows = job.batch if unit.kind is Kind.HEAD else chunk
        if layout.streams and place in IN_RAM and streamable(unit):
            prompt += needs.weights(unit) / LINK_BANDWIDTH + _seconds(needs, unit, layout.cards[0], rows)
        else:
            prompt += _seconds(needs, unit, devices["cpu" if place in IN_RAM else place], rows)
        prompt += _from_disk(needs, unit, devices[place], rows) + _overhead(unit, place, EAGER_LAYER_SECONDS)
    return job.batch / _step(needs, layout.places, devices, job.batch, min(job.context, CACHED_TOKENS)), chunk / prompt


Line = tuple[float, float]  # a step's seconds with an empty cache, and for each token in it


def _line(needs: Needs, places: Mapping[Unit, str], devices: Mapping[str, Device], rows: int) -> Line:
    short, long = (_step(needs, places, devices, rows, cached) for cached in (1, 4097))
    return short, (long - short) / 4096


def _in_a_run(usual: Line, tokens: int) -> int:
    return min(MOST_DRAFT_ROWS, int(RUN_SECONDS / (usual[0] + usual[1] * tokens)))


def runs(needs: Needs, places: Mapping[Unit, str], devices: Mapping[str, Device]) -> Callable[[int], int]:
    """For a length of text: how many greedy steps may follow each other before `generate` gets their tokens."""
    return partial(_in_a_run, _line(needs, places, devices, 1))


def _relative(usual: Line, drafted: Line, tokens: int) -> float:
    return (drafted[0] + drafted[1] * tokens) / (usual[0] + usual[1] * tokens)


def drafts(
    needs: Needs, places: Mapping[Unit, str], devices: Mapping[str, Device]
) -> dict[int, Callable[[int], float]]:
    """By the tokens of a step that checks a draft: for a length of text, its time in steps of one token."""
    line = partial(_line, needs, places, devices)
    sizes = [MOST_DRAFT_ROWS] if line(MOST_DRAFT_ROWS)[0] < 1.2 * line(4)[0] else [4, MOST_DRAFT_ROWS]
    return {rows: partial(_relative, line(1), line(rows)) for rows in sizes}
