"""`load`, `quantize`, `plan`, `advise` and `register`: the steps of each, in order."""

import contextlib
import gc
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from lowvram.errors import DoesNotFitError, LowVramError, OptionError, warn
from lowvram.loading import text_files
from lowvram.loading.merging import check_merges
from lowvram.loading.passes import Passes
from lowvram.loading.source import HubOptions, Source, find_source, read_json
from lowvram.loading.streaming import MemoryTakenError, check_finite
from lowvram.opening import opened
from lowvram.planning.advice import Advice, make_advice
from lowvram.planning.devices import Hardware, size_text
from lowvram.planning.footprint import Footprint, measure
from lowvram.planning.hardware import describe, detect
from lowvram.planning.options import Options, parse_options
from lowvram.planning.plan import Plan
from lowvram.planning.planner import make_plan
from lowvram.planning.recipes import read_recipe
from lowvram.planning.tensors import list_weights
from lowvram.quality.calibration import cache_file, prepare
from lowvram.quality.texts import calibration_passages
from lowvram.saved import registration
from lowvram.survey import Survey, check_plan, survey
from lowvram.weights.pages import release_freed_memory
from lowvram.weights.tensor import PackedTensor

PathLike = str | os.PathLike[str]
Text = PathLike | list[str] | bool | None


def plan(model_id: PathLike, hardware: str | dict[str, Any] | Hardware | None = None, **options: Any) -> Plan:
    """What `load` would do with these options, here or on described hardware. It reads only the model's config."""
    found = survey(model_id, options)
    return found.plan(describe(hardware, found.options))


def advise(model_id: PathLike, hardware: str | dict[str, Any] | Hardware | None = None, **options: Any) -> Advice:
    """Which of float32, bfloat16, float16, int8 and int4 to use, and why. The arguments are those of `plan`."""
    found = survey(model_id, options)
    machine = describe(hardware, found.options)
    extra = (
        ", text_only=True" * found.architecture.lost_towers
        + ", trust_remote_code=True" * found.source.trust_remote_code
        + "".join(f", adapter={adapter.name!r}" for adapter in found.source.adapters[-1:])
    )
    return make_advice(found.plan(machine), found.footprint, machine, found.recipe, found.options, extra)


