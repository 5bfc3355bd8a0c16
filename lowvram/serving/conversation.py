"""From messages and tools, as OpenAI's clients write them, to the text of a prompt."""

import inspect
import json
from typing import Any

from lowvram.errors import OptionError, some_of, warn
from lowvram.generation.prompts import encode, render

Message = dict[str, Any]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_TEXT_FIELDS = ("name", "tool_call_id", "reasoning_content", "reasoning")
_TOOLS = """You can call these functions:
<tools>
{}
</tools>
To call one, answer with <tool_call>{{"name": "its name", "arguments": {{...}}}}</tool_call>. Otherwise answer in words.

"""


def _content(where: str, content: object) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    for part in content if isinstance(content, list) else [None]:
        if not isinstance(part, dict) or part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise OptionError(f"{where}.content must be text, or a list of text parts. Images and audio are not read.")
    return "\n".join(part["text"] for part in content)  # type: ignore[attr-defined]


def _call(where: str, call: Any) -> dict[str, Any]:
    """Clients send the arguments as a string of JSON, and templates expect an object."""
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise OptionError(f"{where} must have a function with a name.")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise OptionError(f"{where}.function.arguments must be a JSON object.")
    named = {"id": call["id"]} if isinstance(call.get("id"), str) else {}
    return named | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _message(where: str, given: object) -> Message:
    if not isinstance(given, dict) or str(given.get("role")) not in _ROLES:
        raise OptionError(f"{where} must be an object whose role is one of {', '.join(_ROLES)}.")
    fields = {name: value for name, value in given.items() if value not in (None, [])}  # as clients send answers back
    if unknown := set(fields) - {"role", "content", "tool_calls", *_TEXT_FIELDS}:
        raise OptionError(f"{where} has {some_of(unknown):.200}, which is not supported.")
    if odd := [name for name in _TEXT_FIELDS if not isinstance(fields.get(name, ""), str)]:
        raise OptionError(f"{where}.{odd[0]} must be text.")
    if "content" not in fields and fields["role"] != "assistant":
        raise OptionError(f"{where} has no content.")
    if calls := fields.pop("tool_calls", None):
        calls = calls if isinstance(calls, list) else [None]
        fields["tool_calls"] = [_call(f"{where}.tool_calls[{index}]", call) for index, call in enumerate(calls)]
    return fields | {"role": _ROLES[fields["role"]], "content": _content(where, fields.get("content"))}


def _in_words(messages: list[Message]) -> list[Message]:
    """For a template that knows nothing of calls and their results."""
    plain: list[Message] = []
    for message in messages:
        calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ()))
        content = message["content"] + "".join(f"<tool_call>{call}</tool_call>" for call in calls)
        if message["role"] != "tool":
            plain.append(message | {"content": content})
        elif plain and plain[-1]["role"] == "user":  # some templates insist that the roles take turns
            plain[-1]["content"] += f"\n<tool_response>{content}</tool_response>"
        else:
            plain.append({"role": "user", "content": f"<tool_response>{content}</tool_response>"})
    return plain


class Conversation:
    def __init__(
        self,
        tokenizer: Any,
        messages: object,
        tools: list[dict[str, Any]] | None = None,
        variables: dict[str, Any] | None = None,
    ) -> None:
        """`variables` go to the template, as `enable_thinking` does."""
        if not tokenizer.chat_template:
            raise OptionError("This model has no chat template, so it takes a prompt to continue, and no messages.")
        if not isinstance(messages, list) or not messages:
            raise OptionError("messages must be a list of at least one message.")
        self._tokenizer, self._options = tokenizer, dict(variables or {})
        reserved = {"messages", "conversations", *inspect.signature(tokenizer.apply_chat_template).parameters}
        if unknown := [name for name in self._options if name in reserved or not knows(tokenizer, name)]:
            raise OptionError(f"The model's chat template has no setting {some_of(unknown):.200}.")
        self._messages = [_message(f"messages[{index}]", message) for index, message in enumerate(messages)]
        if not knows(tokenizer, "tool_calls"):
            self._messages = _in_words(self._messages)
        if tools and knows(tokenizer, "tools"):
            self._options["tools"] = tools
        elif tools:
            warn("The model's chat template has no place for tools, so they are described in the first message.")
            listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            self._messages[0]["content"] = _TOOLS.format(listed) + self._messages[0]["content"]
        self.text = render(tokenizer, self._messages, add_generation_prompt=True, **self._options)

    def tokens(self, context: int | None) -> list[int]:
        tokens = encode(self._tokenizer, self.text, context, templated=True)
        if getattr(self._tokenizer, "sanitize_control_tokens", False):  # a model's wish that only this call honours
            given = {"add_generation_prompt": True, "return_dict": False} | self._options
            return self._tokenizer.apply_chat_template(self._messages, **given)
        return tokens

    def opening(self) -> str:
        """What the template has already written of the answer's turn, such as <think>."""
        before = render(self._tokenizer, self._messages, **self._options)
        return self.text[len(before) :] if self.text.startswith(before) else self.text[-64:]


def knows(tokenizer: Any, name: str) -> bool:
    """Whether the chat template speaks of a variable or field."""
    return name.isidentifier() and name in str(tokenizer.chat_template)
