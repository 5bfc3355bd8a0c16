"""From an answer's tokens to its text as they come, up to a stop string."""

from typing import Any

from lowvram.serving.request import Request

CONTEXT_TOKENS = 4  # a token's text depends on those before it: on whether it keeps its leading space
LONGEST_WAIT = 8  # tokens; after so many, bytes that form no character never will


def special_tokens(tokenizer: Any) -> dict[int, str]:
    added = {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    return added | dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=False))


def decode(tokenizer: Any, tokens: list[int]) -> str:
    return tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


class Text:
    def __init__(self, tokenizer: Any, request: Request, special: dict[int, str]) -> None:
        self._tokenizer, self._request = tokenizer, request
        self._skipped = {} if request.keeps_special else special
        self._shown = request.prompt[-CONTEXT_TOKENS:] if request.continues else []
        self._waiting: list[int] = []  # tokens that end in part of a character
        self._tail = ""  # text that may be the start of a stop string
        self.stopped = False

    def _decoded(self, last: bool) -> str:
        if not self._waiting:
            return ""
        before, text = (decode(self._tokenizer, tokens) for tokens in (self._shown, self._shown + self._waiting))
        if text.endswith("\ufffd") and not last and len(self._waiting) < LONGEST_WAIT:
            return ""
        self._shown, self._waiting = self._waiting, []
        return text[len(before) :]

    def add(self, token: int | None, last: bool) -> str:
        """The text that can now be shown. With `last`, nothing is held back."""
        if token is not None and token not in self._skipped:
            self._waiting.append(token)
        stops, keeps = self._request.stops, self._request.keeps_stop
        text, given = self._tail + self._decoded(last), len(self._tail) * keeps
        if found := [(start + len(stop), start) for stop in stops if (start := text.find(stop)) >= 0]:
            self.stopped = True
            end, start = min(found)
            return text[given : end if keeps else start]
        starts = range(max(0, len(text) - max(map(len, stops), default=0)), len(text))
        held = next((start for start in starts if any(stop.startswith(text[start:]) for stop in stops)), len(text))
        self._tail = text[held:]
        return text[given : len(text) if keeps or last else held]
