"""What the HTTP routes share: the engine, seen from an event loop."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated, Any, TypeVar

import fastapi
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from lowvram.errors import LowVramError, NonFiniteError, OptionError, first_line
from lowvram.generation.prompts import TooLongError
from lowvram.serving.engine import Engine
from lowvram.serving.grammars import Grammars
from lowvram.serving.replies import Replies
from lowvram.serving.request import Piece, Request
from lowvram.serving.text import decode

MOST_STOPS, MOST_ALTERNATIVES, MOST_ANSWERS = 16, 20, 128

Stop = Annotated[str, Field(min_length=1, max_length=256)]
Stops = Annotated[list[Stop], Field(max_length=MOST_STOPS)]
Alternatives = Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Repetition = Annotated[float, Field(ge=0.01, le=100)]
Share = Annotated[float, Field(ge=0, le=1)]

T = TypeVar("T")
B = TypeVar("B", bound="Body")
_log = logging.getLogger("lowvram.serving")


class Body(BaseModel):
    """A field that is not known is refused. One that is null counts as left out."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


def parse(kind: type[B], body: bytes) -> B:
    try:
        return kind.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        where = ".".join(str(part) for part in first["loc"] if "[" not in str(part) and "constrained" not in str(part))
        problem = "this field is not supported" if first["type"] == "extra_forbidden" else first["msg"]
        raise OptionError(f"{where or 'The body':.200}: {problem}.") from None


def error_body(path: str, status: int, message: str, code: str | None = None) -> dict[str, Any]:
    """In OpenAI's form under /v1, and in TGI's elsewhere."""
    if path.startswith("/v1/"):
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}
    kind = "generation" if status >= 500 else "overloaded" if status == 429 else "validation"
    return {"error": message, "error_type": kind}


def failure(path: str, error: Exception) -> tuple[dict[str, Any], int]:
    if isinstance(error, LowVramError) and not isinstance(error, NonFiniteError):
        code = "context_length_exceeded" if isinstance(error, TooLongError) else None
        return error_body(path, 400, str(error), code), 400
    _log.error("A request failed.", exc_info=error)
    return error_body(path, 500, f"The server failed: {first_line(error)}"), 500


async def respond(http: fastapi.Request, result: AsyncIterator[Any], stream: bool) -> fastapi.Response:
    """`result` gives the events of a stream, or else one whole answer."""

    async def events() -> AsyncIterator[str]:
        try:
            async for event in result:
                yield f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n"
        except Exception as error:
            yield f"data: {json.dumps(failure(http.url.path, error)[0])}\n\n"

    if stream:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(events(), media_type="text/event-stream", headers=headers)
    (whole,) = [whole async for whole in result]
    return JSONResponse(whole)


class Service:
    def __init__(self, engine: Engine, name: str, most_requests: int) -> None:
        self.engine, self.name, self.most_requests = engine, name, most_requests
        self.grammars, self.replies = Grammars(engine), Replies(engine)
        self._preparer = ThreadPoolExecutor(1, "lowvram-prompts")  # one, so that their memory does not add up
        self._anchor = engine.tokenizer("a", add_special_tokens=False).input_ids[-1:]

    async def prepared(self, work: Callable[..., T], *arguments: Any) -> T:
        """Templates, tokenizing and grammars run beside the event loop, which has answers to stream."""
        return await asyncio.get_running_loop().run_in_executor(self._preparer, work, *arguments)

    def token_text(self, token: int) -> str:
        """With its leading space, which some tokenizers drop from a first token."""
        before, text = (decode(self.engine.tokenizer, [*self._anchor, *more]) for more in ([], [token]))
        return self.engine.special.get(token, text[len(before) :])

    def start(self, http: fastapi.Request, requests: list[Request]) -> AsyncIterator[tuple[int, Piece]]:
        """Gives each piece with its request's index. A refusal is raised here, before a response has begun."""
        loop, queue = asyncio.get_running_loop(), asyncio.Queue[tuple[int, Piece | Exception]]()

        def pass_on(index: int, piece: Piece | Exception) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(queue.put_nowait, (index, piece))

        async def pieces() -> AsyncIterator[tuple[int, Piece]]:
            while not all(request.cancelled for request in requests):
                index, piece = await queue.get()
                if requests[index].cancelled:
                    continue
                if isinstance(piece, Exception):
                    raise piece
                requests[index].cancelled = piece.finish is not None
                yield index, piece

        for request in requests:
            self.engine.check(request)
        http.state.requests.extend(requests)  # which the gate cancels, however the exchange ends
        for index, request in enumerate(requests):
            request.listener = partial(pass_on, index)
            self.engine.submit(request)
        return pieces()
