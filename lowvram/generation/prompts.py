"""Chat templates: what goes into the model, and the token at which its turn ends."""

import contextlib
import re
from typing import Any

from lowvram.errors import ConfigError, OptionError, first_line

_MARK = "the end of an answer"
_SLICE = 2**16  # characters
_UNDECODED = re.compile("[\ud800-\udfff]")  # Python's stand-ins for bytes that are not UTF-8


class TooLongError(OptionError):
    """A prompt, or a prompt with its answer, is longer than the context."""

    def __init__(self, tokens: int, context: int, answer: int | None = None, exact: bool = True) -> None:
        asked = f" and {answer:,} more are asked for" if answer and tokens < context else ""
        super().__init__(
            f"The prompt has {'' if exact else 'about '}{tokens:,} tokens{asked}, and the context holds {context:,}."
        )


def render(tokenizer: Any, messages: list[dict[str, Any]], **options: Any) -> str:
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, **options)
    except Exception as error:  # a template is a program, and can raise anything
        raise ConfigError(f"The model's chat template fails: {first_line(error).rstrip('.')}.") from error


def check_text(prompt: str) -> None:
    if not prompt.strip():
        raise OptionError("The prompt is empty.")
    if _UNDECODED.search(prompt):
        raise OptionError("The prompt is not valid UTF-8.")


def encode(tokenizer: Any, text: str, context: int | None = None, templated: bool = False) -> list[int]:
    """A text far past the context is refused from its first slices: a tokenizer takes 100 times its input's memory."""
    check_text(text)
    if context and len(text) > _SLICE:
        count = 0
        for start in range(0, len(text), _SLICE):
            count += len(tokenizer(text[start : start + _SLICE], verbose=False).input_ids)
            if count > 2 * context:
                raise TooLongError(count * len(text) // min(len(text), start + _SLICE), context, exact=False)
    return tokenizer(text, add_special_tokens=not templated, verbose=False).input_ids


def encode_prompt(tokenizer: Any, prompt: str, context: int | None = None) -> list[int]:
    """One user turn where the model has a chat template, else text to continue."""
    if not tokenizer.chat_template:
        return encode(tokenizer, prompt, context)
    check_text(prompt)
    text = render(tokenizer, [{"role": "user", "content": prompt}], add_generation_prompt=True)
    return encode(tokenizer, text, context, templated=True)


def encode_passage(tokenizer: Any, passage: str) -> list[int]:
    """A passage with a line that starts with >>> is a question and its answer."""
    question, sign, answer = passage.partition("\n>>> ")
    if sign and tokenizer.chat_template:
        with contextlib.suppress(ConfigError):  # which `load` reports once, when it looks for the end of a turn
            text = render(tokenizer, [{"role": "user", "content": question}, {"role": "assistant", "content": answer}])
            return tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    return tokenizer(passage, verbose=False).input_ids


def end_of_turn(tokenizer: Any) -> list[int]:
    """The added token that the template writes straight after an answer, if there is one."""
    if not tokenizer.chat_template:
        return []
    text = render(tokenizer, [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARK}])
    after = text.partition(_MARK)[2].lstrip()
    matches = [(len(token), index) for token, index in tokenizer.get_added_vocab().items() if after.startswith(token)]
    return [max(matches)[1]] if after and matches else []
