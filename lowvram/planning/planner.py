"""From a footprint, hardware and a recipe to a plan with its advice. It is pure."""

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

from lowvram.errors import OptionError
from lowvram.planning import speeds
from lowvram.planning.copies import copies_advice
from lowvram.planning.devices import Hardware, size_text
from lowvram.planning.footprint import Footprint, Kind
from lowvram.planning.options import Options
from lowvram.planning.packing import first_true
from lowvram.planning.plan import Plan
from lowvram.planning.precision import Storage, matches
from lowvram.planning.recipes import Recipe, read_recipe
from lowvram.planning.report import rate_text
from lowvram.planning.search import Layout, Search
from lowvram.weights.selection import Role

MOST_CONTEXT, MOST_BATCH = 2**24, 2**20  # where the search for the largest stops
USEFUL_CONTEXT = 64  # less is not worth suggesting


def make_plan(name: str, footprint: Footprint, hardware: Hardware, recipe: Recipe, options: Options) -> Plan:
    if footprint.positions and (options.context or 0) > footprint.positions:
        raise OptionError(
            f"context is {options.context:,}, but {name} has positions for only {footprint.positions:,} tokens."
        )
    search = Search(footprint, hardware, recipe, options)
    found = search.best()
    layout = found or search.nearest()
    storage, job, uses = layout.needs.storage, layout.job, search.uses(layout)
    max_context = search.largest(layout, "context", max(job.context, footprint.longest_context or MOST_CONTEXT))
    max_batch = search.largest(layout, "batch", max(job.batch, MOST_BATCH))
    decode, prefill = speeds.estimate(layout, hardware.by_name)

    warnings = [*hardware.warnings, *_risks(search, layout)]
    if found:
        warnings += _offloading(search, layout, decode)
    advice = [] if found else [*_remedies(search, uses[-1 - (uses[-1].device == "disk")].total - hardware.ram.budget)]
    if (layout.away or not found) and min(job.context, USEFUL_CONTEXT) <= max(
        max_context, USEFUL_CONTEXT * bool(max_batch)
    ):
        advice.append(_cache_overflow(layout, sum(use.kv_cache for use in uses), max_context, max_batch))
    packed = [weight for weight in footprint.weights if weight.name in storage.formats]
    layers = [weight for weight in packed if weight.role in (Role.MATRIX, Role.EXPERTS)]
    layer_bytes = sum(weight.nbytes(storage.formats[weight.name], storage.torch_dtype) for weight in layers)
    return Plan(
        **{field.name: getattr(storage, field.name) for field in fields(Storage)},
        model=name,
        fits=found is not None,
        parameters=footprint.parameters,
        quantized_share=round(sum(weight.count for weight in packed) / max(1, footprint.parameters), 4),
        bits_per_weight=round(8 * layer_bytes / max(1, sum(weight.count for weight in layers)), 3),
        **job._asdict(),
        streams=layout.streams,
        max_context=max_context,
        max_batch=max_batch,
        decode_tokens_per_second=float(f"{decode:.3g}"),
        prefill_tokens_per_second=float(f"{prefill:.3g}"),
        devices=tuple(uses),
        advice=(
            *advice,
            *warnings,
            *_explanations(search, layout),
            *(copies_advice(search, layout) if found else ()),
            *hardware.notes,
        ),
        warnings=tuple(warnings),
        places={weight.name: place for unit, place in layout.places.items() for weight in unit.weights},
    )


def _risks(search: Search, layout: Layout) -> Iterator[str]:
    footprint, storage, hardware = search.footprint, layout.needs.storage, search.hardware
    if storage.dtype == "float16" and footprint.overflow:
        yield f"float16 was asked for, but is not safe here. {footprint.overflow.reason}"
    if storage.dtype == "bfloat16" and (old := [c.name for c in layout.cards if c.capability and not c.has_bfloat16]):
        yield f"bfloat16 was asked for, but {', '.join(old)} only emulates it, more slowly than float32."
    if footprint.longest_context and layout.job.context > footprint.longest_context:
        yield f"The context of {layout.job.context:,} is past the model's own {footprint.longest_context:,}."
    yield from footprint.provenance.risks(storage.formats)
    host = layout.needs.host(hardware.ram)
    if "cpu" not in layout.places.values() and hardware.ram.budget < host:
        yield f"Loading takes about {size_text(host)} of RAM, and there is only {size_text(hardware.ram.budget)}."
    for pattern, _ in search.recipe.tensors:
        if not any(matches(pattern, weight) for weight in footprint.weights if weight.role is not Role.OTHER):
            yield f"The recipe's pattern {pattern!r} matches no tensor that can be quantized."
    if layout.away or search.step_of(layout)[0] != search.recipe.ladder[0]:
        for device in (*hardware.gpus, hardware.ram):
            if device.held > device.budget // 20:
                yield (
                    f"This process already holds {size_text(device.held)} on {device.name}. If that is a model that is "
                    "no longer needed, delete it first for a better plan."
                )


def _on_disk(layout: Layout) -> int:
    return sum(layout.needs.weights(unit, True) for unit, place in layout.places.items() if place == "disk")