def load(
    model_id: PathLike,
    *,
    recipe: PathLike = "balanced",
    precision: str = "auto",
    dtype: str | torch.dtype = "auto",
    context: int | None = None,
    batch: int = 1,
    kv_cache: str = "auto",
    max_memory: dict[int | str, int | str] | str | None = None,
    offload_folder: PathLike | None = None,
    calibration: Text = "auto",
    adapter: PathLike | None = None,
    plan: Plan | PathLike | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Any:
    """Loads a model from the Hub or a folder so that it fits this machine, and returns a transformers model.

    It also takes `model_class`, `text_only`, and transformers' `revision`, `token`, `cache_dir`, `local_files_only`,
    `trust_remote_code`, `config` and `attn_implementation`. All are described in docs/python.md.
    `model.lowvram_plan` says what was chosen.
    """
    choices = {"recipe": recipe, "precision": precision, "dtype": dtype, "context": context, "batch": batch}
    limits = {"kv_cache": kv_cache, "max_memory": max_memory, "offload_folder": offload_folder}
    found = survey(model_id, choices | limits | options | {"calibration": calibration, "adapter": adapter})
    given, hardware = _given_plan(plan, found.options), detect(found.options)
    try:
        return _load(found, hardware, given, progress)
    except MemoryTakenError as error:
        if given:
            raise
        device, placed = error.device, error.placed
    gc.collect()  # of the half-loaded model
    release_freed_memory()
    warn(f"Another program took memory on {device} during the load, so the model is planned again.")
    hardware = detect(found.options)
    gpus = (
        replace(gpu, budget=min(gpu.budget, placed + gpu.reserve)) if gpu.name == device else gpu
        for gpu in hardware.gpus
    )
    return _load(found, replace(hardware, gpus=tuple(gpus)), None, progress)


def _given_plan(plan: object, options: Options) -> Plan | None:
    if plan is None:
        return None
    if isinstance(plan, str | os.PathLike):
        plan = Plan.from_dict(read_json(Path(os.path.expanduser(plan))), str(plan))
    if not isinstance(plan, Plan):
        raise OptionError(f"plan must be a Plan or the path of its JSON, not a {type(plan).__name__}.")
    for name in ("recipe", "precision", "dtype", "context", "batch", "kv_cache"):
        if (value := getattr(options, name)) not in (getattr(Options(), name), getattr(plan, name, None)):
            raise OptionError(f"{name} is {value!r}, but the plan has already decided that. Pass only one of them.")
    return plan


def _fitting(plan: Plan, hardware: Hardware) -> Plan:
    """The plan with today's budgets, if it fits them."""
    if not plan.fits:
        raise DoesNotFitError(" ".join(plan.advice))
    budgets = {name: device.budget for name, device in hardware.by_name.items()}
    uses = tuple(replace(use, budget=budgets.get(use.device, use.budget)) for use in plan.devices)
    for use in (use for use in uses if use.total > use.budget):
        raise DoesNotFitError(
            f"The plan needs {size_text(use.total)} on {use.device}, which now has {size_text(use.budget)}."
        )
    return replace(plan, devices=uses)


def _load(found: Survey, hardware: Hardware, given: Plan | None, progress: bool | None) -> Any:
    source, architecture, hardware = found.source, found.architecture, found.with_disk(hardware)
    plan = _fitting(given or found.plan(hardware), hardware)
    if given:
        check_plan(given, found.footprint, hardware)
    generates, reads_text = architecture.model_class.can_generate(), text_files.reads_text(architecture.skeleton)
    generation_config = text_files.read_generation_config(source) if generates else None
    # A save that stays as it is has nothing to calibrate, and its generation config has the stops already.
    settled = found.manifest and not found.adapters and not _to_fit(found.footprint, plan).formats
    tokenizer = text_files.tokenizer_if_any(source, architecture.config) if reads_text and not settled else None
    stops, ours = text_files.template_stops(tokenizer) if generates else [], not found.request.attn_implementation
    with torch.inference_mode(False), torch.no_grad(), opened(found, plan.torch_dtype) as files:
        model, footprint = files.model, found.footprint
        if retied := set(list_weights(model)) != set(footprint.weights):
            if given:
                warn("The checkpoint ties other tensors than its config does, so the model is planned again.")
            footprint = measure(model, architecture.config.dtype, ours)
        if retied or files.provenance != found.footprint.provenance:
            found = replace(found, footprint=replace(footprint, provenance=files.provenance))
            plan = plan if given and not retied else _fitting(found.plan(hardware), hardware)
        check_merges(files.provenance, plan.formats)
        if generates:
            model.generation_config = generation_config or model.generation_config
            text_files.add_stops(model.generation_config, stops)
        text = prepare(found.footprint, _to_fit(found.footprint, plan), tokenizer, found.passages, reads_text)
        del tokenizer
        passes = Passes(model, found.footprint, plan, found.offload_folder, progress, ours)
        passes.from_files(text, cache_file(text, files.files, architecture.config, plan) if text else None)

    model.lowvram_source, model.lowvram_mapped = source.without_token(), files.mapped
    model.name_or_path = model.config.name_or_path = found.name
    return model


def _to_fit(footprint: Footprint, plan: Plan) -> Plan:
    """With the formats of only those tensors that do not keep their codes."""
    kept = footprint.provenance.kept(plan.formats)
    return replace(plan, formats={name: format for name, format in plan.formats.items() if name not in kept})


def register() -> None:
    """From now on, transformers' `from_pretrained` reads the folders that lowvram saved, by calling `load`."""
    registration.register(load)


def quantize(
    model: Any,
    *,
    recipe: PathLike = "balanced",
    precision: str = "auto",
    dtype: str | torch.dtype = "auto",
    context: int | None = None,
    batch: int = 1,
    kv_cache: str = "auto",
    max_memory: dict[int | str, int | str] | str | None = None,
    offload_folder: PathLike | None = None,
    calibration: Text = "auto",
    tokenizer: Any = None,
    progress: bool | None = None,
) -> Any:
    """Does what `load` does to a model that is already in memory, in place, and returns it.

    Each float tensor is freed as soon as it is packed. "auto" never leaves the model unquantized. Calibration uses
    `tokenizer`, or else the one beside the model's files.
    """
    options = parse_options(recipe, precision, dtype, context, batch, kv_cache, max_memory, offload_folder)
    passages = calibration_passages(calibration)
    if tokenizer is not None and not callable(tokenizer):
        raise OptionError(
            f"tokenizer is {tokenizer!r:.60}. Pass the object that AutoTokenizer.from_pretrained returns."
        )
    _check_quantizable(model)
    ladder = read_recipe(options.recipe).without("none")
    tensors = [*model.parameters(), *model.buffers()]
    footprint = measure(model, next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), None))
    hardware = detect(options, to_be_freed=tensors)
    plan = _fitting(make_plan(type(model).__name__, footprint, hardware, ladder, options), hardware)
    del tensors
    if (source := _source_of(model)) and tokenizer is None and passages:
        tokenizer = text_files.tokenizer_if_any(source, model.config)
    text = prepare(footprint, plan, tokenizer, passages, text_files.reads_text(model))
    with torch.inference_mode(False), torch.no_grad():
        Passes(model, footprint, plan, options.offload_folder, progress).in_memory(text)
    model.lowvram_source = source
    return model


def _check_quantizable(model: Any) -> None:
    """Whatever can be refused is refused before the first weight is changed."""
    if not isinstance(model, torch.nn.Module):
        raise OptionError(f"quantize takes a model, not a {type(model).__name__}. For a name or a folder, call load.")
    if quantizer := getattr(model, "hf_quantizer", None):
        raise OptionError(f"The model is already quantized, with {quantizer.quantization_config.quant_method}.")
    for name, weight in model.named_parameters():
        if weight.is_meta or hasattr(model.get_submodule(name.rpartition(".")[0]), "_hf_hook"):
            raise OptionError(f"{name} is on the meta device or is managed by a device_map. Call lowvram.load instead.")
        if not isinstance(weight, PackedTensor):  # which an interrupted call may have left
            check_finite(weight.detach(), name)


def _source_of(model: Any) -> Source | None:
    """Where the model came from, if that is still at hand."""
    with contextlib.suppress(LowVramError):
        return find_source(getattr(model, "name_or_path", ""), HubOptions(local_files_only=True)).without_token()
    return None
