"""A file of prompts: one JSON object a line."""

import hashlib
import io
import json
import re
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from lowvram.errors import OptionError
from lowvram.generation.prompts import encode_prompt
from lowvram.serving.conversation import Conversation

LONGEST_LINE = 2**24  # characters
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")  # which JSON allows, and terminals or line readers obey


def to_json(value: Any) -> str:
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(value, ensure_ascii=False))


def parse(line: str) -> dict[str, Any]:
    if len(line) > LONGEST_LINE:
        raise OptionError(f"The line is longer than {LONGEST_LINE:,} characters.")
    try:
        row = json.loads(line.encode())
    except UnicodeError as error:
        raise OptionError("The line is not valid UTF-8. Save the file as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}: column {error.colno:,}" if isinstance(error, json.JSONDecodeError) else error
        raise OptionError(f"The line is not JSON ({cause}). Each line must be one whole object.") from error
    if not isinstance(row, dict):
        raise OptionError('The line is not a JSON object. Each line must be one, as in {"prompt": "Hello"}.')
    return row


def prompt_of(line: str, tokenizer: Any, context: int, field: str) -> list[int]:
    row = parse(line)
    messages, prompt = row.get("messages"), row.get("prompt")
    if row.get(field) is not None:
        raise OptionError(f"The row already has {field!r}. Pass --output-field to give the answer another name.")
    if messages is not None:
        return Conversation(tokenizer, messages).tokens(context)
    if not isinstance(prompt, str):
        raise OptionError("The row needs `messages`, or a `prompt` that is text.")
    return encode_prompt(tokenizer, prompt, context)


def with_result(line: str, number: int, result: dict[str, str]) -> str:
    """The row's own text is kept, so that no number is rounded or respelled. A line that is no row is quoted."""
    try:
        row = parse(line)
    except OptionError:
        return to_json({"line": number, "input": line[:10_000]} | result)
    if not row or row.keys() & result.keys():
        return to_json(row | result)
    return f"{line[:-1]}, {to_json(result)[1:]}"


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Those that are not blank, with their numbers. One past the limit is cut just after it."""
    with sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
        raw = io.BufferedReader(file)  # type: ignore[type-var]
        encoding = json.detect_encoding(raw.peek(4)[:4])
        text, number = io.TextIOWrapper(raw, encoding, "surrogateescape"), 0
        while line := text.readline(LONGEST_LINE + 2):
            number, rest = number + 1, line
            while rest and not rest.endswith("\n"):
                rest = text.readline(LONGEST_LINE)
            if line := line if len(line) > LONGEST_LINE + 1 else line.lstrip("\ufeff").strip():
                yield number, line


class _Place(NamedTuple):
    number: int
    offset: int
    size: int


class Rows:
    """They are copied to a scratch file, so that the input may be a pipe, or change, and need not fit in memory."""

    def __init__(self, path: Path, scratch: IO[bytes]) -> None:
        self._file, self._places, self._lock = scratch, list[_Place](), threading.Lock()
        digest = hashlib.sha256()
        try:
            for number, line in _lines(path):
                data = f"{line}\n".encode(errors="surrogatepass")
                self._places.append(_Place(number, scratch.tell(), scratch.write(data) - 1))
                digest.update(data)
        except (OSError, UnicodeError) as error:
            raise OptionError(f"{path} cannot be read: {getattr(error, 'strerror', error)}.") from error
        if not self._places:
            raise OptionError(f"{path} has no rows.")
        if self[0].startswith("[") and self[-1].endswith("]"):
            raise OptionError(f"{path} holds a JSON array, and must have one object a line, as `jq -c '.[]'` writes.")
        self.digest = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> str:
        with self._lock:
            self._file.seek(self._places[index].offset)
            return self._file.read(self._places[index].size).decode(errors="surrogatepass")

    def number(self, index: int) -> int:
        """Of its line in the input."""
        return self._places[index].number
