"""The arguments that scripts written for `from_pretrained` carry."""

import difflib
from dataclasses import replace
from typing import Any

from lowvram.errors import OptionError
from lowvram.planning.options import Options, parse_options

_ALWAYS_SO = ("low_cpu_mem_usage", "use_safetensors", "weights_only")
_KNOWN = (
    "recipe",
    "precision",
    "dtype",
    "context",
    "batch",
    "kv_cache",
    "max_memory",
    "offload_folder",
    "adapter",
    "model_class",
    "text_only",
    "revision",
    "token",
    "cache_dir",
    "local_files_only",
    "trust_remote_code",
    "attn_implementation",
)


def _precision(quantization: Any) -> str:
    fields = quantization if isinstance(quantization, dict) else getattr(quantization, "to_dict", dict)()
    if fields.get("load_in_4bit") or fields.get("load_in_8bit"):
        return "int4" if fields.get("load_in_4bit") else "int8"
    raise OptionError(
        f"quantization_config is a {type(quantization).__name__}. Pass precision='int8' or 'int4' instead."
    )


def _merged(options: Options, field: str, value: str | None, argument: str) -> Options:
    own = getattr(options, field)
    if own and value and own != value:
        raise OptionError(f"{field} is {own}, but {argument} asks for {value}. Pass only one of them.")
    return replace(options, **{field: own or value})  # type: ignore[arg-type]


def translate(options: Options, arguments: dict[str, Any]) -> Options:
    for name, value in arguments.items():
        if name == "torch_dtype":
            options = _merged(options, "dtype", parse_options(dtype=value).dtype, name)
        elif name in ("quantization_config", "load_in_4bit", "load_in_8bit"):
            if value:
                precision = _precision(value if name == "quantization_config" else {name: value})
                options = _merged(options, "precision", precision, name)
        elif name == "device_map":
            if value not in ("auto", None):
                raise OptionError(
                    f"device_map is {value!r}, but lowvram places the model itself. Leave it out, and choose devices "
                    "with max_memory: {0: '6GiB'} uses that card only, and {'cpu': '16GiB'} uses no card."
                )
        elif not (name in _ALWAYS_SO and value is True):
            close = difflib.get_close_matches(name, _KNOWN, n=1)
            hint = f"Did you mean {close[0]}?" if close else "To change a field of the model's config, pass config=."
            raise OptionError(f"lowvram does not take {name}={value!r:.60}. {hint}")
    return options
