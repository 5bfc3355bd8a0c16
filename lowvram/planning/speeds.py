"""Estimates of a layout's speed, from the bytes that each token reads and the arithmetic of a prompt."""

from collections.abc import Mapping

from lowvram.planning.devices import Device
from lowvram.planning.footprint import Kind, Unit
from lowvram.planning.memory import IN_RAM, streamable
from lowvram.planning.search import Layout

CACHED_TOKENS, PROMPT_TOKENS = 256, 512  # what the two figures are for

GPU_BANDWIDTH_SHARE, GPU_FLOPS_SHARE = 0.75, 0.5  # of the figures on the box
UNTUNED_SLOWDOWN = 12  # plain torch unpacks every weight for every token
LINK_BANDWIDTH = 10e9  # PCIe 3.0 x16
LAYER_SECONDS = 0.8e-3  # of Python, for one layer in one pass
CPU_SLOWDOWN = {"int8": 1.5, "int6": 1.7, "int5": 1.3, "mxfp4": 1.3, "int4": 1.0}  # of arithmetic


def _used_share(layout: Layout, unit: Unit, tokens: int) -> float:
    """How much of a unit's weights some tokens read."""
    if unit.kind is Kind.EXPERTS:
        return 1 - (1 - min(1, layout.needs.footprint.chosen_experts / unit.weights[0].shape[0])) ** tokens
    return 0 if unit.kind is Kind.EMBEDDING else 1


def _seconds(layout: Layout, unit: Unit, device: Device, tokens: int) -> float:
    """The longer of reading the weights and multiplying by them."""
    storage, on_cpu = layout.needs.storage, device.name == "cpu"
    slowest = device.float32_flops if storage.dtype == "float32" or on_cpu else device.flops
    arithmetic = 0.0
    for weight in unit.weights:
        format = storage.formats.get(weight.name)
        rate = slowest * GPU_FLOPS_SHARE if not on_cpu else device.flops / CPU_SLOWDOWN[format] if format else slowest
        arithmetic += 2 * weight.count * _used_share(layout, unit, 1) * tokens / rate
    read = layout.needs.weights(unit, on_cpu) * _used_share(layout, unit, tokens)
    read *= UNTUNED_SLOWDOWN if storage.formats and not device.tuned else 1
    return max(arithmetic, read / (device.bandwidth * (1 if on_cpu else GPU_BANDWIDTH_SHARE)))


def estimate(layout: Layout, devices: Mapping[str, Device]) -> tuple[float, float]:
    """Tokens a second over the whole batch: in decoding, and in a prompt."""
    needs, job = layout.needs, layout.job
    short, chunk = job._replace(context=min(job.context, CACHED_TOKENS)), min(job.chunk, PROMPT_TOKENS * job.batch)
    step = prompt = 1e-4
    on_cards = 0.0  # which Python's launches overlap
    for unit, place in layout.places.items():
        device = devices["cpu" if place in IN_RAM else place]
        from_disk = needs.weights(unit, True) / devices[place].bandwidth if place == "disk" else 0.0
        seconds = _seconds(layout, unit, device, job.batch) + needs.cache(unit, short) / device.bandwidth
        seconds += from_disk * _used_share(layout, unit, job.batch)
        if place in IN_RAM:
            step += seconds * (unit.kind is not Kind.TOWER) + LAYER_SECONDS * (unit.kind is Kind.LAYER)
        else:
            on_cards += seconds * (unit.kind is not Kind.TOWER)
        rows = job.batch if unit.kind is Kind.HEAD else chunk
        if layout.streams and place in IN_RAM and streamable(unit):
            prompt += needs.weights(unit) / LINK_BANDWIDTH + _seconds(layout, unit, layout.cards[0], rows)
        else:
            prompt += _seconds(layout, unit, device, rows)
        prompt += from_disk * _used_share(layout, unit, rows) + LAYER_SECONDS * (unit.kind is Kind.LAYER)
    launches = sum(unit.kind is Kind.LAYER and place not in IN_RAM for unit, place in layout.places.items())
    return job.batch / (step + max(on_cards, launches * LAYER_SECONDS)), chunk / prompt
