"""Telling an answer's reasoning, content and tool calls apart as it streams, with transformers' parser."""

import inspect
import json
import re
import secrets
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from lowvram.serving.conversation import Conversation
from lowvram.serving.engine import Engine

_REASONING = ("reasoning_content", "reasoning", "thinking")
_THINKING = {"open": "<think>", "close": "</think>", "content": "text"}
# The forms of Hermes, of Mistral and of Llama 3, which may write the JSON alone.
_CALLS = {
    "open_pattern": r'\s*(?:<tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>|(?=\{\s*"name"\s*:))',
    "close": "</tool_call>",
    "repeats": True,
    "content": "json",
}


def _template(**fields: dict[str, Any]) -> dict[str, Any]:
    return {"start_anchor_pattern": r"\A", "fields": fields | {"content": {"content": "text"}}}


def _known_template(engine: Engine) -> dict[str, Any]:
    """The tokenizer's own, else the one that transformers has for the family, else the most usual forms."""
    from transformers.cli.serving.utils import get_response_template

    config = engine.model.config
    either = SimpleNamespace(config=config, model_type=config.model_type)  # its versions take a model or a config
    thinks = {"reasoning_content": _THINKING} if "think>" in str(engine.tokenizer.chat_template) else {}
    return get_response_template(engine.tokenizer, either) or _template(**thinks, tool_calls=_CALLS)


class Reply:
    """One answer. It yields OpenAI's deltas. From what looks like a call and is none, all is content."""

    def __init__(self, parser: Any, names: Iterable[str], special: re.Pattern[str] | None) -> None:
        self._parser, self._names, self._special = parser, set(names), special
        self._untold = self._body = ""  # what is in no delta yet, and the part of it inside a call
        self._begun: set[str] = set()
        self.calls = 0

    def feed(self, text: str, last: bool) -> Iterator[dict[str, Any]]:
        self._untold += text
        if self._parser:
            try:
                for event in [*self._parser.feed(text), *(self._parser.finalize()[1] if last else ())]:
                    yield from self._deltas(event)
                return
            except Exception:  # a parser raises whatever its formats do
                self._parser, self._untold = None, re.sub(r"\A</\w+>", "", self._untold)  # which closed the last part
        text, self._untold = self._untold, ""
        yield from self._text("content", text)

    def _told(self, text: str) -> None:
        self._untold = "" if self._untold.endswith(text) else self._untold.split(text, 1)[-1]

    def _deltas(self, event: dict[str, Any]) -> Iterator[dict[str, Any]]:
        kind, field = event["type"], event["field"]
        if kind == "region_chunk" and field == "tool_calls":
            self._body += event["text"]
        elif kind == "region_chunk":
            self._told(event["text"])
            yield from self._text("reasoning_content" if field in _REASONING else "content", event["text"])
        elif kind == "region_close" and field == "tool_calls":
            calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
            functions = [call.get("function", call) for call in calls]
            if not {function["name"] for function in functions} <= self._names:
                raise ValueError("a function that was not offered")
            self._told(self._body)
            self._body = ""
            yield from map(self._call, functions)

    def _text(self, field: str, text: str) -> Iterator[dict[str, Any]]:
        if self._special:
            text = self._special.sub("", text)
            text = text if field in self._begun else text.lstrip()  # of the blank lines between the parts
        if text:
            self._begun.add(field)
            yield {field: text}

    def _call(self, function: Any) -> dict[str, Any]:
        arguments = function.get("arguments", function.get("parameters", {}))
        arguments = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        self.calls += 1
        identity = {"index": self.calls - 1, "id": secrets.token_hex(5)[:9]}  # Mistral's template insists on nine
        return {
            "tool_calls": [
                identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
            ]
        }


class Replies:
    """How one model's answers are parsed."""

    def __init__(self, engine: Engine) -> None:
        self._template = _known_template(engine) if engine.tokenizer.chat_template else _template()
        longest_first = sorted(engine.special.values(), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def parses(self, tools: list[dict[str, Any]]) -> bool:
        return bool(tools) or any(name in self._template["fields"] for name in _REASONING)

    def free(self, conversation: Conversation, tools: list[dict[str, Any]]) -> Reply:
        """For an answer in the model's own form, with its special tokens if it `parses`."""
        if not self.parses(tools):
            return self.plain()
        fields = {name: field for name, field in self._template["fields"].items() if tools or name != "tool_calls"}
        fields = {"tool_calls": _CALLS} | fields if tools else fields
        typed = {"tools": tools} if "tools" in inspect.signature(ResponseParser).parameters else {}
        parser = ResponseParser(self._template | {"fields": fields}, prefix=conversation.opening(), **typed)
        return Reply(parser, (tool["function"]["name"] for tool in tools), self._special)

    def forced_call(self, tools: list[dict[str, Any]]) -> Reply:
        """For an answer that a grammar holds to one call in JSON."""
        whole = {"open_pattern": r"\A(?=\{)", "content": "json"}
        parser = ResponseParser(_template(tool_calls=whole), prefix="")
        return Reply(parser, (tool["function"]["name"] for tool in tools), None)

    @staticmethod
    def plain() -> Reply:
        return Reply(None, (), None)
