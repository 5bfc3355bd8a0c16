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
LARGEST_BODIES = 6  # all bodies together may be as large as this many at the limit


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
        self._most_requests, self._most_bytes, self._bodies = most_requests, most_bytes, dict[int, bytearray]()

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

    def _busy(self) -> _RefusedError:
        return _RefusedError(429, f"The server is busy with {len(self._bodies):,} requests. Try again shortly.")

    async def _read(self, receive: Receive, body: bytearray) -> bool:
        """False if the client has left."""
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while (message := await receive())["type"] == "http.request":
                    body += message.get("body", b"")
                    self._check_size(len(body))
                    if sum(map(len, self._bodies.values())) > LARGEST_BODIES * self._most_bytes:
                        raise self._busy()
                    if not message.get("more_body"):
                        return True
        except TimeoutError:
            raise _RefusedError(408, f"The body did not arrive within {BODY_SECONDS} seconds.") from None
        return False

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._check_size(int(Headers(scope=scope).get("content-length", 0)))
        if len(self._bodies) >= self._most_requests:
            raise self._busy()
        requests: list[Request] = []
        scope["state"] = {**scope.get("state", {}), "requests": requests}
        body = self._bodies[id(requests)] = bytearray()
        try:
            if await self._read(receive, body):
                await self._while_wanted(scope, body, receive, send)
        finally:
            del self._bodies[id(requests)]
            for request in requests:
                request.cancelled = True

    async def _while_wanted(self, scope: Scope, body: bytearray, receive: Receive, send: Send) -> None:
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
