"""What the text commands do first: from a model's name to its tokenizer, and then to an answer or an engine."""

from collections.abc import Callable
from typing import Any

import torch

from lowvram import api
from lowvram.errors import OptionError
from lowvram.generation.answer import stream_answer
from lowvram.generation.prompts import TooLongError, check_text, encode_prompt
from lowvram.loading.text_files import load_tokenizer
from lowvram.planning.footprint import context_limit
from lowvram.planning.options import DEFAULT_CONTEXT
from lowvram.serving.engine import Engine
from lowvram.survey import survey

MARGIN = 0.9  # of the largest context or batch that fits, since free memory changes between a plan and its load


class Speaker:
    """A model that generates text, before any of its weights are downloaded. `options` are `load`'s."""

    def __init__(self, model_id: str, options: dict[str, Any]) -> None:
        self.name, self._options = model_id, {name: value for name, value in options.items() if value is not None}
        self._options["text_only"] = True
        found = survey(model_id, self._options)
        kind, config = found.architecture.model_class, found.architecture.config
        if not kind.can_generate():
            raise OptionError(f"{model_id} is a {kind.__name__}, which does not generate text.")
        self.tokenizer = load_tokenizer(found.source, config)
        self.limit = context_limit(config) or 2**31
        self.asked: int | None = found.options.context

    def load(self, progress: bool = True, **job: Any) -> Any:
        return api.load(self.name, progress=progress, **self._options | job)

    def engine(self, batch: int, longest: int | None = None, progress: bool = True, **job: Any) -> Engine:
        """Where the options leave them open, it gets up to `batch` sequences of up to `longest` tokens: as much as
        there is room for at the precision that one sequence of the usual context would get."""
        if longest and not self.asked:
            job["context"] = min(longest, self.limit, DEFAULT_CONTEXT)
            if longest > job["context"]:
                most = int(MARGIN * api.plan(self.name, **self._options | job).max_context)
                job["context"] = min(longest, self.limit, max(job["context"], most))
        if batch > 1 and "batch" not in self._options:
            job["batch"] = max(1, min(batch, int(MARGIN * api.plan(self.name, **self._options | job).max_batch)))
        return Engine(self.load(progress, **job), self.tokenizer)


def answer(
    model_id: str,
    prompt: str,
    write: Callable[[str], None],
    max_new_tokens: int,
    temperature: float | None,
    seed: int | None,
    **options: Any,
) -> bool:
    """Whether the model ended the answer itself. `options` are `load`'s. The prompt is checked before any download."""
    check_text(prompt)
    speaker = Speaker(model_id, options)
    tokens = encode_prompt(speaker.tokenizer, prompt, min(speaker.asked or speaker.limit, speaker.limit))
    context = min(speaker.asked or max(DEFAULT_CONTEXT, len(tokens) + max_new_tokens), speaker.limit)
    if len(tokens) >= context:
        remedy = "The model reads no more." if context == speaker.limit else "Raise --context."
        raise OptionError(f"{TooLongError(len(tokens), context)} {remedy}")
    model = speaker.load(context=speaker.asked or context)
    torch.seed() if seed is None else torch.manual_seed(seed)
    limit = min(max_new_tokens, context - len(tokens))
    return stream_answer(model, speaker.tokenizer, tokens, write, limit, temperature)
