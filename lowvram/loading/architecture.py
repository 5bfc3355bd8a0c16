"""From config.json to the model's class, its config, and a skeleton of it that holds no weights."""

import copy
import json
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from lowvram.errors import ConfigError, LowVramError, OptionError, first_line
from lowvram.loading.config_checks import QUANTIZATION_FIELDS, check_fields, sections, take_quantization
from lowvram.loading.quiet import building
from lowvram.loading.source import Source, read_json

_GENERATORS = ("AutoModelForImageTextToText", "AutoModelForSeq2SeqLM", "AutoModelForCausalLM")
_TOWERS = ("vision", "audio", "visual", "video", "speech")


@dataclass(frozen=True)
class Architecture:
    model_class: Any
    config: Any
    skeleton: Any  # on the meta device
    new_head: bool  # whether the user asked for another head than the checkpoint has

    @property
    def lost_towers(self) -> bool:
        return lost_towers(self.skeleton)


@dataclass(frozen=True)
class Request:
    """What the user asked of the model's structure."""

    config: Any = None
    model_class: Any = None
    attn_implementation: str | None = None
    text_only: bool = False


class LeftOut(torch.nn.Module):
    """Stands where a vision or audio tower was."""

    def forward(self, *_: object, **__: object) -> None:
        raise OptionError("This model was loaded with text_only=True, so it cannot read images or audio.")

    dtype = property(forward)  # what most models ask of a tower before they call it


def lost_towers(model: Any) -> bool:
    return any(isinstance(module, LeftOut) for module in model.modules())


def leave_out_towers(model: Any) -> None:
    parts = [getattr(model.config, name) for name in model.config.sub_configs if name.startswith(_TOWERS)]
    for name, module in list(model.named_modules()):
        if name and any(getattr(module, "config", None) is part is not None for part in parts):
            parent, _, child = name.rpartition(".")
            if not any(isinstance(model.get_submodule(above), LeftOut) for above in _prefixes(parent)):
                setattr(model.get_submodule(parent), child, LeftOut())


def _prefixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


def _remote_class(source: Source, fields: dict[str, Any], *auto_names: str) -> Any:
    """The repository's own class, if the user trusts its code."""
    auto_map = fields.get("auto_map") if source.trust_remote_code else None
    reference = next((auto_map[name] for name in auto_names if name in auto_map), None) if auto_map else None
    return reference and get_class_from_dynamic_module(reference, source.name, **source.hub_arguments)


def _parse(source: Source, fields: dict[str, Any], file: str) -> Any:
    config_class, kind = _remote_class(source, fields, "AutoConfig"), fields.get("model_type")
    if config_class is None and (not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING):
        if "auto_map" in fields and not source.trust_remote_code:
            raise ConfigError(
                f"{source.name} needs the Python code in its repository. If you have read and trust that code, pass "
                "trust_remote_code=True (--trust-remote-code)."
            )
        raise ConfigError(
            f"{file}: model_type is {kind!r}, which transformers {transformers.__version__} does not know. Check the "
            "field, or upgrade transformers."
        )
    with tempfile.TemporaryDirectory() as folder:  # only from_pretrained applies all of transformers' own rules
        Path(folder, "config.json").write_text(json.dumps(fields))
        if config_class:
            return config_class.from_pretrained(folder)
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _from_auto(auto: Any, config: Any) -> Any:
    found = auto._model_mapping.get(type(config), None)
    if isinstance(found, list | tuple):
        return next((one for one in found if one.__name__ in (config.architectures or [])), found[0])
    return found


