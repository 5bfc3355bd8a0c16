"""Teaches `from_pretrained` to hand a folder that lowvram saved over to `load`.

transformers' plug-in for quantizers comes too late for that: by then it has looked for files that a save does not have,
so that it can never be loaded with random weights.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from transformers import PreTrainedModel

from lowvram.errors import LowVramError
from lowvram.loading.source import HubOptions, Source
from lowvram.saved.manifest import is_stamp

# from_pretrained's own options, which ask for nothing while they are false or empty.
_OFF = (
    *("force_download", "ignore_mismatched_sizes", "key_mapping", "low_cpu_mem_usage", "output_loading_info"),
    *("proxies", "resume_download", "subfolder", "use_kernels"),
)


def _is_saved(name: object, options: dict[str, Any]) -> bool:
    if not isinstance(name, str | os.PathLike):
        return False
    if not isinstance(config := options.get("config"), str | os.PathLike | None):  # as the Auto classes pass it
        return is_stamp(getattr(config, "quantization_config", None))
    hub = HubOptions(**{field.name: options[field.name] for field in fields(HubOptions) if field.name in options})
    with contextlib.suppress(LowVramError):  # which transformers will meet and report itself
        return is_stamp(Source.at(name, hub).config_fields().get("quantization_config"))
    return False


def register(load: Callable[..., Any]) -> None:
    theirs = PreTrainedModel.from_pretrained.__func__
    if hasattr(theirs, "reads_lowvram"):
        return

    @functools.wraps(theirs)
    def from_pretrained(cls: type, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
        if args or not _is_saved(pretrained_model_name_or_path, options):
            return theirs(cls, pretrained_model_name_or_path, *args, **options)
        adapter = (options.pop("adapter_kwargs", None) or {}).get("_adapter_model_path")
        given = {name: value for name, value in options.items() if not name.startswith("_") and name != "name_or_path"}
        given = {name: value for name, value in given.items() if value or (value is not None and name not in _OFF)}
        return load(pretrained_model_name_or_path, model_class=cls, adapter=adapter, **given)

    from_pretrained.reads_lowvram = True  # type: ignore[attr-defined]
    PreTrainedModel.from_pretrained = classmethod(from_pretrained)
