"""`save_pretrained` for a quantized model."""

import copy
import functools
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from lowvram.errors import OptionError, PackedWeightError, some_of
from lowvram.loading.architecture import Request, lost_towers, read_architecture
from lowvram.loading.progress import progress_bar
from lowvram.loading.source import HubOptions, Source
from lowvram.planning.options import parse_size
from lowvram.saved import folder, shards
from lowvram.saved.companions import write_companions
from lowvram.saved.manifest import Entry, Manifest, id_of
from lowvram.weights.tensor import PackedTensor

SHARD_SIZE = "4GB"
SPARE = 2**25  # bytes of disk for the tokenizer and the headers

_WITHOUT_EFFECT = ("safe_serialization", "save_original_format", "save_peft_format", "token")


def take_over_saving() -> None:
    """Wraps transformers' `save_pretrained`, which goes on to serve every model that lowvram has not quantized.

    A method on the model itself would have to hold it strongly, and a deleted model would then keep its memory.
    """
    theirs = PreTrainedModel.save_pretrained
    if hasattr(theirs, "writes_lowvram"):
        return

    @functools.wraps(theirs)
    def save_pretrained(model: Any, *args: Any, **options: Any) -> Any:
        packed = hasattr(model, "lowvram_plan") and any(isinstance(w, PackedTensor) for w in model.parameters())
        only_adapter = getattr(model, "_hf_peft_config_loaded", False)  # which `add_adapter` sets
        return (_save if packed and not only_adapter else theirs)(model, *args, **options)

    save_pretrained.writes_lowvram = True  # type: ignore[attr-defined]
    PreTrainedModel.save_pretrained = save_pretrained


def _save(
    model: Any,
    save_directory: object,
    is_main_process: bool = True,
    state_dict: dict[str, Tensor] | None = None,
    *,
    max_shard_size: int | str = SHARD_SIZE,
    tokenizer: Any = None,
    **options: Any,
) -> None:
    for name in (name for name, value in options.items() if value and name not in _WITHOUT_EFFECT):
        remedy = " Call model.push_to_hub." if name == "push_to_hub" else ""
        raise OptionError(f"save_pretrained does not take {name} for a quantized model.{remedy}")
    target, most = target_folder(save_directory), parse_size("max_shard_size", max_shard_size)
    if is_main_process:
        with folder.staging(target) as stage:
            write(model, stage, target, most, tokenizer, state_dict)


def target_folder(given: object) -> Path:
    if not isinstance(given, str | os.PathLike) or not os.fspath(given).strip() or "\0" in str(given):
        raise OptionError(f"The folder to save in is {given!r}, but must be a path.")
    return Path(os.path.realpath(os.path.expanduser(given)))


def _check_loadable(model: Any, tensors: dict[str, Tensor], source: Source) -> None:
    """A save that could not be loaded must not take the place of one that can."""
    config = type(model.config).from_dict(model.config.to_dict())
    skeleton = read_architecture(source, Request(config, type(model), text_only=lost_towers(model))).skeleton
    held, built = ({(name, t.shape) for name, t in some.items()} for some in (tensors, skeleton.state_dict()))
    if odd := {name for name, _ in held - built or built - held}:
        adapted = any(sign in name for name in odd for sign in (".base_layer.", ".original_module."))
        remedy = "Save the adapter with the PEFT model's save_pretrained, and pass its folder to lowvram.load."
        raise PackedWeightError(
            f"The model cannot be saved, since its config does not describe {some_of(odd)} as the model has it. "
            + (remedy if adapted else "Set the config to match the change.")
        )


def write(
    model: Any,
    stage: Path,
    target: Path,
    most: int,
    tokenizer: Any = None,
    state_dict: dict[str, Tensor] | None = None,
    progress: bool | None = None,
) -> Manifest:
    """`most`: the bytes of a shard."""
    for file in getattr(model, "lowvram_mapped", ()):
        file.check()
    own, tied = model.state_dict(keep_vars=True), dict[int, list[str]]()
    for name, tensor in own.items():
        tied.setdefault(id(tensor), []).append(name)
    tensors = own | (state_dict or {})
    _check_loadable(model, tensors, Source(str(target), stage, HubOptions()))
    entries = [shards.describe(names, tensors[names[0]]) for names in tied.values()]
    size = sum(entry.nbytes for entry in entries)
    folder.check_room(stage, target, size + min(size, SPARE))
    companions = write_companions(model, stage, target, tokenizer)

    written, parts = list[Entry](), shards.in_shards(entries, most)
    with progress_bar(f"Saving to {target}", size, progress) as done:
        for number, part in enumerate(parts, 1):
            written += shards.write_shard(stage / str(number), part, tensors, done)
    manifest = Manifest("", model.lowvram_plan.precision, lost_towers(model), tuple(written), companions)
    manifest = replace(manifest, id=id_of(manifest.content()))
    for number in range(1, len(parts) + 1):
        (stage / str(number)).rename(stage / manifest.shard(number))
    (stage / manifest.file).write_text(json.dumps(manifest.content(), indent=1) + "\n")
    _write_config(model, stage, manifest)
    folder.commit(stage, target, manifest)
    return manifest


def _write_config(model: Any, stage: Path, manifest: Manifest) -> None:
    """Its dtype is the source's, from which another machine chooses its own."""
    config = copy.deepcopy(model.config)
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if part is not None:
            part.dtype = model.lowvram_runtime.room.footprint.saved_dtype or model.dtype
    config.architectures = [type(model).__name__]
    fields = json.loads(config.to_json_string()) | {"quantization_config": manifest.stamp}
    fields.pop("transformers_weights", None)
    (stage / "config.json").write_text(json.dumps(fields, indent=2, sort_keys=True) + "\n")
