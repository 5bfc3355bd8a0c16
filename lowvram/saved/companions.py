"""The files that are saved beside the weights: the tokenizer, the processor, the generation config and remote code."""

import shutil
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import custom_object_save

from lowvram.errors import LowVramError, OptionError, warn
from lowvram.loading import text_files
from lowvram.loading.source import Source
from lowvram.saved.folder import crc, earlier_save

_PROCESSOR = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)


def write_companions(model: Any, stage: Path, target: Path, tokenizer: Any) -> dict[str, int]:
    """The CRC-32 of each file that a later save may replace or remove."""
    source: Source | None = getattr(model, "lowvram_source", None)
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise OptionError(
            f"tokenizer is {tokenizer!r:.60}. Pass the object that AutoTokenizer.from_pretrained returns."
        )
    try:
        if source and (model.config.sub_configs or not text_files.reads_text(model)):
            for file in filter(None, (source.file(name, optional=True) for name in _PROCESSOR)):
                shutil.copyfile(file, stage / file.name)
        if tokenizer is None and source and text_files.has_tokenizer(source):
            text_files.load_tokenizer(source, model.config).save_pretrained(stage)
    except LowVramError as error:
        warn(f"{error} So the save lacks the files that prepare the model's input.")
    if tokenizer is not None:
        tokenizer.save_pretrained(stage)
    kept = tokenizer is None and _keeps_its_own(model, stage, target)
    if model.can_generate():
        model.generation_config.to_json_file(stage / "generation_config.json")
    if model._auto_class is not None:  # the code of a model from a repository
        custom_object_save(model, stage, config=model.config)
    written = {file.relative_to(stage).as_posix(): crc(file) for file in sorted(stage.rglob("*")) if file.is_file()}
    before = earlier_save(target) if kept else None
    return (before.companions if before else {}) | written


def _keeps_its_own(model: Any, stage: Path, target: Path) -> bool:
    """A tokenizer that the user has saved in the target stays, since it may have more tokens than the source's."""
    before = earlier_save(target)
    ours = before.companions if before else {}
    there, here = ({n: crc(at / n) for n in text_files.TOKENIZER_SIGNS if (at / n).is_file()} for at in (target, stage))
    if any(found not in (ours.get(name), here.get(name)) for name, found in there.items()):
        if here:
            warn(f"{target} has a tokenizer of its own, which is kept. To replace it, pass tokenizer=.")
        shutil.rmtree(stage)
        stage.mkdir()
        return True
    if not here and text_files.reads_text(model):
        warn(f"No tokenizer is at hand, so none is saved in {target}. Pass tokenizer=, or save it there yourself.")
    return False
