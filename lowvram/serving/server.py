"""The HTTP server. The model keeps the thread that loaded it, with its pool of workers; uvicorn gets another."""

import socket
import threading
from collections.abc import Callable

import fastapi
import llguidance  # noqa: F401  # so that its absence is told at the start, and not at a request
import uvicorn
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from lowvram.errors import LowVramError, OptionError
from lowvram.serving import openai_routes, tgi_routes
from lowvram.serving.engine import Engine
from lowvram.serving.gate import Gate
from lowvram.serving.service import Service, error_body, failure

LEAST_BODY_LIMIT, BYTES_PER_TOKEN = 2**20, 32
CLOSING_SECONDS = 10  # for the answers that are under way
VOCABULARY_BYTES = 1800  # for each token, measured: 1,000 in the tokenizer and 800 in llguidance's copy of it
REQUESTS_BYTES = 16 * 2**20  # for bodies, their parsing, and the answers that are on their way


def spare_ram(vocabulary: int) -> int:
    """What the server takes beside the model, which the plan has to leave room for."""
    return VOCABULARY_BYTES * vocabulary + REQUESTS_BYTES


def build_app(service: Service, key: str | None, local_only: bool) -> Gate:
    app = fastapi.FastAPI(openapi_url=None, redirect_slashes=False)
    app.include_router(openai_routes.routes(service))
    app.include_router(tgi_routes.routes(service))

    @app.get("/health")
    async def health() -> fastapi.Response:
        return JSONResponse({"status": "ok"})

    async def refuse(http: fastapi.Request, error: Exception) -> fastapi.Response:
        if isinstance(error, HTTPException):
            return JSONResponse(error_body(http.scope["path"], error.status_code, error.detail), error.status_code)
        return JSONResponse(*failure(http.scope["path"], error))

    for kind in (HTTPException, LowVramError, Exception):
        app.add_exception_handler(kind, refuse)
    most_bytes = max(LEAST_BODY_LIMIT, BYTES_PER_TOKEN * service.engine.context)
    return Gate(app, key, local_only, service.most_requests, most_bytes)


class Server(uvicorn.Server):
    def __init__(self, engine: Engine, name: str, key: str | None, local_only: bool, most_requests: int) -> None:
        app = build_app(Service(engine, name, most_requests), key, local_only)
        options = {"log_level": "warning", "lifespan": "off", "ws": "none", "server_header": False}
        super().__init__(uvicorn.Config(app, timeout_graceful_shutdown=CLOSING_SECONDS, **options))  # type: ignore[arg-type]
        self.engine = engine

    def answer_on(self, listener: socket.socket, when_ready: Callable[[], None]) -> None:
        """Until `should_exit` is set."""
        try:
            listener.listen()
        except OSError as error:
            raise OptionError(f"Another program took the port while the model loaded: {error.strerror}.") from error
        http = threading.Thread(target=self.run, args=([listener],), name="lowvram-http", daemon=True)
        http.start()
        when_ready()
        while http.is_alive():
            self.engine.wait(0.1)
            self.engine.step()
