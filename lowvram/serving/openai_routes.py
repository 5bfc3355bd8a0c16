"""OpenAI's /v1/chat/completions, /v1/completions and /v1/models."""

import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

import fastapi
from fastapi.responses import JSONResponse

from lowvram.serving.openai_bodies import Chat, Common, Completion
from lowvram.serving.replies import Reply
from lowvram.serving.request import Finish, Piece, Request, Score
from lowvram.serving.service import Service, error_body, parse, respond
from lowvram.serving.text import decode

Choice = dict[str, Any]
Pieces = AsyncIterator[tuple[int, Piece]]

_REASONS = {Finish.END: "stop", Finish.STOP: "stop", Finish.LENGTH: "length", None: None}


def _usage(requests: list[Request], n: int) -> dict[str, Any]:
    prompt, answers = sum(len(one.prompt) for one in requests[::n]), sum(one.generated for one in requests)
    counts = {"prompt_tokens": prompt, "completion_tokens": answers, "total_tokens": prompt + answers}
    return counts | {"prompt_tokens_details": {"cached_tokens": sum(one.reused for one in requests[::n])}}


def _merge(whole: dict[str, Any], part: dict[str, Any]) -> None:
    """Adds a streamed part to what came before it: texts and lists are joined."""
    for name, value in part.items():
        if isinstance(value, dict) and whole.get(name):
            _merge(whole[name], value)
        elif isinstance(value, str | list) and whole.get(name):
            whole[name] += value
        elif value is not None or name not in whole:
            whole[name] = value


async def _envelopes(
    service: Service, body: Common, requests: list[Request], choices: AsyncIterator[Choice]
) -> AsyncIterator[Any]:
    chat = isinstance(body, Chat)
    kind = "chat.completion" + ".chunk" * body.stream if chat else "text_completion"
    head = {"id": f"{'chat' * chat}cmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time())}
    head |= {"model": service.name, "system_fingerprint": service.engine.plan.summary}
    if body.stream:
        async for choice in choices:
            yield head | {"choices": [choice]}
        if body.stream_options.include_usage:
            yield head | {"choices": [], "usage": _usage(requests, body.n)}
        yield "[DONE]"
        return
    whole: list[Choice] = [{} for _ in requests]
    async for choice in choices:
        _merge(whole[choice["index"]], choice)
    for choice in whole if chat else ():
        message = choice["message"] = choice.pop("delta")
        for call in message.get("tool_calls", ()):
            del call["index"]
            message["content"] = message["content"] or None
    yield head | {"choices": whole, "usage": _usage(requests, body.n)}


def _chat_logprobs(service: Service, score: Score) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        text = service.token_text(token)
        raw = service.grammars.token_bytes(token) if "\ufffd" in text else text.encode()
        return {"token": text, "logprob": logprob, "bytes": (raw and list(raw)) or None}

    return {"content": [entry(score.token, score.logprob) | {"top_logprobs": [entry(*one) for one in score.top]}]}


async def _chat_choices(
    service: Service, body: Chat, requests: list[Request], replies: list[Reply], pieces: Pieces
) -> AsyncIterator[Choice]:
    def choice(index: int, delta: dict[str, Any], logprobs: Any = None, reason: str | None = None) -> Choice:
        return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}

    for index in range(len(requests)):
        yield choice(index, {"role": "assistant", "content": ""})
    async for index, piece in pieces:
        reply, reason, delta = replies[index], _REASONS[piece.finish], dict[str, Any]()
        for part in reply.feed(piece.text, last=reason is not None):
            _merge(delta, part)
            if reply.calls and not body.parallel_tool_calls:
                requests[index].cancelled, reason = True, "stop"
                break
        logprobs = _chat_logprobs(service, piece.score) if piece.score and piece.finish is not Finish.END else None
        if delta or logprobs:
            yield choice(index, delta, logprobs)
        if reason:
            yield choice(index, {}, reason="tool_calls" if reply.calls and reason == "stop" else reason)


def _text_logprobs(service: Service, first: list[int], scores: list[Score], offset: int) -> tuple[dict[str, Any], int]:
    """And the offset after them. Nothing comes before a prompt's `first` token, so it has no score."""
    texts, offsets = [service.token_text(token) for token in [*first, *(score.token for score in scores)]], []
    for text in texts:
        offsets.append(offset)
        offset += len(text)
    tops = [{service.token_text(token): logprob for token, logprob in reversed(score.top)} for score in scores]
    unscored: list[Any] = [None] * len(first)
    logprobs = {"tokens": texts, "token_logprobs": unscored + [score.logprob for score in scores]}
    return logprobs | {"top_logprobs": unscored + tops, "text_offset": offsets}, offset


async def _text_choices(
    service: Service, body: Completion, requests: list[Request], pieces: Pieces
) -> AsyncIterator[Choice]:
    offsets: dict[int, int] = {}
    async for index, piece in pieces:
        request, text, first, scores = requests[index], piece.text, [], [piece.score] if piece.score else []
        if index not in offsets:
            given = body.prompt[index // body.n]
            prompt = given if isinstance(given, str) else decode(service.engine.tokenizer, given)
            offsets[index] = 0 if body.echo else len(prompt)
            if body.echo:
                text, first, scores = prompt + text, request.prompt[:1], request.prompt_scores + scores
        logprobs = None
        if body.logprobs is not None:
            logprobs, offsets[index] = _text_logprobs(service, first, scores, offsets[index])
        if text or logprobs or piece.finish:
            yield {"index": index, "text": text, "logprobs": logprobs, "finish_reason": _REASONS[piece.finish]}


def routes(service: Service) -> fastapi.APIRouter:
    router = fastapi.APIRouter(prefix="/v1")
    card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "lowvram"}
    card["max_model_len"] = service.engine.context

    @router.post("/chat/completions")
    async def chat(http: fastapi.Request) -> fastapi.Response:
        body = parse(Chat, await http.body())
        requests, replies = await service.prepared(body.prepare, service)
        choices = _chat_choices(service, body, requests, replies, service.start(http, requests))
        return await respond(http, _envelopes(service, body, requests, choices), body.stream)

    @router.post("/completions")
    async def completions(http: fastapi.Request) -> fastapi.Response:
        body = parse(Completion, await http.body())
        requests = await service.prepared(body.prepare, service)
        choices = _text_choices(service, body, requests, service.start(http, requests))
        return await respond(http, _envelopes(service, body, requests, choices), body.stream)

    @router.get("/models")
    async def models() -> fastapi.Response:
        return JSONResponse({"object": "list", "data": [card]})

    @router.get("/models/{name:path}")
    async def model(name: str) -> fastapi.Response:
        missing = error_body("/v1/", 404, f"This server has only {service.name}.", "model_not_found")
        return JSONResponse(card) if name == service.name else JSONResponse(missing, 404)

    return router
