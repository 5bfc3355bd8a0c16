"""What every HTTP request passes first: the key, the limits, and a watch on whether its client is still there."""

import asyncio
import contextlib
import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lowvram.serving.request import Request
from lowvram.serving.service import error_body

BODY_SECONDS = 30


class _RefusedError(Exception):
    """A status and its message."""


def _is_local(url: str) -> bool:
    try:
        name = urlsplit(url).hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


class Gate:
    def __init__(self, app: ASGIApp, key: str | None, local_only: bool, most_requests: int, most_bytes: int) -> None:
        self._app, self._key, self._local_only = app, key, local_only
        self._most_requests, self._most_bytes, self._inside = most_requests, most_bytes, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["type"] == "http" and scope["path"] != "/health":
                self._check(Headers(scope=scope))
            if scope.get("method") == "POST":
                await self._admit(scope, receive, send)
            else:
                await self._app(scope, receive, send)
        except _RefusedError as refusal:
            status, message = refusal.args
            headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status)
            await JSONResponse(error_body(scope["path"], status, message), status, headers)(scope, receive, send)

    def _check(self, headers: Headers) -> None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if self._key and not (
            scheme.lower() == "bearer" and secrets.compare_digest(given.strip().encode("latin-1"), self._key.encode())
        ):
            raise _RefusedError(401, "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")
        # Any web page can make a browser on this machine post to it, also under a name that the page controls.
        here = _is_local(f"//{headers.get('host', 'localhost')}") and _is_local(headers.get("origin", "//localhost"))
        if self._local_only and not here:
            raise _RefusedError(
                403, "Without --api-key or --no-api-key, only requests to and from localhost are served."
            )

    def _check_size(self, size: int) -> None:
        if size > self._most_bytes:
            raise _RefusedError(413, f"The body has {size:,} bytes or more, and the limit is {self._most_bytes:,}.")

    async def _body(self, receive: Receive) -> bytes | None:
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while (message := await receive())["type"] == "http.request":
                    body += message.get("body", b"")
                    self._check_size(len(body))
                    if not message.get("more_body"):
                        return bytes(body)
        except TimeoutError:
            raise _RefusedError(408, f"The body did not arrive within {BODY_SECONDS} seconds.") from None
        return None

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._check_size(int(Headers(scope=scope).get("content-length", 0)))
        if self._inside >= self._most_requests:
            raise _RefusedError(429, f"The server is busy with {self._inside:,} requests. Try again shortly.")
        requests: list[Request] = []
        scope["state"] = {**scope.get("state", {}), "requests": requests}
        self._inside += 1
        try:
            if (body := await self._body(receive)) is not None:
                await self._while_wanted(scope, body, receive, send)
        finally:
            self._inside -= 1
            for request in requests:
                request.cancelled = True

    async def _while_wanted(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Once the body is read, all that `receive` can tell is that the client has left."""
        again: asyncio.Queue[Message] = asyncio.Queue()
        again.put_nowait({"type": "http.request", "body": body})
        work, left = asyncio.ensure_future(self._app(scope, again.get, send)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, left], return_when=asyncio.FIRST_COMPLETED)
        finally:
            left.cancel()
            work.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await work
