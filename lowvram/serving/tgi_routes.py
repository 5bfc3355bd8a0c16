"""Text Generation Inference's /generate, /generate_stream and /info, and / which `InferenceClient` posts to."""

import contextlib
import json
import secrets
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

import fastapi
from fastapi.responses import JSONResponse
from pydantic import Field

from lowvram.errors import OptionError
from lowvram.generation.prompts import encode
from lowvram.serving.request import Finish, Piece, Request, Sampling
from lowvram.serving.service import (
    MOST_ANSWERS,
    MOST_STOPS,
    Alternatives,
    Body,
    Penalty,
    Repetition,
    Service,
    Share,
    Stops,
    parse,
    respond,
)

USUAL_NEW_TOKENS = 100
LONGEST_TOKEN = 32  # characters, as an average that no real text reaches
_REASONS = {Finish.END: "eos_token", Finish.STOP: "stop_sequence", Finish.LENGTH: "length"}


class Grammar(Body):
    type: Literal["json", "json_schema", "regex"]
    value: Any

    def matcher(self, service: Service) -> Any:
        if self.type == "regex":
            return service.grammars.for_regex(self.value)
        schema = self.value
        with contextlib.suppress(ValueError, RecursionError):  # and it is refused for being no object
            schema = json.loads(schema) if isinstance(schema, str) else schema
        wrapped = self.type == "json_schema" and isinstance(schema, dict) and "schema" in schema
        return service.grammars.for_schema(schema["schema"] if wrapped else schema)


class Parameters(Body):
    max_new_tokens: Annotated[int, Field(ge=1)] | None = None
    do_sample: bool = False
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_k: Annotated[int, Field(ge=1)] | None = None
    top_p: Share | None = None
    typical_p: Annotated[float, Field(gt=0, le=1)] | None = None
    repetition_penalty: Repetition | None = None
    frequency_penalty: Penalty = 0
    seed: int | None = None
    stop: Stops = Field(default_factory=list)
    grammar: Grammar | None = None
    truncate: Annotated[int, Field(ge=1)] | None = None
    return_full_text: bool = False
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: Alternatives = 0
    best_of: Literal[1] = 1
    watermark: Literal[False] = False

    def sampling(self, service: Service) -> Sampling:
        """As in TGI, it is greedy unless one of these asks for more."""
        filters = self.model_dump(include={"top_k", "top_p", "typical_p"}, exclude_none=True)
        samples = self.do_sample or bool(filters) or self.temperature not in (None, 0, 1)
        return Sampling(
            temperature=0 if not samples else 1 if self.temperature is None else self.temperature,
            seed=None if not samples else secrets.randbits(53) if self.seed is None else self.seed,
            grammar=self.grammar and self.grammar.matcher(service),
            **filters | self.model_dump(include={"repetition_penalty", "frequency_penalty"}),
        )


class Generate(Body):
    inputs: str
    parameters: Parameters = Parameters()
    stream: bool | None = None

    def _prompt(self, service: Service) -> list[int]:
        tokenizer, context, kept = service.engine.tokenizer, service.engine.context, self.parameters.truncate
        if kept is None or kept >= context:
            return encode(tokenizer, self.inputs, context)
        tokens = encode(tokenizer, self.inputs[-LONGEST_TOKEN * (kept + 8) :])
        start = tokens[: int(tokens[:1] == [tokenizer.bos_token_id] and kept > 1)]
        return start + tokens[len(start) :][len(start) - kept :]

    def prepare(self, service: Service, stream: bool) -> Request:
        given, prompt = self.parameters, self._prompt(service)
        if self.stream not in (None, stream):
            raise OptionError("stream must be left out: /generate gives one answer, and /generate_stream a stream.")
        if stream and given.decoder_input_details:
            raise OptionError("decoder_input_details cannot be streamed.")
        return Request(
            prompt,
            given.max_new_tokens or max(1, min(USUAL_NEW_TOKENS, service.engine.context - len(prompt))),
            given.sampling(service),
            tuple(given.stop),
            keeps_stop=True,
            continues=not service.engine.model.config.is_encoder_decoder,
            alternatives=given.top_n_tokens,
            scores_prompt=given.decoder_input_details,
            reuses=given.seed is None,
        )


def _token(service: Service, token: int, logprob: float | None, text: str | None = None) -> dict[str, Any]:
    special = token in service.engine.special
    text = service.token_text(token) if text is None or (special and not text) else text
    return {"id": token, "text": text, "logprob": logprob, "special": special}


async def _events(
    service: Service, body: Generate, request: Request, pieces: AsyncIterator[tuple[int, Piece]], details: bool
) -> AsyncIterator[dict[str, Any]]:
    texts = [body.inputs * body.parameters.return_full_text]
    async for _, piece in pieces:
        assert piece.score
        texts.append(piece.text)
        token = _token(service, piece.score.token, piece.score.logprob, piece.text)
        event = {"index": len(texts) - 1, "token": token, "generated_text": None, "details": None}
        if piece.score.top:
            event["top_tokens"] = [_token(service, *one) for one in piece.score.top]
        if piece.finish:
            event["generated_text"] = "".join(texts)
        if piece.finish and details:
            counts = {"generated_tokens": request.generated, "input_length": len(request.prompt)}
            event["details"] = {"finish_reason": _REASONS[piece.finish], "seed": request.sampling.seed} | counts
        yield event


async def _whole(
    service: Service, request: Request, stream: AsyncIterator[dict[str, Any]], listed: bool
) -> AsyncIterator[Any]:
    events = [event async for event in stream]
    answer = {"generated_text": events[-1]["generated_text"]}
    if details := events[-1]["details"]:
        scored = [(request.prompt[0], None), *(score[:2] for score in request.prompt_scores)]
        prefill = [_token(service, *one) for one in scored] if request.scores_prompt else []
        answer["details"] = details | {"prefill": prefill, "tokens": [event["token"] for event in events]}
        if request.alternatives:
            answer["details"]["top_tokens"] = [event["top_tokens"] for event in events]
    yield [answer] if listed else answer


def routes(service: Service) -> fastapi.APIRouter:
    router, engine = fastapi.APIRouter(), service.engine

    @router.post("/")
    @router.post("/generate")
    @router.post("/generate_stream")
    async def generate(http: fastapi.Request) -> fastapi.Response:
        body, path = parse(Generate, await http.body()), http.scope["path"]
        stream = bool(body.stream) if path == "/" else path == "/generate_stream"
        request = await service.prepared(body.prepare, service, stream)
        given = body.parameters
        details = given.details or given.decoder_input_details or given.top_n_tokens > 0
        events = _events(service, body, request, service.start(http, [request]), details)
        return await respond(http, events if stream else _whole(service, request, events, path == "/"), stream)

    @router.get("/info")
    async def info() -> fastapi.Response:
        plan = engine.plan
        return JSONResponse(
            {
                "model_id": service.name,
                "model_dtype": plan.dtype,
                "model_device_type": engine.model.device.type,
                "model_pipeline_tag": "text-generation",
                "max_concurrent_requests": service.most_requests,
                "max_best_of": 1,
                "max_stop_sequences": MOST_STOPS,
                "max_input_tokens": engine.context - 1,
                "max_total_tokens": engine.context,
                "max_batch_total_tokens": engine.pool.size,
                "max_batch_size": engine.places,
                "max_client_batch_size": MOST_ANSWERS,
                "router": "lowvram",
                "precision": plan.precision,
                "planned_bytes": {use.device: use.total for use in plan.devices},
                "requests": engine.load,
            }
        )

    return router
