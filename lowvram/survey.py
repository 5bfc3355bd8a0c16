"""All that is known of a model before any of its weights are read."""

import os
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
import transformers

from lowvram.cache import cache_folder
from lowvram.errors import OptionError, some_of
from lowvram.imported.schemes import Scheme, find_scheme
from lowvram.loading.adapter import Adapter, read_adapter
from lowvram.loading.architecture import Architecture, Request, read_architecture
from lowvram.loading.binding import assign
from lowvram.loading.compatibility import translate
from lowvram.loading.config_checks import take_quantization
from lowvram.loading.source import ADAPTER_CONFIG, HubOptions, Source, find_source
from lowvram.planning.devices import Hardware
from lowvram.planning.footprint import Footprint, measure
from lowvram.planning.hardware import describe
from lowvram.planning.options import Options, parse_options
from lowvram.planning.plan import Plan
from lowvram.planning.planner import make_plan
from lowvram.planning.recipes import Recipe, read_recipe
from lowvram.quality.texts import calibration_passages
from lowvram.saved.folder import recover
from lowvram.saved.manifest import Manifest, is_stamp, read_manifest
from lowvram.weights.selection import Role


@dataclass(frozen=True)
class Survey:
    options: Options
    recipe: Recipe
    request: Request
    source: Source
    architecture: Architecture
    footprint: Footprint
    passages: tuple[str, ...]  # to calibrate on
    manifest: Manifest | None = None  # if lowvram saved it
    scheme: Scheme | None = None  # if another tool quantized it
    adapters: tuple[Adapter, ...] = ()
    random_weights: bool = False  # only the config is read

    @property
    def name(self) -> str:
        """What loads the same weights again. PEFT notes it as the base of an adapter that is trained on them.

        No name does if an adapter was given another base than its own. That is then said in place of a name.
        """
        names = [one.name for one in (self.source, *self.source.adapters)]
        stated = [
            (adapter.json(ADAPTER_CONFIG) or {}).get("base_model_name_or_path") for adapter in self.source.adapters
        ]
        return names[-1] if stated == names[:-1] else " with the adapter ".join(names)

    @property
    def offload_folder(self) -> Path | None:
        """A saved model is mapped from its own files, but for floats that are wanted in another type."""
        as_saved = self.footprint.provenance.as_saved(self.options.precision) and not self.adapters
        return self.options.offload_folder or (cache_folder() / "offload" if as_saved else None)

    def with_disk(self, hardware: Hardware) -> Hardware:
        if not self.manifest or not self.footprint.provenance.as_saved(self.options.precision):
            return hardware
        disk = describe({"gpus": "none", "ram": 2**30}, Options(offload_folder=self.offload_folder)).disk
        if disk is None:
            return hardware
        priors, limit = self.footprint.provenance.priors, (self.options.max_memory or {}).get("disk", 2**62)
        mapped = sum(w.nbytes(priors[w.name].format, torch.float32) for w in self.footprint.weights if w.name in priors)
        return replace(hardware, disk=replace(disk, budget=min(limit, disk.budget + mapped), label=self.source.name))

    def plan(self, hardware: Hardware) -> Plan:
        return make_plan(self.source.name, self.footprint, self.with_disk(hardware), self.recipe, self.options)


def survey(model_id: str | os.PathLike[str], arguments: dict[str, Any]) -> Survey:
    """`arguments` are those of `load`. They are checked before anything is downloaded."""
    left = dict(arguments)

    def take(kind: Any) -> dict[str, Any]:
        return {field.name: left.pop(field.name) for field in fields(kind) if field.name in left}

    options, request, hub = parse_options(**take(Options)), Request(**take(Request)), HubOptions(**take(HubOptions))
    trusted, adapter = left.pop("trust_remote_code", False) is True, left.pop("adapter", None)
    passages, drawn = calibration_passages(left.pop("calibration", "auto")), left.pop("random_weights", False) is True
    options = translate(options, left)
    recipe, source = read_recipe(options.recipe), find_source(model_id, hub, trusted, adapter)
    settings, adapters = take_quantization(source.config_fields()), tuple(map(read_adapter, source.adapters))
    if drawn:
        manifest, scheme, passages = None, None, ()
    elif is_stamp(settings):
        manifest, scheme = _read_save(source, settings), None
        request = replace(request, text_only=request.text_only or manifest.text_only)
    else:
        manifest, scheme = None, find_scheme(source, settings)
    architecture = _architecture(source, request, manifest, adapters)
    footprint = measure(architecture.skeleton, architecture.config.dtype, not request.attn_implementation)
    if manifest or scheme:
        provenance = (manifest or scheme).provenance(footprint.weights)  # type: ignore[union-attr]
        footprint = replace(footprint, provenance=provenance)
    return Survey(
        options, recipe, request, source, architecture, footprint, passages, manifest, scheme, adapters, drawn
    )


def _read_save(source: Source, stamp: dict[str, Any]) -> Manifest:
    if source.folder:
        recover(source.folder)
    return read_manifest(source, stamp)


def _architecture(
    source: Source, request: Request, manifest: Manifest | None, adapters: tuple[Adapter, ...]
) -> Architecture:
    """A save and an adapter know their model's class. A save also knows its ties, and an adapter its sizes."""
    if request.model_class is None and (manifest or adapters):
        stated = source.config_fields()
        saved = stated.get("architectures") if manifest and not source.trust_remote_code else None
        names = [*(adapter.model_class for adapter in reversed(adapters)), *(saved or ())]
        classes = (found for name in names if (found := getattr(transformers, str(name), None)))
        suited = (
            c
            for c in classes
            if not hasattr(c, "config_class") or c.config_class.model_type == stated.get("model_type")
        )
        request = replace(request, model_class=next(suited, None))
    architecture = read_architecture(source, request)
    for adapter in adapters:
        if config := adapter.resized(architecture):
            architecture = read_architecture(source, replace(request, config=config))
    if manifest:
        own = architecture.skeleton.state_dict(keep_vars=True)
        groups = ([name for name in entry.names if name in own] for entry in manifest.tensors)
        tied = (dict.fromkeys(names, own[names[0]].detach()) for names in groups if names)
        assign(architecture.skeleton, {name: tensor for group in tied for name, tensor in group.items()})
    return architecture


def check_plan(plan: Plan, footprint: Footprint, hardware: Hardware) -> None:
    """For a plan that was made earlier, or edited."""
    weights = {weight.name: weight for weight in footprint.weights}
    if differing := set(weights) ^ set(plan.places) | set(plan.formats) - set(weights):
        raise OptionError(
            f"The plan is for {plan.model}, whose tensors differ from this model's in {some_of(differing)}. Plan and "
            "load with the same text_only and model_class; `lowvram plan` takes --with-towers."
        )
    if odd := [name for name in plan.formats if weights[name].role is Role.OTHER]:
        raise OptionError(f"The plan quantizes {some_of(odd)}, which is not a matrix that can be.")
    for unit in footprint.units:
        if len({plan.places[weight.name] for weight in unit.weights}) > 1:
            raise OptionError(f"The plan puts the tensors of {unit.path or unit.kind} on several devices.")
    here = hardware.by_name
    if absent := {*plan.places.values(), *(use.device for use in plan.devices)} - set(here):
        raise OptionError(f"The plan uses {some_of(absent)}, and here there is only {', '.join(here)}.")
    if unlisted := set(plan.places.values()) - {use.device for use in plan.devices}:
        raise OptionError(f"The plan puts tensors on {some_of(unlisted)}, which its devices do not list.")
