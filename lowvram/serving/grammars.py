"""Holding an answer to a JSON schema, a regular expression or a tool call, with llguidance."""

import json
from functools import cached_property
from typing import Any

from lowvram.errors import OptionError, first_line
from lowvram.serving.engine import Engine
from lowvram.weights.pages import release_freed_memory

# With free whitespace, a model that would rather write something else writes spaces up to its limit.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def _json_rule(schema: object) -> str:
    if not isinstance(schema, dict):
        raise OptionError(f"A JSON schema must be an object, not {schema!r:.40}.")
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT})


def _arguments(schema: dict[str, Any]) -> dict[str, Any]:
    """A schema allows names that it does not list, but the function behind it would fail on them."""
    plain = schema.keys() <= {"type", "properties", "required", "title", "description", "$defs", "$schema"}
    closed = not schema or (plain and "properties" in schema)
    return {"type": "object"} | ({"additionalProperties": False} if closed else {}) | schema


class Grammars:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @cached_property
    def _tokenizer(self) -> Any:
        """It takes a second and much memory, so it is made when first needed."""
        from llguidance.hf import from_tokenizer

        engine = self._engine
        try:
            return from_tokenizer(engine.tokenizer, max(engine.vocabulary, len(engine.tokenizer)), engine.ends)
        except ValueError as error:
            raise OptionError(f"This model's tokenizer cannot follow a grammar: {first_line(error)}.") from error
        finally:
            release_freed_memory()

    def _matcher(self, lark: str) -> Any:
        from llguidance import LLMatcher

        matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0)
        if problem := matcher.get_error() or "".join(matcher.get_grammar_warnings()):
            raise OptionError(f"The schema or pattern cannot be followed: {problem.splitlines()[0]:.300}")
        return matcher

    def for_schema(self, schema: object) -> Any:
        return self._matcher(f"start: {_json_rule(schema)}")

    def for_regex(self, pattern: object) -> Any:
        from llguidance import regex_to_lark

        if not isinstance(pattern, str):
            raise OptionError(f"A regular expression must be a string, not {pattern!r:.40}.")
        return self._matcher(f"start: /{regex_to_lark(pattern, '')}/")

    def for_call(self, functions: list[dict[str, Any]]) -> Any:
        """One call, as {"name": ..., "arguments": ...}. Each schema has a rule of its own, for its `$ref`s."""
        rules = ["start: " + " | ".join(f"call_{index}" for index in range(len(functions)))]
        for index, function in enumerate(functions):
            opening = f'{{"name": {json.dumps(function["name"])}, "arguments": '
            rules.append(f'call_{index}: {json.dumps(opening)} arguments_{index} "}}"')
            rules.append(f"arguments_{index}: {_json_rule(_arguments(function.get('parameters') or {}))}")
        return self._matcher("\n".join(rules))

    def token_bytes(self, token: int) -> bytes | None:
        """For a token that is part of a character."""
        try:
            return self._tokenizer.decode_bytes([token])
        except OptionError:
            return None
