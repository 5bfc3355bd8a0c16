"""The fields of OpenAI's requests that are honoured, and how they become the engine's requests."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, StrictInt, field_validator

from lowvram.errors import OptionError
from lowvram.generation.prompts import encode
from lowvram.serving.conversation import Conversation, knows
from lowvram.serving.replies import Reply
from lowvram.serving.request import Request, Sampling
from lowvram.serving.service import MOST_ANSWERS, Alternatives, Body, Penalty, Repetition, Service, Share, Stops

_ANY_MODEL = ("", "default", "dummy", "tgi")  # what clients send to a server that has one model


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Schema(Body):
    name: str = ""
    description: str = ""
    strict: bool = True
    value: dict[str, Any] = Field(alias="schema")


class Format(Body):
    type: Literal["text", "json_object", "json_schema", "json", "regex"]  # the last two, and `value`, are TGI's
    json_schema: Schema | None = None
    value: Any = None

    def grammar(self, service: Service) -> Any:
        schema = self.json_schema.value if self.json_schema else self.value
        if self.type == "text" and schema is None:
            return None
        if self.type == "text" or (schema is None and self.type != "json_object"):
            raise OptionError(f"response_format {self.type} {'needs a' if schema is None else 'takes no'} schema.")
        if self.type == "regex":
            return service.grammars.for_regex(schema)
        return service.grammars.for_schema({"type": "object"} if schema is None else schema)


class Function(Body):
    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class Common(Body):
    model: str = ""
    n: Annotated[int, Field(ge=1, le=MOST_ANSWERS)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: Stops = Field(default_factory=list)
    seed: int | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Share | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(default_factory=dict)
    response_format: Format = Format(type="text")
    # As in vLLM and llama.cpp.
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Share | None = None
    repetition_penalty: Repetition | None = None
    ignore_eos: bool = False
    # A label, which asks nothing of the answer.
    user: str = ""

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def requests(self, service: Service, prompts: list[list[int]], grammar: Any, **fields: Any) -> list[Request]:
        """`n` for each prompt. One with a seed reads its prompt afresh, so that what is cached cannot change it."""
        if self.model not in (*_ANY_MODEL, service.name, service.name.rpartition("/")[2]):
            raise OptionError(f"model is {self.model!r:.100}, but this server has only {service.name}.")
        if grammar and self.ignore_eos:
            raise OptionError("ignore_eos cannot go on past the end of a response_format or of a required call.")
        varies = self.n > 1 and self.temperature is None and not service.engine.model.generation_config.do_sample
        sampling = Sampling(
            temperature=1.0 if varies else self.temperature,
            top_k=self.top_k and max(0, self.top_k),
            bias=self.logit_bias,
            grammar=grammar,
            **self.model_dump(
                include={"top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"}
            ),
        )
        return [
            Request(
                prompt,
                sampling=replace(sampling, seed=None if self.seed is None else self.seed + index),
                stops=tuple(self.stop),
                endless=self.ignore_eos,
                reuses=self.seed is None or index > 0,
                **fields,
            )
            for prompt in prompts
            for index in range(self.n)
        ]


class Completion(Common):
    prompt: list[str] | list[list[StrictInt]]
    max_tokens: Annotated[int, Field(ge=0)] = 16
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    @field_validator("prompt", mode="before")
    @classmethod
    def _several(cls, prompt: Any) -> Any:
        return prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]

    def prepare(self, service: Service) -> list[Request]:
        if len(self.prompt) * self.n > MOST_ANSWERS:
            raise OptionError(f"{len(self.prompt) * self.n:,} answers are asked for, and the limit is {MOST_ANSWERS}.")
        engine = service.engine
        prompts = [
            encode(engine.tokenizer, one, engine.context) if isinstance(one, str) else one for one in self.prompt
        ]
        grammar = self.response_format.grammar(service)
        return self.requests(
            service,
            prompts,
            grammar,
            limit=self.max_tokens,
            continues=not engine.model.config.is_encoder_decoder,
            alternatives=self.logprobs,
            scores_prompt=self.echo and self.logprobs is not None,
        )


class Chat(Common):
    messages: list[Any]
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Annotated[list[Tool], Field(max_length=128)] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    # What is done anyway, and more labels.
    store: Literal[False] = False
    modalities: list[Literal["text"]] = Field(default_factory=list)
    service_tier: Literal["auto", "default"] = "auto"
    metadata: dict[str, str] = Field(default_factory=dict)
    safety_identifier: str = ""
    prompt_cache_key: str = ""

    def _offered(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """The tools that the model is shown, and the functions of which it has to call one."""
        shown = [] if self.tool_choice == "none" else self.tools
        tools = [tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in shown]
        if tools and self.response_format.type != "text":
            raise OptionError("response_format cannot be combined with tools, unless tool_choice is none.")
        if self.tool_choice in ("auto", "none"):
            if any(tool.function.strict for tool in shown):
                raise OptionError("A strict tool is held to its schema only if tool_choice is required or names it.")
            return tools, []
        name = self.tool_choice.function.name if isinstance(self.tool_choice, Tool) else None
        if not (forced := [tool["function"] for tool in tools if name in (None, tool["function"]["name"])]):
            raise OptionError(f"tool_choice asks for {name or 'a call'}, but tools has no such function.")
        return tools, forced

    def _variables(self, tokenizer: Any, constrained: bool) -> dict[str, Any]:
        """A grammar leaves no room for reasoning, so a template that can is told to start none."""
        variables: dict[str, Any] = {}
        if knows(tokenizer, "enable_thinking") and (constrained or self.reasoning_effort == "none"):
            variables["enable_thinking"] = False
        if self.reasoning_effort and not (variables and self.reasoning_effort == "none"):
            variables["reasoning_effort"] = self.reasoning_effort
        return variables | self.chat_template_kwargs

    def prepare(self, service: Service) -> tuple[list[Request], list[Reply]]:
        if self.top_logprobs and not self.logprobs:
            raise OptionError("top_logprobs needs logprobs to be true.")
        engine, replies, (tools, forced) = service.engine, service.replies, self._offered()
        grammar = service.grammars.for_call(forced) if forced else self.response_format.grammar(service)
        variables = self._variables(engine.tokenizer, grammar is not None)
        conversation = Conversation(engine.tokenizer, self.messages, tools, variables)
        requests = self.requests(
            service,
            [conversation.tokens(engine.context)],
            grammar,
            limit=min(filter(None, [self.max_tokens, self.max_completion_tokens]), default=None),
            keeps_special=not grammar and replies.parses(tools),
            alternatives=self.top_logprobs if self.logprobs else None,
        )
        if grammar:
            return requests, [replies.forced_call(tools) if forced else replies.plain() for _ in requests]
        return requests, [replies.free(conversation, tools) for _ in requests]