def _choose_class(source: Source, config: Any, asked: Any) -> Any:
    """The class that the checkpoint was saved from if that has a head, else the one that generates text."""
    fields = {"auto_map": getattr(config, "auto_map", None)}
    if asked is not None:
        if isinstance(asked, type) and issubclass(asked, transformers.PreTrainedModel):
            return asked
        if not hasattr(asked, "_model_mapping"):
            raise OptionError(f"model_class must be a class such as AutoModelForCausalLM, not {asked!r}.")
        if found := _remote_class(source, fields, asked.__name__) or _from_auto(asked, config):
            return found
        raise OptionError(f"{asked.__name__} has no class for a model of type {config.model_type!r}.")
    if remote := _remote_class(source, fields, *_GENERATORS, "AutoModel"):
        return remote
    named = (getattr(transformers, str(name), None) for name in config.architectures or [])
    saved = next((one for one in named if getattr(one, "config_class", None) is type(config)), None)
    if saved and (saved.can_generate() or "For" in saved.__name__):
        return saved
    is_encoder = _from_auto(transformers.AutoModelForMaskedLM, config) and not (
        getattr(config, "is_decoder", False) or config.is_encoder_decoder
    )
    autos = [getattr(transformers, name) for name in ([] if is_encoder else _GENERATORS)]
    found = next(filter(None, (_from_auto(auto, config) for auto in autos)), None)
    if found := found or saved or _from_auto(transformers.AutoModel, config):
        return found
    raise ConfigError(f"{source.name}: architectures names no class that transformers has. Pass model_class.")


def _build(source: Source, config: Any, request: Request) -> Architecture:
    model_class = _choose_class(source, config, request.model_class)
    new_head = model_class.__name__ not in (config.architectures or []) and not model_class.can_generate()
    if model_class.config_class is config.sub_configs.get("text_config", object):
        config = config.get_text_config()
    config = copy.deepcopy(config)
    for part, name in product((config, config.get_text_config()), QUANTIZATION_FIELDS):
        vars(part).pop(name, None)
    if request.attn_implementation:
        config._attn_implementation = request.attn_implementation
    with torch.device("meta"):
        skeleton = model_class._from_config(copy.deepcopy(config), dtype=torch.float32)
    if request.text_only:
        leave_out_towers(skeleton)
    return Architecture(model_class, config, skeleton, new_head and request.model_class is not None)


def _untie(skeleton: Any) -> None:
    """T5's config always ties the head, and leaves it to the checkpoint to differ."""
    head = skeleton.get_output_embeddings() if skeleton.config.is_encoder_decoder else None
    if head is not None and head.weight is skeleton.get_input_embeddings().weight:
        head.weight = torch.nn.Parameter(torch.empty_like(head.weight))


def _culprits(fields: dict[str, Any], attempt: Callable[[dict[str, Any]], object]) -> list[str]:
    """The fields without which the model builds. transformers' own errors seldom name them."""
    found, trial = [], copy.deepcopy(fields)
    for path, section in list(sections(trial)):
        for name in [name for name in section if name != "model_type"]:
            value = section.pop(name)
            try:
                attempt(trial)
                found.append((f"{path}{name}", value))
            except Exception:
                continue
            finally:
                section[name] = value
    deepest = [(name, value) for name, value in found if not any(other.startswith(f"{name}.") for other, _ in found)]
    return [f"{name} = {json.dumps(value):.120}" for name, value in deepest]


def read_architecture(source: Source, request: Request) -> Architecture:
    given = request.config
    if isinstance(given, transformers.PreTrainedConfig):
        file, fields = "The config", given.to_dict()
    elif given is None:
        file, fields = f"{source.name}/config.json", source.config_fields()
    elif isinstance(given, str | os.PathLike):
        path = Path(given, "config.json") if Path(given).is_dir() else Path(given)
        file, fields = str(path), read_json(path)
    else:
        raise OptionError(f"config must be a transformers config or the path of one, not a {type(given).__name__}.")
    take_quantization(fields)
    check_fields(fields, file)

    def attempt(fields: dict[str, Any], request: Request = request) -> Architecture:
        architecture = _build(source, _parse(source, fields, file), request)
        if fields.get("tie_word_embeddings") is False:
            _untie(architecture.skeleton)
        return architecture

    with building():
        try:
            return (
                _build(source, given, request) if isinstance(given, transformers.PreTrainedConfig) else attempt(fields)
            )
        except LowVramError:
            raise
        except Exception as error:
            cause = " ".join(str(error).split())[:300] or first_line(error)
            if (request.attn_implementation and request.attn_implementation in cause) or "flash" in cause.lower():
                raise OptionError(f"attn_implementation={request.attn_implementation!r} fails: {cause}") from error
            suspects = " or ".join(_culprits(fields, attempt)) or "its fields"
            raise ConfigError(f"{file} describes no model that can be built. Check {suspects}. ({cause})") from error
