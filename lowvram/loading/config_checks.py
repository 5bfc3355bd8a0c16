"""What is checked in a config's raw fields, before transformers builds anything from them."""

import math
import re
from collections.abc import Iterator
from typing import Any

from lowvram.errors import ConfigError

QUANTIZATION_FIELDS = ("quantization_config", "quantization", "compression_config")

# (names of fields, least, most). The limits are several times what any published model has.
_SIZES = (
    (r"num_hidden_layers|n_layers?|num_layers", 1, 1024),
    (r"(num|n)_\w*(layers|blocks)|(en|de)coder_layers|depths?", 0, 1024),
    (r"(num|n)_\w*experts|moe_num_experts", 0, 2**20),
    (r"num_attention_heads|num_key_value_heads|n_heads?|num_heads", 1, 2**12),
    (r"hidden_size|n_embd|d_model", 1, 2**18),
    (r"\w*intermediate_size|n_inner|d_ff|ffn_dim|head_dim|d_kv", 0, 2**21),
    (r"vocab_size", 1, 2**24),
    (r"num_labels", 0, 2**20),
    (r"max_position_embeddings|n_positions", -1, 2**31),
)


def sections(fields: dict[str, Any], path: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """The config and every object inside it, each with its dotted path."""
    yield path, fields
    for name, value in fields.items():
        if isinstance(value, dict) and name not in ("id2label", "label2id"):
            yield from sections(value, f"{path}{name}.")


def _numbers(value: object) -> list[float]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, int | float)]


def check_fields(fields: dict[str, Any], file: str) -> None:
    for path, section in sections(fields):
        _check_rope(section, path, file)
        for name, value in section.items():
            limits = next((limits for pattern, *limits in _SIZES if re.fullmatch(pattern, str(name))), None)
            if limits and not all(limits[0] <= number <= limits[1] for number in _numbers(value)):
                raise ConfigError(f"{file}: {path}{name} is {value}, but must be from {limits[0]} to {limits[1]:,}.")


def take_quantization(fields: dict[str, Any]) -> Any:
    """Removes what says how the weights are quantized, and returns it. transformers would act on it."""
    found = [section.pop(name, None) for _, section in list(sections(fields)) for name in QUANTIZATION_FIELDS]
    return next(filter(None, found), None)


def _check_rope(section: dict[str, Any], path: str, file: str) -> None:
    """transformers lets rope_scaling replace all of rope_parameters, and then takes a default for the lost base."""
    scaling, parameters = section.get("rope_scaling"), section.get("rope_parameters")
    if isinstance(scaling, dict) and isinstance(parameters, dict) and "rope_theta" in parameters:
        theta = parameters["rope_theta"]
        if scaling and scaling.get("rope_theta", section.get("rope_theta")) is None:
            raise ConfigError(
                f"{file}: {path}rope_scaling overrides rope_parameters and has no rope_theta, so the model would lose "
                f"its rope_theta of {theta}. Move the fields of rope_scaling into rope_parameters."
            )
    theta = section.get("rope_theta", 1)
    # None may stand for "see elsewhere"; if it does not, building the model fails and names the field.
    if theta is not None and not isinstance(theta, dict | list) and not any(0 <= n < math.inf for n in _numbers(theta)):
        raise ConfigError(f"{file}: {path}rope_theta is {theta!r}, but must be a positive number.")