def _offloading(search: Search, layout: Layout, decode: float) -> Iterator[str]:
    speed = f"Decoding is estimated at {rate_text(decode)} tokens a second."
    if search.hardware.gpus and not layout.cards:
        yield f"No card has room for the model's working memory, so it runs on the CPU. {speed}"
    parts = []
    for kind, noun in (
        (Kind.LAYER, "layers"),
        (Kind.EXPERTS, "layers' experts"),
        (Kind.TOWER, "encoder or tower blocks"),
    ):
        if count := sum(unit.kind is kind for unit in layout.away):
            parts.append(f"{count} of {len(search.footprint.of_kind(kind))} {noun}")
    parts += ["the output head" for unit in layout.away if unit.kind is Kind.HEAD]
    if parts:
        prompts = ", and are copied to the card for a long prompt" if layout.streams else ""
        yield f"The GPUs cannot hold it all: {' and '.join(parts)} compute on the CPU{prompts}. {speed}"
    if on_disk := _on_disk(layout):
        disk = search.hardware.by_name["disk"]
        yield (
            f"RAM cannot hold it all: {size_text(on_disk)} of weights are read from {disk.label} as they are needed. "
            f"{speed} That is for a disk that reads {disk.bandwidth / 1e9:.1f} GB/s, and no spare RAM to cache it."
        )


def _cache_overflow(layout: Layout, cache: int, max_context: int, max_batch: int) -> str:
    job, holder = layout.job, "the GPUs" if layout.cards else "RAM"
    choices = [f"a batch of {max_batch:,} at this context"] * bool(max_batch)
    choices += [f"a context of {max_context:,} at this batch"] * bool(max_context)
    return (
        f"The KV cache is what overflows {holder}: {size_text(cache)} for a batch of {job.batch:,} at {job.context:,} "
        f"tokens. There is room for {', or '.join(choices)}."
    )


def _explanations(search: Search, layout: Layout) -> Iterator[str]:
    footprint, storage = search.footprint, layout.needs.storage
    yield from footprint.provenance.explanations(storage.formats)
    if storage.dtype == "float32" and layout.cards and not search.options.dtype:
        if footprint.overflow:
            yield f"Activations are float32, since not every card has bfloat16. {footprint.overflow.reason}"
        elif slow := [card.label or card.name for card in layout.cards if card.slow_float16]:
            yield f"Activations are float32, since the {slow[0]} has no bfloat16, and its float16 is slow."
    if layout.cards and any(layout.places[unit] == "cpu" for unit in footprint.of_kind(Kind.EMBEDDING)):
        yield "Embeddings stay in RAM. That costs no speed, since a token reads one row of them."
    if unused := [gpu.name for gpu in search.hardware.gpus if layout.cards and gpu not in layout.cards]:
        why = "there is no room for a layer" if layout.away else "more cards add room, and no speed"
        yield f"{', '.join(unused)} {'is' if len(unused) == 1 else 'are'} not used: {why}."
    if footprint.untraced:
        yield f"Running memory comes from a formula, since the model cannot be traced: {footprint.untraced}."


def _remedies(search: Search, shortfall: int) -> Iterator[str]:
    """Each change is tried, and named only if it is enough by itself."""
    options, job = search.options, search.job

    def fits(recipe: Recipe | None = None, **changes: Any) -> bool:
        return search.changed(None, recipe, **changes).best() is not None

    changes = []
    if batch := first_true(1, job.batch - 1, lambda batch: not fits(batch=batch)) - 1:
        changes.append(f"batch={batch}")
    if (context := first_true(1, job.context - 1, lambda context: not fits(context=context)) - 1) >= USEFUL_CONTEXT:
        changes.append(f"context={context}")
    if fits(kv_cache="int8"):
        changes.append("kv_cache='int8'")
    if options.dtype and fits(dtype=None):
        changes.append("dtype='auto'")
    if precision := next((precision for precision in ("int8", "int4") if fits(precision=precision)), None):
        changes.append(f"precision='{precision}'")
    elif fits(smallest := read_recipe("smallest"), precision=None, kv_cache="int8"):
        overruled = [f" and {name}='auto'" for name in ("precision", "kv_cache") if getattr(options, name)]
        changes.append("recipe='smallest'" + "".join(overruled))
    elif (
        not changes
        and (
            context := first_true(
                1, job.context, lambda c: not fits(smallest, precision=None, kv_cache=None, batch=1, context=c)
            )
            - 1
        )
        >= USEFUL_CONTEXT
    ):
        changes.append(f"recipe='smallest' with batch=1 and context={context}")
    roomy = replace(search.hardware, disk=replace(search.hardware.ram, name="disk", budget=2**60))
    with_room = search.changed(roomy).best()
    if with_room and not search.hardware.disk:
        changes.append("an offload_folder, which is slow")
    yield f"The model does not fit: it is {size_text(max(1, shortfall))} short, which more RAM would make up."
    if with_room and (disk := search.hardware.disk):
        needed = size_text(_on_disk(with_room))
        yield f"It would need {needed} of disk in {disk.label}, where {size_text(disk.budget)} is free."
    if changes:
        yield f"It would fit with any one of these: {'; '.join(changes)}."
