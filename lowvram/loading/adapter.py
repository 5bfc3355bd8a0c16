"""A PEFT adapter's folder: what kind it is, and what it asks of its base model. PEFT itself is not needed."""

import copy
import math
import re
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowvram.errors import CheckpointError, ConfigError
from lowvram.loading.architecture import Architecture
from lowvram.loading.checkpoint import list_file
from lowvram.loading.source import ADAPTER_CONFIG, Source, read_json

_CLASSES = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}
# Variants whose effect is not a sum that can be added to the weights.
_UNMERGEABLE = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "monteclora_config"),
    *("use_bdlora", "use_qalora"),
)
_PLAIN_STARTS = ("gaussian", "eva", "orthogonal", "nora", "mica")  # the others change the base model's weights too


def own_name(key: str) -> str:
    """A tensor's name without what PEFT's wrappers add to it."""
    return re.sub(r"\.(base_layer|modules_to_save|token_adapter)(?=\.)", "", key.removeprefix("base_model.model."))


def _matches(pattern: str, path: str) -> bool:
    return bool(re.fullmatch(rf"(.*\.)?({pattern})", path))


@dataclass(frozen=True)
class Adapter:
    name: str
    settings: dict[str, Any]
    config_file: Path
    file: Path
    shapes: dict[str, tuple[int, ...]]  # by `own_name`

    @property
    def model_class(self) -> str | None:
        mapping = self.settings.get("auto_mapping")
        named = mapping.get("base_model_class") if isinstance(mapping, dict) else None
        return _CLASSES.get(str(self.settings.get("task_type")), named)

    def scaling(self, path: str, rank: int) -> float:
        patterns = self.settings.get("alpha_pattern") or {}
        matching = (alpha for pattern, alpha in patterns.items() if _matches(pattern, path))
        alpha = next(matching, self.settings["lora_alpha"])
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def resized(self, architecture: Architecture) -> Any:
        """The config with the adapter's count of tokens and of labels, or None if the base model has the same."""
        skeleton, config = architecture.skeleton, copy.deepcopy(architecture.config)
        text, labels = config.get_text_config(), config.num_labels
        vocabulary, changed = getattr(text, "vocab_size", None), False
        for name, weight in skeleton.named_parameters(remove_duplicate=False):
            shape = self.shapes.get(name, weight.shape)
            if weight.dim() == 2 and len(shape) == 2 and shape[0] != len(weight) and shape[1] == weight.shape[1]:
                if len(weight) == vocabulary:
                    text.vocab_size, changed = shape[0], True
                elif len(weight) == labels:
                    config.num_labels, changed = shape[0], True
        return config if changed else None


def _check_settings(settings: dict[str, Any], name: str) -> None:
    kind, start = settings.get("peft_type"), settings.get("init_lora_weights", True)
    causes = [f"is of the type {kind!r}"] * (kind != "LORA")
    causes += [f"uses {field}" for field in _UNMERGEABLE if settings.get(field)]
    if causes:
        raise CheckpointError(
            f"The adapter {name} {causes[0]}, and lowvram merges only LoRA, rsLoRA and DoRA. Run it unmerged: "
            "PeftModel.from_pretrained(lowvram.load(base), adapter)."
        )
    if isinstance(start, str) and start.lower() not in _PLAIN_STARTS:
        raise CheckpointError(
            f"The adapter {name} began from {start}, which changed its base model too. Have PEFT convert it to plain "
            "LoRA, with save_pretrained's path_initial_model_for_weight_conversion."
        )
    if not isinstance(settings.get("use_rslora"), bool | None):
        raise ConfigError(f"{name}/{ADAPTER_CONFIG}: use_rslora must be true or false, without quotes.")
    patterns = settings.get("alpha_pattern") or {}
    try:
        alphas = settings["lora_alpha"], *patterns.values()
        if any(isinstance(alpha, bool) or not math.isfinite(alpha) for alpha in alphas):
            raise TypeError("one is not finite")
        for pattern in patterns:
            _matches(pattern, "")
    except (KeyError, TypeError, AttributeError, re.error) as error:
        raise ConfigError(
            f"{name}/{ADAPTER_CONFIG}: lora_alpha must be a number, and alpha_pattern must map patterns to numbers."
        ) from error


def read_adapter(source: Source) -> Adapter:
    config_file = source.file(ADAPTER_CONFIG) or Path(source.name, ADAPTER_CONFIG)
    settings = {"lora_alpha": 8} | read_json(config_file)  # PEFT's default
    _check_settings(settings, source.name)
    if (file := source.file("adapter_model.safetensors", optional=True) or source.file("adapter_model.bin")) is None:
        raise CheckpointError(f"The adapter {source.name} has no adapter_model.safetensors or adapter_model.bin.")
    with ExitStack() as files:
        shapes = {own_name(key): tuple(held.shape) for key, held in list_file(file, files).items()}
    if not shapes:
        raise CheckpointError(f"{file} holds no tensors. It was saved from a sharded or wrapped model: save it again.")
    return Adapter(source.name, settings, config_file, file, shapes)
