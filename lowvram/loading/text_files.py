"""The files beside the weights that say how to talk to the model: its tokenizer and its generation config."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import transformers

from lowvram.errors import ConfigError, LowVramError, first_line, warn
from lowvram.generation.prompts import end_of_turn
from lowvram.loading.quiet import building
from lowvram.loading.source import Source, read_json

_TEXT = (".json", ".jinja", ".txt")
TOKENIZER_SIGNS = (
    "tokenizer_config.json",
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "tokenizer.model",
    "spiece.model",
)
_OTHER = (".model", ".spm", ".tiktoken", ".py", ".codes")


def reads_text(model: Any) -> bool:
    return getattr(model, "main_input_name", None) == "input_ids"


def _with_tokenizer(source: Source) -> Source | None:
    """An adapter's comes before its base model's, since training may have added tokens."""
    candidates = (*reversed(source.adapters), source)
    return next((one for one in candidates if any(one.file(name, optional=True) for name in TOKENIZER_SIGNS)), None)


def has_tokenizer(source: Source) -> bool:
    return _with_tokenizer(source) is not None


def load_tokenizer(source: Source, config: Any) -> Any:
    source = (source.adapters and _with_tokenizer(source)) or source
    options = {"config": config, "trust_remote_code": source.trust_remote_code}
    try:
        if source.folder is None:
            with building():
                return transformers.AutoTokenizer.from_pretrained(source.name, **source.hub_arguments, **options)
        with tempfile.TemporaryDirectory() as clean, building():
            _copy_without_marks(source.folder, Path(clean))
            tokenizer = transformers.AutoTokenizer.from_pretrained(clean, **options)
    except LowVramError:
        raise
    except Exception as error:  # tokenizers raises plain Exception
        for file in source.folder.glob("*token*.json") if source.folder else ():
            read_json(file)
        raise ConfigError(f"The tokenizer of {source.name} cannot be loaded: {first_line(error)}") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:  # transformers makes an empty one from no files
        raise ConfigError(f"{source.name} has no tokenizer files, such as tokenizer.json.")
    return tokenizer


def _copy_without_marks(folder: Path, target: Path) -> None:
    """Editors on Windows start a file with a byte order mark, which transformers cannot read."""
    for file in filter(Path.is_file, folder.iterdir()):
        if file.suffix in _TEXT and file.stem.startswith(
            ("token", "special", "added", "chat", "vocab", "merges", "tek")
        ):
            (target / file.name).write_bytes(file.read_bytes().decode("utf-8-sig").encode())
        elif file.suffix in _OTHER:
            shutil.copy(file, target)


def read_generation_config(source: Source) -> Any:
    fields = source.json("generation_config.json")
    try:
        with building():
            return None if fields is None else transformers.GenerationConfig.from_dict(fields)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{source.name}/generation_config.json is not valid: {first_line(error)}") from error


def tokenizer_if_any(source: Source, config: Any) -> Any:
    try:
        if has_tokenizer(source):
            return load_tokenizer(source, config)
    except ConfigError as error:
        warn(f"{error} So generation stops only at the tokens that the config names.")
    return None


def template_stops(tokenizer: Any) -> list[int]:
    """The token with which the chat template ends a turn. Many models name it nowhere else."""
    try:
        return [] if tokenizer is None else end_of_turn(tokenizer)
    except ConfigError as error:
        warn(f"{error} So generation stops only at the tokens that the config names.")
        return []


def add_stops(generation_config: Any, tokens: list[int]) -> None:
    known = generation_config.eos_token_id
    known = [] if known is None else [known] if isinstance(known, int) else list(known)
    if new := [token for token in tokens if token not in known]:
        generation_config.eos_token_id = known + new
        generation_config._from_model_config = False
